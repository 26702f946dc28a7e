"""Grammars, tools held to their schemas, and penalties, on a model that is made to ramble."""

import json
import re

import jsonschema
import pytest
from data import FLASH
from serving import Server

CALL, CALL_END = 2027, 2028
PARAMETERS = {
    "type": "object",
    "properties": {
        "day": {"type": "string", "format": "date"},
        "code": {"$ref": "#/$defs/code", "maxLength": 4},
        "size": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 50}]},
        "step": {"type": "number", "multipleOf": 0.25, "minimum": -2, "exclusiveMaximum": 2},
        "tags": {"type": "array", "items": {"enum": ["a", 1]}, "uniqueItems": True},
        "keys": {
            "type": "array",
            "items": {"type": "string", "maxLength": 1},
            "uniqueItems": True,
            "maxItems": 3,
        },
    },
    "required": ["day", "code", "size", "step"],
    "additionalProperties": False,
    "$defs": {"code": {"type": "string", "pattern": '^[0-9"\\\\]+$'}},
}
WILD = {"temperature": 5, "thinking_budget": 3, "max_tokens": 400}


def tool(name, parameters=PARAMETERS, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def calls_of(answer):
    functions = [call["function"] for call in answer.get("tool_calls") or []]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def validate(value, schema):
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


@pytest.fixture(scope="module", params=["glm-4.7", "glm-4.5", "qwen3"])
def any_format(gloam, tmp_path_factory, request):
    with Server(gloam, tmp_path_factory.mktemp("serve"), FLASH, "--format", request.param) as it:
        yield it


@pytest.fixture(scope="module")
def server(gloam, tmp_path_factory):
    with Server(gloam, tmp_path_factory.mktemp("serve"), FLASH) as it:
        yield it


def test_only_the_answer_is_bound(any_format):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": PARAMETERS}}
    for seed in range(3):
        answer = any_format.chat("Hello!", response_format=wanted, seed=seed, **WILD)
        assert answer["reasoning_content"]
        validate(json.loads(answer["content"]), PARAMETERS)


def test_a_required_call_is_held_to_its_schema(any_format):
    settings = WILD | {"tools": [tool("f")], "parallel_tool_calls": False}
    for seed in range(3):
        answer = any_format.chat("Hello!", tool_choice="required", seed=seed, **settings)
        [(name, arguments)] = calls_of(answer)
        assert name == "f"
        validate(arguments, PARAMETERS)


def test_a_strict_tool_binds_a_call_that_the_model_starts(any_format):
    settings = WILD | {"logit_bias": {CALL: 100}, "parallel_tool_calls": False, "seed": 1}
    answer = any_format.chat("Hello!", tools=[tool("f", strict=True)], **settings)
    validate(calls_of(answer)[0][1], PARAMETERS)


def test_a_custom_tools_grammar_binds_its_input(any_format):
    grammar = 'start: "say \\"" WORD "\\"" LF\nWORD: /[a-c]{3}/\n%import common.LF'
    custom = {"type": "custom", "name": "f"}
    form = {"type": "grammar", "syntax": "lark", "definition": grammar}
    body = {"input": "Hello!", "tools": [custom | {"format": form}], "tool_choice": custom}
    call = any_format.json("/v1/responses", body | {"thinking_budget": 3})["output"][-1]
    assert re.fullmatch('say "[a-c]{3}"\n', call["input"])


def test_text_that_spells_a_call_is_text(server):
    text = "<tool_call>f</tool_call>"
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": text}}}
    biases = {CALL: -100, CALL_END: -100}
    answer = server.chat("Hello!", tools=[tool("f")], response_format=wanted, logit_bias=biases)
    assert (answer["content"], calls_of(answer)) == (f'"{text}"', [])


def test_only_allowed_tools_are_called(server):
    nothing = {"type": "object", "properties": {}}
    tools = [tool("get_weather", nothing, strict=True), tool("other", nothing, strict=True)]
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "other"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    settings = WILD | {"logit_bias": {CALL: 100}, "parallel_tool_calls": False}
    answer = server.chat("Hello!", tools=tools, tool_choice=choice, **settings)
    assert calls_of(answer) == [("other", {})]


def test_only_a_strict_tool_is_refused_for_its_schema(server):
    parameters = {"type": "object", "properties": {"a": {"contains": {}}}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tool_choice": "required"}
    server.json("/v1/chat/completions", body | {"tools": [tool("f", parameters)], "max_tokens": 1})
    body["tools"] = [tool("f", parameters, strict=True)]
    error = server.json("/v1/chat/completions", body, status=400)["error"]
    assert "the schema of the tool f: contains cannot be enforced" in error["message"]


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"guided_choice": ["yes", "yes, sir", "王"]}, "yes|yes, sir|王"),
        ({"guided_regex": r"\n\d{3}-[A-Z]{2}"}, r"\n\d{3}-[A-Z]{2}"),
        ({"grammar": 'root ::= "(" item{2} ")"\nitem ::= [x-z]'}, r"\([x-z]{2}\)"),
        ({"guided_grammar": 'start: "a" | "b" /[0-9]/'}, r"a|b\d"),
    ],
)
def test_a_grammar_binds_the_answer(server, settings, pattern):
    answer = server.chat("Hello!", seed=2, **WILD, **settings)
    assert re.fullmatch(pattern, answer["content"]) and answer["finish_reason"] == "stop"
    assert re.fullmatch(pattern, server.complete("The king", max_tokens=30, **settings)["text"])


def test_min_tokens_holds_off_stop_tokens_and_strings(server):
    def length(**settings):
        return server.chat("Hello!", reasoning_effort="none", **settings)["completion_tokens"]

    assert length() < 40 < length(min_tokens=40, max_tokens=60)
    assert length(stop="l") < 5 < length(stop="l", min_tokens=5)
    assert length(guided_regex="(?!ab)ab?", min_tokens=40) == 2


def test_a_repetition_penalty_counts_its_window_of_prompt_and_output(server):
    prompt = server.tokens("The king said to the king and the queen of the")

    def tokens(**settings):
        scores = server.complete(prompt, max_tokens=30, logprobs=0, **settings)["logprobs"]
        return scores["tokens"]

    seen = {
        server.complete([token], max_tokens=1, logit_bias={token: 100})["text"] for token in prompt
    }
    everywhere, nearby = tokens(repetition_penalty=9), tokens(repeat_penalty=9, repeat_last_n=2)
    assert len(set(everywhere)) == len(everywhere) and not seen & set(everywhere)
    assert seen & set(nearby)
    assert all(token not in nearby[i + 1 : i + 3] for i, token in enumerate(nearby))
    assert tokens(repeat_penalty=9, repeat_last_n=0) == tokens() == tokens(repetition_penalty=1)
