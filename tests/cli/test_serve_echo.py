"""`echo` and the log-probabilities of a prompt, by which harnesses evaluate a model."""

import json

import numpy as np
import pytest
from data import DATA, FLASH, golden
from serving import COMPLETIONS, PROSE, Server

SCORED = {"echo": True, "logprobs": 1}


@pytest.fixture(scope="module")
def server(gloam, tmp_path_factory):
    flags = ("-c", 256, "--cache-tokens", 256, "-ub", 16, "--cache-disk", 0)
    with Server(gloam, tmp_path_factory.mktemp("echo"), FLASH, *flags) as running:
        yield running


def read_goldens(name):
    data = (DATA / f"goldens/{name}.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        key: np.frombuffer(
            data[start:][slice(*tensor["data_offsets"])],
            {"F32": "f4", "I32": "i4"}[tensor["dtype"]],
        ).reshape(tensor["shape"])
        for key, tensor in json.loads(data[8:start]).items()
    }


@pytest.mark.parametrize("chunk", [7, 512])
def test_a_prompt_has_the_logprobs_of_transformers_even_if_it_is_cached(gloam, tmp_path, chunk):
    goldens = read_goldens("random-glm4moe")
    tokens, rows = goldens["tokens"], goldens["logit_positions"]
    flags = ("-ub", chunk, "--cache-type", "f32", "--cache-disk", 0)
    with Server(gloam, tmp_path, DATA / "random-glm4moe.gguf", *flags) as server:
        prompts = [tokens.tolist(), tokens[:70].tolist(), tokens[:1].tolist()]
        body = {"prompt": prompts, "max_tokens": 0, **SCORED}
        results = [server.json(COMPLETIONS, body) for _ in range(2)]
        assert server.complete(prompts[0], max_tokens=1)["cached_tokens"] >= 64
    logits = goldens["logits"]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for result in results:
        for prompt, choice in zip(prompts, result["choices"], strict=True):
            scores, tops = (choice["logprobs"][key] for key in ("token_logprobs", "top_logprobs"))
            assert len(scores) == len(prompt) and scores[0] is None and tops[0] is None
            for row, wanted in zip(rows[rows + 1 < len(prompt)], expected, strict=False):
                assert scores[row + 1] == pytest.approx(wanted[tokens[row + 1]], abs=1e-3)
                assert list(tops[row + 1].values()) == pytest.approx([wanted.max()], abs=1e-3)


def test_the_text_starts_with_the_prompt_whole_or_streamed(server):
    prompt = "Alice, 王, was"
    plain = server.complete(prompt, max_tokens=5)["text"]
    for given in prompt, server.tokens(prompt):
        assert server.complete(given, max_tokens=5, echo=True)["text"] == prompt + plain
    body = {"prompt": [prompt, "The"], "max_tokens": 5, **SCORED}
    events = [event["choices"][0] for event in server.events(COMPLETIONS, body)]
    for whole in server.json(COMPLETIONS, body)["choices"]:
        own = [event for event in events if event["index"] == whole["index"]]
        assert "".join(event["text"] for event in own) == whole["text"]
        for key in "tokens", "text_offset":
            parts = [event["logprobs"][key] for event in own if event["logprobs"]]
            assert sum(parts, []) == whole["logprobs"][key]
    scores = server.complete(prompt, max_tokens=5, **SCORED)["logprobs"]
    assert scores["text_offset"][0] == 0 and scores["text_offset"][-5] == len(prompt)


def test_a_stop_token_is_scored_since_harnesses_drop_the_last_score(server):
    chat = server.json("/tokenize", {"messages": [{"role": "user", "content": "Hello!"}]})["tokens"]
    answer = server.complete(chat, max_tokens=100, **SCORED)
    assert answer["finish_reason"] == "stop"
    assert len(answer["logprobs"]["token_logprobs"]) == answer["total_tokens"]


def test_requests_that_are_preempted_keep_their_scores(server):
    prompt = golden(FLASH, "alice")["prompt_ids"][:20]
    alone = server.complete(prompt, max_tokens=0, **SCORED)["logprobs"]["token_logprobs"][1:]
    body = {"prompt": prompt, "n": 3, "max_tokens": 150, "ignore_eos": True, **SCORED}
    for choice in server.json(COMPLETIONS, body)["choices"]:
        found = choice["logprobs"]["token_logprobs"]
        assert len(found) == len(prompt) + 150
        assert found[1 : len(prompt)] == pytest.approx(alone, abs=1e-4)
    assert server.metric("preemptions_total") > 0


def test_a_huge_echo_is_refused(server):
    body = {"prompt": 8 * [server.tokens(PROSE)[:200]], "n": 128, "echo": True, "logprobs": 20}
    assert "fewer prompts" in server.fetch(COMPLETIONS, body, status=400)


def test_props_name_the_special_tokens(server):
    props = server.json("/props")
    assert len(server.tokens(props["eos_token"])) == 1
    assert "<|assistant|>" in props["chat_template"]
    assert props["model_path"].endswith(".gguf")
