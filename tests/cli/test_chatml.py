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


@pytest.mark.parametrize("form", ["qwen3", "chatml"])
def test_tools_are_written_as_qwen3s_template_does(gloam, form):
    tool = {"type": "function", "function": {"name": "f"}}
    calls = [{"id": i, "function": {"name": "f", "arguments": '{"a":"é"}'}} for i in "12"]
    messages = [
        {"role": "system", "content": "Be"},
        ASK,
        {"role": "assistant", "content": "So", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": i, "content": i} for i in "12"),
    ]
    tools = (
        "Be\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
        "You are provided with function signatures within <tools></tools> XML tags:\n"
        f"<tools>\n{json.dumps(tool)}\n</tools>\n\nFor each function call, return a json object "
        "with function name and arguments within <tool_call></tool_call> XML tags:\n<tool_call>\n"
        '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    )
    call = '\n<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
    results = "".join(f"\n<tool_response>\n{i}\n</tool_response>" for i in "12")
    assert render(gloam, form, {"messages": messages, "tools": [tool]}).stdout == (
        f"{SYSTEM.format(tools)}{ASKED}{OPEN}So{call}{call}<|im_end|>\n"
        f"<|im_start|>user{results}<|im_end|>\n{OPEN}"
    )
