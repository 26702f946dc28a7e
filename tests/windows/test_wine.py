"""The zip's gloam.exe under Wine. Besides its own tests, it gets those that it imports."""

# ruff: noqa: F401, F811

import json
import os
import re
import signal
import subprocess

from data import FLASH, GREETING, golden
from mock_hub import COMMIT
from serving import Server
from test_pull import (
    NAME,
    hub,
    test_a_checkpoint_is_pulled_converted_and_run,
    test_a_wrong_hash_discards_the_download,
)
from test_run import (
    test_a_chat_prompt_replays_the_golden,
    test_a_piped_chat_reuses_the_cache_between_turns,
    test_a_prompt_file_works_however_it_was_saved,
    test_a_prompt_that_cannot_be_read_is_explained,
    test_only_the_answer_goes_to_standard_output,
    test_piped_text_goes_before_the_prompt,
    test_stop_strings_schemas_and_grammars_shape_the_answer,
)
from test_serve_apis import (
    anthropic_client,
    openai_client,
    server,
    test_a_schema_is_enforced,
    test_a_streamed_tool_loop_of_chat_completions,
    test_a_streamed_tool_loop_of_messages,
    test_a_streamed_tool_loop_of_responses,
    test_logprobs_are_the_models,
)
from test_terminal import DIM, Terminal

# Windows 10 has these. Vulkan's loader is opened only if it is there.
SYSTEM_LIBRARY = r"(kernel32|advapi32|bcrypt|crypt32|ws2_32|api-ms-win-crt-[-\w]+)\.dll"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def test_the_program_needs_nothing_but_windows(gloam):
    program = gloam.path.with_suffix(".exe")
    headers = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", program]).decode()
    libraries = re.findall(r"DLL Name: (\S+)", headers)
    assert libraries
    assert [name for name in libraries if not re.fullmatch(SYSTEM_LIBRARY, name.lower())] == []


def test_vulkan_is_built_in_and_its_absence_leaves_the_cpu(gloam):
    assert "vulkan-1.dll" in gloam.complaint("run", "demo", "-p", "Hi", "--backend", "vulkan")


def test_arguments_and_pipes_carry_any_text(gloam):
    text = 'a "王" 🌙 \\ b\x1a'
    tokens = gloam.json("tokenize", "demo", "-p", text)
    assert gloam.json("tokenize", "demo", stdin=text.encode()) == tokens
    assert "王🌙" in gloam.complaint("run", "王🌙.gguf")


def test_a_closed_pipe_ends_a_run_quietly(gloam):
    command = gloam.command("run", "demo", "--raw", "-p", "Once", "--ignore-eos", "-n", 999)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **streams) as process:
        process.stdout.close()
        assert b"cannot write" not in process.stderr.read()
        assert process.wait() == 0


def test_a_model_is_quantised_over_itself_while_it_is_served(gloam, tmp_path):
    model = tmp_path / "мои модели" / "模型 1.gguf"
    model.parent.mkdir()
    model.write_bytes(FLASH.read_bytes())
    with Server(gloam, tmp_path / "server", windows_path(model)) as served:
        gloam("quantize", "tests/data/random-llama.gguf", windows_path(model), "Q8_0")
        assert served.chat("Hello!")["content"] == GREETING
    assert os.listdir(model.parent) == [model.name]
    assert "Q8_0" in gloam("info", windows_path(model), "--backend", "cpu").stdout


def test_saved_pages_serve_the_next_start(gloam, tmp_path):
    prompt = [300 + i for i in range(200)]
    for n_cached in (0, 199):
        with Server(gloam, tmp_path, FLASH) as served:
            assert served.complete(prompt, max_tokens=1)["cached_tokens"] == n_cached


def test_a_pull_resumes_and_needs_no_symbolic_link(gloam, hub, cache, monkeypatch):
    monkeypatch.setenv("HF_HOME", windows_path(cache))
    hub.files = {"m-Q4_K_M.gguf": FLASH.read_bytes()}
    hub.cuts = [1000, 0]
    assert "stopped after 1000" in gloam.complaint("pull", NAME)
    gloam("pull", NAME)
    assert hub.ranges()[-1].startswith("bytes=1000-")
    model = cache / "hub/models--owner--repo/snapshots" / COMMIT / "m-Q4_K_M.gguf"
    assert not model.is_symlink() and model.read_bytes() == FLASH.read_bytes()

    size = model.stat().st_size
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = gloam.json("run", NAME, "-p", "Hello!", "--temp", 0)
    assert result["tokens"] == golden(FLASH, "hello")["ids"]
    assert [entry["bytes"] for entry in gloam.json("list")] == [size]
    done = gloam("rm", NAME)
    assert f"{size / 1e6:.1f} MB" in done.stdout + done.stderr
    assert not list((cache / "hub").iterdir())


def await_prompt(console, after):
    """Wine wraps lines, redraws them, and puts escape sequences between the letters."""
    shown = ""
    while after not in shown:
        shown += re.sub(r"\x1b\[[?\d]*\w|\s", "", console.until(">"))


def test_the_console_takes_any_script_and_ctrl_c_stops_only_the_answer(gloam, tmp_path):
    command = gloam.command("run", "demo", "--backend", "ref", "--ignore-eos", "-n", 2000)
    console = Terminal(command, os.environ)
    try:
        console.until(">")
        console.type("Zoë 王\r")
        console.until(DIM)
        console.process.send_signal(signal.SIGINT)  # Wine reads no keys during an answer.
        await_prompt(console, after="stopped]")
        console.type(f"/save {windows_path(tmp_path)}\\chat.json\r")
        await_prompt(console, after="Saved")
        console.type("/exit\r")
        assert console.process.wait(60) == 0
    finally:
        console.process.kill()
    assert json.loads((tmp_path / "chat.json").read_text())["messages"][0]["content"] == "Zoë 王"
