"""`gloam list`, `gloam rm`, and the quant that a short name gets, with a hub on loopback."""

import fcntl
import hashlib
import os

import pytest
from checkpoints import Checkpoint
from mock_hub import COMMIT, Hub

FLASH = "hub/models--unsloth--GLM-4.7-Flash-GGUF"


@pytest.fixture
def hub(cache, monkeypatch):
    with Hub() as served:
        monkeypatch.setenv("HF_ENDPOINT", served.url)
        yield served


def listed(gloam):
    return {model["name"]: model["bytes"] for model in gloam.json("list")}


def plant(repository, path, body, commit=COMMIT):
    """Stores a file as huggingface_hub does, and returns its blob."""
    blob = repository / "blobs" / hashlib.sha256(body).hexdigest()
    link = repository / "snapshots" / commit / path
    for folder in (blob.parent, link.parent):
        folder.mkdir(parents=True, exist_ok=True)
    blob.write_bytes(body)
    link.symlink_to(os.path.relpath(blob, link.parent))
    return blob


def test_rm_takes_one_model_in_all_its_revisions_and_nothing_else(gloam, cache):
    assert listed(gloam) == {}
    root = cache / FLASH
    plant(root, "m-Q4_K_M.gguf", b"old", "a" * 40)
    plant(root, "m-Q4_K_M.gguf", b"newer")
    plant(root, "m-UD-Q4_K_M.gguf", b"dynamic")
    plant(root, "Q8_0/m-Q8_0-00001-of-00002.gguf", b"one")
    plant(root, "Q8_0/m-Q8_0-00002-of-00002.gguf", b"shared")
    kept = plant(root, "notes.txt", b"shared")
    foreign = b"GGUF" + bytes(28) + b"general.architecture" + bytes(4) + b"\4" + bytes(7) + b"bert"
    plant(cache / "hub/models--a--b", "b-Q8_0.gguf", foreign)
    sizes = {"Q4_K_M": 8, "Q8_0": 9, "UD-Q4_K_M": 7}
    assert listed(gloam) == {f"glm-4.7-flash:{quant}": size for quant, size in sizes.items()}
    assert gloam("list").stdout.splitlines()[2].startswith("glm-4.7-flash:Q8_0 ")

    assert "name one of these" in gloam.complaint("rm", "glm-4.7-flash")
    assert "no model" in gloam.complaint("rm", "hf:a/b:Q8_0")
    assert "no model" in gloam.complaint("rm", kept)
    gloam("rm", "hf:unsloth/GLM-4.7-Flash-GGUF:q4_k_m")
    assert "no model" in gloam.complaint("rm", "glm-4.7-flash:Q4_K_M")
    gloam("rm", "glm-4.7-flash:Q8_0")
    assert {blob.read_bytes() for blob in (root / "blobs").iterdir()} == {b"dynamic", b"shared"}
    links = [path.name for path in root.rglob("*") if path.is_symlink()]
    assert sorted(links) == ["m-UD-Q4_K_M.gguf", "notes.txt"]


def test_a_blob_that_repositories_share_goes_with_the_last_of_them(gloam, cache):
    body, stored = bytes(200_000), cache / "hub/blobs/ab" / ("ab" * 32)
    stored.parent.mkdir(parents=True)
    for name in "xy":
        blob = plant(cache / f"hub/models--o--{name}", "m-Q8_0.gguf", body)
        blob.replace(stored)
        blob.symlink_to(os.path.relpath(stored, blob.parent))
    lock = cache / "hub/.locks/models--o--x/other.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "is downloading" in gloam.complaint("rm", "hf:o/x")
    assert "freed 0.0 MB" in gloam("rm", "hf:o/x").stdout
    assert listed(gloam) == {"hf:o/y:Q8_0": len(body)}
    assert "freed 0.2 MB" in gloam("rm", "hf:o/y").stdout
    assert not stored.exists() and not list(cache.glob("hub/models--*"))


def test_conversions_and_unfinished_downloads_are_counted_and_freed(gloam, hub, cache, tmp_path):
    folder = Checkpoint("llama").write(tmp_path / "m")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    for name in ("smollm2", folder):
        gloam("tokenize", name, "-p", "a")
    hub.files, hub.cuts = {"m-Q8_0.gguf": bytes(100)}, [40, 0]
    gloam.complaint("pull", "hf:o/r:Q8_0")
    [own], [other] = (list(cache.glob(f"gloam/converted/{n}-*/*.gguf")) for n in ("m", "SmolLM2"))
    assert listed(gloam) == {
        str(own): own.stat().st_size,
        "hf:o/r:unfinished": 40,
        "smollm2": sum(path.stat().st_size for path in [*folder.iterdir(), other]),
    }
    for name in listed(gloam):
        gloam("rm", name)
    assert not [path for path in cache.rglob("*") if not path.is_dir()]
    assert (folder / "config.json").exists()


def test_a_short_name_takes_the_best_that_fits_and_then_keeps_to_it(gloam, hub):
    sizes = {"UD-IQ2_M": 100, "Q4_K_M": 200, "Q6_K": 300, "Q8_0": 400, "BF16": 800}
    hub.files = {f"m-{quant}.gguf": bytes(1000 * size) for quant, size in sizes.items()}
    for flags, quant, reason in [
        (["--ram", "100K"], "UD-IQ2_M", "it is the smallest"),
        (["--ram", "330K"], "Q4_K_M", "the largest that fits the free 0.3 MB"),
        ([], "Q8_0", "the largest that fits"),
    ]:
        done = gloam("pull", "glm-4.7-flash", "--backend", "cpu", *flags)
        assert done.stdout.endswith(f"m-{quant}.gguf\n")
        first, second = done.stderr.splitlines()
        assert f"choosing {quant}," in first and reason in first and "must be downloaded" in second
        assert gloam("pull", "glm-4.7-flash", "--ram", "400K").stdout == done.stdout
        gloam("rm", "glm-4.7-flash")
