"""A model's file changes under a running server."""

import os
import shutil

import pytest
from data import DSA, FLASH
from serving import CHAT, Server, passkey_chat, user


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
