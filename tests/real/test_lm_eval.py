"""lm-eval against the server and against its own transformers back end: `make eval-check`.

The tasks are made from a local text, so no data set is downloaded.
"""

import json
import random

import lm_eval
import pytest
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager
from serving import PROSE, Server

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_DOCUMENTS, CONTEXT = 12, 512
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "generate": {
        "output_type": "generate_until",
        "doc_to_target": "word",
        "generation_kwargs": {"until": [",", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def documents():
    """The start of a passage, with its next word and two others."""
    rng, words = random.Random(0), PROSE.split()
    for start in rng.sample(range(len(words) - 25), N_DOCUMENTS):
        word, label = words[start + 24], rng.randrange(3)
        choices = rng.sample(words, 2)
        choices.insert(label, word)
        text = " ".join(words[start : start + 24])
        yield {"text": text, "word": f" {word}", "choices": choices, "label": label}


def write_tasks(folder):
    data = folder / "documents.jsonl"
    data.write_text("".join(json.dumps(document) + "\n" for document in documents()))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    for name, task in TASKS.items():
        config = {"task": name, "doc_to_text": "text", **common, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    return TaskManager(include_path=str(folder), include_defaults=False)


@pytest.fixture(scope="module")
def runs(gloam, tmp_path_factory):
    """What lm-eval reports of gloam, and of transformers."""
    scratch = tmp_path_factory.mktemp("eval")
    folder = gloam("pull", f"hf:{SMOLLM2}", timeout=None).stdout.rstrip("\n")
    gloam("convert", folder, scratch / "model.gguf", "--type", "BF16", timeout=None)
    tasks = write_tasks(scratch)

    def evaluate(kind, **settings):
        model = get_model(kind)(max_length=CONTEXT, batch_size=4, **settings)
        return lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=tasks)

    flags = ("-c", CONTEXT, "--cache-type", "f32", "--cache-disk", 0)
    with Server(gloam, scratch, scratch / "model.gguf", *flags) as server:
        url = f"{server.url}/v1/completions"
        found = evaluate("local-completions", base_url=url, model=folder)
    (scratch / "model.gguf").unlink()
    return found, evaluate("hf", pretrained=folder, dtype="float32", device="cpu")


def responses(run, task):
    samples = sorted(run["samples"][task], key=lambda sample: sample["doc_id"])
    return [response for sample in samples for response in sample["filtered_resps"]]


def test_the_log_likelihoods_are_the_same(runs):
    found, expected = (responses(run, "choose") for run in runs)
    assert len(expected) == 3 * N_DOCUMENTS
    error = max(abs(a[0] - b[0]) for a, b in zip(found, expected, strict=True))
    print(f"{len(found)} log-likelihoods differ by at most {error:.5f}")
    assert error < 0.01
    assert [is_greedy for _, is_greedy in found] == [is_greedy for _, is_greedy in expected]


def test_the_generated_texts_are_the_same(runs):
    found, expected = (responses(run, "generate") for run in runs)
    assert found == expected and len(set(found)) > N_DOCUMENTS // 2


def test_the_metrics_are_the_same(runs):
    found, expected = (run["results"] for run in runs)
    print(found)
    assert found == expected
