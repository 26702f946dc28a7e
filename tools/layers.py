#!/usr/bin/env python3
"""Check that each folder of src/ includes only itself and the layers below it.

Headers are named by their path from src/, since a relative path would hide the layer. The kernels
of a device are private: only their own folder includes them.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = """
    base quant format text ops backend model cache executor engine runtime
    check api convert hub server cluster cli
""".split()
PRIVATE = ("backend/cpu/kernels/", "backend/cuda/", "backend/metal/")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')


def objection(includer: str, header: str) -> str | None:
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
    for path in sorted(p for p in source.rglob("*") if p.is_file()):
        name = path.relative_to(source)
        if name.parts[0] not in LAYERS:
            yield f"{path}: {name.parts[0]} is not in the list of layers"
            continue
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            match = INCLUDE.match(line)
            if match and (reason := objection(name.as_posix(), match[1])):
                yield f"{path}:{number}: {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1] if len(sys.argv) > 1 else "src"))) or 0)
