"""The Python package, as its wheel holds it."""

import ctypes
import importlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import Checkpoint
from data import DATA, FLASH, GREETING, NEXT, ROOT, read_json
from serving import passkey_chat, user


@pytest.fixture(scope="module")
def package(gloam, tmp_path_factory):
    build, folder = gloam.path.parent, tmp_path_factory.mktemp("wheel")
    settings = build / "CMakeCache.txt"
    if not settings.exists() or "GLOAM_SANITIZE:BOOL=ON" in settings.read_text():
        pytest.skip("only a plain build is installed")
    command = ["cmake", "--install", build, "--prefix", folder, "--component", "python"]
    subprocess.run(command, check=True)
    sys.path.insert(0, str(folder))
    return importlib.import_module("gloam")


@pytest.fixture(scope="module")
def model(package):
    with package.Model(FLASH, backend="cpu", n_threads=1, context=512) as opened:
        yield opened


def test_its_structs_are_those_of_the_header(package):
    checks = ['#include "gloam.h"']
    for name, kind in vars(package._library).items():
        if not name.startswith("gloam_"):
            continue
        facts = [] if name == "gloam_engine_info" else [f"sizeof({name}) == {ctypes.sizeof(kind)}"]
        for field, _ in kind._fields_:
            facts.append(f"offsetof({name}, {field}) == {getattr(kind, field).offset}")
            facts.append(f"sizeof((({name} *)0)->{field}) == {getattr(kind, field).size}")
        checks += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    assert len(checks) > 80
    command = ["cc", "-fsyntax-only", "-I", ROOT / "include", "-x", "c", "-"]
    subprocess.run(command, input="\n".join(checks), text=True, check=True)


def test_generate_gives_the_tokens_of_the_command_line(gloam, model):
    flags = ("--raw", "-p", "Alice was", "-n", 12, "--backend", "cpu", "-t", 1)
    greedy = gloam.json("run", FLASH, *flags, "--temp", 0)
    answer = model.generate("Alice was", max_tokens=12)
    assert (answer.tokens, answer.finish_reason) == (greedy["tokens"], "length")
    assert model.tokenize("Alice was") == greedy["prompt_tokens"]
    texts = [
        model.generate("Alice was", max_tokens=12, temperature=2, seed=s).text for s in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_chat_streams_reasoning_and_then_text(model):
    pieces = list(model.chat([user("Hello!")]))
    assert "".join(piece.text for piece in pieces) == GREETING and len(pieces) > 5
    assert pieces[0].reasoning and pieces[-1].finish_reason == "stop"
    pieces = list(model.chat([user("Hello!")], thinking=False, stop=GREETING[9:14]))
    assert "".join(piece.reasoning + piece.text for piece in pieces) == GREETING[:9]


def test_a_batch_and_threads_get_their_own_answers(model):
    keys = [10007 + 1373 * i for i in range(10)]
    prompts = [model.chat_prompt(passkey_chat(key, 60)) for key in keys]
    expected = [f"The passkey is {key}." for key in keys]
    unfinished = model.chat([user("Hello!")], thinking=False)
    start = next(unfinished).text
    assert [answer.text for answer in model.generate_batch(prompts)] == expected
    assert start + "".join(piece.text for piece in unfinished) == GREETING
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(model.generate, prompts[:4]))
    assert [answer.text for answer in answers] == expected[:4] and answers[0].n_cached > 0


def test_a_schema_binds_the_answer(model):
    answer = model.generate(model.chat_prompt([user("Hello!")]), json_schema={"enum": ["王", 7]})
    assert json.loads(answer.text) in ("王", 7) and answer.reasoning


def test_bad_input_raises_and_leaves_it_working(package, model):
    with pytest.raises(package.Error, match="missing.gguf"):
        package.Model("missing.gguf")
    with pytest.raises(package.Error, match="too long") as raised:
        model.generate_batch(["fits", 600 * [5]])
    assert raised.value.status == "context"
    for kind, wrong in [
        (package.Error, lambda: model.generate([10**6])),
        (package.Error, lambda: model.generate("")),
        (package.Error, lambda: model.generate("a", top_p=2)),
        (OverflowError, lambda: model.generate("a", max_tokens=2**32)),
        (OverflowError, lambda: model.generate([2**32 + 5])),
        (TypeError, lambda: model.generate("a", temprature=1)),
        (TypeError, lambda: model.generate("a", grammar=1)),
        (TypeError, lambda: model.generate_batch("text")),
        (ValueError, lambda: model.chat([user("cut\0short")])),
        (ValueError, lambda: model.chat([user("a") | {"tool_calls": []}])),
    ]:
        with pytest.raises(kind):
            wrong()
    assert model.tokenize("<|user|>") != model.tokenize("<|user|>", parse_special=True)
    assert model.generate(model.chat_prompt([user("Hello!")])).text == GREETING


def test_a_dropped_stream_makes_room_and_a_closed_model_says_so(package):
    with package.Model(FLASH, backend="cpu", n_threads=1, context=256, n_sequences=1) as model:
        next(model.stream("Alice was"))
        stream = model.stream("Alice was")
        next(stream)
        assert len(model._unread) == 1
    with pytest.raises(ValueError, match="closed"):
        next(stream)


def test_a_raw_prompt_gets_the_start_token_that_its_model_wants(gloam, package, tmp_path):
    checkpoint, start = Checkpoint("llama"), "<|im_start|>"
    single = [{"SpecialToken": {"id": start}}, {"Sequence": {"id": "A"}}]
    checkpoint.tokenizer["post_processor"] = {"type": "TemplateProcessing", "single": single}
    folder = checkpoint.write(tmp_path / "checkpoint")
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": start}))
    gloam("convert", folder, tmp_path / "model.gguf")
    with package.Model(tmp_path / "model.gguf", backend="cpu", n_threads=1) as model:
        prompts = ["x", model.tokenize(f"{start}x", parse_special=True), model.tokenize("x")]
        raw, started, bare = (one.tokens for one in model.generate_batch(prompts, max_tokens=8))
    assert raw == started != bare


def test_a_message_can_have_images(gloam, package, model, tmp_path):
    golden = read_json("goldens/tiny-next.json")["images"][0]
    file = DATA / "goldens" / golden["file"]
    gloam("convert", NEXT, tmp_path / "next.gguf")
    with pytest.raises(package.Error, match="no vision encoder"):
        model.chat([user("a") | {"images": [file]}])
    with package.Model(tmp_path / "next.gguf", backend="cpu", n_threads=1, context=128) as seeing:
        for image in file, file.read_bytes():
            prompt = seeing.chat_prompt([user(golden["question"]) | {"images": [image]}])
            assert seeing.generate(prompt, max_tokens=8).tokens == golden["ids"][:8]
        prompt = list(prompt)
        with pytest.raises(package.Error, match="open image"):
            seeing.generate(prompt)
        with pytest.raises(package.Error, match="damaged"):
            seeing.chat([user("a") | {"images": [file.read_bytes()[:99]]}])
