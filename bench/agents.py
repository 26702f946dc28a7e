#!/usr/bin/env python3
"""Time teams of coding agents, and crowds of short chats, against `gloam serve`.

All members of a team start with the same system prompt and a task of their own. In each turn one
gets an answer, and adds as many tokens and a tool's result to its prompt. Tokens are random, so
every server does the same work. Flags after `--` go to `gloam serve`. Prints a line of JSON for
each workload, with what it added to the server's counters.
"""

import argparse
import itertools
import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from serve import Json, Server, parse_options, serving


@dataclass(frozen=True)
class Workload:
    """Lengths are in tokens."""

    system: int
    task: int
    turns: int
    answer: int
    result: int


WORKLOADS = {
    "agents": Workload(system=12_000, task=4_000, turns=4, answer=256, result=1_500),
    "chats": Workload(system=0, task=128, turns=2, answer=256, result=0),
    "documents": Workload(system=0, task=30_000, turns=1, answer=2, result=0),
}


def random_tokens(seed: str, count: int) -> list[int]:
    return random.Random(seed).choices(range(300, 30_000), k=count)


def time_turn(server: Server, prompt: list[int], n_tokens: int, seed: int) -> list[float]:
    """When the request was sent, and when each of its chunks came."""
    body: Json = {"prompt": prompt, "max_tokens": n_tokens, "ignore_eos": True, "seed": seed}
    body |= {"temperature": 1.0, "top_p": 0.95}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    times, last = [time.monotonic()], b""
    with server.request("/v1/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                times.append(time.monotonic())
                last = line
    final = json.loads(last[6:])
    if final.get("usage", {}).get("completion_tokens") != n_tokens:
        sys.exit(f"asked for {n_tokens} tokens, and the stream ended with {final}")
    return times


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]


def time_team(server: Server, name: str, work: Workload, size: int) -> Json:
    """The name seeds the prompts, so that no team finds another's in the cache."""

    def member(index: int) -> list[list[float]]:
        prompt = random_tokens(name, work.system) + random_tokens(f"{name} {index}", work.task)
        turns = []
        for turn in range(work.turns):
            turns.append(time_turn(server, prompt, work.answer, index))
            prompt += random_tokens(f"{name} {index} {turn}", work.answer + work.result)
        return turns

    before, start = server.metrics(), time.monotonic()
    with ThreadPoolExecutor(size) as threads:
        turns = list(itertools.chain.from_iterable(threads.map(member, range(size))))
    seconds = time.monotonic() - start
    after = server.metrics()
    waits = [times[1] - times[0] for times in turns]
    gaps = [later - sooner for times in turns for sooner, later in itertools.pairwise(times[1:])]
    return {
        "workload": name,
        "answer_tokens_per_s": round(len(turns) * work.answer / seconds),
        "first_token_median_s": round(percentile(waits, 0.5), 3),
        "first_token_p95_s": round(percentile(waits, 0.95), 3),
        "gap_p99_ms": round(1000 * percentile(gaps, 0.99), 1),
        "gap_max_ms": round(1000 * max(gaps), 1),
        "seconds": round(seconds, 2),
        "server": {
            name.removesuffix("_total"): round(value - before[name], 2)
            for name, value in after.items()
            if name.endswith("_total") and value > before[name]
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        default="chats:1,chats:32,chats:128,documents:1,agents:1,agents:8,agents:32",
        help=f"each one of {', '.join(WORKLOADS)}, with its number of clients",
    )
    options = parse_options(parser)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(options, "--cache-dir", folder, "--draft", "0") as server,
    ):
        for name in options.workloads.split(","):
            kind, size = name.split(":")
            print(json.dumps(time_team(server, name, WORKLOADS[kind], int(size))), flush=True)


if __name__ == "__main__":
    main()
