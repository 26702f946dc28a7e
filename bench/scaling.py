#!/usr/bin/env python3
"""Measure how the server's time and memory grow from a large request to one ten times as large.

Each request goes to a new server, whose context is too small for it, so only its reading counts.
Flags after `--` go to `gloam serve`. It needs Linux, and fails if either grows twice too fast.
"""

import argparse
import contextlib
import http.client
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from serve import WORDS, Json, parse_options, serving

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SCHEMA = {"type": "object", "properties": {key: {"type": "string"} for key in WORDS[:8]}}
HELLO = {"role": "user", "content": "Hello! " * 40}
BILLING = {"type": "text", "text": "x-anthropic-billing-header:"}

# Below these, a ratio is noise.
LEAST_SECONDS, LEAST_MIB = 0.005, 1.0


def prose(n_bytes: int) -> str:
    return " ".join(random.Random(0).choices(WORDS, k=n_bytes // 4))[:n_bytes]


def chat(*messages: Json, **fields: object) -> Json:
    return {"messages": [HELLO, *messages], **fields}


def said(content: object, role: str = "user", **fields: object) -> Json:
    return {"role": role, "content": content, **fields}


def tools(n: int) -> list[Json]:
    """In a form that each API takes."""
    fields = {"type": "function", "parameters": SCHEMA, "input_schema": SCHEMA}
    return [{"name": f"tool_{i}", "description": prose(200), **fields} for i in range(n)]


def turns(n: int) -> list[Json]:
    return [said(prose(200), ("assistant", "user")[i % 2]) for i in range(n)]


def calls(n: int) -> Json:
    """The results come in the opposite order."""
    made = [{"id": str(i), "function": {"name": "f", "arguments": '{"a": 1}'}} for i in range(n)]
    results = (said("ok", "tool", tool_call_id=str(i)) for i in reversed(range(n)))
    return chat(said("", "assistant", tool_calls=made), *results)


def blocks(n: int) -> Json:
    uses = [{"type": "tool_use", "id": str(i), "name": "f", "input": {}} for i in range(n)]
    results = [{"type": "tool_result", "tool_use_id": str(i), "content": "ok"} for i in range(n)]
    return chat(said(uses, "assistant"), said(results))


def items(n: int) -> Json:
    thought = {"type": "reasoning", "summary": [{"text": "So."}]}
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    return {"input": [HELLO, *n * [thought, call, said("And.", "assistant")]]}


def shaped(schema: Json) -> Json:
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def choosing(values: object) -> Json:
    return chat(tools=[{"name": "f", "parameters": {"enum": values}}])


def names(n: int) -> list[str]:
    return [f"{i:x}" for i in range(n)]


# A path, the larger size, and the body for a size.
SHAPES: dict[str, tuple[str, int, Callable[[int], Json]]] = {
    "bytes of prose": ("/tokenize", 10**7, lambda n: {"content": prose(n)}),
    "bytes of prose in a chat": (CHAT, 10**7, lambda n: chat(said(prose(n)))),
    "spaces": ("/tokenize", 10**6, lambda n: {"content": " " * n + "x"}),
    "spaces and line ends": ("/tokenize", 10**6, lambda n: {"content": " \n" * n + "x"}),
    "letters of one word": ("/v1/completions", 10**6, lambda n: {"prompt": "he" * (n // 2)}),
    "Chinese characters": ("/tokenize", 10**6, lambda n: {"content": "王" * n}),
    "starts of a tag": ("/tokenize", 10**6, lambda n: {"content": "<" * n}),
    "tags in a reply": (CHAT, 10**5, lambda n: chat(said("<think></think>" * n, "assistant"))),
    "times /nothink": (CHAT, 10**5, lambda n: chat(said(" /nothink" * n))),
    "token ids": ("/v1/completions", 10**6, lambda n: {"prompt": [7] * n}),
    "tools": (CHAT, 1000, lambda n: chat(tools=tools(n), tool_choice="required")),
    "tools in messages": (MESSAGES, 1000, lambda n: chat(tools=tools(n))),
    "tools in responses": (RESPONSES, 1000, lambda n: {"input": "Hi", "tools": tools(n)}),
    "messages": (CHAT, 5000, lambda n: chat(*turns(n))),
    "messages in messages": (MESSAGES, 5000, lambda n: chat(*turns(n))),
    "messages in responses": (RESPONSES, 5000, lambda n: {"input": turns(n)}),
    "replies in a row": (CHAT, 50000, lambda n: chat(*n * [said("Hm.", "assistant")])),
    "parts of a message": (CHAT, 10**5, lambda n: chat(said(n * [{"text": "a "}]))),
    "calls and results": (CHAT, 20000, calls),
    "calls in messages": (MESSAGES, 20000, blocks),
    "calls in responses": (RESPONSES, 20000, items),
    "billing lines": (MESSAGES, 200000, lambda n: chat(system=n * [BILLING, "a"])),
    "fractions in a tool": (CHAT, 10**5, lambda n: choosing(n * [1 / 3])),
    "long integers": (CHAT, 10**5, lambda n: choosing(n * [10**30])),
    "empty objects": (CHAT, 300000, lambda n: chat(unknown=n * [{}])),
    "unknown fields": (CHAT, 10**5, lambda n: chat() | dict.fromkeys(names(n), 1)),
    "properties": (CHAT, 20000, lambda n: shaped({"properties": dict.fromkeys(names(n), True)})),
    "required names": (
        CHAT, 20000, lambda n: shaped({"required": names(n), "additionalProperties": SCHEMA})
    ),
    "alternatives": (
        CHAT, 20000, lambda n: shaped({"type": n * ["null"], "anyOf": n * [{"type": "null"}]})
    ),
}  # fmt: skip


def cpu_seconds(pid: int) -> float:
    """By the process's own clock, whose id is what clock_getcpuclockid gives on Linux."""
    return time.clock_gettime(~pid << 3 | 2)


def measure(options: argparse.Namespace, path: str, body: bytes) -> tuple[float, float]:
    """CPU seconds, and the MiB that it adds to the peak."""
    with (
        tempfile.TemporaryFile() as log,
        serving(options, "-c", "64", "-np", "1", "--cache-disk", "0", log=log) as server,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection,
    ):
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # forgets the peak of loading
        seconds, peak = cpu_seconds(server.pid), server.process_figure("VmHWM")
        connection.request("POST", path, body)
        response = connection.getresponse()
        answer = response.read()
        if response.status != 200 and b"prompt is too long" not in answer:
            sys.exit(f"{path}: {response.status} {answer!r}")
        return cpu_seconds(server.pid) - seconds, (server.process_figure("VmHWM") - peak) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the shapes whose names hold this")
    parser.add_argument("--repeat", type=int, default=3, help="runs, of which the fastest counts")
    options = parse_options(parser)
    print(f"{'':36} {'MB':>5} {'CPU s':>7} {'growth':>6} {'MiB':>6} {'growth':>6}")
    steep = []
    for name, (path, n, make) in SHAPES.items():
        if options.only not in name:
            continue
        bodies = [json.dumps(make(size), ensure_ascii=False).encode() for size in (n // 10, n)]
        small, large = (
            min(measure(options, path, body) for _ in range(options.repeat)) for body in bodies
        )
        growth = large[0] / max(small[0], LEAST_SECONDS), large[1] / max(small[1], LEAST_MIB)
        print(
            f"{n:10,} {name:25} {len(bodies[1]) / 1e6:5.1f} {large[0]:7.3f} {growth[0]:6.1f}",
            f"{large[1]:6.1f} {growth[1]:6.1f}",
            flush=True,
        )
        steep += [name] * (max(growth) > 20)
    sys.exit(f"not in proportion: {', '.join(steep)}" if steep else 0)


if __name__ == "__main__":
    main()
