"""Trained models from the hub, against transformers. Only `make real-check` runs this.

gloam alone pulls, converts and quantises them, and runs them on the machine's best back end.
"""

import random
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HELDOUT = Path(__file__).parents[1] / "data/heldout.txt"
N_STEPS = 96
NEAR_TIE = 0.05  # between two logits; the default cache and a GPU's activations are F16


class Files:
    """A checkpoint, and the GGUF files made from it, each when it is first asked for."""

    def __init__(self, gloam, repository, scratch):
        self.gloam, self.repository, self.scratch = gloam, repository, scratch
        self.folder = gloam("pull", f"hf:{repository}", timeout=None).stdout.rstrip("\n")

    def __getitem__(self, mix):
        path = self.scratch / f"{mix}.gguf"
        if not path.exists() and mix == "BF16":
            self.gloam("convert", self.folder, path, "--type", mix, timeout=None)
        elif not path.exists():
            self.gloam("quantize", self["BF16"], path, mix, timeout=None)
        return path


@pytest.fixture(scope="module", params=[SMOLLM2, GRANITE], ids=["smollm2", "granite"])
def files(gloam, request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("model")
    yield Files(gloam, request.param, scratch)
    for path in scratch.iterdir():
        path.unlink()


@pytest.fixture(scope="module")
def tokenizer(files):
    """tokenizer.json as it stands: AutoTokenizer's GPT-2 class drops SmolLM2's rule for digits."""
    return transformers.PreTrainedTokenizerFast.from_pretrained(files.folder)


@pytest.fixture(scope="module")
def model(files):
    torch.set_grad_enabled(False)
    return transformers.AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.float32)


def test_its_greedy_tokens_are_those_of_transformers(gloam, files, tokenizer, model):
    """transformers scores every step of gloam's answer, so a near tie hides no later step."""
    question = "Write a long essay on the rivers of Europe and the cities that they run through."
    answer = gloam.json("run", files["BF16"], "-p", question, "--temp", 0, "-n", N_STEPS)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert answer["prompt_tokens"] == prompt and len(answer["tokens"]) == N_STEPS
    logits = model(torch.tensor([prompt + answer["tokens"][:-1]])).logits[0, -N_STEPS:]
    shortfalls = logits.max(-1).values - logits[range(N_STEPS), answer["tokens"]]
    n_equal = int((shortfalls == 0).sum())
    print(f"{n_equal} of {N_STEPS} tokens equal; the largest shortfall is {shortfalls.max():.4f}")
    assert shortfalls.max() < NEAR_TIE


def test_its_logits_give_the_perplexity_of_transformers(gloam, files, tokenizer, model):
    ids = tokenizer(HELDOUT.read_text(), return_tensors="pt")["input_ids"][:, :128]
    expected = model(ids, labels=ids).loss.exp().item()
    window = ("-c", 128, "--chunks", 1, "--cache-type", "f32")
    found = gloam.json("perplexity", files["BF16"], "-f", HELDOUT, *window)["perplexity"]
    print(f"perplexity: {found} against {expected}")
    assert found == pytest.approx(expected, rel=1e-4)


def mixed_text():
    """Prose, source code, and random runs of digits, spaces, emoji and six scripts."""
    rng = random.Random(0)
    blocks = [(9, 14), (32, 34), (48, 58), (32, 127), (0xA0, 0x250), (0x370, 0x500), (0x600, 0x700)]
    blocks += [(0x900, 0x980), (0x2000, 0x2070), (0x3040, 0x3100), (0x4E00, 0x9FA0)]
    blocks += [(0x1F600, 0x1F650)]
    runs = (rng.choices(range(*rng.choice(blocks)), k=rng.randrange(9)) for _ in range(60_000))
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = "".join(path.read_text(errors="ignore") for path in sources[:30])[:600_000]
    return HELDOUT.read_text() + code + "".join(chr(c) for run in runs for c in run)


def test_a_megabyte_of_text_has_the_same_tokens(gloam, files, tokenizer):
    text = mixed_text()
    assert len(text.encode()) > 10**6
    assert (
        gloam.json("tokenize", files["BF16"], stdin=text.encode()) == tokenizer(text)["input_ids"]
    )


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_K_M"])
def test_the_check_passes_and_catches_planted_faults(gloam, files, mix):
    print(mix, gloam("check", files[mix], timeout=None).stdout.splitlines()[-1])
    program = gloam.path.parent / "tests/test_planted_faults"
    planted = subprocess.run([program, files[mix]], capture_output=True, text=True, check=False)
    assert planted.returncode == 0, planted.stdout + planted.stderr


def test_a_q4_0_cache_costs_little(gloam, files):
    if files.repository != SMOLLM2:
        pytest.skip("the bound is SmolLM2's")
    flags = ("--against", files["BF16"], "--cache-type", "q4_0", "-c", 512, "--chunks", 4)
    found = gloam.json("perplexity", files["BF16"], "-f", HELDOUT, *flags, timeout=None)
    print(f"KL divergence of a q4_0 cache: {found['kl_divergence']:.4f}")
    assert found["kl_divergence"] <= 0.05
