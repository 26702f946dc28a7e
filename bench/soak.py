#!/usr/bin/env python3
"""Send `gloam serve` mixed, faulty and cancelled requests, and report its memory over time.

Each request is first answered alone. Flags after `--` go to `gloam serve`. It needs Linux, and
fails if an answer then differs, if anything is left over at the end, or if memory still grows in
the second half of the run.
"""

import argparse
import collections
import contextlib
import http.client
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from serve import WORDS, Json, Server, parse_options, serving

CONTEXT = 512
# Both tiers of the cache are small, so that the run is spent evicting, and requests give way.
FLAGS = f"-c {CONTEXT} --cache-tokens {CONTEXT + 128} -np 8 --queue 32 --cache-disk 0.005".split()
N_PARTS, N_REQUESTS = 12, 200
ALLOWED_GROWTH = 0.02

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "name": "get_weather", "parameters": SCHEMA, "input_schema": SCHEMA}
PATHS = "/v1/chat/completions /v1/completions /v1/messages /v1/responses /tokenize".split()
EXTRAS: list[Json] = [
    {},
    {"ignore_eos": True},
    {"tools": [TOOL]},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"top_k": 5, "frequency_penalty": 1, "stop": ["the end"]},
    {"thinking_budget": 3, "timings_per_token": True},
]
# What a client does, how often, and the statuses that it may get apart from 503.
FATES = {
    "answered": (10, {200}),
    "left at once": (2, set()),
    "left midway": (4, {200}),
    "left while sending": (1, set()),
    "malformed": (1, {400}),
    "too long": (1, {200, 400}),
    "thousands of messages": (0.1, {200, 400}),
    "page": (1, {200}),
}
# The members of all the APIs' replies and events that hold what the model wrote.
TEXT = re.compile(
    r'"(text|content|thinking|reasoning_content|arguments|partial_json|delta)": ("(?:[^"\\]|\\.)*")'
)
# These show a change of any bit, and also work with a model that writes no text.
LOGPROBS = re.compile(r'"token_logprobs": \[([^]]+)\]')


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes


def request_of(seed: int, fate: str) -> Request:
    """Prompts often start alike, so that they share pages."""
    rng = random.Random(seed)
    path = rng.choice(PATHS)
    words = random.Random(rng.randrange(20)).choices(WORDS, k=rng.randrange(90))
    words += rng.choices(WORDS, k=2 * CONTEXT if fate == "too long" else rng.randrange(1, 30))
    text, n_tokens = " ".join(words) + ":", rng.randrange(1, 100)
    messages = [{"role": "user", "content": text}] * (5000 if fate.startswith("thousands") else 1)
    body: Json = {"messages": messages, "input": text, "prompt": text, "seed": seed}
    settings = {"max_tokens": n_tokens, "max_output_tokens": n_tokens, **rng.choice(EXTRAS)}
    if path == "/v1/completions":
        settings.pop("tools", None)
        settings["logprobs"] = rng.choice([None, 0])
    stream = rng.random() < 0.5 or fate == "left midway"
    data = json.dumps({**body, **settings, "stream": stream}).encode()
    return Request(path, data[: rng.randrange(len(data))] if fate == "malformed" else data)


def written_text(reply: bytes) -> Json:
    """It does not depend on how a stream was cut into events."""
    texts: Json = collections.defaultdict(str)
    for name, piece in TEXT.findall(reply.decode()):
        texts[name] += json.loads(piece)
    texts["logprobs"] = ", ".join(LOGPROBS.findall(reply.decode()))
    return {name: text for name, text in texts.items() if text}


def answer_alone(server: Server, seed: int) -> Json:
    request = request_of(seed, "answered")
    with server.request(request.path, json.loads(request.body)) as response:
        return written_text(response.read())


def visit(port: int, rng: random.Random, fate: str, expected: list[Json]) -> str:
    seed = rng.randrange(len(expected))
    request = request_of(seed, fate)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as line:
        if fate == "page":
            line.request("GET", rng.choice(["/", "/page/chat.js", "/v1/models"]))
        else:
            promised = len(request.body) + (fate == "left while sending")
            line.request("POST", request.path, request.body, {"Content-Length": str(promised)})
        if not FATES[fate][1]:
            time.sleep(rng.random() / 50)
            return fate
        response = line.getresponse()
        reply = response.read(rng.randrange(2000) if fate == "left midway" else None)
    if response.status == 503:
        time.sleep(rng.random() / 5)
        return "queue full"
    is_wrong = fate == "answered" and (
        b'"error": {' in reply or written_text(reply) != expected[seed]
    )
    if is_wrong or response.status not in FATES[fate][1]:
        raise RuntimeError(f"{fate}: {response.status} {reply!r} for {request}: {expected[seed]}")
    return fate


def client(
    port: int, index: int, end: float, pause: float, expected: list[Json]
) -> collections.Counter[str]:
    """Clients that pause wake in groups of 32, so that the server is crowded at any rate."""
    rng, seen = random.Random(f"{index} {end}"), collections.Counter[str]()
    weights = [weight for weight, _ in FATES.values()]
    while True:
        wait = pause and (index // 32 * 0.618 * pause - time.monotonic()) % pause
        if time.monotonic() + wait > end:
            return seen
        time.sleep(wait)
        seen[visit(port, rng, rng.choices(list(FATES), weights)[0], expected)] += 1


def leftovers(server: Server) -> Json:
    # After a large body the server gives its free memory back, which leaves only what it holds.
    server.n_tokens(" ".join(WORDS * 1000))
    time.sleep(1)
    # Asking for the metrics takes a thread and a descriptor, which outlast the answer.
    threads = server.process_figure("Threads")
    descriptors = len(os.listdir(f"/proc/{server.pid}/fd"))
    now = server.metrics()
    return {
        "requests": now["requests_running"] + now["requests_waiting"],
        "pages": now["pages"] - now["pages_free"] - now["pages_cached"],
        "threads": threads,
        "descriptors": descriptors,
    }


def run_clients(server: Server, options: argparse.Namespace, expected: list[Json]) -> None:
    """Runs one part of the soak, and waits until its clients are done."""
    end = time.monotonic() + options.seconds / N_PARTS
    with ThreadPoolExecutor(options.clients) as threads:
        seen = threads.map(
            lambda index: client(server.port, index, end, options.pause, expected),
            range(options.clients),
        )
    print(dict(sum(seen, collections.Counter[str]())))


def soak(server: Server, options: argparse.Namespace) -> bool:
    """Memory is measured between the parts, when it does not depend on the requests in flight."""
    expected = [answer_alone(server, seed) for seed in range(N_REQUESTS)]
    before, mebibytes, is_clean = leftovers(server), [], True
    for _ in range(N_PARTS):
        run_clients(server, options, expected)
        after = leftovers(server)
        is_clean &= after == before
        mebibytes.append(server.process_figure("RssAnon") / 1024)
        print(f"{mebibytes[-1]:.2f} MiB, not counting mapped files; {after}", flush=True)
    print({name: value for name, value in server.metrics().items() if name.endswith("_total")})
    size = N_PARTS // 4
    third, last = (statistics.median(mebibytes[i * size : (i + 1) * size]) for i in (2, 3))
    return is_clean and last <= third * (1 + ALLOWED_GROWTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--pause", type=float, default=0, help="seconds between a client's visits")
    options = parse_options(parser)
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile() as log,
        serving(options, "--cache-dir", folder, *FLAGS, log=log) as server,
    ):
        is_flat = soak(server, options)
    sys.exit(0 if is_flat else "memory grew, or something was left over")


if __name__ == "__main__":
    main()
