"""Finds what would not compile on Windows, or would compute something else there.

Only base/os is compiled for Windows with every change, and the CUDA sources only by MSVC's nvcc.
"""

import re
from collections.abc import Iterator

from circles import headers_seen
from source_files import SourceFile, line_at

NOT_ON_WINDOWS = ("base/os/posix/", "backend/metal/", "cluster/", "cli/mpi/")
QUEUE_HEADER = "base/os/windows/include/sys/queue.h"
QUEUE_MACRO = re.compile(r"\b(?:LIST_(?:INSERT|FOREACH)|SLIST_|S?TAILQ_|SIMPLEQ_|CIRCLEQ_)\w*")

MISSING_FUNCTIONS = """aligned_alloc asprintf explicit_bzero fmemopen memrchr mempcpy open_memstream
    qsort_r reallocarray strchrnul strndup strptime strsep strverscmp timegm wcwidth"""
FOR_ALL = {
    "Windows' C library lacks": rf"(?<![.>])\b({'|'.join(MISSING_FUNCTIONS.split())})(?=\()",
    "long has 32 bits on Windows:": r"\b(__builtin_(clz|ctz|ffs|popcount)l\b|1U?L(?= << [3-6]\d))",
}
FOR_CUDA = {
    "MSVC does not accept": r"""(?x)
        \b(__builtin_(?!assume|expect)\w+ | _*typeof_* | __int128\w* | __asm__ | u(int|short|long)
            | and | or | not)\b
        | __attribute__(?!\(\((format|always_inline)) | \?: | \bcase\ \w+\ \.\.\.
        | (?<![\w>)\]])\(\{""",
    "long has 32 bits on Windows:": r"(?<!long )\blong\b(?! long)|\b\d+U?L\b",
}


def breaches(file: SourceFile, rules: dict[str, str]) -> Iterator[str]:
    for reason, pattern in rules.items():
        for match in re.finditer(pattern, file.code):
            yield f"{file.path}:{line_at(file.code, match.start())}: {reason} {match[0]}"


def find_unportable(sources: list[SourceFile]) -> Iterator[str]:
    files = {file.name: file for file in sources}
    kernels = [name for name in files if name.endswith(".cu")]
    seen_by_nvcc = {*kernels, *(header for name in kernels for header in headers_seen(files, name))}
    queue_macros = (
        files[QUEUE_HEADER].code.replace("(", " ").split() if QUEUE_HEADER in files else []
    )
    for file in (file for file in sources if not file.name.startswith(NOT_ON_WINDOWS)):
        yield from breaches(file, FOR_ALL)
        if file.name in seen_by_nvcc:
            yield from breaches(file, FOR_CUDA)
        for match in QUEUE_MACRO.finditer(file.code):
            if match[0] not in queue_macros:
                number = line_at(file.code, match.start())
                yield f"{file.path}:{number}: {QUEUE_HEADER} lacks {match[0]}"
