import pytest

from portability import find_unportable
from source_files import read_sources


def findings(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return [line.removeprefix(f"{folder}/") for line in find_unportable(read_sources(folder))]


@pytest.mark.parametrize(
    "line",
    [
        "int n = __builtin_clz(x);",
        "struct __attribute__((packed)) s;",
        "int n = ({ 1; });",
        "int n = a ?: b;",
        "unsigned long n;",
        "size_t n = 4UL << 30;",
    ],
)
def test_a_header_is_held_to_msvc_only_if_nvcc_reads_it(tmp_path, line):
    assert findings(tmp_path, {"a.h": line, "a.c": '#include "a.h"'}) == []
    (found,) = findings(tmp_path, {"a.cu": '#include "a.h"'})
    assert found.startswith("a.h:1: ")


@pytest.mark.parametrize("line", ["strndup(a, 1);", "__builtin_ctzl(a);", "TAILQ_LAST(a, b);"])
def test_what_windows_lacks_is_found_in_any_file(tmp_path, line):
    (found,) = findings(tmp_path, {"a.c": line})
    assert line.partition("(")[0] in found


def test_portable_cuda_passes(tmp_path):
    text = "unsigned long long n = std::max({1ULL, 2ULL}); __builtin_assume(n); /* a long or */"
    assert findings(tmp_path, {"a.cu": text}) == []
