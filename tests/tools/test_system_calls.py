import pytest

from source_files import read_sources
from system_calls import find_system_calls


def findings(folder, name, text):
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text(text)
    return [
        line.removeprefix(f"{folder / name}:") for line in find_system_calls(read_sources(folder))
    ]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("#include <unistd.h>", "include unistd.h"),
        ('#  include "sys/mman.h"', "include sys/mman.h"),
        ("#include <windows.h>", "include windows.h"),
        ("#include <thread>", "include thread"),
        ("#include <cuda_runtime.h>", "include cuda_runtime.h"),
        ("    return close(descriptor);", "call close"),
        ('    FILE *f = fopen(path, "r");', "call fopen"),
        ("    pthread_mutex_lock(&lock);", "call pthread_mutex_lock"),
        ("#if defined(_WIN32)", "test _WIN32"),
    ],
)
def test_the_system_is_used_only_in_base_os(tmp_path, line, reason):
    text = f"/* Two\n lines. */\n{line}\n"
    assert findings(tmp_path / "a", "model/a.c", text) == [f"3: only base/os/ may {reason}"]
    assert findings(tmp_path / "b", "base/os/posix/a.c", text) == []


def test_standard_c_drivers_and_namesakes_pass(tmp_path):
    text = """#include <cuda_runtime.h>
        #include <stdio.h>
        #include <vector>
        #include "base/error.h"
        void open();
        void g(int (*send)(int)) { const auto write = [] {}; write(); send(1); }
        void f() { device->read(x); transit.close(); os_file_write(x); open(); puts("fork()"); }"""
    assert findings(tmp_path, "backend/cuda/a.cu", text) == []
