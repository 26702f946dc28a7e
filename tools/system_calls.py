"""Finds calls to the operating system outside src/base/os/.

Other code may use ISO C and the project's libraries, and a GPU's back end its driver. The ISO
functions that take a path or read the environment count as the system's, since Windows does not
read their strings as UTF-8.
"""

import re
from collections.abc import Iterator

from source_files import SourceFile, line_at

STANDARD = """assert ctype errno float inttypes limits math setjmp stdalign stdarg stdatomic stdbool
    stddef stdint stdio stdlib string time"""
# These reach no further than the compiler: comparisons of strings, macros for lists, intrinsics.
EXTENSIONS = "strings sys/queue immintrin arm_neon"
LIBRARIES = """gloam jansson pcre2 utf8proc sodium xxhash microhttpd curl/curl mpi
    png jpeglib jerror webp/demux"""
HEADERS = {f"{name}.h" for name in f"{STANDARD} {EXTENSIONS} {LIBRARIES}".split()}
CPP_HEADER = re.compile(r"(?!(thread|mutex|condition_variable|filesystem|fstream|csignal)$)\w+")
DRIVERS = {
    "backend/cuda/": ("cuda",),
    "backend/metal/": ("Metal/", "Foundation/"),
    "backend/vulkan/": ("vulkan/",),
}

# Functions that a permitted header declares, or brings in on some system.
CALLS = """open openat creat close read pread write pwrite lseek stat fstat lstat access mkdir
    unlink rmdir symlink readlink realpath rename remove fopen freopen fdopen fileno popen tmpfile
    mk[sd]temp f?truncate fsync flock fcntl f(un)?lockfile getline getdelim opendir mmap munmap
    madvise sysconf posix_\\w+ (secure_)?getenv setenv unsetenv putenv system fork exec[lv]p?e?
    getp?pid kill raise signal sigaction alarm isatty ioctl u?sleep nanosleep clock_gettime
    gettimeofday (local|gm)time_r pthread_\\w+ sched_\\w+ dl(open|sym|close) socket bind listen
    connect accept recv send shutdown [gs]etsockopt getaddrinfo inet_pton poll select"""
CALL = re.compile(rf"(?:(\w+)[ \t*&]+)?(?<![.>:\w])({'|'.join(CALLS.split())})\(")
CALLABLE = re.compile(r"(?:\(\*|\w \*|\bauto )(\w+)(?:[,)]| =)")  # A pointer or a lambda.
CONDITIONAL = re.compile(r"^[ \t]*#\s*(?:if|elif).*\b(_WIN32|__linux__|__GLIBC__)\b", re.MULTILINE)


def is_permitted(file: SourceFile, header: str) -> bool:
    drivers = [
        start for home, starts in DRIVERS.items() if file.name.startswith(home) for start in starts
    ]
    return (
        header in HEADERS or header.startswith(tuple(drivers)) or bool(CPP_HEADER.fullmatch(header))
    )


def calls_in(file: SourceFile) -> Iterator[tuple[int, str]]:
    """The uses of system functions, apart from names that the file itself declares."""
    matches = list(CALL.finditer(file.code))
    declared = {m[2] for m in matches if m[1] not in (None, "return", "else")}
    declared |= set(CALLABLE.findall(file.code))
    return ((line_at(file.code, m.start(2)), m[2]) for m in matches if m[2] not in declared)


def find_system_calls(files: list[SourceFile]) -> Iterator[str]:
    folders = {file.name.split("/")[0] for file in files} | {"base"}
    for file in (file for file in files if not file.name.startswith("base/os/")):
        for number, header in file.includes:
            is_own = header.split("/")[0] in {*folders, ".", ".."}
            if not is_own and not is_permitted(file, header):
                yield f"{file.path}:{number}: only base/os/ may include {header}"
        for number, name in calls_in(file):
            yield f"{file.path}:{number}: only base/os/ may call {name}"
        for match in CONDITIONAL.finditer(file.code):
            number = line_at(file.code, match.start())
            yield f"{file.path}:{number}: only base/os/ may test {match[1]}"
