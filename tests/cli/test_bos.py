"""A model whose tokenizer starts each text with a token of its own, as Llama 3's does."""

import json

import pytest
from checkpoints import Checkpoint
from serving import Server

START = "<|im_start|>"


@pytest.fixture(scope="module")
def models(gloam, tmp_path_factory):
    """The same weights with that tokenizer, and with one that adds nothing."""
    root = tmp_path_factory.mktemp("bos")
    checkpoint = Checkpoint("llama")
    gloam("convert", checkpoint.write(root / "plain"), root / "plain.gguf")
    single = [{"SpecialToken": {"id": START}}, {"Sequence": {"id": "A"}}]
    checkpoint.tokenizer["post_processor"] = {"type": "TemplateProcessing", "single": single}
    folder = checkpoint.write(root / "adding")
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": START}))
    gloam("convert", folder, root / "adding.gguf")
    return root / "adding.gguf", root / "plain.gguf"


def test_a_raw_prompt_starts_with_it_once(gloam, models):
    def prompt(model, text):
        return gloam.json("run", model, "--raw", "-p", text, "-n", 1)["prompt_tokens"]

    adding, plain = models
    assert prompt(adding, "x") == prompt(adding, f"{START}x") == prompt(plain, f"{START}x")
    assert len(prompt(plain, "x")) == 1


def test_each_window_of_a_text_starts_with_it(gloam, models):
    def perplexity(model, text):
        return gloam.json("perplexity", model, "-f", "-", "-c", 4, stdin=text.encode())

    adding, plain = models
    assert perplexity(adding, "1234567") == perplexity(plain, f"{START}123{START}567")


def test_requests_say_whether_they_want_it(gloam, models, tmp_path):
    with Server(gloam, tmp_path, models[0]) as server:
        assert server.complete("x", max_tokens=1)["prompt_tokens"] == 2
        assert server.complete("x", max_tokens=1, add_special_tokens=False)["prompt_tokens"] == 1
        added = server.json("/tokenize", {"content": "x", "add_special": True})["tokens"]
        assert added == server.tokens(f"{START}x") != server.tokens("x")
