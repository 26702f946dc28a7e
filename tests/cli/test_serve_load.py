"""Many clients, rude ones, and the limits."""

import contextlib
import json
import platform
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from data import DSA, FLASH, GREETING
from serving import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PROSE,
    RESPONSES,
    TOOLS,
    Server,
    await_true,
    passkey_chat,
    user,
)
from test_bad_files import data_offset, patched

# A request that outlasts any test, on a server with this context.
LONG_CONTEXT = ("-c", 200_000, "--cache-tokens", 210_000)
ENDLESS = {"prompt": "Once", "max_tokens": 190_000, "ignore_eos": True, "stream": True}


@pytest.fixture
def start(gloam, tmp_path):
    return lambda *flags, model=FLASH: Server(gloam, tmp_path, model, *flags)


def test_64_clients_get_what_each_gets_alone(start):
    def ask(server, i):
        if i % 4 == 0:
            answer = server.chat(f"What is {100 + i} + {i}?", tools=TOOLS)
            return answer["tool_calls"][0]["function"]["arguments"]
        body = {"messages": passkey_chat(10007 + 1373 * i, 60 + i), "max_tokens": 80}
        deltas = [event["choices"][0]["delta"] for event in server.events(CHAT, body)]
        return "".join(delta.get("content", "") for delta in deltas)

    with start("--cache-disk", 0) as server:
        alone = [ask(server, i) for i in range(64)]
    assert len(set(alone)) == 64
    assert alone[1] == "The passkey is 11380." and alone[4] == '{"a": 104, "b": 4}'
    with start() as server, ThreadPoolExecutor(64) as threads:
        assert list(threads.map(lambda i: ask(server, i), range(64))) == alone
        pages = server.metric("pages_free") + server.metric("pages_cached")
        assert pages == server.metric("pages") and server.metric("draft_tokens_proposed_total") > 0


def test_requests_that_outgrow_the_pool_wait_and_resume(start):
    def story(server, i):
        body = {"prompt": [100 + i], "max_tokens": 150, "ignore_eos": True, "stream": True}
        return server.send(COMPLETIONS, body | {"logit_bias": {300 + i: 100}})

    with start("-c", 256, "--cache-tokens", 256, model=DSA) as server:
        for connection in [story(server, i) for i in range(8)]:
            with contextlib.closing(connection):
                lines = connection.getresponse().read().decode().split("\n")
            texts = [
                json.loads(x[6:])["choices"][0]["text"] for x in lines if x.startswith("data: {")
            ]
            text = "".join(texts)
            assert text and text == 150 * text[: len(text) // 150]
        assert server.metric("preemptions_total") > 0
        assert server.metric("generated_tokens_total") == 8 * 150


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_stalls_nobody_and_stops_when_its_client_leaves(start, stream):
    with start(*LONG_CONTEXT, "-ub", 64, "--cache-disk", 0) as server:
        tokens = 40 * server.tokens(PROSE)
        connection = server.send(COMPLETIONS, {"prompt": tokens, "stream": stream})
        await_true(lambda: server.metric("prompt_tokens_computed_total") > 0)
        n_greeting = server.chat("Hello!", max_tokens=4)["prompt_tokens"]
        connection.close()
        await_true(lambda: server.metric("requests_abandoned_total") == 1)
        n_done = int(server.metric("prompt_tokens_computed_total")) - n_greeting
        assert server.complete(tokens[: n_done + 9], max_tokens=1)["cached_tokens"] == n_done


def test_waiting_clients_hear_from_it_and_a_full_queue_refuses(start):
    hello = {"messages": [user("Hello!")], "input": "Hello!"}
    signs = {CHAT: b": keep-alive", MESSAGES: b"event: ping", RESPONSES: b"response.in_progress"}
    with start(*LONG_CONTEXT, "-np", 1, "--queue", 4, "--timeout", 3) as server:
        idle = socket.create_connection(("127.0.0.1", server.port), timeout=120)
        blocker = server.send(COMPLETIONS, ENDLESS | {"stream": False})
        await_true(lambda: server.metric("requests_running") == 1)
        patient = server.send(CHAT, hello)
        streams = {
            path: server.send(path, hello | {"stream": True}).getresponse() for path in signs
        }
        await_true(lambda: server.metric("requests_waiting") == 4)
        assert server.json(MESSAGES, hello, status=503)["error"]["type"] == "overloaded_error"
        for path, stream in streams.items():
            for _ in range(2):
                while signs[path] not in (line := stream.readline()):
                    assert line
        assert idle.recv(1) == b""
        idle.close()
        blocker.close()
        assert json.load(patient.getresponse())["choices"][0]["message"]["content"] == GREETING
        ends = [b"[DONE]", b"message_stop", b"response.completed"]
        assert all(end in stream.read() for end, stream in zip(ends, streams.values(), strict=True))


def test_a_client_that_does_not_read_holds_up_nobody(start):
    with start(*LONG_CONTEXT) as server:
        deaf = socket.socket()
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", server.port))
        body = json.dumps(
            {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 20} | ENDLESS
        )
        deaf.sendall(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        await_true(lambda: server.metric("generated_tokens_total") > 200)
        assert server.chat("Hello!")["content"] == GREETING
        deaf.close()


def test_sigterm_finishes_what_it_has(start):
    with start(*LONG_CONTEXT, "-np", 1) as server:
        blocker = server.send(COMPLETIONS, ENDLESS)
        await_true(lambda: server.metric("requests_running") == 1)
        waiting = server.send(CHAT, {"messages": [user("Hello!")]})
        await_true(lambda: server.metric("requests_waiting") == 1)
        server.process.terminate()
        await_true(lambda: server.send("/health").getresponse().status == 503)
        server.fetch(COMPLETIONS, {"prompt": "Once"}, status=503)
        blocker.close()
        assert json.load(waiting.getresponse())["choices"][0]["message"]["content"] == GREETING
        assert server.process.wait(120) == 0


def test_strangers_and_web_pages_are_refused(start):
    key, body = (
        {"Authorization": "Bearer sesame"},
        {"messages": [user("my secret")], "max_tokens": 1},
    )
    with start("--api-key", "sesame", "--allow-host", "box.test") as server:
        server.fetch("/health")
        server.fetch("/metrics", status=401)
        for wrong in "Bearer sesam", "Bearer sesame!", "sesame":
            server.fetch(CHAT, body, status=401, Authorization=wrong)
        assert server.json(MESSAGES, body, status=401)["error"]["type"] == "authentication_error"
        server.fetch(MESSAGES, body, **{"x-api-key": "sesame"})
        for host in "localhost:1", "[::1]:80", "BOX.test":
            server.fetch(CHAT, body, Host=host, **key)
        for host in "other.test", "localhost.other.test", "127.0.0.1.other.test:80":
            server.fetch(CHAT, body, status=403, Host=host, **key)
        server.fetch(CHAT, body, Host="box.test", Origin="https://box.test", **key)
        for origin in "http://other.test", "https://other.test", "null", "http://127.0.0.1:1":
            server.fetch(CHAT, body, status=403, Origin=origin, **key)
    assert "secret" not in server.log() and "sesame" not in server.log()


def test_limits_of_size_and_nesting(start):
    with start() as server:
        server.fetch(CHAT, b"", status=413, **{"Content-Length": str(2**40)})
        server.fetch(CHAT, iter(33 * [b" " * 2**20]), status=413)
        assert "depth" in server.fetch(CHAT, b"[" * 100_000, status=400)
        deep = 2000 * '{"a":' + "1" + 2000 * "}"
        body = json.dumps({"messages": [user("Hi")], "tools": [{"name": "f", "parameters": "X"}]})
        assert "too long" in server.fetch(CHAT, body.replace('"X"', deep), status=400)


def test_slow_connections_give_way_and_busy_ones_do_not(gloam, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < 1024:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))

    def limit_files_as_macos_does():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))

    flags = (*LONG_CONTEXT, "-np", 1, "--queue", 512, "--timeout", 600)
    with Server(gloam, tmp_path, FLASH, *flags, preexec_fn=limit_files_as_macos_does) as server:
        with contextlib.ExitStack() as clients:
            for _ in range(520):
                slow = clients.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                slow.sendall(b"GET /health HTTP/1.1\r\nX-Slow: ")
            await_true(lambda: server.send("/health").getresponse().status == 200)
        await_true(lambda: server.metric("connections") == 1)
        with contextlib.ExitStack() as clients:
            for _ in range(512):
                busy = clients.enter_context(contextlib.closing(server.send(COMPLETIONS, ENDLESS)))
                assert busy.getresponse().status == 200
            assert "too many connections" in server.fetch("/health", status=503)
        await_true(lambda: server.send("/health").getresponse().status == 200)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heaps are trimmed")
def test_large_requests_give_their_memory_back(gloam, start):
    if b"__asan_init" in gloam.path.read_bytes():
        pytest.skip("ASan holds on to what is freed")
    with start() as server, ThreadPoolExecutor(6) as clients:

        def mebibytes():
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024

        def send(n_words):
            server.fetch(CHAT, {"messages": 5000 * [user(n_words * "king ")]}, status=400)

        before = mebibytes()
        list(clients.map(send, range(10, 70, 5)))
        await_true(lambda: mebibytes() < before + 2)


def test_a_nan_ends_its_request_and_not_the_server(start, tmp_path):
    path = tmp_path / "damaged.gguf"
    path.write_bytes(patched(data_offset("blk.0.ffn_up.weight"), "<e", float("nan")))
    with start(model=path) as server:
        assert "NaN" in server.json(COMPLETIONS, {"prompt": "Once"}, status=500)["error"]["message"]
        assert "NaN" in server.events(MESSAGES, {"messages": [user("Hi")]})[-1]["error"]["message"]
        server.fetch("/health")


def test_a_request_that_meets_a_nan_fails_alone_and_is_not_cached(start, tmp_path):
    path = tmp_path / "damaged.gguf"
    # The scale of the first block of token 0's embedding.
    path.write_bytes(patched(data_offset("token_embd.weight"), "<e", float("nan")))
    with start(*LONG_CONTEXT, model=path) as server:
        neighbour = server.send(COMPLETIONS, ENDLESS | {"logit_bias": {0: -100}})
        await_true(lambda: server.metric("generated_tokens_total") > 0)
        for body in (
            {"prompt": 100 * [7], "logit_bias": {0: 100}},
            {"prompt": 10 * [8] + [0] + 90 * [8]},
        ):
            assert "NaN" in server.fetch(COMPLETIONS, body, status=500)
        assert server.metric("requests_failed_total") == 2
        assert server.metric("requests_running") == 1 and server.metric("pages_cached") <= 1
        neighbour.close()


def test_what_stops_it_from_starting_is_named(gloam, start, tmp_path):
    (tmp_path / "file").touch()
    flags = ("serve", "demo", "--backend", "cpu", "--cache-dir")
    assert "cache folder" in gloam.complaint(*flags, tmp_path / "file", "--port", 0)
    assert "--api-key is empty" in gloam.complaint(*flags, tmp_path, "--api-key", "")
    with start() as server:
        assert "cannot listen" in gloam.complaint(*flags, tmp_path, "--port", server.port)
