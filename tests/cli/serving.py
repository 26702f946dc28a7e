"""A running `gloam serve`, and the requests that the fixtures know how to answer."""

import contextlib
import http.client
import json
import re
import subprocess
import time

from data import DSA, HELDOUT, ROOT, golden

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS = "/v1/completions"
TOOLS = golden(DSA, "weather-call")["tools"]
PROSE = " ".join(HELDOUT.read_text("utf-8").split())


def user(text):
    return {"role": "user", "content": text}


def passkey_chat(key, n_characters=300):
    prose = PROSE[:n_characters].rsplit(" ", 1)[0]
    return [user(f"The passkey is {key}. Remember it.\n\n{prose}\n\nWhat is the passkey?")]


def await_true(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    def __init__(self, gloam, folder, model, *flags, **process_options):
        self.pages, self.log_path = folder / "cache/pages", folder / "log"
        self.headers = {}  # of every request
        folder.mkdir(exist_ok=True)
        command = gloam.command(
            *("serve", *([model] if model else []), "--port", 0, "--cache-dir", folder / "cache"),
            *("--backend", "cpu", "-t", 1, "--temp", 0, *flags),
        )
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, cwd=ROOT, **process_options)
        await_true(lambda: self.process.poll() is not None or "listening" in self.log())
        assert self.process.poll() is None, self.log()
        self.port = int(re.search(r"listening on http://127.0.0.1:(\d+)", self.log())[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            self.kill()
        elif self.process.returncode is None:
            self.process.terminate()
            assert self.process.wait(120) == 0, self.log()
        assert "Sanitizer" not in self.log(), self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return self.log_path.read_text()

    def send(self, path, body=None, method=None, **headers):
        """The connection, with a request sent on it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, self.headers | headers)
        return connection

    def fetch(self, path, body=None, status=200, **options):
        with contextlib.closing(self.send(path, body, **options)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status == status, text
        return text

    def json(self, path, body=None, **options):
        return json.loads(self.fetch(path, body, **options))

    def sdk(self, package):
        """The client of `openai` or `anthropic`, which checks every reply against its types."""
        is_openai = package.__name__ == "openai"
        return (package.OpenAI if is_openai else package.Anthropic)(
            base_url=f"{self.url}/v1" if is_openai else self.url,
            api_key="any",
            http_client=package.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    def events(self, path, body):
        lines = self.fetch(path, {**body, "stream": True}).split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def chat(self, messages, **settings):
        """The first choice, with the message's members and the usage's beside its own."""
        messages = [user(messages)] if isinstance(messages, str) else messages
        result = self.json(CHAT, {"messages": messages, "max_tokens": 80, **settings})
        choice, usage = result["choices"][0], result["usage"]
        return choice | choice["message"] | usage | usage["prompt_tokens_details"]

    def complete(self, prompt, **settings):
        result = self.json(COMPLETIONS, {"prompt": prompt, **settings})
        return result["choices"][0] | result["usage"] | result["usage"]["prompt_tokens_details"]

    def tokens(self, text):
        return self.json("/tokenize", {"content": text})["tokens"]

    def metric(self, name):
        return float(re.search(rf"^gloam_{name} (\S+)$", self.fetch("/metrics"), re.M)[1])
