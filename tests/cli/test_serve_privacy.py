"""What the cache gives away, to a reader of its folder and to other callers."""

import os
import struct
import time

import pytest
from data import DSA, FLASH
from serving import CHAT, COMPLETIONS, PROSE, TOOLS, Server, await_true, user

DAY = 86400


@pytest.fixture
def start(gloam, tmp_path):
    return lambda *flags, **options: Server(gloam, tmp_path, DSA, *flags, **options)


def reused(server, **headers):
    body = {"prompt": PROSE[:500], "max_tokens": 1}
    usage = server.json(COMPLETIONS, body, **headers)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_saved_pages_show_neither_tokens_nor_rows(start):
    def files():
        with start() as server:
            reused(server)
            tokens = server.tokens(PROSE[:500])
        return tokens, {file.name: file.read_bytes() for file in server.pages.iterdir()}, server

    tokens, first, server = files()
    for i in range(len(tokens) - 3):
        assert struct.pack("<3i", *tokens[i : i + 3]) not in b"".join(first.values())
    # The same rows, saved again, have no more than their magic word in common.
    for file in server.pages.iterdir():
        file.unlink()
    _, second, _ = files()
    assert first and first.keys() == second.keys()
    for name, data in first.items():
        assert sum(a == b for a, b in zip(data, second[name], strict=True)) < len(data) / 50


def test_a_page_is_of_no_use_under_the_name_of_another(start):
    with start() as server:
        reused(server)
    *_, second, first = sorted(server.pages.iterdir(), key=lambda file: file.stat().st_mtime_ns)
    first.write_bytes(second.read_bytes())
    with start() as server:
        assert reused(server) == 0


@pytest.mark.parametrize("flags", [(), ("--api-key", "ann", "--api-key", "bob", "--api-key", "cy")])
def test_callers_with_different_keys_share_nothing(start, flags):
    with start(*flags) as server:
        assert reused(server, **bearer("ann")) == 0
        assert reused(server, **bearer("bob")) == 0
        assert reused(server, **{"x-api-key": "ann"}) > 128
    with start(*flags) as server:
        assert reused(server, **bearer("cy")) == 0
        assert reused(server, **bearer("bob")) > 128
    with start() as server:
        assert reused(server) == 0


def test_keys_come_from_a_file_or_the_environment(gloam, start, tmp_path):
    def accepted(server):
        def status(key):
            return server.send("/metrics", **bearer(key)).getresponse().status

        return [key for key in ("ann", "bob", "cy", "# Bob's", "") if status(key) == 200]

    keys = tmp_path / "keys"
    keys.write_bytes(b"\xef\xbb\xbfann\r\n\r\n  # Bob's\r\n bob ")
    environment = os.environ | {"GLOAM_API_KEY": "cy"}
    with start("--api-key-file", keys, env=environment) as server:
        assert accepted(server) == ["ann", "bob"]
    with start(env=environment) as server:
        assert accepted(server) == ["cy"]
        server.fetch(CHAT, {"messages": [user("Hi")]}, status=401)
    keys.write_text("# nobody\n")
    assert f"{keys} is empty" in gloam.complaint("serve", "demo", "--api-key-file", keys)
    assert "absent" in gloam.complaint("serve", "demo", "--api-key-file", tmp_path / "absent")


def test_pages_expire_between_runs_and_during_one(start):
    def age(days):
        for file in server.pages.iterdir():
            os.utime(file, 2 * (time.time() - days * DAY,))

    with start() as server:
        reused(server)
    age(6)
    with start() as server:
        assert reused(server) > 128
    assert all(file.stat().st_mtime > time.time() - DAY for file in server.pages.iterdir())
    age(8)
    with start("--cache-days", 2e-5) as server:
        assert not list(server.pages.iterdir())
        assert reused(server) == 0
        await_true(lambda: server.metric("pages_unsaved") == 0)
        await_true(lambda: not list(server.pages.iterdir()))


def test_a_saved_turn_is_encrypted_and_is_not_renewed_once_it_has_expired(gloam, tmp_path):
    def tokens_of_turn():
        call = {"function": {"name": "add", "arguments": '{"b": 45, "a": 317.0}'}}
        messages = [question, first["message"] | {"tool_calls": [call]}, user("And?")]
        return server.json("/tokenize", {"messages": messages, "tools": TOOLS})["tokens"]

    question = user("What is 317 + 45?")
    with Server(gloam, tmp_path, FLASH) as server:
        first = server.chat([question], tools=TOOLS)
        own = tokens_of_turn()
    saved = b"".join(file.read_bytes() for file in server.pages.iterdir())
    assert not any(struct.pack("<3i", *own[i : i + 3]) in saved for i in range(len(own) - 3))
    with Server(gloam, tmp_path, FLASH) as server:
        assert tokens_of_turn() == own
    with Server(gloam, tmp_path, FLASH) as server:
        for file in server.pages.iterdir():
            os.utime(file, 2 * (time.time() - 8 * DAY,))
        assert tokens_of_turn() != own


def test_one_command_clears_the_pages(gloam, start, tmp_path):
    assert "0.0 MB" in gloam("cache", "clear", "--cache-dir", tmp_path / "cache").stdout
    assert not (tmp_path / "cache").exists()
    with start() as server:
        reused(server)
    (server.pages / "notes.txt").write_text("mine")
    assert "0.0 MB" not in gloam("cache", "clear", "--cache-dir", tmp_path / "cache").stdout
    assert [file.name for file in server.pages.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("gigabytes", [0, 20])
def test_unencrypted_pages_are_deleted_at_the_first_start(start, tmp_path, gigabytes):
    (tmp_path / "cache/pages").mkdir(parents=True)
    for suffix in ".page", ".page.part":
        (tmp_path / f"cache/pages/{32 * 'a'}-{32 * '2'}{suffix}").write_bytes(b"gloampg")
    with start("--cache-disk", gigabytes) as server:
        assert not list(server.pages.iterdir())
