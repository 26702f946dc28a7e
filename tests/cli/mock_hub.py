"""A model hub that the tests serve on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "0123456789" * 4
BODY = bytes(range(256)) * 400


def git_hash(body):
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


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
        if hub.failures and (failure := hub.failures.pop(0)):
            self.reply(failure[0], **failure[1])
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401)
        elif self.path.endswith("/revision/main"):
            self.reply(200, json.dumps({"sha": COMMIT}).encode())
        elif "/tree/" in self.path:
            self.send_page(hub, int(self.path.partition("&page=")[2] or 0))
        elif hub.storage:
            self.reply(302, b"moved", Location=hub.storage + self.path)
        else:
            path = unquote(self.path.split(f"{COMMIT}/")[1])
            self.send_file(hub, (hub.files | hub.damaged)[path])

    def send_page(self, hub, page):
        entries = [hub.entry(path) for path in hub.files]
        following = f"{hub.next_pages}{self.path.partition('&')[0]}&page={page + 1}"
        link = {"Link": f'<{following}>; rel="next"'} if len(entries) > 3 * page + 3 else {}
        self.reply(200, json.dumps(entries[3 * page : 3 * page + 3]).encode(), **link)

    def send_file(self, hub, body):
        sent = hub.cuts.pop(0) if hub.cuts else None
        if self.headers["Range"] and hub.honours_ranges:
            start, last = map(int, self.headers["Range"][len("bytes=") :].split("-"))
            extent = f"bytes {start}-{last}/{len(body)}"
            self.reply(206, body[start : last + 1], sent, Content_Range=extent)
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
        self.failures = []  # For each coming request, a status and headers, or None to answer it.
        self.damaged = {}  # What is sent in place of a file.
        self.has_sent, self.may_close = threading.Event(), threading.Event()
        self.may_close.set()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.may_close.set()
        self.shutdown()
        self.server_close()

    def entry(self, path):
        body = self.files[path]
        entry = dict(type="file", path=path, size=len(body), oid=git_hash(body))
        if not path.endswith(".json"):
            entry["lfs"] = {"oid": hashlib.sha256(body).hexdigest()}
        return entry | self.claims

    def ranges(self):
        return [headers["Range"] for path, headers in self.requests if "/resolve/" in path]
