"""The three kinds of ChatML."""

import json

import pytest

ASK = {"role": "user", "content": " Hi\n"}
ANSWER = {"role": "assistant", "content": "<think>\n hm \n</think>\n\nHello"}
ASKED, OPEN = "<|im_start|>user\n Hi\n<|im_end|>\n", "<|im_start|>assistant\n"
SYSTEM = "<|im_start|>system\n{}<|im_end|>\n"
SMOLLM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def render(gloam, form, request, **how):
    body = json.dumps(request).encode()
    return gloam("template", "render", "--format", form, "--api", "chat", stdin=body, **how)


@pytest.mark.parametrize(
    ("form", "messages", "prompt"),
    [
        (
            "chatml",
            [ASK, ANSWER, ASK],
            f"{ASKED}{OPEN}{ANSWER['content']}<|im_end|>\n{ASKED}{OPEN}",
        ),
        ("chatml", [ASK, {"role": "assistant", "content": "He"}], f"{ASKED}{OPEN}He"),
        ("smollm", [ASK], SYSTEM.format(SMOLLM) + ASKED + OPEN),
        ("smollm", [{"role": "system", "content": "Be"}, ASK], SYSTEM.format("Be") + ASKED + OPEN),
        ("qwen3", [ASK, ANSWER, ASK], f"{ASKED}{OPEN}Hello<|im_end|>\n{ASKED}{OPEN}"),
        ("qwen3", [ASK, ANSWER], f"{ASKED}{OPEN}<think>\n hm \n</think>\n\nHello"),
    ],
)
def test_prompts(gloam, form, messages, prompt):
    assert render(gloam, form, {"messages": messages}).stdout == prompt


def test_only_qwen3_marks_that_reasoning_is_off(gloam):
    request = {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}}
    assert render(gloam, "qwen3", request).stdout == f"{ASKED}{OPEN}<think>\n\n</think>\n\n"
    assert render(gloam, "chatml", request).stdout == ASKED + OPEN


def test_tools_are_refused(gloam):
    request = {"messages": [ASK], "tools": [{"type": "function", "function": {"name": "f"}}]}
    assert (
        "tools are not supported in the qwen3" in render(gloam, "qwen3", request, status=1).stderr
    )
