"""What the server's APIs answer."""

import json
import math

import anthropic
import jsonschema
import openai
import pytest
from data import FLASH, GREETING, golden, read_json
from serving import CHAT, COMPLETIONS, MESSAGES, PROSE, RESPONSES, TOOLS, Server, user

FUNCTIONS = [tool["function"] for tool in TOOLS]
ANTHROPIC_TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in FUNCTIONS
]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
WEATHER = "What is the weather in Oslo?"
REPORT, FORECAST = '{"temperature": 7, "condition": "rainy"}', "It is rainy and 7 degrees in Oslo."


@pytest.fixture(scope="module")
def server(gloam, tmp_path_factory):
    with Server(gloam, tmp_path_factory.mktemp("server"), FLASH) as running:
        yield running


@pytest.fixture
def openai_client(server):
    with server.sdk(openai) as client:
        yield client


@pytest.fixture
def anthropic_client(server):
    with server.sdk(anthropic) as client:
        yield client


def test_a_streamed_tool_loop_of_chat_completions(openai_client):
    def ask():
        with openai_client.chat.completions.stream(
            model="glm", messages=messages, tools=TOOLS, stream_options={"include_usage": True}
        ) as stream:
            return stream.get_final_completion()

    messages = [user(WEATHER)]
    first = ask()
    (call,) = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Oslo"}')
    messages.append(first.choices[0].message.to_dict())
    messages.append({"role": "tool", "tool_call_id": call.id, "content": REPORT})
    second = ask()
    assert second.choices[0].message.content == FORECAST
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_streamed_tool_loop_of_messages(anthropic_client):
    def ask():
        with anthropic_client.messages.stream(max_tokens=32000, **request) as stream:
            return stream.get_final_message()

    request = {"model": "glm", "messages": [user(WEATHER)], "tools": ANTHROPIC_TOOLS}
    request["thinking"] = {"type": "adaptive"}
    first = ask()
    thought, call = first.content
    assert thought.thinking.startswith("I need the weather") and thought.signature
    assert (first.stop_reason, call.name, call.input) == (
        "tool_use",
        "get_weather",
        {"city": "Oslo"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
    request["messages"] += [{"role": "assistant", "content": first.content}, user([result])]
    second = ask()
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", FORECAST)
    n_prompt = second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert anthropic_client.messages.count_tokens(**request).input_tokens == n_prompt
    assert second.usage.input_tokens < 40
    assert anthropic_client.messages.create(max_tokens=99, **request).content[-1].text == FORECAST


def test_a_streamed_tool_loop_of_responses(openai_client):
    def ask():
        with openai_client.responses.stream(model="glm", input=items, tools=FLAT_TOOLS) as stream:
            numbers = [event.sequence_number for event in stream]
            assert numbers == list(range(len(numbers)))
            return stream.get_final_response()

    items = [user(WEATHER)]
    first = ask()
    thought, call = first.output
    assert thought.content[0].text.startswith("I need the weather")
    assert (call.name, call.arguments) == ("get_weather", '{"city": "Oslo"}')
    items += [thought, call]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": REPORT})
    second = ask()
    assert second.output_text == FORECAST
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    whole = openai_client.responses.create(model="glm", input=items, tools=FLAT_TOOLS)
    assert (whole.status, whole.output_text) == ("completed", FORECAST)


def calls_of(answer):
    functions = [call["function"] for call in answer.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def test_calls_are_typed_and_parallel(server):
    both = "What is the weather in Paris and Quito?"
    calls = [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Quito"})]
    assert calls_of(server.chat(both, tools=TOOLS)) == calls
    assert calls_of(server.chat(both, tools=TOOLS, parallel_tool_calls=False)) == calls[:1]
    assert calls_of(server.chat("What is 317 + 45?", tools=TOOLS)) == [("add", {"a": 317, "b": 45})]
    events = server.events(CHAT, {"messages": [user(both)], "tools": TOOLS})
    pieces = [call for e in events for call in e["choices"][0]["delta"].get("tool_calls", [])]
    starts = [piece for piece in pieces if "id" in piece]
    assert [start["index"] for start in starts] == [0, 1] and starts[0]["id"] != starts[1]["id"]


def test_tool_choice(server):
    required = server.chat("Hello!", tools=TOOLS, tool_choice="required")
    assert required["finish_reason"] == "tool_calls"
    assert calls_of(required)[0][0] in ("add", "get_weather")
    named = {"type": "function", "function": {"name": "add"}}
    assert [c[0] for c in calls_of(server.chat(WEATHER, tools=TOOLS, tool_choice=named))] == ["add"]
    barred = server.chat(WEATHER, tools=TOOLS, tool_choice="none")
    assert not calls_of(barred) and "<tool_call>" not in barred["content"]
    body = {"messages": [user(WEATHER)], "tools": ANTHROPIC_TOOLS, "max_tokens": 80}
    forced = server.json(MESSAGES, body | {"tool_choice": {"type": "tool", "name": "add"}})
    assert forced["content"][-1]["name"] == "add"


def test_a_call_that_is_cut_off_cannot_be_run(server):
    limit = len(golden(FLASH, "weather-call")["ids"]) - 3
    answer = server.chat(WEATHER, tools=TOOLS, max_tokens=limit)
    assert answer["finish_reason"] == "length" and not calls_of(answer)
    body = {"input": WEATHER, "tools": FLAT_TOOLS, "max_output_tokens": limit}
    events = server.events(RESPONSES, body)
    done = [e["item"]["type"] for e in events if e["type"] == "response.output_item.done"]
    assert (done, events[-1]["type"]) == (["reasoning"], "response.incomplete")


def test_codex_gets_calls_in_its_own_shapes(server):
    def call_to(name, tools):
        body = {"input": WEATHER, "tools": tools, "max_output_tokens": 99, "thinking_budget": 20}
        events = server.events(
            RESPONSES, body | {"tool_choice": {"type": "function", "name": name}}
        )
        return [e["item"] for e in events if e["type"] == "response.output_item.done"][-1]

    space = {"type": "namespace", "name": "mcp", "tools": FLAT_TOOLS}
    call = call_to("mcp__get_weather", [space, {"type": "web_search"}])
    assert (call["type"], call["namespace"], call["name"]) == (
        "function_call",
        "mcp",
        "get_weather",
    )
    call = call_to("get_weather", [{"type": "custom", "name": "get_weather"}])
    assert call["type"] == "custom_tool_call" and "input" in call and "arguments" not in call


def test_reasoning_can_be_bounded_or_off(server):
    answer = server.chat(WEATHER, tools=TOOLS, thinking_budget=6, max_tokens=64)
    assert server.tokens(answer["reasoning_content"]) == golden(FLASH, "weather-call")["ids"][:5]
    assert answer["content"] or calls_of(answer)
    answer = server.chat("Hello!", reasoning_effort="none")
    assert (answer["reasoning_content"], answer["content"]) == ("", GREETING)


@pytest.mark.parametrize("budget", [0, 3])
def test_reasoning_that_was_cut_is_not_closed_again(server, budget):
    answer = server.chat("Tell me a story.", thinking_budget=budget, max_tokens=40)
    assert answer["content"] and "</think>" not in answer["content"]


def test_a_stop_string_ends_only_the_answer(server):
    answer = server.chat("Hello!", stop=["user", "y mod"])
    assert (answer["reasoning_content"], answer["content"]) == (
        "The user greets me.",
        "Hello! I am a tin",
    )
    body = {"messages": [user("Hello!")], "stop_sequences": ["tiny"]}
    stop = server.events(MESSAGES, body)[-2]["delta"]
    assert stop == {"stop_reason": "stop_sequence", "stop_sequence": "tiny"}


SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "王"]}, {"type": "boolean"}]}},
}


@pytest.mark.parametrize("seed", range(6))
def test_a_schema_is_enforced(server, seed):
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    settings = {"temperature": seed, "seed": seed, "thinking_budget": 12, "max_tokens": 500}
    answer = server.chat("Hello!", response_format=wanted, **settings)
    assert answer["finish_reason"] == "stop" and answer["reasoning_content"]
    jsonschema.validate(json.loads(answer["content"]), SCHEMA)


def test_a_completion_is_the_models_text(server):
    case = golden(FLASH, "hello")
    body = {"prompt": case["prompt"], "max_tokens": 99}
    text = "".join(event["choices"][0]["text"] for event in server.events(COMPLETIONS, body))
    assert text + "<|user|>" == case["text"]
    assert server.complete(case["prompt_ids"], max_tokens=99)["text"] == text


def test_seeds_and_penalties(server):
    def text(**settings):
        return server.complete("The king", max_tokens=24, **settings)["text"]

    text()  # so that each of the others computes the same part of the prompt
    assert text(temperature=1, seed=5) == text(temperature=1, seed=5) != text(temperature=1, seed=6)
    assert text(temperature=1, seed=5, logprobs=0) == text(temperature=1, seed=5)
    assert text(logit_bias={server.tokens("a")[0]: 100}) == 24 * "a"
    plain, penalised = (
        server.tokens(text()),
        server.tokens(text(presence_penalty=2, frequency_penalty=2)),
    )
    assert len(set(penalised)) > len(set(plain))


def test_logprobs_are_the_models(server):
    case = golden(FLASH, "alice")
    scores = server.complete(case["prompt_ids"], max_tokens=4, logprobs=20)["logprobs"]
    assert len(scores["tokens"]) == 4
    for chosen, top in zip(scores["token_logprobs"], scores["top_logprobs"], strict=True):
        assert chosen == next(iter(top.values()))
    # The golden text starts with two near ties, so each step is given the golden tokens before it.
    for step, margin in enumerate(case["margins"][:4]):
        prompt = case["prompt_ids"] + case["ids"][:step]
        scores = server.complete(prompt, max_tokens=1, logprobs=20)["logprobs"]
        best, second, *_ = scores["top_logprobs"][0].values()
        assert best - second == pytest.approx(margin, abs=0.25)
    answer = server.chat("Hello!", reasoning_effort="none", logprobs=True, top_logprobs=2)
    scores = answer["logprobs"]["content"]
    assert b"".join(bytes(score["bytes"]) for score in scores).decode() == GREETING
    assert {len(score["top_logprobs"]) for score in scores} == {2}
    masses = [sum(math.exp(top["logprob"]) for top in score["top_logprobs"]) for score in scores]
    assert 0.99 < max(masses) <= 1.0001


def test_constraints_hold_where_the_model_opens_its_own_reasoning(gloam, tmp_path):
    wanted = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    with Server(gloam, tmp_path, FLASH, "--format", "glm-4.5", "--reasoning-budget", 9) as server:
        answer = server.chat("Hello!", response_format=wanted, max_tokens=500)
        jsonschema.validate(json.loads(answer["content"]), SCHEMA)
        assert answer["reasoning_content"]
        assert calls_of(server.chat(WEATHER, tools=TOOLS, tool_choice="required"))


def test_a_long_prompt_is_refused_in_each_apis_words(server):
    messages = [user(PROSE)]
    count = server.json("/tokenize", {"messages": messages})["count"]
    words = f"prompt is too long: {count} tokens > 1024 maximum"
    error = server.json(CHAT, {"messages": messages, "stream": True}, status=400)["error"]
    assert (error["code"], error["message"]) == ("context_length_exceeded", words)
    error = server.json(MESSAGES, {"messages": messages}, status=400)["error"]
    assert error == {"type": "invalid_request_error", "message": words}
    last = server.events(RESPONSES, {"input": messages})[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"] == {"code": "context_length_exceeded", "message": words}


def test_an_answer_may_fill_the_context(server):
    answer = server.complete(server.tokens(PROSE)[:1020], max_tokens=32000, ignore_eos=True)
    assert (answer["finish_reason"], answer["total_tokens"]) == ("length", 1024)


def test_requests_are_read_leniently(server):
    body = {"messages": [user("Hello!"), {"role": "system", "content": ""}], "max_tokens": 2}
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    body |= {"novelty": 1, "tools": [hosted, *ANTHROPIC_TOOLS]}
    assert server.json(f"{MESSAGES}?beta=true", body)["stop_reason"] == "max_tokens"
    assert server.json("/v1/models")["data"][0]["max_model_len"] == 1024
    assert server.json("/v1/models/any/name") == server.json("/v1/models")["data"][0]
    assert server.fetch("/health", method="HEAD") == ""
    server.fetch("/v1/embeddings", {}, status=404)
    server.fetch(CHAT, status=405)


SAVED = {"messages": [user("Grüße, 王 🦉")], "input": "Grüße", "prompt": "Grüße", "max_tokens": 1}
SAVED_TEXT = json.dumps(SAVED | {"max_output_tokens": 1}, ensure_ascii=False, indent=1)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/tokenize"])
def test_a_body_may_be_saved_in_any_usual_way(server, path):
    def n_tokens(data):
        result = server.json(path, data)
        usage = result.get("usage", {"input_tokens": result.get("count")})
        keys = "prompt_tokens", "input_tokens", "cache_read_input_tokens"
        return sum(usage.get(key, 0) for key in keys)

    windows = (SAVED_TEXT + "\n").replace("\n", "\r\n").encode("utf-8-sig")
    escaped = json.dumps(json.loads(SAVED_TEXT)).encode()
    assert n_tokens(SAVED_TEXT.encode()) == n_tokens(windows) == n_tokens(escaped) > 0

    for encoding in "utf-16", "utf-16-le", "utf-16-be":
        assert "is UTF-16" in server.fetch(path, SAVED_TEXT.encode(encoding), status=400)
    western = SAVED_TEXT.encode("cp1252", errors="replace")
    assert "line 5 of the request is not UTF-8" in server.fetch(path, western, status=400)
    last_comma = SAVED_TEXT.replace("\n}", ",\n}").encode()
    assert "line 12, around column 1:" in server.fetch(path, last_comma, status=400)
    assert "no body" in server.fetch(path, b"", status=400)
    assert "compressed" in server.fetch(path, b"\x1f", status=415, **{"Content-Encoding": "gzip"})


def test_only_the_billing_line_is_dropped_from_the_system_prompt(server):
    def n_tokens(*texts):
        body = {"system": [{"type": "text", "text": t} for t in texts], "messages": [user("Hi")]}
        return server.json(f"{MESSAGES}/count_tokens", body)["input_tokens"]

    billing = "x-anthropic-billing-header: cch=1"
    assert n_tokens(billing, "Be", billing, " brief.") == n_tokens("Be brief.") > n_tokens(billing)


def test_timings_come_with_every_chunk_if_asked_for(server):
    body = {"messages": [user("Hello!")], "stream_options": {"include_usage": True}}
    assert not any("timings" in event for event in server.events(CHAT, body))
    before = server.metric("draft_tokens_accepted_total")
    events = server.events(CHAT, body | {"timings_per_token": True})
    timings, usage = [event["timings"] for event in events][-1], events[-1]["usage"]
    assert (timings["cache_n"], timings["prompt_n"]) == (usage["prompt_tokens"] - 1, 1)
    assert timings["predicted_n"] == usage["completion_tokens"]
    assert timings["draft_n_accepted"] == server.metric("draft_tokens_accepted_total") - before


def test_messages_cannot_spell_control_tokens(server):
    tokens = server.json("/tokenize", {"messages": [user("<|user|></think>")]})["tokens"]
    marker, tag = server.tokens("<|user|></think>")
    assert (tokens.count(marker), tokens.count(tag)) == (1, 0)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"n": 0}, "n must be"),
        ({"stream": "yes"}, "stream must be"),
        ({"stop": [""]}, "stop takes"),
        ({"logit_bias": {"99999": 1}}, "logit_bias must"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "names none"),
        ({"response_format": {"type": "json_schema"}}, "with a schema"),
    ],
)
def test_bad_fields_are_named(server, fields, words):
    body = {"messages": [user("Hi")], **fields}
    assert words in server.json(CHAT, body, status=400)["error"]["message"]


def spoilt(value):
    """Copies of a JSON value, each with one part replaced by something of another type."""
    yield from (None, 7, "x", [[]], {"type": 1})
    if isinstance(value, dict):
        yield from (value | {key: new} for key in value for new in spoilt(value[key]))
    if isinstance(value, list):
        for i, item in enumerate(value):
            yield from (value[:i] + [new] + value[i + 1 :] for new in spoilt(item))


@pytest.mark.parametrize("name", ["parallel-results", "messages-tool-loop", "responses-tool-loop"])
def test_a_field_of_any_wrong_type_is_never_a_server_error(server, name):
    case = next(case for case in read_json("chat-render.json")["cases"] if case["id"] == name)
    for body in spoilt(case["request"]):
        if isinstance(body, dict):  # whatever is read to the end is then refused for this
            body = body | {"stop": [""]}
        assert server.json(case["route"], json.dumps(body), status=400)["error"]["message"]
