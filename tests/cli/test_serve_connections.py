"""Clients that send slowly, or too much."""

import contextlib
import json
import select
import socket

import pytest
from data import FLASH, GREETING
from serving import CHAT, Server, await_true, user


@pytest.fixture
def start(gloam, tmp_path):
    return lambda *flags: Server(gloam, tmp_path, FLASH, "--cache-disk", 0, *flags)


def connect(server, text):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    client.sendall(text.encode())
    return client


def test_a_request_that_trickles_in_is_cut_off(start):
    head = f"POST {CHAT} HTTP/1.1\r\nContent-Length: 9999\r\n"
    with start("--timeout", 3) as server:
        reused = connect(server, "GET /health HTTP/1.1\r\n\r\n")
        while not reused.recv(4096).endswith(b"}"):
            pass
        reused.sendall(f"{head}\r\n".encode())
        slow = {connect(server, f"{head}X-Slow: "), connect(server, f"{head}\r\n"), reused}
        for _ in range(200):
            for closed in select.select(slow, [], [], 0.3 if slow else 0)[0]:
                slow.remove(closed)
                closed.close()
            for client in slow:
                with contextlib.suppress(ConnectionError):
                    client.sendall(b" ")
        assert not slow
        assert server.chat("Hello!")["content"] == GREETING


def test_a_client_that_sends_all_before_it_reads_gets_its_413(start):
    with start() as server:
        assert "32 MiB" in server.fetch(CHAT, 34 * 2**20 * b" ", status=413)
        await_true(lambda: server.metric("connections") == 1)


def test_large_bodies_share_a_limit_that_leaves_room_for_others(start):
    """Each of these is charged for a million values, which is a quarter of what large ones get."""

    def status_of_large():
        with contextlib.closing(server.send(CHAT, unfinished)) as connection:
            return connection.getresponse().status

    unfinished = "[" + 1_100_000 * "0,"
    head = f"POST {CHAT} HTTP/1.1\r\nContent-Length: {len(unfinished) + 1}\r\n\r\n"
    with start() as server:
        with contextlib.ExitStack() as holders:
            while status_of_large() != 503:
                holders.enter_context(connect(server, head + unfinished))
                assert server.metric("connections") < 20
            padded = json.dumps({"messages": [user("Hello!")]}) + 2**20 * " "
            assert GREETING in server.fetch(CHAT, padded)
        await_true(lambda: status_of_large() != 503)


def test_a_small_text_cannot_become_a_huge_list_of_pieces(start):
    body = {"content": 3_000_000 * "a"}
    with start() as server:
        assert "64 MiB" in server.fetch("/tokenize", body | {"with_pieces": True}, status=400)
        assert server.fetch("/tokenize", body).startswith('{"count": 3000000,')
