"""Pulls from a hub that these tests serve on loopback."""

import hashlib
import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from checkpoints import FAMILIES, Checkpoint, Model

COMMIT = "0123456789" * 4
SMALL = FAMILIES["glm4moe"][0]
NAME = "hf:owner/repo"
BODY = bytes(range(256)) * 400


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", sent=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body[:sent])

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.path, self.headers))
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401)
        elif self.path.endswith("/revision/main"):
            self.reply(200, json.dumps({"sha": COMMIT}).encode())
        elif "/tree/" in self.path:
            self.send_page(hub, int(self.path.partition("&page=")[2] or 0))
        elif hub.storage:
            self.reply(302, b"moved", Location=hub.storage + self.path)
        else:
            self.send_file(hub, hub.files[unquote(self.path.split(f"{COMMIT}/")[1])])

    def send_page(self, hub, page):
        entries = [hub.entry(path) for path in hub.files]
        following = f"{hub.next_pages}{self.path.partition('&')[0]}&page={page + 1}"
        link = {"Link": f'<{following}>; rel="next"'} if len(entries) > 3 * page + 3 else {}
        self.reply(200, json.dumps(entries[3 * page : 3 * page + 3]).encode(), **link)

    def send_file(self, hub, body):
        sent = hub.cuts.pop(0) if hub.cuts else None
        if self.headers["Range"] and hub.honours_ranges:
            start = int(self.headers["Range"][len("bytes=") : -1])
            extent = f"bytes {start}-{len(body) - 1}/{len(body)}"
            self.reply(206, body[start:], sent, Content_Range=extent)
        else:
            self.reply(200, body, sent)
        hub.has_sent.set()
        hub.may_close.wait()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = self.next_pages = f"http://127.0.0.1:{self.server_port}"
        self.files, self.claims, self.requests, self.cuts = {"m-Q4_K_M.gguf": BODY}, {}, [], []
        self.token, self.storage, self.honours_ranges = None, None, True
        self.has_sent, self.may_close = threading.Event(), threading.Event()
        self.may_close.set()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.may_close.set()
        self.shutdown()
        self.server_close()

    def entry(self, path):
        body = self.files[path]
        entry = dict(type="file", path=path, size=len(body), oid=hashlib.sha1(body).hexdigest())
        if not path.endswith(".json"):
            entry["lfs"] = {"oid": hashlib.sha256(body).hexdigest()}
        return entry | self.claims

    def ranges(self):
        return [headers["Range"] for path, headers in self.requests if "/resolve/" in path]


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
    assert hub.ranges() == [None, "bytes=1000-", "bytes=3000-", "bytes=3000-"]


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
