import json

import pytest
from data import DSA, FLASH, GREETING, golden

GREEDY = ("--temp", 0)


def test_only_the_answer_goes_to_standard_output(gloam):
    done = gloam("run", "demo", "-p", "Hello!", *GREEDY)
    assert done.stdout == GREETING + "\n"
    assert "toy" in done.stderr
    assert "The user greets me." in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize("model", [FLASH, DSA], ids=["flash", "dsa"])
@pytest.mark.parametrize(("name", "reasoning"), [("hello", "on"), ("hello-no-thinking", "off")])
def test_a_chat_prompt_replays_the_golden(gloam, model, name, reasoning):
    case = golden(model, name)
    result = gloam.json("run", model, "-p", "Hello!", "--reasoning", reasoning, *GREEDY)
    assert result["prompt_tokens"] == case["prompt_ids"]
    assert result["tokens"] == case["ids"]
    assert result["text"] + "<|user|>" == case["text"]
    assert (result["answer"], result["stop"]) == (GREETING, "eos")
    assert result["prefill_tokens_per_s"] > 0
    assert result["decode_tokens_per_s"] > 0


def test_raw_parses_special_tokens_and_a_message_does_not(gloam):
    case = golden(FLASH, "hello")
    raw = gloam.json("run", "demo", "--raw", "-p", case["prompt"], "-n", 5, *GREEDY)
    assert raw["prompt_tokens"] == case["prompt_ids"]
    assert (raw["tokens"], raw["stop"]) == (case["ids"][:5], "length")
    user = case["ids"][-1]
    assert gloam.json("run", "demo", "-p", "<|user|>", "-n", 0)["prompt_tokens"].count(user) == 1


def test_system_prompt_format_and_effort_shape_the_prompt(gloam):
    flags = ("-sys", "Be kind.", "--format", "glm-5.2", "--reasoning-effort", "high")
    prompt = "[gMASK]<sop><|system|>Reasoning Effort: High<|system|>Be kind.<|user|>Hi<|assistant|>"
    expected = gloam.json("tokenize", "demo", "-p", prompt + "<think>")
    assert gloam.json("run", "demo", "-p", "Hi", "-n", 0, *flags)["prompt_tokens"] == expected


def test_ignore_eos_goes_on_until_the_context_is_full(gloam):
    result = gloam.json("run", "demo", "-p", "Hello!", "--ignore-eos", "-c", 64, *GREEDY)
    assert result["stop"] == "context"
    assert len(result["prompt_tokens"] + result["tokens"]) == 64


def test_stop_strings_schemas_and_grammars_shape_the_answer(gloam):
    def answer(*flags):
        return gloam("run", "demo", "-p", "Hello!", *GREEDY, *flags).stdout

    assert answer("--stop", "never", "--stop", "lo!") == "Hel\n"
    assert answer("--json-schema", '{"const": [1]}') == "[1]\n"
    assert answer("--grammar", 'root ::= "Good day"') == "Good day\n"
    assert "the schema" in gloam.complaint("run", "demo", "-p", "Hi", "-j", "{")


def test_the_seed_decides_the_text_and_drafting_does_not(gloam):
    def story(*flags):
        return gloam.json("run", "demo", "--raw", "-p", "Once", "-n", 24, "--temp", 1, *flags)

    plain, drafted = story("--seed", 1, "--draft", 0), story("--seed", 1, "--draft", 3)
    assert plain["tokens"] == drafted["tokens"] == story("--seed", 1)["tokens"]
    assert plain["tokens"] != story("--seed", 2)["tokens"]
    assert plain["draft"]["proposed"] == 0
    assert 0 < drafted["draft"]["accepted"] <= drafted["draft"]["proposed"]
    unseeded = story()
    assert story("--seed", unseeded["seed"])["tokens"] == unseeded["tokens"]


@pytest.mark.parametrize("flags", [("--top-k", 1), ("--top-p", 0), ("--min-p", 1)])
def test_each_filter_can_leave_only_the_best_token(gloam, flags):
    result = gloam.json("run", "demo", "-p", "Hello!", "-n", 8, "--temp", 50, *flags)
    assert result["tokens"] == golden(FLASH, "hello")["ids"][:8]


@pytest.mark.parametrize(
    "saved", ["a\n王 b", "a\n王 b\n", "\ufeffa\r\n王 b\r\n", "a\r王 b\r", "a\n王 b\n\n \n"]
)
def test_a_prompt_file_works_however_it_was_saved(gloam, tmp_path, saved):
    path = tmp_path / "my prompt.txt"
    path.write_bytes(saved.encode())
    expected = gloam.json("run", "demo", "-p", "a\n王 b", "-n", 0)["prompt_tokens"]
    assert gloam.json("run", "demo", "-f", path, "-n", 0)["prompt_tokens"] == expected


def test_a_prompt_that_cannot_be_read_is_explained(gloam, tmp_path):
    assert "No such file" in gloam.complaint("run", "demo", "-f", tmp_path / "absent")
    assert "Is a directory" in gloam.complaint("run", "demo", "-f", tmp_path)
    assert "UTF-16" in gloam.complaint("run", "demo", "-f", "-", stdin="Hi".encode("utf-16"))
    assert "UTF-8" in gloam.complaint("run", "demo", "-f", "-", stdin=b"caf\xe9")
    assert "UTF-16" in gloam.complaint("run", "demo", stdin="Hi\n".encode("utf-16-le"))
    assert "empty" in gloam.complaint("run", "demo", "-f", "-", stdin=b"\r\n")
    assert "empty" in gloam.complaint("run", "demo", "--raw", "-p", "")


def test_a_prompt_longer_than_the_context_is_refused_with_both_counts(gloam):
    message = gloam.complaint("run", "demo", "--raw", "-p", "<think>" * 300, "-c", 256)
    assert "300" in message
    assert "256" in message


def test_a_piped_chat_reuses_the_cache_between_turns(gloam):
    lines = b"\xef\xbb\xbfHello!\r\n\r\nHello!\n/clear\nHello!\n/exit\nHello!\n"
    printed = gloam("run", "demo", "--json", *GREEDY, stdin=lines).stdout
    first, second, third = map(json.loads, printed.splitlines())
    assert first["prompt_tokens"] == third["prompt_tokens"] == golden(FLASH, "hello")["prompt_ids"]
    history = f"[gMASK]<sop><|user|>Hello!<|assistant|></think>{GREETING}<|user|>Hello!"
    expected = gloam.json("tokenize", "demo", "-p", history + "<|assistant|><think>")
    assert second["prompt_tokens"] == expected
    assert first["reused_tokens"] == 0
    assert second["reused_tokens"] == len(first["prompt_tokens"]) - 1
    assert third["tokens"] == first["tokens"]


def test_piped_text_goes_before_the_prompt(gloam):
    def tokens(*flags, stdin=b""):
        return gloam.json("run", "demo", "-n", 0, *flags, stdin=stdin)["prompt_tokens"]

    assert tokens("-p", "Why?", stdin=b"\xef\xbb\xbf a\r\nb\r\n") == tokens("-p", " a\nb\n\nWhy?")
    assert tokens("--raw", "-p", "b", stdin=b"a\n") == tokens("--raw", "-p", "a\nb")
    assert "UTF-8" in gloam.complaint("run", "demo", "-p", "Why?", stdin=b"caf\xe9")


def test_commands_change_the_chat_and_never_reach_the_model(gloam, tmp_path):
    save = f"/save {tmp_path}/chat"
    lines = ["Hi", "/system One", save, "/system Two", "/clear", "/usr/bin?", " /help", save, "/x"]
    done = gloam("run", "demo", "-n", 0, stdin="\n".join(lines).encode(), status=1)
    assert "unknown command '/x'" in done.stderr
    said = json.loads((tmp_path / "chat").read_text())["messages"]
    assert [m["content"] for m in said] == ["Two", "/usr/bin?", "", " /help", ""]
    assert said[0]["role"] == "system"
