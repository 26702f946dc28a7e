"""Pulls from a hub that these tests serve on loopback."""

import hashlib
import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
from checkpoints import FAMILIES, Checkpoint, Model
from mock_hub import BODY, COMMIT, Hub, git_hash

SMALL = FAMILIES["glm4moe"][0]
NAME = "hf:owner/repo"
RUN = ("--raw", "-p", "the", "-n", 2)
AT_ONCE = {"Retry_After": 0}


@pytest.fixture
def hub(cache, monkeypatch):
    with Hub() as served:
        monkeypatch.setenv("HF_ENDPOINT", served.url + "/")
        yield served


def pull(gloam, name=NAME):
    return Path(gloam("pull", name).stdout.rstrip("\n"))


def refusal(gloam, cache, name=NAME):
    message = gloam.complaint("pull", name)
    assert not list(cache.parent.rglob("*.gguf"))
    return message


def test_all_parts_arrive_in_the_cache_layout_and_run_offline(gloam, hub, cache, tmp_path):
    gloam("quantize", SMALL, tmp_path / "a b#-Q8_0.gguf", "Q8_0", "--split-max-size", "0.04M")
    hub.files |= {f"Q8_0/{part.name}": part.read_bytes() for part in tmp_path.glob("*.gguf")}
    done = gloam("pull", f"{NAME}:q8_0")
    assert "0.1 MB must be downloaded" in done.stderr
    root = cache / "hub/models--owner--repo"
    parts = sorted((root / "snapshots" / COMMIT).rglob("*.gguf"))
    assert len(parts) == len(hub.files) - 1 > 2 and done.stdout == f"{parts[0]}\n"
    for part in parts:
        digest = hashlib.sha256(hub.files[f"Q8_0/{part.name}"]).hexdigest()
        assert part.readlink() == Path("../../../blobs", digest)
    assert (root / "refs/main").read_text() == COMMIT

    hub.requests.clear()
    gloam("run", f"{NAME}:q8_0", "--raw", "-p", "the", "-n", 2)
    assert not hub.requests
    pull(gloam, "owner/repo:Q8_0")
    assert hub.requests and not hub.ranges()


def test_a_quant_is_chosen_by_its_whole_name(gloam, hub):
    names = "m-UD-Q4_K_M m-Q4_K_M m-UD-Q2_K_XL m-IQ4_XS m-BF16 mmproj-F16 mtp-F16"
    hub.files = {f"{name}.gguf": name.encode() for name in names.split()}
    for quant, chosen in [("", "m-Q4_K_M"), (":q2_k_xl", "m-UD-Q2_K_XL")]:
        assert pull(gloam, NAME + quant).read_text() == chosen
    for quant in ("F16", "Q4_XS", "Q2_K"):
        assert "IQ4_XS BF16" in gloam.complaint("pull", f"{NAME}:{quant}")


def test_a_short_name_stands_for_a_repository(gloam, hub):
    assert "models--unsloth--GLM-4.7-Flash-GGUF" in pull(gloam, "GLM-4.7-Flash").parts


def test_a_checkpoint_is_pulled_converted_and_run(gloam, hub, cache, tmp_path):
    folder = Checkpoint("llama").write(tmp_path / "m", n_shards=2)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files |= {"onnx/model.safetensors": b"", "README.md": b""}
    assert "cannot write the mix" in refusal(gloam, cache, f"{NAME}:IQ1_S")
    assert not hub.ranges()
    gloam("run", f"{NAME}:Q8_0", "--raw", "-p", "the", "-n", 2)
    assert len(hub.ranges()) == len(hub.files) - 2
    assert Model(next(cache.rglob("*.gguf"))).types["token_embd.weight"] == "Q8_0"


def test_a_dropped_download_goes_on_where_it_stopped(gloam, hub, cache):
    hub.cuts = [1000, 2000, 0]
    assert "stopped after 3000 of 102400 bytes" in refusal(gloam, cache)
    assert pull(gloam).read_bytes() == BODY
    assert hub.ranges() == [None, *(f"bytes={start}-102399" for start in (1000, 3000, 3000))]


def test_a_server_without_ranges_starts_it_again(gloam, hub):
    hub.cuts, hub.honours_ranges = [1000], False
    assert pull(gloam).read_bytes() == BODY


def test_a_second_pull_is_turned_away_and_a_signal_stops_the_first(gloam, hub, cache):
    hub.cuts = [1000]
    hub.may_close.clear()
    with subprocess.Popen(gloam.command("pull", NAME), stderr=subprocess.DEVNULL) as first:
        assert hub.has_sent.wait(60)
        message = refusal(gloam, cache)
        first.terminate()
        assert first.wait() == -signal.SIGTERM
    assert "another process is downloading" in message
    hub.may_close.set()
    assert pull(gloam).read_bytes() == BODY


def test_a_wrong_hash_discards_the_download(gloam, hub, cache):
    hub.claims = {"lfs": {"oid": "0" * 64}}
    assert "arrived damaged" in refusal(gloam, cache)
    assert not list(cache.rglob("blobs/*"))


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ({"size": 2**43}, "not enough space"),
        ({"size": 10}, "sent more"),
        ({"size": len(BODY) + 1}, "stopped after"),
        ({"lfs": {"oid": "../" * 21 + "x"}}, "no hash"),
        ({"path": "../../../../x-Q4_K_M.gguf"}, "out of the cache"),
        ({"path": "a/../../x-Q4_K_M.gguf"}, "out of the cache"),
        ({"path": "/x-Q4_K_M.gguf"}, "out of the cache"),
        ({"path": "x-00001-of-00002.gguf"}, "lacks x-00002-of-00002.gguf"),
        ({"path": "README.md"}, "neither GGUF files nor"),
    ],
)
def test_a_bad_listing_is_refused(gloam, hub, cache, claims, words):
    hub.claims = claims
    assert words in refusal(gloam, cache)


@pytest.mark.parametrize("name", ["hf:", "hf:repo", "hf:../repo", "hf:a/b/c", "hf:a/b:", "a/b?c"])
def test_a_bad_name_is_refused(gloam, hub, cache, name):
    assert "neither hf:OWNER/REPO" in refusal(gloam, cache, name)
    assert not hub.requests


def test_the_token_goes_to_the_hub_and_to_no_other_host(gloam, hub, cache, monkeypatch):
    hub.token = "secret"
    assert "(HTTP 401)" in (message := refusal(gloam, cache)) and "set HF_TOKEN" in message
    monkeypatch.setenv("HF_TOKEN", "secret\r\n")
    with Hub() as storage:
        hub.storage = storage.url.replace("127.0.0.1", "localhost")
        assert pull(gloam).read_bytes() == BODY
        hub.next_pages = hub.storage
        hub.files |= {f"{i}.txt": b"" for i in range(4)}
        assert "another host" in gloam.complaint("pull", NAME)
        assert [headers["Authorization"] for _, headers in storage.requests] == [None]


def serve_checkpoint(hub, tmp_path):
    folder = Checkpoint("llama").write(tmp_path / "m", n_shards=2)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}


def fetch_as_hf_does(cache, files, commit=COMMIT):
    """Fills the cache as `hf download` does, and returns the snapshot's folder."""
    root = cache / "hub/models--owner--repo"
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "refs/main").write_text(commit)
    for name, body in files.items():
        blob = git_hash(body) if name.endswith(".json") else hashlib.sha256(body).hexdigest()
        (root / "blobs" / blob).write_bytes(body)
        (root / "snapshots" / commit / name).symlink_to(f"../../blobs/{blob}")
    return root / "snapshots" / commit


def test_a_damaged_small_file_is_discarded_or_replaced(gloam, hub, cache, tmp_path):
    serve_checkpoint(hub, tmp_path)
    sound = hub.files["config.json"]
    hub.damaged = {"config.json": sound.replace(b"1", b"2")}
    assert "config.json arrived damaged" in refusal(gloam, cache)
    assert not list(cache.rglob("blobs/*"))
    damaged, hub.damaged = hub.damaged["config.json"], {}
    (pull(gloam) / "config.json").write_bytes(damaged)
    assert (pull(gloam) / "config.json").read_bytes() == sound


@pytest.mark.parametrize("has_tree", [True, False])
def test_run_does_not_use_a_damaged_small_file(gloam, hub, cache, tmp_path, monkeypatch, has_tree):
    serve_checkpoint(hub, tmp_path)
    config = pull(gloam) / "config.json"
    if not has_tree:  # as after a download by another client
        next(cache.rglob(f"{COMMIT}.json")).unlink()
    config.write_bytes(hub.files["config.json"].replace(b"1", b"2"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "config.json of owner/repo is damaged" in gloam.complaint("run", NAME, *RUN)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    gloam("run", NAME, *RUN)
    assert config.read_bytes() == hub.files["config.json"]


def test_an_unknown_architecture_is_refused_before_its_weights_arrive(gloam, hub, cache, tmp_path):
    serve_checkpoint(hub, tmp_path)
    config = json.loads(hub.files["config.json"]) | {"model_type": "mamba"}
    hub.files["config.json"] = json.dumps(config).encode()
    assert '"mamba" is not supported' in refusal(gloam, cache)
    assert len(hub.ranges()) == 1
    hub.files = {"m.gguf": Path(SMALL).read_bytes().replace(b"glm4moe", b"gemma3n")}
    assert '"gemma3n" is not supported' in refusal(gloam, cache)
    assert not any(path.stat().st_size for path in cache.rglob("*.incomplete"))


def test_a_large_file_is_asked_for_in_bounded_ranges(gloam, hub, cache):
    hub.claims = {"size": 2**30 + 1}
    refusal(gloam, cache)
    assert hub.ranges() == [f"bytes=0-{2**30 - 1}", f"bytes={len(BODY)}-{2**30}"]


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"HF_HUB_CACHE": "~/a", "HUGGINGFACE_HUB_CACHE": "~/b", "HF_HOME": "~/c"}, "a"),
        ({"HUGGINGFACE_HUB_CACHE": "$HOME/b", "HF_HOME": "~/c"}, "b"),
        ({"HF_HOME": "${HOME}/$UNSET_NAME", "XDG_CACHE_HOME": "~/d"}, "$UNSET_NAME/hub"),
        ({"XDG_CACHE_HOME": "~/d"}, "d/huggingface/hub"),
        ({}, ".cache/huggingface/hub"),
    ],
)
def test_the_cache_is_where_huggingface_hub_has_it(
    gloam, hub, tmp_path, monkeypatch, variables, folder
):
    for name, value in (
        {"HOME": str(tmp_path), "HF_HOME": "", "XDG_CACHE_HOME": ""} | variables
    ).items():
        monkeypatch.setenv(name, value)
    assert pull(gloam).parents[3] == tmp_path / folder


def test_the_token_comes_from_the_environment_or_a_file(gloam, hub, cache, tmp_path, monkeypatch):
    def token_sent():
        pull(gloam)
        return hub.requests[-1][1]["Authorization"]

    assert token_sent() is None
    (cache / "token").write_text("logged-in\n")
    assert token_sent() == "Bearer logged-in"
    (tmp_path / "other").write_bytes(b"\xef\xbb\xbfmoved\r\n")
    for name, value, expected in [
        ("HF_TOKEN_PATH", str(tmp_path / "other"), "Bearer moved"),
        ("HUGGING_FACE_HUB_TOKEN", "old", "Bearer old"),
        ("HF_TOKEN", "new", "Bearer new"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "yes", None),
    ]:
        monkeypatch.setenv(name, value)
        assert token_sent() == expected


def test_offline_nothing_is_asked(gloam, hub, cache, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    path = pull(gloam)
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "True")
    assert pull(gloam) == path
    assert "HF_HUB_OFFLINE is set" in gloam.complaint("run", f"{NAME}:Q8_0", *RUN)
    assert not hub.requests


def test_what_hf_download_fetched_runs_without_the_hub(gloam, hub, cache):
    fetch_as_hf_does(cache, {"m-Q8_0.gguf": Path(SMALL).read_bytes()}, "a" * 40)
    fetch_as_hf_does(cache, {"README.md": b"A later commit, of which only this was fetched."})
    gloam("run", f"{NAME}:Q8_0", *RUN)
    assert not hub.requests
    # Only the hub can tell whether the name without a quant stands for another file.
    hub.failures = [(503, {})]
    assert "using the cached m-Q8_0.gguf" in gloam("run", NAME, *RUN).stderr
    assert len(hub.requests) == 1


def test_a_checkpoint_that_hf_download_began_is_finished(gloam, hub, cache, tmp_path):
    serve_checkpoint(hub, tmp_path)
    shard = max(name for name in hub.files if name.endswith(".safetensors"))
    fetch_as_hf_does(cache, {name: body for name, body in hub.files.items() if name != shard})
    gloam("run", NAME, *RUN)
    assert len(hub.ranges()) == 1


def test_a_whole_checkpoint_without_links_runs_offline(gloam, hub, cache, monkeypatch):
    folder = cache / "hub/models--owner--repo/snapshots"
    folder.mkdir(parents=True)
    Checkpoint("llama").write(folder / COMMIT, n_shards=2)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    gloam("run", NAME, *RUN)
    assert not hub.requests


def test_a_busy_hub_is_asked_again_when_it_says(gloam, hub):
    past = {"Retry_After": "Wed, 21 Oct 2015 07:28:00 GMT"}
    hub.failures = [(429, {"RateLimit": '"api";r=0;t=0'}), None, (502, past), None]
    hub.failures += [(503, AT_ONCE), (429, {"Retry_After": 1})]
    done = gloam("pull", NAME)
    assert re.findall(r"HTTP (\d+); trying again in (\d+) s", done.stderr) == [
        ("429", "0"),
        ("502", "0"),
        ("503", "0"),
        ("429", "1"),
    ]
    assert Path(done.stdout.rstrip("\n")).read_bytes() == BODY


def test_retries_end(gloam, hub, cache):
    hub.failures = [(500, AT_ONCE)] * 6 + [(429, {"Retry_After": 86400}), (404, AT_ONCE)]
    assert "(HTTP 500)" in refusal(gloam, cache)
    assert "wait 86400 seconds" in refusal(gloam, cache)
    assert "does not exist" in refusal(gloam, cache)
    assert len(hub.requests) == 8
    path = pull(gloam)
    hub.failures = [(500, AT_ONCE)] * 6
    done = gloam("pull", NAME)
    assert done.stdout == f"{path}\n" and "using the cached" in done.stderr
