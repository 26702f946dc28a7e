"""`make client-check`: the real Claude Code and Codex, through `gloam launch` and the toy model."""

import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

PACKAGES = Path(sysconfig.get_path("purelib"))
PROGRAMS = {
    "claude": PACKAGES / "claude_agent_sdk/_bundled/claude",
    "codex": PACKAGES / "codex_cli_bin/bin/codex",
}
CLAUDE = ["-p", "Write the proof.", "--tools", "Bash", "--allowedTools", "Bash"]
CODEX = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "Write the proof."]
COMMAND = "echo written > proof"
PATCH = "*** Begin Patch\n*** Add File: proof\n+written\n*** End Patch\n"

# The user's own settings, which must neither change nor win.
SETTINGS = {
    ".claude/settings.json": '{"env": {"ANTHROPIC_AUTH_TOKEN": "wrong"}, "model": "mine"}',
    ".codex/config.toml": 'model = "mine"\nmodel_context_window = 1000000\n',
}

# Where the system allows it, the agent has no network but a loopback of its own.
ISOLATE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def can_isolate():
    return sys.platform == "linux" and subprocess.run([*ISOLATE, "true"]).returncode == 0


def prompt_usage(reply):
    """The prompt's tokens, and those of them that the cache had."""

    def last(name):
        return int(re.findall(rf'"{name}": (\d+)', reply)[-1])

    if "cache_read_input_tokens" in reply:
        cached = last("cache_read_input_tokens")
        return last("input_tokens") + cached, cached
    return last("input_tokens"), last("cached_tokens")


@pytest.mark.parametrize(
    ("agent", "arguments", "tool", "tool_input"),
    [
        ("claude", CLAUDE, "Bash", {"command": COMMAND}),
        ("codex", CODEX, "exec_command", {"cmd": COMMAND}),
        ("codex", CODEX, "apply_patch", PATCH),
    ],
    ids=["claude", "codex", "codex-patch"],
)
def test_a_call_and_the_next_turn(gloam, tmp_path, agent, arguments, tool, tool_input):
    home, project, record = tmp_path / "home", tmp_path / "project", tmp_path / "record.json"
    project.mkdir()
    for name, text in SETTINGS.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text)
    director = Path(__file__).with_name("director.py")
    (tmp_path / agent).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{director}" "$@"\n')
    (tmp_path / agent).chmod(0o700)
    plan = dict(program=str(PROGRAMS[agent]), tool=tool, input=tool_input, record=str(record))

    flags = "demo -c 65536 --reasoning-budget 8 --temp 0 --cache-disk 0".split()
    done = subprocess.run(
        [
            *(ISOLATE if can_isolate() else []),
            *gloam.command("launch", agent, *flags, "--"),
            *arguments,
        ],
        env={
            "HOME": str(home),
            "PATH": f"{tmp_path}:/usr/bin:/bin:/usr/sbin:/sbin",
            "DIRECTOR_PLAN": json.dumps(plan),
        },
        cwd=project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0 and "Done." in done.stdout, done.stdout + done.stderr
    assert "metadata" not in done.stderr
    assert (project / "proof").read_text() == "written\n"
    assert {name: (home / name).read_text() for name in SETTINGS} == SETTINGS

    first, second = (prompt_usage(turn["reply"]) for turn in json.loads(record.read_text()))
    print(f"\n{agent}, {tool}: prompts of {first[0]} and {second[0]} tokens; {second[1]} reused")
    assert second[1] >= 0.95 * first[0]
