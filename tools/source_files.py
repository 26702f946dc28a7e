"""Reads the C, C++ and CUDA files of src/ just well enough to tell what each one uses."""

import re
from dataclasses import dataclass
from pathlib import Path

SUFFIXES = (".c", ".h", ".cu", ".cuh", ".m")
INCLUDE = re.compile(r'^[ \t]*#\s*(?:include|import)\s*["<]([^">]+)', re.MULTILINE)
NOT_CODE = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL)


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str  # Its path from src/.
    includes: list[tuple[int, str]]  # Line numbers and headers.
    code: str  # Without comments and strings, but with every line in its place.


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def read_sources(source: Path) -> list[SourceFile]:
    files = []
    for path in sorted(p for p in source.rglob("*") if p.is_file()):
        text = path.read_text(encoding="utf-8") if path.suffix in SUFFIXES else ""
        includes = [(line_at(text, m.start()), m[1]) for m in INCLUDE.finditer(text)]
        code = NOT_CODE.sub(lambda m: " " + "\n" * m[0].count("\n"), text)
        files.append(SourceFile(path, path.relative_to(source).as_posix(), includes, code))
    return files
