"""Finds files of src/ that depend on each other in a circle.

A module is x.c with x.h. Two graphs must have no circle: that of the headers which modules include,
and that of the functions and tables which one source file takes from another.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from source_files import SourceFile

# clang-format starts each definition and declaration in the first column, and indents each body.
FUNCTION = re.compile(r"^(?=\w)([^(){};=#]*?)\b(\w+)\([^{};]*\)\s*\{", re.MULTILINE)
TABLE = re.compile(r"^(?=\w)([^(){};=#\n]*?)\b(\w+)(?:\[\w*\])* =", re.MULTILINE)
DECLARATION = re.compile(r"^(?!static|typedef)\w[^{};#]*;", re.MULTILINE)
LOCAL = re.compile(r"\b(static|constexpr)\b|::$")
NAME = re.compile(r"(?<![.>\w])[A-Za-z_]\w*")

Graph = dict[str, dict[str, str]]  # What each module depends on, and why.


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def include_graph(files: dict[str, SourceFile]) -> Graph:
    graph: Graph = defaultdict(dict)
    for name, file in files.items():
        for _, header in file.includes:
            if header in files and module_of(header) != module_of(name):
                graph[module_of(name)][module_of(header)] = f"{name} includes {header}"
    return graph


def definitions(file: SourceFile) -> dict[str, bool]:
    """Each name that the file defines, and whether other files can link to it."""
    matches = (*FUNCTION.finditer(file.code), *TABLE.finditer(file.code))
    return {m[2]: not LOCAL.search(m[1]) for m in matches if m[2] != "__attribute__"}


def headers_seen(files: dict[str, SourceFile], name: str) -> list[str]:
    seen = [name]
    for includer in seen:
        seen += [h for _, h in files[includer].includes if h in files and h not in seen]
    return seen[1:]


def symbol_graph(files: dict[str, SourceFile]) -> Graph:
    sources = {name: definitions(file) for name, file in files.items() if not name.endswith("h")}
    declared = {
        name: set(NAME.findall(" ".join(DECLARATION.findall(file.code))))
        for name, file in files.items()
    }
    # A name links two files if both see a header that declares it.
    headers = {name: set(headers_seen(files, name)) for name in sources}
    homes = defaultdict(list)
    for name, defined in sources.items():
        for symbol in (symbol for symbol, is_public in defined.items() if is_public):
            homes[symbol].append(name)
    graph: Graph = defaultdict(dict)
    for name, defined in sources.items():
        for symbol in sorted(set(NAME.findall(files[name].code)) - defined.keys()):
            for home in homes.get(symbol, ()):
                if any(symbol in declared[header] for header in headers[name] & headers[home]):
                    graph[name][home] = f"{name} uses {symbol}"
    return graph


def shortest_circle(graph: Graph, start: str) -> list[str]:
    """The nodes on the shortest way from `start` back to it, or none."""
    paths, seen = [[start]], {start}
    for path in paths:
        for following in graph.get(path[-1], {}):
            if following == start:
                return path
            if following not in seen:
                seen.add(following)
                paths.append([*path, following])
    return []


def find_circles(sources: list[SourceFile]) -> Iterator[str]:
    files = {file.name: file for file in sources}
    for graph in (include_graph(files), symbol_graph(files)):
        reported: set[str] = set()
        for node in sorted(graph):
            circle = [] if node in reported else shortest_circle(graph, node)
            reported.update(circle)
            if circle:
                steps = zip(circle, [*circle[1:], node], strict=True)
                yield "a circle: " + "; ".join(graph[a][b] for a, b in steps)
