"""`gloam launch`, with a stand-in for each agent. `make client-check` runs the real ones."""

import json
import signal
import subprocess
import sys

import pytest
from data import GREETING, NEXT

# It finds the server as that agent would, asks it, and prints what it was given.
AGENT = """
import json, os, re, sys, urllib.request as http
env, words, name = os.environ, sys.argv[1:], os.path.basename(sys.argv[0])
if name == "claude":
    assert json.load(open(words[1]))["env"].items() <= env.items()
    url, key = env["ANTHROPIC_BASE_URL"] + "/v1", env["ANTHROPIC_AUTH_TOKEN"]
    context = int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
elif name == "codex":
    url, key = re.search('base_url="(.*?)"', " ".join(words))[1], env["GLOAM_API_KEY"]
    catalog = json.load(open(re.search('catalog_json="(.*?)"', " ".join(words))[1]))
    context = catalog["models"][0]["context_window"]
    inputs = catalog["models"][0]["input_modalities"]
else:
    gloam = json.loads(env["OPENCODE_CONFIG_CONTENT"])["provider"]["gloam"]
    url, key = gloam["options"]["baseURL"], gloam["options"]["apiKey"]
    context = gloam["models"]["local"]["limit"]["context"]
    inputs = gloam["models"]["local"]["modalities"]["input"]
if words[-1] == "inputs":
    print(*inputs)
    sys.exit()
assert key not in " ".join(words) and env["no_proxy"].endswith("127.0.0.1")
if words[-1] == "wait":
    print("ready", flush=True)
    input()
body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]}).encode()
try:
    http.urlopen(url + "/chat/completions", body)
except http.HTTPError as refusal:
    keyless = refusal.code
reply = json.load(http.urlopen(http.Request(url + "/chat/completions", body, {"x-api-key": key})))
print(json.dumps([keyless, context, words[-2:], reply]), flush=True)
input() if words[-1] == "wait" else sys.exit(7)
"""


@pytest.fixture
def flags(tmp_path, monkeypatch):
    for name in ("claude", "codex", "opencode"):
        (tmp_path / name).write_text(f"#!{sys.executable} -IS{AGENT}")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("no_proxy", "other")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the user's own")
    return *"demo -c 512 --backend cpu -t 1 --temp 0 --cache-dir".split(), tmp_path / "a cache"


def test_each_agent_gets_a_private_server_and_the_cache_of_the_last(gloam, flags):
    for i, name in enumerate(["claude", "codex", "opencode"]):
        done = gloam("launch", name, *flags, "--", "--help", "a b", status=7)
        keyless, context, words, reply = json.loads(done.stdout)
        assert (keyless, context, words) == (401, 512, ["--help", "a b"])
        assert reply["choices"][0]["message"]["content"] == GREETING
        assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == (i > 0)
        assert "/v1/chat" not in done.stderr
    files = {path.name: path.stat().st_mode & 0o777 for path in (flags[-1] / "launch").iterdir()}
    assert files == {"key": 0o600, "server.log": 0o600}


@pytest.mark.parametrize("name", ["codex", "opencode"])
def test_an_agent_is_told_whether_the_model_reads_images(gloam, flags, cache, name):
    for model, inputs in ("demo", "text\n"), (NEXT, "text image\n"):
        assert gloam("launch", name, model, *flags[1:], "--", "inputs").stdout == inputs


def test_ctrl_c_is_the_agents_and_a_signal_to_end_is_passed_on(gloam, flags):
    command = gloam.command("launch", "claude", *flags, "--", "wait")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGINT)
        process.stdin.write(b"\n")
        process.stdin.flush()
        assert GREETING in process.stdout.readline().decode()
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


def test_a_missing_agent_or_model_is_named(gloam, flags, cache, tmp_path):
    (tmp_path / "codex").unlink()
    assert "codex is not installed" in gloam.complaint("launch", "codex", *flags)
    assert "no model on disk" in gloam.complaint("launch", "claude", *flags[1:])
