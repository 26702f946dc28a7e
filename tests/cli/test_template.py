"""The chat formats, against recorded prompts and against the models' own templates."""

import functools
import json
import random
import struct

import jinja2
import pytest
from data import DATA, read_json

TEMPLATES = {
    "glm-4.5": "GLM-4.6",
    "glm-4.7": "GLM-4.7-Flash",
    "glm-5.1": "GLM-5.1",
    "glm-5.2": "GLM-5.2",
    "glm-5.3": "GLM-5.3-Flash",
}
RECORDED_AS = {"glm-4.5": "glm-4.6", "glm-4.7": "glm-4.7-flash", "glm-5.2": "glm-5.2"}
CASES = read_json("chat-render.json")["cases"]
FRAGMENTS = [
    *("", "Hi", " ", "\n", "\n\n", "\t", "\u3000", "\x1c", "\u180e", "\0", "王", "😀", '"', "\\"),
    *("<think>", "</think>", "/nothink", "<|user|>", "</arg_value>", "</", "\x7f"),
]


def render(gloam, form, request, api="chat"):
    body = json.dumps(request).encode()
    return gloam("template", "render", "--format", form, "--api", api, stdin=body).stdout


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_prompts(gloam, case):
    api = case["route"].split("/")[2]
    for form, name in RECORDED_AS.items():
        assert render(gloam, form, case["request"], api) == case["prompts"][name]


@pytest.mark.parametrize("case", read_json("tool-parse.json")["cases"], ids=lambda case: case["id"])
def test_recorded_outputs(gloam, case):
    form = "glm-4.5" if case["style"] == "lines" else "glm-4.7"
    parsed = gloam("template", "parse", "--format", form, stdin=json.dumps(case).encode()).stdout
    assert parsed == json.dumps(case["expected"], ensure_ascii=False) + "\n"


@functools.cache
def template_of(form):
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = json.dumps
    return environment.from_string((DATA / f"templates/{TEMPLATES[form]}.jinja").read_text("utf-8"))


def any_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(6)))


def any_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 2 else 4)
    if kind == 0:
        return rng.choice([None, True, False, 0, -7, 2**63, -(10**30)])
    if kind == 1:
        return rng.randrange(-999, 999) * 10.0 ** rng.randrange(-9, 18)
    if kind < 4:
        return any_text(rng)
    return [any_value(rng, depth + 1)] * 2 if kind == 4 else any_object(rng, depth + 1)


def any_object(rng, depth=0):
    return {key: any_value(rng, depth) for key in rng.sample(["z", "é", "a b"], rng.randrange(4))}


def any_tool(rng, name):
    function = {"name": name, "description": any_text(rng), "parameters": any_object(rng)}
    function |= {
        key: rng.random() < 0.5 for key in ("strict", "defer_loading") if rng.random() < 0.4
    }
    return {"type": "function", "function": function}


def any_message(rng, roles, may_reveal):
    message = {"role": rng.choice(roles), "content": any_text(rng)}
    if message["role"] == "assistant":
        if rng.random() < 0.4:
            message["reasoning_content"] = any_text(rng) or " "
        message["tool_calls"] = [
            {"function": {"name": name, "arguments": any_object(rng)}}
            for name in rng.sample("fg", rng.randrange(3))
        ]
    elif message["role"] == "tool" and may_reveal and rng.random() < 0.3:
        message["content"] = [{"type": "tool_reference", "name": name} for name in "gf"]
    return message


@pytest.mark.parametrize("form", TEMPLATES)
def test_random_conversations_match_the_template(gloam, form):
    rng = random.Random(form)
    for _ in range(60):
        roles = ["system", "user", "user", "tool", "tool"]
        may_reveal = form >= "glm-5.1"
        messages = [any_message(rng, roles + ["assistant"] * 4, may_reveal) for _ in range(12)]
        messages = [*messages[: rng.randrange(12)], any_message(rng, roles, may_reveal)]
        tools = [any_tool(rng, name) for name in rng.sample("fg", rng.randrange(3))]
        if form == "glm-5.3" and not tools:  # Its template then fails on a tool's reference.
            messages = [m for m in messages if not isinstance(m["content"], list)]
            messages.append({"role": "user", "content": "Hi"})
        choices = {
            "enable_thinking": [True, False],
            "clear_thinking": [True, False],
            "reasoning_effort": ["high", "max"] + ["low"] * (form == "glm-5.3"),
        }
        variables = {key: rng.choice(one) for key, one in choices.items() if rng.random() < 0.6}
        given = {"messages": messages, "tools": tools}
        expected = template_of(form).render(**given, **variables, add_generation_prompt=True)
        assert render(gloam, form, {**given, "chat_template_kwargs": variables}) == expected


@pytest.mark.parametrize("answers", ["ba", "ca", "cab", "bb", "bx", "b-", "c"])
def test_glm_5_3_sorts_results_as_its_template_does(gloam, answers):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "abc"]
    messages = [{"role": "assistant", "content": None, "tool_calls": calls}]
    messages += [
        {"role": "tool", "content": f"{i}"} | ({} if name == "-" else {"tool_call_id": name})
        for i, name in enumerate(answers)
    ]
    expected = template_of("glm-5.3").render(messages=messages, add_generation_prompt=True)
    assert render(gloam, "glm-5.3", {"messages": messages}) == expected


def test_glm_5_3_always_thinks_keeps_reasoning_and_has_a_low_effort(gloam):
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b", "reasoning_content": "r"},
        {"role": "user", "content": "c"},
    ]
    request = {"messages": messages, "reasoning_effort": "low", "thinking": {"type": "disabled"}}
    assert render(gloam, "glm-5.3", request) == (
        "[gMASK]<sop><|system|>Reasoning Effort: Low<|user|>a<|assistant|><think>r</think>b"
        "<|user|>c<|assistant|><think>"
    )


def test_floats_are_spelt_as_python_spells_them(gloam):
    rng = random.Random(1)
    reals = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(2000)]
    reals += [2.0**power for power in range(-1074, 1024)] + [-0.0, 1e15, 1e16, 1e-4, 1e-5, 1e23]
    tool = {"function": {"name": "f", "values": [real for real in reals if abs(real) < 1e309]}}
    request = {"messages": [{"role": "system"}], "tools": [tool]}
    printed = render(gloam, "glm-4.7", request).split("<tools>\n")[1].split("\n")[0]
    assert printed.split() == json.dumps(tool).split()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('{"messages": [', "invalid JSON"),
        ("[" * 100_000, "depth"),
        ("[]", "must be a JSON object"),
        ("{}", "messages must be a list"),
        ('{"messages": [{"role": "system"}, {"role": "robot"}]}', "messages[1]: role must be"),
        ('{"messages": [{"role": "user", "text": "Hi"}]}', "[0]: a user's message needs content"),
        ('{"messages": [{"role": "user", "content": 7}]}', "content must be"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "function.name"),
        ('{"messages": [{"role": "system"}], "tools": [7]}', "tools[0]"),
        ('{"messages": [{"role": "system"}], "reasoning_effort": "a lot"}', "reasoning_effort"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_request_is_explained(gloam, body, words):
    assert words in gloam.complaint(
        "template", "render", "--format", "glm-4.7", stdin=body.encode()
    )
