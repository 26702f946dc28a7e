#!/usr/bin/env python3
"""Checks the structure of src/.

Each folder includes only itself and the layers below it. Headers are named by their path from src/,
since a relative path would hide the layer. The kernels of a device and the code for one operating
system are private to their folder. Only base/os/ calls the system, and no files depend on each
other in a circle. Nothing is used that Windows lacks. Only model/ and convert/ ask which family a
model has.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from circles import find_circles
from portability import find_unportable
from source_files import line_at, read_sources
from system_calls import find_system_calls

LAYERS = """
    base quant format vision text ops backend model cache executor engine runtime
    check api convert hub server cluster cli
""".split()
PRIVATE = (
    "backend/cpu/kernels/",
    "backend/cuda/",
    "backend/metal/",
    "backend/vulkan/",
    "base/os/posix/",
    "base/os/windows/",
)
FAMILY = re.compile(r"\bmodel_family\b|\bfamily_\w+\(|(?:\.|->)family\b")


def forbidden(includer: str, header: str) -> str | None:
    folder, other = includer.split("/")[0], header.split("/")[0]
    if ".." in header.split("/") or other == ".":
        return f"name {header} by its path from src/"
    if other in LAYERS[LAYERS.index(folder) + 1 :]:
        return f"{folder} may not include from {other}"
    for private in PRIVATE:
        if header.startswith(private) and not includer.startswith(private):
            return f"{header} is private to {private}"
    return None


def violations(source: Path) -> Iterator[str]:
    files = read_sources(source)
    for file in files:
        folder = file.name.split("/")[0]
        if folder not in LAYERS:
            yield f"{file.path}: {folder} is not in the list of layers"
            continue
        for number, header in file.includes:
            if reason := forbidden(file.name, header):
                yield f"{file.path}:{number}: {reason}"
        if folder not in ("model", "convert") and (match := FAMILY.search(file.code)):
            number = line_at(file.code, match.start())
            yield f"{file.path}:{number}: only model/ and convert/ may ask for a model's family"
    yield from find_system_calls(files)
    yield from find_unportable(files)
    yield from find_circles(files)


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1] if len(sys.argv) > 1 else "src"))) or 0)
