#!/usr/bin/env python3
"""Write a GGUF of a real model's shape, filled with random weights, for speed measurements.

    synth_gguf.py --model glm-4.7-flash -o flash.gguf
    synth_gguf.py --model glm-5.2 --layers 11 --mix q2k_q3k -o slice.gguf
    synth_gguf.py --model glm-5.3-flash --layers 12 --mix q2k_q3k -o hybrid.gguf

Tensor names, shapes and metadata are those that llama.cpp's converter writes. The text that such
a model produces is noise, and so are its MTP drafts: it measures time, never quality.
"""

import argparse
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from header import aligned, pack_header
from metadata import Value, model_metadata
from shapes import MIXES, MODELS, Model, Tensor, Type, list_tensors
from weights import Bytes, tensor_pieces


def write_at(fd: int, data: bytes | Bytes, offset: int) -> None:
    view = memoryview(data) if isinstance(data, bytes) else data.data
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


def write_gguf(path: Path, metadata: dict[str, Value], tensors: list[Tensor], seed: int) -> None:
    offsets = list(itertools.accumulate((aligned(t.size) for t in tensors), initial=0))
    header = pack_header(metadata, tensors, offsets)
    data_start = aligned(len(header))

    pools: dict[tuple[Type, float], Bytes] = {}
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file, ThreadPoolExecutor(4) as workers:
            file.truncate(data_start + offsets[-1])
            writes = [workers.submit(write_at, file.fileno(), header, 0)]
            for t, offset in zip(tensors, offsets, strict=False):
                position = data_start + offset
                for piece in tensor_pieces(t, pools, seed):
                    writes.append(workers.submit(write_at, file.fileno(), piece, position))
                    position += piece.size
            for write in writes:
                write.result()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_model(path: Path, model: Model, mix: str, mtp: bool = False, seed: int = 0) -> None:
    write_gguf(path, model_metadata(model, mix, mtp), list_tensors(model, mix, mtp), seed)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, required=True)
    parser.add_argument("--mix", choices=MIXES, default="q4_k_m")
    parser.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers")
    parser.add_argument("--mtp", action="store_true", help="append the MTP (NextN) layer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()

    model = MODELS[args.model]
    if args.layers is not None:
        if not model.dense_layers < args.layers <= model.layers:
            parser.error(f"--layers must be {model.dense_layers + 1} to {model.layers}")
        if model.arch == "deepseek2" and {args.layers, args.layers + args.mtp} & {26, 27}:
            parser.error("llama.cpp takes a deepseek2 file of 26 or 27 layers for DeepSeek-V2-Lite")
        model = replace(model, layers=args.layers)
    if args.mtp and not model.is_glm:
        parser.error(f"{model.name} has no MTP layer")
    if args.seed < 0:
        parser.error("--seed cannot be negative")
    try:
        write_model(args.output, model, args.mix, args.mtp, args.seed)
    except OSError as error:
        parser.exit(1, f"cannot write {args.output}: {error.strerror}\n")
    print(f"wrote {args.output}: {args.output.stat().st_size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
