"""A model's file changes under a running server."""

import os
import shutil

import pytest
from checkpoints import Checkpoint
from data import DSA, FLASH
from ranks import Job, launcher
from serving import CHAT, COMPLETIONS, Server, passkey_chat, user


def overwrite(path):
    shutil.copyfile(FLASH, path)


def truncate(path):
    os.truncate(path, 4096)


@pytest.mark.parametrize("mishap", [overwrite, truncate])
def test_requests_fail_with_the_files_name_and_save_nothing(gloam, tmp_path, mishap):
    model = shutil.copyfile(DSA, tmp_path / "model.gguf")
    with Server(gloam, tmp_path, model) as server:
        mishap(model)
        for _ in range(2):
            response = server.send(CHAT, {"messages": passkey_chat(12345)}).getresponse()
            assert response.status in (500, 503) and str(model) in response.read().decode()
        server.fetch("/health", status=503)
    assert not list(server.pages.glob("*.page"))


def test_a_model_that_is_replaced_by_rename_answers_as_before(gloam, tmp_path):
    model = shutil.copyfile(DSA, tmp_path / "model.gguf")
    with Server(gloam, tmp_path, model) as server:
        before = server.chat([user("Tell me a story.")])["content"]
        shutil.copyfile(FLASH, tmp_path / "new.gguf").replace(model)
        assert server.chat([user("Tell me a story.")])["content"] == before


@pytest.mark.parametrize("victim", ["part", "draft"])
def test_a_later_part_and_a_draft_model_are_watched_too(gloam, tmp_path, victim):
    folder = Checkpoint("glm4moe").write(tmp_path / "checkpoint")
    draft = tmp_path / "draft.gguf"
    gloam("convert", folder, draft, "--mtp")
    gloam("convert", folder, tmp_path / "trunk.gguf", "--no-mtp", "--split-max-size", "60K")
    first, *_, last = sorted(tmp_path.glob("trunk-*.gguf"))
    path = last if victim == "part" else draft
    with Server(gloam, tmp_path, first, "--draft-model", draft, "--draft", 2) as server:
        server.complete([1, 2, 3])
        truncate(path)
        assert str(path) in server.fetch(COMPLETIONS, {"prompt": [4, 5, 6]}, status=500)


@pytest.mark.parametrize("mishap", [overwrite, truncate])
def test_another_ranks_copy_is_watched_too(gloam, tmp_path, mishap):
    copy = shutil.copyfile(DSA, tmp_path / "copy.gguf")
    ranks = launcher(gloam, 2, last=lambda words: [copy if w == DSA else w for w in words])
    with Job(ranks, tmp_path, DSA) as job:
        mishap(copy)
        response = job.send(CHAT, {"messages": passkey_chat(12345)}).getresponse()
        assert response.status in (500, 503) and str(copy) in response.read().decode()
        assert job.process.wait(120) != 0
    assert not list(job.pages.glob("*.page"))


def test_saved_pages_miss_once_another_ranks_copy_has_been_written_to(gloam, tmp_path):
    """Ranks compare only samples of a large model, so the write may have been an edit."""

    def reused():
        with Job(ranks, tmp_path, DSA) as job:
            return job.complete([1, 2, 3], max_tokens=1)["cached_tokens"]

    copy = shutil.copyfile(DSA, tmp_path / "copy.gguf")
    ranks = launcher(gloam, 2, last=lambda words: [copy if w == DSA else w for w in words])
    assert [reused(), reused()] == [0, 2]
    shutil.copyfile(DSA, copy)
    assert reused() == 0
