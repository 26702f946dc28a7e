#!/usr/bin/env python3
"""Fill a folder with what the fuzz targets need: seeds, dictionaries and a model's tokenizer.

Usage: seeds.py FOLDER
"""

import base64
import itertools
import json
import re
import shutil
import struct
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "bench"))

from header import aligned, pack_header  # noqa: E402
from metadata import model_metadata  # noqa: E402
from shapes import F32, MODELS, Model, Tensor, list_tensors  # noqa: E402

Seeds = Iterator[tuple[object, object]]  # a name, and bytes or what to write as JSON

# No two dimensions are equal, so that one can be changed wherever it stands.
ODD_SHAPE = dict(
    embd=12, dense_ff=9, expert_ff=7, q_rank=11, kv_rank=13, nope_dim=6, rope_dim=4, v_dim=10
)
BLOCK_SHAPE = dict(
    embd=256, dense_ff=96, expert_ff=32, q_rank=160, kv_rank=128, nope_dim=32, rope_dim=32, v_dim=64
)
TOOLS = json.loads("""[{"function": {"name": "f", "parameters": {
    "$defs": {"n": {"type": "integer"}}, "additionalProperties": {"anyOf": [{"type": "array"}]},
    "properties": {"s": {"type": "string"}, "b": {"type": "boolean"}, "r": {"$ref": "#/$defs/n"},
                   "u": {"type": ["string", "null"]}, "e": {"enum": ["1", 2]}}}}}]""")
CALL = "<tool_call>f<arg_key>s</arg_key><arg_value>a</arg_value></tool_call>"
SCHEMAS = json.loads((ROOT / "tests/fuzz/schemas.json").read_bytes())


def cases(name: str) -> Any:
    return json.loads((ROOT / "tests/data" / name).read_bytes())["cases"]


def joined(tensors: list[Tensor], m: Model) -> Iterator[Tensor]:
    """As in the files that keep several matrices in one tensor."""
    wholes = {
        "attn_v_b": ("attn_kv_b", (m.kv_rank, m.heads * (m.nope_dim + m.v_dim))),
        "attn_v": ("attn_qkv", (m.embd, (m.heads + 2 * m.kv_heads) * m.v_dim)),
        "ffn_up_exps": ("ffn_gate_up_exps", (m.embd, 2 * m.expert_ff, m.experts)),
    }
    for t in tensors:
        part = t.name.split(".", 2)[-1].rpartition(".")[0]
        if part in wholes:
            whole, shape = wholes[part]
            yield replace(t, name=t.name.replace(part, whole), shape=shape[-len(t.shape) :])
        elif part not in ("attn_k_b", "attn_q", "attn_k", "ffn_gate_exps"):
            yield t


def split_part(index: int) -> bytes:
    keys = {"split.no": index, "split.count": 2, "split.tensors.count": 2}
    header = pack_header({**keys}, [Tensor(f"t{index}", (8,), F32, 0)], [0])
    return header.ljust(aligned(len(header)) + 32, b"\0")


def gguf() -> Seeds:
    """Of a model only the header, with room for each tensor to grow."""
    yield "split", split_part(0) + split_part(1)
    shapes = {"bf16": ODD_SHAPE, "q4_k_m": BLOCK_SHAPE}
    kinds = itertools.product(MODELS.items(), shapes.items(), ("", "-joined"))
    for (name, real), (mix, shape), joint in kinds:
        sizes: dict[str, Any] = shape | dict(layers=3 if real.index_heads else 2, vocab=330)
        sizes |= dict(dense_layers=min(real.dense_layers, 1), experts=3, experts_used=2, heads=2)
        sizes |= dict(kv_heads=min(real.kv_heads, 1), index_heads=5 * bool(real.index_heads))
        sizes |= dict(index_dim=32, index_top_k=4, mtp_has_own_vocab=False)
        if real.linear_dim:
            if mix != "bf16" or joint:
                continue  # Its streams' weights alone would fill the file, and it joins no tensors.
            sizes |= dict(layers=4, linear_dim=16, rope_dim=0)
        model = replace(real, **sizes)
        tensors = list_tensors(model, mix, model.is_glm)
        tensors = list(joined(tensors, model)) if joint else tensors
        rooms = (aligned(t.size * (3 if mix == "bf16" else 1)) for t in tensors)
        offsets = list(itertools.accumulate(rooms, initial=0))
        assert offsets[-1] < 1 << 20
        metadata = model_metadata(model, mix, model.is_glm)
        metadata |= {"general.alignment": 32, "general.sampling.temp": 0.5, "split.count": 1}
        metadata |= {"tokenizer.chat_template": "<arg_key>", "general.sampling.top_k": 40}
        yield f"{name}-{mix}{joint}", pack_header(metadata, tensors, offsets)


def safetensors() -> Seeds:
    kinds = [("F32", [2, 3], 24), ("F16", [5], 10), ("BF16", [4, 1], 8), ("F8_E4M3", [16, 16], 256)]
    for dtype, shape, size in kinds:
        header = {"__metadata__": {}, "w": dict(dtype=dtype, shape=shape, data_offsets=[0, size])}
        text = json.dumps(header).encode()
        yield dtype, text
        yield f"{dtype}-whole", struct.pack("<Q", len(text)) + text + bytes(size)


def tokenizer() -> Seeds:
    return enumerate(case["text"].encode() for case in cases("goldens/tokenizer.json"))


def calls() -> Seeds:
    outputs = [case["output"] for case in cases("tool-parse.json")]
    for key, value in zip("sbruex", ["a END", "True", "9" * 20, "null", "2", "[{}]"], strict=True):
        outputs.append("</think>" + CALL.replace(">s<", f">{key}<").replace(">a<", f">{value}<"))
    for i, output in enumerate(outputs):
        yield i, bytes([4 + 8 * (i % 4) + 128 * (i % 3 == 0)]) + output.encode()
    yield "json", b'D</think><tool_call>\n{"name": "f", "arguments": {"a": "\\"}"}}\n</tool_call>'


def grammar() -> Seeds:
    yield "gbnf", b'\0root ::= a "\\x41"? | [^a-c]{1,3} # b\na ::= (root | "") . a* "b"'
    lark = b'?start: s\ns.1: s "+"i [N] -> x\n | /a|b/s~1..2\nN: "0".."9"+ WS\n'
    yield "lark", b"\1" + lark + b'%import common.WS\n%ignore " "'
    yield "regex", b"\2(?i)(?P<a>[\\w-]{2,}|\\u00e9)+?\\d\\S$"
    yield "pattern", b"\3(^|/)(?!a*$)(?=.{3}b)[^\\s]*"


def schema() -> Seeds:
    return enumerate(SCHEMAS)


def request() -> Seeds:
    flat = TOOLS[0]["function"]
    hello = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "prompt": [[1, 2]]}
    custom = {"type": "custom", "name": "f"}
    settings: list[dict[str, Any]] = [
        dict(temperature=0.5, top_p=0.9, top_k=4, min_p=0.1, seed=1, n=1, max_tokens=9, stop="e"),
        dict(logit_bias={"7": 3}, presence_penalty=1, frequency_penalty=1, ignore_eos=False),
        dict(logprobs=True, top_logprobs=2, stream=True, stream_options={"include_usage": True}),
        dict(thinking={"budget_tokens": 2}, thinking_budget=1, stop_sequences=["a", "ab"]),
        dict(tools=TOOLS, tool_choice="required", parallel_tool_calls=False),
        dict(tools=TOOLS, tool_choice="none", prompt="<sop>", suffix="", echo=False),
        dict(tools=[flat | {"input_schema": {}}], tool_choice={"type": "tool", "name": "f"}),
        dict(tools=[custom, {"type": "namespace", "name": "n", "tools": [custom]}]),
        dict(response_format={"type": "json_schema", "json_schema": {"schema": SCHEMAS[1]}}),
        dict(text={"format": {"type": "json_object"}}, output_config={"effort": "low"}),
    ]
    bodies = [hello | more for more in settings] + [c["request"] for c in cases("chat-render.json")]
    for i, body in enumerate(bodies):
        yield i, body | {"format": i % 8 * (i >= 8) or 1, "output": f"a</think>b{CALL}<|user|>"}


def cache() -> Seeds:
    def page(index: int, n_tokens: int = 64, damage: int = 0, rows: int = 0x38) -> bytes:
        return bytes([index, n_tokens - 1, 64, damage, 40, 1, ord("7"), *[rows] * 25])

    yield "whole", page(0) + page(1) + page(2, 20)
    yield "not-finite", page(0, rows=0xFF) + page(1, 9, rows=0x7C)
    yield "siblings", page(0, 9) + page(0, 30) + page(1) + b"\x10"
    for damage in range(1, 5):
        yield f"damage-{damage}", page(0) + page(1, damage=damage)


def image() -> Seeds:
    """Five pixels by three, with EXIF data that turns them."""
    files = {
        "png": "iVBORw0KGgoAAAANSUhEUgAAAAUAAAADCAYAAABbNsX4AAAAGmVYSWZNTQAqAAAACAABARIAAwAAAA"
        "EABgAAAAAAANZnS2kAAAAUSURBVHicY+Tk5ORkQANM6AI4BQEJfgAqIKc8FAAAAABJRU5ErkJggg==",
        "jpeg": "/9j/4AAQSkZJRgABAQAAAQABAAD/4QAiRXhpZgAATU0AKgAAAAgAAQESAAMAAAABAAYAAAAAAAD/2w"
        "BDAP//////////////////////////////////////////////////////////////////////////"
        "////////////wAALCAADAAUBAREA/8QAFAABAAAAAAAAAAAAAAAAAAAAA//EABQQAQAAAAAAAAAAAA"
        "AAAAAAAAD/2gAIAQEAAD8AN//Z",
        "webp": "UklGRlIAAABXRUJQVlA4WAoAAAAYAAAABAAAAgAAVlA4TBEAAAAvBIAAEAfQhCY0oQmBiOh/AABFWE"
        "lGGgAAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA",
    }
    return ((name, base64.b64decode(text)) for name, text in files.items())


# Each target's seeds, and the sources whose string literals make its dictionary.
TARGETS = {
    gguf: "format/gguf*.c model/*.c text/tokenizer/tokenizer.c text/tokenizer/splitter.c",
    safetensors: "format/safetensors.c quant/quant.c",
    tokenizer: "text/chat/chat.c text/tokenizer/tokenizer.c",
    calls: "text/tokenizer/tags.c text/chat/call_reader.c text/chat/arguments.c",
    schema: "text/grammar/schema*.c text/grammar/regex.c",
    grammar: "text/grammar/rules.c text/grammar/regex.c text/grammar/scanner.c",
    request: "server/*_request.c server/shared_fields.c server/content.c server/tools.c "
    "text/chat/chat.c text/tokenizer/tags.c",
    cache: "server/store.c",
    image: "vision/*.c",
}


def dictionary(patterns: str) -> str:
    paths = (path for pattern in patterns.split() for path in (ROOT / "src").glob(pattern))
    literals = (re.findall(r'"((?:[^"\\\n]|\\.)*)"', path.read_text()) for path in paths)
    words = {word for found in literals for word in found if re.fullmatch(r"[^ %\\]{2,40}", word)}
    return "".join(f'"{word}"\n' for word in sorted(words) if not word.endswith(".h"))


def main(folder: Path) -> None:
    for seeds, sources in TARGETS.items():
        own = folder / "seeds" / seeds.__name__
        own.mkdir(parents=True, exist_ok=True)
        for name, seed in seeds():
            data = seed if isinstance(seed, bytes) else json.dumps(seed).encode()
            (own / str(name)).write_bytes(data)
        (folder / f"{seeds.__name__}.dict").write_text(dictionary(sources))
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    shutil.copyfile(ROOT / "models/tiny-flash-q4_k_m.gguf", folder / "toy.gguf")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
