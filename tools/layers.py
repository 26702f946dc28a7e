#!/usr/bin/env python3
"""Check that each folder of src/ includes only itself and the layers below it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = "base quant format text backend model engine check api convert hub server cli".split()
INCLUDE = re.compile(r'\s*#\s*include\s+"([^"/]+)/')


def violations(source: Path) -> Iterator[str]:
    for path in sorted(p for p in source.rglob("*") if p.is_file()):
        folder = path.relative_to(source).parts[0]
        if folder not in LAYERS:
            yield f"{path}: {folder} is not in the list of layers"
            continue
        allowed = LAYERS[: LAYERS.index(folder) + 1]
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            match = INCLUDE.match(line)
            if match and match[1] not in allowed:
                yield f"{path}:{number}: {folder} may not include from {match[1]}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1] if len(sys.argv) > 1 else "src"))) or 0)
