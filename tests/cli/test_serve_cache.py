"""The prefix cache, in memory and on disk."""

import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from data import DSA, FLASH
from serving import MESSAGES, PROSE, Server, await_true, passkey_chat, user
from test_bad_files import data_offset

CHAT = passkey_chat(48213, 700)
ANSWER = "The passkey is 48213."


@pytest.fixture
def start(gloam, tmp_path):
    return lambda *flags, model=DSA, **options: Server(gloam, tmp_path, model, *flags, **options)


def recall(server):
    """How many tokens of the passkey's prompt were computed."""
    answer = server.chat(CHAT)
    assert answer["content"] == ANSWER
    return answer["prompt_tokens"] - answer["cached_tokens"]


def test_reuse_goes_up_to_the_first_differing_token(start):
    def reused(server, n_same):
        return server.complete(tokens[:n_same] + [n_same, 5, 5], max_tokens=1)["cached_tokens"]

    with start() as server:
        tokens = server.tokens(PROSE)[:150]
        assert server.complete(tokens, max_tokens=1)["cached_tokens"] == 0
        assert [reused(server, n) for n in (150, 128, 70, 1)] == [150, 128, 70, 1]
    with start() as server:
        # On disk, a page is found only by all of its tokens.
        assert [reused(server, n) for n in (63, 127)] == [0, 64]
        assert server.complete(tokens, max_tokens=1)["cached_tokens"] == 149


def test_a_new_turn_costs_only_itself_even_after_a_side_request(start):
    with start("--keep-reasoning") as server:
        first = server.chat(CHAT)
        server.chat("Hello!")
        second = server.chat([*CHAT, first["message"], user("Hello!")])
        assert second["cached_tokens"] == first["total_tokens"] - 1
        cleared = {"clear_thinking": True}
        third = server.chat([*CHAT, first["message"], user("Hi")], chat_template_kwargs=cleared)
        assert third["cached_tokens"] == first["prompt_tokens"] - 1

        for line in "cch=1", "cch=22":
            system = [{"type": "text", "text": f"x-anthropic-billing-header: {line}"}]
            body = {"system": system, "messages": CHAT, "max_tokens": 1}
            assert server.json(MESSAGES, body)["usage"]["input_tokens"] == 1


def test_requests_that_arrive_together_share_their_start(start):
    with start("-ub", 128) as server, ThreadPoolExecutor(8) as threads:
        tokens = server.tokens(PROSE)[:640]
        list(threads.map(lambda i: server.complete([*tokens, i], max_tokens=1), range(8)))
        assert server.metric("prompt_tokens_computed_total") < 2 * len(tokens)


def test_it_survives_a_kill_and_gives_the_same_logits(start):
    def scores(server):
        return server.complete(server.tokens(PROSE)[:200], max_tokens=3, logprobs=5)

    with start() as server:
        scores(server)
        before = scores(server)
        await_true(lambda: len(list(server.pages.glob("*.page"))) >= 4)
        server.kill()
    with start() as server:
        assert scores(server) == before and before["cached_tokens"] == 199
    assert server.pages.stat().st_mode & 0o777 == 0o700
    assert {file.stat().st_mode & 0o777 for file in server.pages.iterdir()} == {0o600}


def test_another_model_or_setting_misses(start, tmp_path):
    copy = shutil.copy(DSA, tmp_path / "model.gguf")
    others = [("--cache-type", "q8_0"), ("--index-cache-type", "q8_0"), ("--max-experts", 1)]
    others += [("--min-expert-weight", 0.3), ("--draft", 0)]
    for flags in [(), *others]:
        with start(*flags, model=copy) as server:
            assert server.complete("Once upon a time")["cached_tokens"] == 0, flags
    with start("-c", 512, model=copy) as server:
        assert server.complete("Once upon a time")["cached_tokens"] > 0
    shutil.copy(FLASH, copy)
    with start(model=copy) as server:
        assert server.complete("Once upon a time")["cached_tokens"] == 0


def test_an_edit_deep_in_a_tensor_misses_though_the_time_is_kept(start, tmp_path):
    def reused():
        with start(model=copy) as server:
            return server.complete("Once upon a time", max_tokens=1)["cached_tokens"]

    copy = shutil.copy(DSA, tmp_path / "model.gguf")
    assert reused() == 0 and reused() > 0
    before = copy.stat()
    copy.write_bytes(flip(data_offset("token_embd.weight") + 50_000)(copy.read_bytes()))
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reused() == 0


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [flip(0), flip(7), flip(22), flip(40), flip(900), lambda data: data[:-1], lambda _: b""],
    ids=["magic", "version", "nonce", "tag", "row", "cut", "empty"],
)
def test_a_damaged_page_is_a_miss_and_is_replaced(start, damage):
    with start() as server:
        n_prompt = recall(server)
    second_page = sorted(server.pages.iterdir(), key=lambda file: file.stat().st_mtime_ns)[-2]
    second_page.write_bytes(damage(second_page.read_bytes()))
    with start() as server:
        assert recall(server) == n_prompt - 64
    with start() as server:
        assert recall(server) == 1


def test_a_kill_during_writes_leaves_nothing_harmful(start):
    with start("-ub", 64) as server:
        connection = server.send("/v1/completions", {"prompt": server.tokens(PROSE)[:1000]})
        await_true(lambda: any(server.pages.iterdir()))
        server.kill()
        connection.close()
    half_written = server.pages / f"{64 * '1'}.page.partial"
    half_written.write_bytes(b"gloampg")
    (server.pages / "notes.txt").write_text("mine")
    with start() as server:
        recall(server)
        assert not half_written.exists() and (server.pages / "notes.txt").exists()


def test_a_full_disk_costs_only_the_saving(start):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    with start(preexec_fn=limit_files) as server:
        recall(server)
        assert recall(server) == 1
    assert "cannot write to the cache folder" in server.log()
    assert not list(server.pages.glob("*.partial"))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it changes another process's limit")
def test_a_failed_save_is_made_once_there_is_room(start):
    unlimited = resource.RLIM_INFINITY
    with start(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, unlimited))
    ) as server:
        recall(server)
        await_true(lambda: "cannot write to the cache folder" in server.log())
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        await_true(lambda: server.metric("pages_unsaved") == 0)
        server.kill()
    with start() as server:
        assert recall(server) == 1


def test_pages_in_use_are_saved_again_after_their_folder_is_deleted(start):
    with start() as server:
        recall(server)
        await_true(lambda: server.metric("pages_unsaved") == 0)
        shutil.rmtree(server.pages.parent)
        recall(server)
    with start() as server:
        assert recall(server) == 1


def test_two_servers_keep_one_folder_within_its_size(gloam, start, tmp_path):
    flags = ("--cache-disk", 0.001, "--cache-dir", tmp_path / "cache")
    with start(*flags) as first, Server(gloam, tmp_path / "other", DSA, *flags) as second:
        tokens = first.tokens(PROSE)[:200]
        for i, server in enumerate(4 * [first, second]):
            server.complete([i, *tokens], max_tokens=1)
            await_true(lambda server=server: server.metric("pages_unsaved") == 0)
            size = sum(file.stat().st_size for file in first.pages.iterdir())
            assert size <= 1_000_000
        assert size > 700_000
        assert first.complete([7, *tokens], max_tokens=1)["cached_tokens"] >= 192


def test_a_full_pool_falls_back_on_the_disk_and_a_full_folder_drops_the_oldest(start):
    def flood(server, first_token):
        server.complete([first_token, *server.tokens(PROSE)[:280]], max_tokens=1)
        await_true(lambda: server.metric("pages_unsaved") == 0)

    with start("-c", 320, "--cache-tokens", 320, "--cache-disk", 0.001) as server:
        n_prompt = recall(server)
        flood(server, 1)
        assert recall(server) == 1
        for token in 2, 3, 4:
            flood(server, token)
        assert recall(server) == n_prompt
    assert 700_000 < sum(file.stat().st_size for file in server.pages.iterdir()) <= 1_000_000


def test_no_folder_is_made_when_saving_is_off(start):
    with start("--cache-disk", 0) as server:
        recall(server)
        assert recall(server) == 1
    assert not server.pages.parent.exists()
