"""Nothing in a request is dropped in silence, every reply validates, and an agent's cache holds."""

import base64
import contextlib
import json
import re

import anthropic
import openai
import pytest
from data import FLASH, GREETING, ROOT
from serving import CHAT, COMPLETIONS, MESSAGES, PROSE, RESPONSES, TOOLS, Server, user

FUNCTIONS = [tool["function"] for tool in TOOLS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
ANTHROPIC_TOOLS = [{**f, "input_schema": f["parameters"]} for f in FUNCTIONS]
SUM, WEATHER = "What is 317 + 45?", "What is the weather in Oslo?"
THINKS = {"thinking": {"type": "adaptive"}}
APIS = {"chat": CHAT, "messages": MESSAGES, "responses": RESPONSES}
GLM_FORMATS = ["glm-4.5", "glm-4.7", "glm-5.1", "glm-5.2", "glm-5.3"]


@pytest.fixture(scope="module")
def server(gloam, tmp_path_factory):
    flags = "--alias", "toy", "--allow-origin", "https://app.example"
    with Server(gloam, tmp_path_factory.mktemp("server"), FLASH, *flags) as running:
        yield running


def body_of(path, messages="Hello!", **fields):
    if path == COMPLETIONS:
        return {"prompt": messages, **fields}
    messages = [user(messages)] if isinstance(messages, str) else messages
    return {"input" if path == RESPONSES else "messages": messages, **fields}


def text_of(server, path, **fields):
    """The answer to a greeting, without its reasoning."""
    result = server.json(path, body_of(path, **{"max_tokens": 60, **fields}))
    if path == RESPONSES:
        return result["output"][-1]["content"][0]["text"]
    if path == MESSAGES:
        return result["content"][-1]["text"]
    choice = result["choices"][0]
    return choice["message"]["content"] if path == CHAT else choice["text"]


def refusal(server, path, body):
    return server.json(path, body, status=400)["error"]["message"]


def left_out(server, path, body):
    with contextlib.closing(server.send(path, body | {"max_tokens": 1})) as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response.getheader("X-Gloam-Left-Out")


def render(gloam, api, messages, form="glm-4.7", **fields):
    body = json.dumps(body_of(APIS[api], messages, **fields)).encode()
    return gloam("template", "render", "--format", form, "--api", api, stdin=body).stdout


def result_in(api, content):
    """A call, and a result with that content."""
    if api == "responses":
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "1", "output": content}]
    if api == "messages":
        call = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        return [{"role": "assistant", "content": [call]}, user([result])]
    calls = [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]
    return [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": content}]


def encoded(data):
    return base64.b64encode(data).decode()


NOTE = "Grüße\nfrom Oslo"
SAVED_NOTE = encoded(NOTE.replace("\n", "\r\n").encode("utf-8-sig"))
PASSAGES = [{"type": "text", "text": line} for line in NOTE.split("\n")]
READABLE = [
    {"type": "document", "title": "T", "source": {"type": "text", "data": NOTE}},
    {"type": "document", "title": "T", "source": {"type": "content", "content": PASSAGES}},
    {"type": "search_result", "title": "T", "source": "here", "content": PASSAGES},
    {"type": "input_file", "filename": "T", "file_data": f"data:text/plain;base64,{SAVED_NOTE}"},
    {"type": "input_file", "filename": "T", "file_data": "data:,Gr%C3%BC%C3%9Fe%0Afrom Oslo"},
    {"type": "file", "file": {"filename": "T", "file_data": encoded(NOTE.encode()).rstrip("=")}},
]
UNREADABLE = [
    ("PDF", {"type": "document", "source": {"type": "base64", "data": encoded(b"%PDF-1.4")}}),
    ("URL", {"type": "document", "source": {"type": "url", "url": "https://a.example/b.pdf"}}),
    ("an id", {"type": "input_file", "file_id": "file-1"}),
    ("UTF-8", {"type": "file", "file": {"file_data": encoded(b"PK\3\4\0\xff")}}),
    ("hologram", {"type": "hologram", "text": "Hi"}),
]


@pytest.mark.parametrize("api", APIS)
def test_the_text_of_documents_reaches_the_prompt(gloam, api):
    for messages in [user(READABLE)], result_in(api, READABLE):
        prompt = render(gloam, api, messages)
        assert prompt.count(f"\n{NOTE}\n</document>") == prompt.count(": T\n") == len(READABLE)


@pytest.mark.parametrize("api", APIS)
def test_other_content_is_refused_except_in_a_result(gloam, server, api):
    for cause, part in UNREADABLE:
        message = refusal(server, APIS[api], body_of(APIS[api], [user(["Read this.", part])]))
        assert cause in message and part["type"] in message and "[0]: content[1]" in message
    prompt = render(gloam, api, result_in(api, [part for _, part in UNREADABLE]))
    reasons = re.findall("<reminder>Part of this result was left out: (.*?)</reminder>", prompt)
    assert all(cause in reason for (cause, _), reason in zip(UNREADABLE, reasons, strict=True))


@pytest.mark.parametrize("api", APIS)
def test_a_result_may_be_plain_json(gloam, api):
    for content in {"degrees": 7}, [{"degrees": 7}]:
        assert '>{"degrees": 7}</' in render(gloam, api, result_in(api, content))


def test_a_failure_without_words_is_told(gloam):
    turns = result_in("messages", "")
    assert "failed" not in render(gloam, "messages", turns)
    turns[1]["content"][0]["is_error"] = True
    assert "This call failed" in render(gloam, "messages", turns)


def test_reasoning_is_read_under_each_name(gloam):
    details = [{"type": "reasoning.text", "text": "Hm."}]
    for member in {"thinking": "Hm."}, {"reasoning_details": details}:
        turns = [user("Hi"), {"role": "assistant", "content": "So", **member}]
        assert "<think>Hm.</think>So" in render(gloam, "chat", turns)


def test_an_answer_that_mentions_a_tag_stays_whole(gloam):
    def prompt(answer):
        turns = [user("Hi"), {"role": "assistant", "content": answer}, user("And?")]
        return render(gloam, "responses", turns, clear_thinking=True)

    answer = "Write </think> once, not </think> twice."
    assert answer in prompt(answer)
    assert prompt(f"<think>Hm.</think>{answer}") == prompt(answer)


def test_a_system_message_lasts_as_long_as_it_says(gloam):
    note = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    later = [{"role": "assistant", "content": "So"}, user("And?")]
    assert "Be brief." in render(gloam, "messages", [user("Hi"), note])
    without = render(gloam, "messages", [user("Hi"), *later])
    assert render(gloam, "messages", [user("Hi"), note, *later]) == without


def test_text_after_the_billing_line_is_kept(gloam):
    joined = "x-anthropic-billing-header: cch=1\nBe brief."
    wanted = render(gloam, "messages", "Hi", system="Be brief.")
    for system in joined, [{"type": "text", "text": joined}]:
        assert render(gloam, "messages", "Hi", system=system) == wanted


def test_a_custom_tool_loses_no_input(server):
    # The function of the same name leads the model to write "city" in place of "input".
    tools = [*FLAT_TOOLS, {"type": "custom", "name": "get_weather"}]
    body = body_of(RESPONSES, WEATHER, tools=tools, max_output_tokens=99)
    calls = [item for item in server.json(RESPONSES, body)["output"] if "input" in item]
    assert calls and all(call["input"] for call in calls)


def test_a_garbled_call_is_text_in_a_stream_too(server):
    fields = {
        "model": "glm",
        "extra_body": {"logit_bias": {server.tokens("</arg_value>")[0]: -100}},
    }
    with server.sdk(anthropic) as client:
        request = body_of(MESSAGES, WEATHER, tools=ANTHROPIC_TOOLS, max_tokens=80, **THINKS)
        with client.messages.stream(**request, **fields) as stream:
            _, text = stream.get_final_message().content
        assert text.text.startswith("<tool_call>get_weather")
    with server.sdk(openai) as client:
        with client.responses.stream(input=WEATHER, tools=FLAT_TOOLS, **fields) as stream:
            assert stream.get_final_response().output_text == text.text
        # A long call has been begun by the time that it proves garbled.
        fields["extra_body"]["min_tokens"] = 320
        fields["extra_body"]["logit_bias"][server.tokens("<|user|>")[0]] = 100
        with client.responses.stream(input=WEATHER, tools=FLAT_TOOLS, **fields) as stream:
            done = [event.item for event in stream if event.type == "response.output_item.done"]
            assert [item.status for item in done if item.type == "function_call"] == ["incomplete"]
            assert "function_call" not in [item.type for item in stream.get_final_response().output]
        # The other APIs cannot take a call back, so their streams fail.
        with pytest.raises(openai.APIError, match="garbled a tool call"):
            list(
                client.chat.completions.create(
                    **body_of(CHAT, WEATHER, tools=TOOLS, max_tokens=600), stream=True, **fields
                )
            )
    with server.sdk(anthropic) as client, pytest.raises(anthropic.APIError, match="garbled a tool"):
        list(client.messages.create(**request | {"max_tokens": 600}, stream=True, **fields))


def test_choices_share_the_work_of_compiling_a_grammar(server):
    body = body_of(CHAT, guided_choice=[200_000 * "a"], max_tokens=1)
    assert "for 128 choices" in refusal(server, CHAT, body | {"n": 128})
    assert len(server.json(CHAT, body | {"n": 2})["choices"]) == 2
    # Nor is a schema written out for each, unless the model is to see it.
    body = body_of(CHAT, json_schema={"default": 100_000 * [1 / 3]}, max_tokens=1, n=128)
    assert server.json(CHAT, body)["usage"]["prompt_tokens"] < 20


def refused_fields():
    """From the doc, which a unit test keeps equal to the tables: paths, a name, neutral values."""
    shared = {"Every API": [*APIS.values(), COMPLETIONS], "Every API with messages": APIS.values()}
    shared["Any API that does not honour them"] = []
    sections = (ROOT / "docs/reference/fields.md").read_text().split("\n## ")[1:]
    for title, table in (section.split("\n", 1) for section in sections):
        for cell in re.findall(r"\| Refused fields \| (.*) \|", table):
            for names, _, neutral in (row.partition(" unless ") for row in cell.split("<br>")):
                values = json.loads(f"[null, {neutral.strip('`') or 'null'}]")
                for name in re.findall("`(.*?)`", names):
                    yield shared.get(title, [title.strip("`")]), name, values


def test_a_refused_field_is_named_and_its_neutral_values_pass(server):
    def field(name, value):
        parent, _, member = name.partition(".")
        return {parent: {member: value} if member else value}

    cases = [(path, name, values) for paths, name, values in refused_fields() for path in paths]
    assert len(cases) > 100
    for path, name, values in cases:
        assert refusal(server, path, body_of(path, **field(name, 7))).startswith(f"{name} ")
        for value in values:  # the stop string is refused only after the fields have passed
            assert "stop takes" in refusal(
                server, path, body_of(path, stop=[""], **field(name, value))
            )


def test_a_field_of_another_api_is_refused(server):
    for path, name, value, neutral in [
        (CHAT, "system", "Be brief.", ""),
        (CHAT, "text", {"format": {"type": "json_object"}}, {}),
        (CHAT, "previous_response_id", "resp_1", None),
        (COMPLETIONS, "suffix", "end", ""),
        (COMPLETIONS, "tools", TOOLS, []),
        (MESSAGES, "functions", FUNCTIONS, []),
        (MESSAGES, "instructions", "Be brief.", ""),
        (MESSAGES, "mcp_servers", [{}], []),
        (MESSAGES, "n", 2, 1),
        (RESPONSES, "logprobs", True, False),
        (RESPONSES, "output_config", {"effort": "low"}, {}),
    ]:
        assert refusal(server, path, body_of(path, **{name: value})).startswith(name)
        assert left_out(server, path, body_of(path, **{name: neutral})) is None


@pytest.mark.parametrize("path", APIS.values())
def test_a_member_of_a_message_with_content_is_refused(server, path):
    for name in "tools", "images":
        assert name in refusal(server, path, body_of(path, [user("Hi") | {name: ["x"]}]))


def test_fields_in_conflict_or_out_of_place_are_named(server):
    assert left_out(server, CHAT, body_of(CHAT, stop=["a"], stop_sequences=["a"])) is None
    assert left_out(server, CHAT, body_of(CHAT, stop="a", stop_sequences=["b"])) == "stop_sequences"
    for fields in [
        {"repeat_penalty": 2, "repetition_penalty": 3},
        {"response_format": {"type": "json_object", "json_schema": {"type": "integer"}}},
        {"tools": [{"google_search": {}}]},
    ]:
        assert all(name in refusal(server, CHAT, body_of(CHAT, **fields)) for name in fields)


def test_other_servers_names_for_sampling_take_effect(server):
    assert text_of(server, CHAT, temperature=50, do_sample=False) == GREETING
    for name in "num_predict", "max_new_tokens":
        assert server.json(CHAT, body_of(CHAT, **{name: 3}))["usage"]["completion_tokens"] == 3
    assert server.chat("Hello!", reasoning_budget_tokens=0)["reasoning_content"] == ""


@pytest.mark.parametrize("path", [*APIS.values(), COMPLETIONS])
def test_an_unknown_field_is_reported(server, path):
    assert left_out(server, path, body_of(path, user="me", metadata={"a": 1}, unset=None)) is None
    odd = {"novelty": 1, "a\r\nb: c": 1, "structured_outputs": {"new": 1}}
    names = "novelty a??b:?c structured_outputs.new"
    assert left_out(server, path, body_of(path, **odd)) == names
    assert len(left_out(server, path, body_of(path, **{f"f{i}": 1 for i in range(9999)}))) < 400
    assert f"{path}: left out: {names}\n" in server.log()


@pytest.mark.parametrize("path", APIS.values())
def test_an_unknown_member_of_a_message_is_reported(server, path):
    message = user("Hi") | {"name": "Ann", "annotations": []}
    assert left_out(server, path, body_of(path, [message])) == "message.name"


@pytest.mark.parametrize("path", [*APIS.values(), COMPLETIONS])
def test_each_spelling_of_a_constraint_binds_the_answer(server, path):
    schema = {"const": {"a": 1}}
    for fields in [
        {"json_schema": schema},
        {"guided_json": json.dumps(schema)},
        {"structured_outputs": {"json": schema}},
        {"response_format": {"type": "json_object", "schema": schema}},
    ]:
        assert json.loads(text_of(server, path, **fields)) == {"a": 1}
    for fields in [
        {"guided_choice": ["owl"]},
        {"structured_outputs": {"choice": ["owl"]}},
        {"guided_regex": "ow[l]"},
        {"grammar": 'root ::= "owl"'},
        {"guided_grammar": 'start: "owl"'},
        {"ebnf": 'root ::= "owl"'},
    ]:
        assert text_of(server, path, **fields) == "owl"
    both = body_of(path, guided_choice=["a"], json_schema=schema)
    assert "json_schema and guided_choice" in refusal(server, path, both)


def test_penalties_and_min_tokens_take_effect(server):
    def text(**fields):
        return server.complete("The king", max_tokens=24, **fields)["text"]

    assert text(repeat_penalty=1, repetition_penalty=1.0) == text() != text(repeat_penalty=9)
    assert text(repeat_penalty=9) == text(repetition_penalty=9)
    assert text(repeat_penalty=9, repeat_last_n=0) == text()
    assert server.chat("Hello!")["completion_tokens"] < 50
    assert server.chat("Hello!", min_tokens=50)["completion_tokens"] >= 50


def test_what_only_words_can_convey_is_shown(gloam):
    schema = {"type": "string", "format": "date"}
    text = {"format": {"type": "json_schema", "schema": schema}, "verbosity": "low"}
    grammar = {"type": "grammar", "syntax": "regex", "definition": "ab+"}
    custom = {"type": "custom", "name": "f", "format": grammar}
    space = {"type": "namespace", "name": "n", "description": "My tools.", "tools": [custom]}
    prompt = render(gloam, "responses", "Hi", text=text, tools=[space])
    assert all(words in prompt for words in [json.dumps(schema), "short", "ab+", "My tools."])


@pytest.mark.parametrize("path", APIS.values())
def test_a_hosted_tool_is_refused_alone_and_reported_beside_others(server, path):
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    own = {CHAT: TOOLS, MESSAGES: ANTHROPIC_TOOLS, RESPONSES: FLAT_TOOLS}[path]
    assert hosted["type"] in refusal(server, path, body_of(path, tools=[hosted]))
    assert left_out(server, path, body_of(path, tools=[hosted, *own])) == hosted["type"]
    chosen = body_of(path, tools=[hosted, *own], tool_choice={"type": "tool", "name": "web_search"})
    assert "web_search" in refusal(server, path, chosen)
    assert "bash_1" in refusal(server, path, body_of(path, tools=[*own, {"type": "bash_1"}]))


def test_every_item_of_codex_is_understood(gloam, server):
    late = {"type": "function", "name": "late", "defer_loading": True}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": FLAT_TOOLS},
        {"type": "compaction", "encrypted_content": "We met."},
        {"type": "context_compaction", "encrypted_content": "gAAAAsecret"},
        {"type": "agent_message", "author": "a", "recipient": "b", "content": PASSAGES[:1]},
        {"type": "local_shell_call", "call_id": "1", "action": {"command": ["ls"]}},
        {"type": "function_call_output", "call_id": "1", "output": "a.c"},
        {"type": "web_search_call", "action": {"query": "owls"}},
        {"type": "image_generation_call", "revised_prompt": "a cat", "result": "AAAA"},
        {"type": "tool_search_call", "call_id": "2", "arguments": {"query": "later"}},
        {"type": "tool_search_output", "call_id": "2", "tools": [late]},
        {"type": "additional_tools", "role": "developer", "tools": [late | {"name": "last"}]},
        {"type": "configuration_update", "reasoning": {"effort": "none"}},
    ]
    prompt = render(gloam, "responses", items)
    wanted = [
        '"get_weather"',
        "For each function",
        "We met.",
        "encrypted it",
        "Grüße",
        '["ls"]',
        "a.c",
    ]
    wanted += ["owls", "a cat", "later", '"late"', '"last"']
    assert [prompt.index(words) for words in wanted] == sorted(prompt.index(w) for w in wanted)
    assert prompt.endswith("<|assistant|></think>") and "secret" not in prompt
    for kind in "mcp_call", "item_reference":
        assert kind in refusal(server, RESPONSES, {"input": [user("Hi"), {"type": kind}]})


def test_codex_gets_a_tool_search_and_a_compaction_in_its_own_shapes(server):
    search = {**FUNCTIONS[0], "type": "tool_search", "execution": "client"}
    with server.sdk(openai) as client:
        call = client.responses.create(
            model="glm", input=WEATHER, tools=[search], tool_choice={"type": "tool_search"}
        ).output[-1]
        assert (call.type, call.execution) == ("tool_search_call", "client")
        items = [user("Hello!"), {"type": "compaction_trigger"}]
        events = client.responses.create(
            model="glm", input=items, reasoning={"effort": "none"}, max_output_tokens=9, stream=True
        )
        (summary,) = list(events)[-1].response.output
        assert summary.type == "compaction" and summary.encrypted_content


def test_the_older_functions_and_allowed_tools(server):
    with server.sdk(openai) as client:
        request = {"model": "glm", "messages": [user(SUM)], "functions": FUNCTIONS}
        choice = client.chat.completions.create(**request).choices[0]
        call = choice.message.function_call
        assert (choice.finish_reason, call.arguments) == ("function_call", '{"a": 317, "b": 45}')
        chunks = client.chat.completions.create(stream=True, **request)
        pieces = [chunk.choices[0].delta.function_call for chunk in chunks]
        assert "".join(piece.arguments for piece in pieces if piece) == call.arguments
        request["messages"] += [
            choice.message,
            {"role": "function", "name": "add", "content": "362"},
        ]
        assert "362" in client.chat.completions.create(**request).choices[0].message.content

    only = {"mode": "required", "tools": [{"type": "function", "function": {"name": "add"}}]}
    chosen = {"type": "allowed_tools", "allowed_tools": only}
    answer = server.chat(WEATHER, tools=TOOLS, tool_choice=chosen, max_tokens=200)
    assert answer["tool_calls"][0]["function"]["name"] == "add"
    chosen = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "name": "add"}],
    }
    body = body_of(RESPONSES, WEATHER, tools=FLAT_TOOLS, tool_choice=chosen, max_output_tokens=80)
    assert "get_weather" not in [
        item.get("name") for item in server.json(RESPONSES, body)["output"]
    ]


def test_reasoning_is_off_when_asked_and_on_messages_unless_asked(gloam, server, tmp_path):
    def kinds(path, server=server, **fields):
        result = server.json(path, body_of(path, max_tokens=5, **fields))
        return [block["type"] for block in result.get("content") or result["output"]]

    assert kinds(MESSAGES) == kinds(MESSAGES, output_config={"effort": "high"}) == ["text"]
    assert kinds(MESSAGES, **THINKS) == ["thinking"]
    for fields in {"reasoning": {"effort": "none"}}, {"enable_thinking": False}:
        assert server.chat("Hello!", **fields)["reasoning_content"] == ""
        assert kinds(RESPONSES, **fields) == ["message"]
    with Server(gloam, tmp_path, FLASH, "--reasoning", "off") as quiet:
        assert kinds(RESPONSES, quiet) == ["message"]
        assert kinds(RESPONSES, quiet, reasoning={"effort": "low"}) == ["reasoning"]
        assert kinds(MESSAGES, quiet, **THINKS) == ["thinking"]
    assert render(gloam, "messages", "Hi", "glm-5.3").endswith("<|assistant|><think></think>")


def test_half_an_emoji_is_replaced(gloam):
    halves = "\ud83d \ude00 \ud83d\ud83d\ude00 \\ud83d"
    assert "<|user|>\ufffd \ufffd \ufffd😀 \\ud83d<|" in render(gloam, "chat", halves)


def test_no_tokens_warm_the_cache(server):
    with server.sdk(anthropic) as client:
        request = {"model": "glm", "messages": [user(PROSE[:400])]}
        warming = client.messages.create(max_tokens=0, **request)
        assert (warming.content, warming.stop_reason) == ([], "max_tokens")
        assert client.messages.create(max_tokens=1, **request).usage.input_tokens == 1
        assert list(client.messages.create(max_tokens=0, stream=True, **request))


def test_the_remaining_routes_validate(server):
    with server.sdk(anthropic) as client:
        assert [model.id for model in client.models.list()] == ["toy"]
        assert client.beta.models.retrieve("any").max_input_tokens == 1024
        request = {"model": "glm", "messages": [user("Hello!")], "max_tokens": 60}
        assert client.beta.messages.create(**request).content[0].text == GREETING
    with server.sdk(openai) as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve("a").id]
        count = client.responses.input_tokens.count(model="glm", input="Hello!").input_tokens
        request = {"model": "glm", "messages": [user("Hello!")], "logprobs": True}
        assert client.chat.completions.create(**request).usage.prompt_tokens == count
        assert list(client.chat.completions.create(stream=True, top_logprobs=2, **request))
        assert client.completions.create(model="glm", prompt="The", logprobs=2).choices[0].text


def test_responses_have_the_logprobs_of_their_text(server):
    with server.sdk(openai) as client:
        events = list(
            client.responses.create(model="glm", input="Hello!", top_logprobs=2, stream=True)
        )
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    whole = events[-1].response.output[-1].content[0].logprobs
    for scores in whole, [score for delta in deltas for score in delta.logprobs]:
        assert "".join(score.token for score in scores) == GREETING
        assert {len(score.top_logprobs) for score in scores} == {2}


def test_no_block_of_a_stream_ends_without_data(server):
    stream = server.fetch(COMPLETIONS, {"prompt": "The", "stream": True})
    assert stream.startswith(": keep-alive\n")
    assert all("data: " in block for block in stream.split("\n\n")[:-1])


def test_a_full_context_is_not_max_tokens(server):
    def stop_reason(max_tokens):
        body = body_of(MESSAGES, "a" + 1000 * " a", max_tokens=max_tokens, ignore_eos=True)
        return server.json(MESSAGES, body)["stop_reason"]

    assert (stop_reason(500), stop_reason(2)) == ("model_context_window_exceeded", "max_tokens")


@pytest.mark.parametrize("form", GLM_FORMATS)
def test_a_deferred_tool_is_shown_where_it_is_referenced(gloam, form):
    late = {"name": "late", "input_schema": {}, "defer_loading": True}
    reference = {"type": "tool_reference", "tool_name": "late"}
    turns = [user("Hi"), *result_in("messages", [{"type": "text", "text": "Found."}, reference])]
    before = render(gloam, "messages", turns[:2], form, tools=ANTHROPIC_TOOLS, **THINKS)
    after = render(gloam, "messages", turns, form, tools=[late, *ANTHROPIC_TOOLS], **THINKS)
    assert after.startswith(before) and '"late"' not in before
    assert re.search(r'<tools>\n.*"name": "late".*\n</tools>Found\.', after[len(before) :])
    search = {"type": "tool_search_tool_regex_20251119"}
    assert '"late"' in render(gloam, "messages", "Hi", form, tools=[late, search])


def call_again(server, first, arguments, **fields):
    """The tokens of the first request and its answer that a second one did not find cached."""
    call = {"id": "other", "function": {"name": "add", "arguments": arguments}}
    turn = first["message"] | {"tool_calls": [call]}
    messages = [user(SUM), turn, {"role": "tool", "content": "362"}]
    second = server.chat(messages, tools=TOOLS, max_tokens=1, **fields)
    return max(first["total_tokens"] - 1 - second["cached_tokens"], 0)


def test_a_call_in_another_spelling_keeps_the_prefix(gloam, tmp_path):
    swapped = '{"b": 45, "a": 317.0}'

    def prompt(server, **fields):
        call = {"function": {"name": "add", "arguments": swapped}}
        turn = first["message"] | {"tool_calls": [call]}
        body = {"messages": [user(SUM), turn, user("And?")], "tools": TOOLS, **fields}
        return server.json("/detokenize", server.json("/tokenize", body))["content"]

    with Server(gloam, tmp_path, FLASH) as server:
        first = server.chat(SUM, tools=TOOLS)
        assert call_again(server, first, swapped) == 0
        assert call_again(server, first, '{"a": 317, "b": 46}') > 0
        assert call_again(server, first, '{"a": "317", "b": 45, "c": 1}') > 0
        assert "317.0" not in prompt(server) and "317.0" in prompt(server, cache_salt="other")
        server.headers["x-api-key"] = "another"
        assert "317.0" in prompt(server)
    with Server(gloam, tmp_path, FLASH) as server:
        assert call_again(server, first, swapped) == 0


def test_a_streamed_call_is_remembered_in_the_other_apis(server):
    body = body_of(RESPONSES, SUM, tools=FLAT_TOOLS, cache_salt="responses")
    first = server.events(RESPONSES, body)[-1]["response"]
    thought, call = first["output"]
    body["input"] += [
        thought,
        call | {"arguments": '{"b":45,"a":317}'},
        result_in("responses", "")[1],
    ]
    usage = server.json(RESPONSES, body | {"max_output_tokens": 1})["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize("path", [*APIS.values(), COMPLETIONS])
def test_a_salt_shares_nothing(server, path):
    def n_cached(salt):
        text = server.fetch(path, body_of(path, PROSE[:99], cache_salt=salt, max_tokens=1))
        return int(re.search(r'"(cached|cache_read_input)_tokens": (\d+)', text)[2])

    assert n_cached(f"{path} a") == n_cached(f"{path} b") == 0 < n_cached(f"{path} a")


@pytest.mark.parametrize("form", ["glm-4.5", "glm-4.7", "qwen3"])
def test_reasoning_is_kept_by_default(gloam, tmp_path, form):
    def keeps(server, **fields):
        answer = {"role": "assistant", "content": "Hi", "reasoning_content": "Owls."}
        tokens = server.json("/tokenize", {"messages": [user("a"), answer, user("b")], **fields})
        return "Owls." in server.json("/detokenize", tokens)["content"]

    with Server(gloam, tmp_path, FLASH, "--format", form) as server:
        assert keeps(server) and not keeps(server, chat_template_kwargs={"clear_thinking": True})
    if form == "glm-4.7":
        with Server(gloam, tmp_path, FLASH, "--clear-reasoning") as server:
            assert not keeps(server) and keeps(server, clear_thinking=False)


def test_only_the_start_of_a_far_too_long_prompt_is_read(server):
    def n_counted(path, body):
        words = r"prompt is too long: (\d+) tokens > 1024 maximum, counting only its start"
        return int(re.fullmatch(words, refusal(server, path, body))[1])

    tool = {"name": "f", "description": 3 * PROSE, "input_schema": {}, "defer_loading": True}
    turns = result_in("messages", 5000 * [{"type": "tool_reference", "tool_name": "f"}])
    for path in MESSAGES, f"{MESSAGES}/count_tokens":
        assert n_counted(path, {"messages": turns, "tools": [tool]}) < 2_000_000
    tool = {"name": "f", "enum": 500_000 * [1 / 3]}
    assert n_counted(CHAT, body_of(CHAT, tools=[tool])) < 300_000
    for path in *APIS.values(), COMPLETIONS:
        assert n_counted(path, body_of(path, 2_000_000 * "x")) < 300_000
    last = server.events(RESPONSES, {"input": 30 * PROSE})[-1]["response"]
    assert last["error"]["code"] == "context_length_exceeded"
    counted = server.json("/tokenize", {"messages": [user(30 * PROSE)]})["count"]
    assert counted > 29 * len(server.tokens(PROSE))


def test_json_values_are_limited_in_arguments_too(server):
    many = json.dumps({"a": 400_000 * [{}]})
    assert "400000 JSON values" in refusal(server, CHAT, many.encode())
    assert "2000000 JSON values" in refusal(server, COMPLETIONS, {"prompt": 2_000_000 * [1]})
    call = {"function": {"name": "f", "arguments": json.dumps({"a": 250_000 * [{}]})}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call, call]}]}
    assert "400000 JSON values" in refusal(server, CHAT, body)
    assert left_out(server, CHAT, body_of(CHAT, user=many)) is None


def test_each_prompt_of_a_list_has_its_own_choices(server):
    prompts = ["The king", server.tokens("Once upon")]
    settings = {"max_tokens": 6, "temperature": 1, "ignore_eos": True}
    alone = [server.complete(p, seed=5 + i, **settings) for p in prompts for i in range(10)]
    body = {"prompt": prompts, "n": 10, "seed": 5, **settings}
    whole = server.json(COMPLETIONS, body)
    wanted = list(enumerate(one["text"] for one in alone))
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == wanted
    assert whole["usage"]["prompt_tokens"] == alone[0]["prompt_tokens"] + len(prompts[1])
    *chunks, last = server.events(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    pieces = [chunk["choices"][0] for chunk in chunks]
    assert all("".join(p["text"] for p in pieces if p["index"] == i) == t for i, t in wanted)
    assert whole["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 120

    late_fault = {"prompt": [*20 * ["a"], [-1]], "max_tokens": 1}
    assert "token ids below" in refusal(server, COMPLETIONS, late_fault)
    assert "token ids below" in server.events(COMPLETIONS, late_fault)[-1]["error"]["message"]
    assert "at most 1024" in refusal(server, COMPLETIONS, {"prompt": 9 * ["a"], "n": 128})


def test_choices_of_a_chat_share_one_prefill(server):
    request = {"model": "glm", "messages": [user(SUM)], "tools": TOOLS, "n": 3}
    before = server.metric("prompt_tokens_computed_total")
    with server.sdk(openai) as client:
        whole = client.chat.completions.create(**request, extra_body={"cache_salt": "three"})
        n_computed = server.metric("prompt_tokens_computed_total") - before
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
    assert whole.usage.prompt_tokens <= n_computed < 2 * whole.usage.prompt_tokens
    for result in whole, streamed:
        calls = [call for choice in result.choices for call in choice.message.tool_calls]
        assert [call.function.arguments for call in calls] == 3 * ['{"a": 317, "b": 45}']
        assert len({call.id for call in calls}) == 3


def test_llama_cpps_routes(server):
    text = "<|user|>🦉"
    pieces = server.json("/tokenize", {"content": text, "with_pieces": True})["tokens"]
    assert pieces[0]["piece"] == "<|user|>" and pieces[1]["piece"][0] == "🦉".encode()[0]
    plain = server.json("/tokenize", {"content": text, "parse_special": False})["tokens"]
    for tokens in plain, [piece["id"] for piece in pieces]:
        assert server.json("/detokenize", {"tokens": tokens})["content"] == text
    assert len(plain) > len(pieces)
    assert "token ids below" in refusal(server, "/detokenize", {"tokens": [-1]})
    props = server.json("/props")
    assert (props["default_generation_settings"]["n_ctx"], props["model_alias"]) == (1024, "toy")


def test_only_an_allowed_origin_passes_its_preflight(server):
    def ask(origin, method, body=None):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        with contextlib.closing(server.send("/tokenize", body, method, **headers)) as connection:
            response = connection.getresponse()
            allowed = (
                response.getheader(f"Access-Control-Allow-{w}") for w in ("Origin", "Headers")
            )
            return response.status, *allowed

    origin = "https://app.example"
    assert ask(origin, "OPTIONS") == (204, origin, "authorization")
    assert ask(origin, "POST", {"content": "Hi"}) == (200, origin, None)
    for other in "https://app.example.org", "http://app.example", "null":
        assert ask(other, "OPTIONS") == ask(other, "POST", {"content": "Hi"}) == (403, None, None)
