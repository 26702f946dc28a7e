"""Real weights from the hub, against transformers. Only `make test-hub` runs this."""

import random
import sysconfig
from pathlib import Path

import pytest
import torch
import transformers

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = f"hf:{REPOSITORY}"
HELDOUT = Path(__file__).parents[1] / "data/heldout.txt"


@pytest.fixture(scope="module")
def folder(gloam):
    return gloam("pull", NAME).stdout.rstrip("\n")


@pytest.fixture(scope="module")
def tokenizer(folder):
    """tokenizer.json as it stands: AutoTokenizer's GPT-2 class leaves out its rule for digits."""
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module")
def model(folder):
    torch.set_grad_enabled(False)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_it_answers_with_the_tokens_of_transformers(gloam, tokenizer, model):
    question = "What is the capital of France, and which river runs through it?"
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0]
    expected = tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    answer = gloam("run", NAME, "-p", question, "--temp", 0, "-n", 24).stdout
    assert "Paris" in answer and answer.strip() == expected.strip()


def test_its_logits_give_the_perplexity_of_transformers(gloam, tokenizer, model):
    ids = tokenizer(HELDOUT.read_text(), return_tensors="pt")["input_ids"][:, :128]
    expected = model(ids, labels=ids).loss.exp().item()
    window = ("-c", 128, "--chunks", 1, "--cache-type", "f32")
    found = gloam.json("perplexity", NAME, "-f", HELDOUT, *window)["perplexity"]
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


def test_a_megabyte_of_text_has_the_same_tokens(gloam, tokenizer):
    text = mixed_text()
    assert len(text.encode()) > 10**6
    assert gloam.json("tokenize", NAME, stdin=text.encode()) == tokenizer(text)["input_ids"]
