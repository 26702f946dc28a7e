"""Granite's chat formats. `make real-check` compares one with the model's own template."""

import json
import time

ASK = {"role": "user", "content": "Hi"}
TURNS = (
    "<|start_of_role|>user<|end_of_role|>Hi<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)
SYSTEM = "<|start_of_role|>system<|end_of_role|>{}<|end_of_text|>\n"
DEFAULT = (
    "Knowledge Cutoff Date: April 2024.\nToday's Date: %B %d, %Y.\n"
    "You are Granite, developed by IBM. You are a helpful AI assistant."
)


def render(gloam, form, status=0, **request):
    body = json.dumps({"messages": [ASK]} | request).encode()
    return gloam("template", "render", "--format", form, "--api", "chat", stdin=body, status=status)


def test_only_3_1_has_a_default_system_message_with_the_date(gloam):
    before = time.strftime(DEFAULT)
    prompt = render(gloam, "granite-3.1").stdout
    assert prompt in [SYSTEM.format(text) + TURNS for text in (before, time.strftime(DEFAULT))]
    assert render(gloam, "granite-3.0").stdout == TURNS
    own = [{"role": "system", "content": "%B"}, ASK]
    assert render(gloam, "granite-3.1", messages=own).stdout == SYSTEM.format("%B") + TURNS


def test_tools_are_refused(gloam):
    tools = [{"type": "function", "function": {"name": "f"}}]
    refusal = render(gloam, "granite-3.1", status=1, tools=tools).stderr
    assert "tools are not supported in the granite-3.1" in refusal
