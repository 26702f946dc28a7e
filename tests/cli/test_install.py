"""What `make install` installs, used from a prefix that has been moved."""

import os
import re
import shlex
import subprocess

import pytest
from data import FLASH, ROOT

EXAMPLES = ROOT / "examples"


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(gloam, tmp_path_factory):
    build, folder = gloam.path.parent, tmp_path_factory.mktemp("installed")
    settings = build / "CMakeCache.txt"
    if not settings.exists() or "GLOAM_SANITIZE:BOOL=ON" in settings.read_text():
        pytest.skip("only a plain build is installed")
    output("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.rglob("pkgconfig")).parent


def assert_answers(program):
    assert "</think>" in output(program, FLASH, "Hello!")


def test_installing_keeps_cuda_when_sudo_takes_nvcc_off_the_path(tmp_path):
    (tmp_path / "CMakeCache.txt").write_text("GLOAM_CUDA:BOOL=ON\n")
    plan = output("make", "-n", "install", f"BUILD={tmp_path}", cwd=ROOT, env={"PATH": os.defpath})
    assert re.findall(r"-DGLOAM_CUDA=(\w+)", plan) == ["ON"]


def test_an_old_nvcc_gives_a_build_for_the_cpu_and_says_why(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.5, V11.5.119'\n")
    nvcc.chmod(0o755)
    flags = ["-DGLOAM_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    command = ["cmake", "-G", "Ninja", "-S", ROOT, "-B", tmp_path / "build", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "needs CUDA 12 or later" in done.stderr
    assert ".cu" not in (tmp_path / "build/compile_commands.json").read_text()


def test_the_library_exports_what_the_header_declares(prefix, libraries):
    declared = re.findall(r"\b(gloam_\w+)\(", (prefix / "include/gloam.h").read_text())
    library = next(libraries.glob("libgloam.*"))
    table = "-g" if library.suffix == ".dylib" else "-D"
    symbols = output("nm", table, "--defined-only", library).splitlines()
    assert {line.split()[-1].lstrip("_") for line in symbols} == set(declared)


def test_the_example_links_through_pkg_config(libraries, tmp_path):
    search = os.environ | {"PKG_CONFIG_PATH": str(libraries / "pkgconfig")}
    flags = shlex.split(output("pkg-config", "--cflags", "--libs", "gloam", env=search))
    output("cc", EXAMPLES / "answer.c", "-o", tmp_path / "a", *flags, f"-Wl,-rpath,{libraries}")
    assert_answers(tmp_path / "a")


def test_the_example_links_through_cmake(prefix, tmp_path):
    output("cmake", "-GNinja", "-S", EXAMPLES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path)
    assert_answers(tmp_path / "answer")
    served = re.findall(
        r"(\d+) of (\d+) prompt tokens reused: (.*)", output(tmp_path / "batch", FLASH)
    )
    assert sorted(answer for *_, answer in served) == [
        f"The passkey is {10007 + 11373 * i}." for i in range(8)
    ]
    assert sorted(int(reused) >= 128 for reused, *_ in served) == [False] + 7 * [True]


def test_the_man_page_has_every_flag_of_the_help(gloam, prefix):
    page = (prefix / "share/man/man1/gloam.1").read_text().replace("\\-", "-")
    for section in page.split(".SS gloam ")[1:]:
        command = re.match(r"[a-z]+( [a-z]+)?", section)[0]
        helped = re.findall(
            r"^  (?:-\w+,)? +(--[\w-]+)", gloam(*command.split(), "-h").stdout, re.M
        )
        assert re.findall(r"\\fB(--[\w-]+)", section) == helped
    assert ".SS gloam run MODEL" in page


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("gloam se", "serve"),
        ("gloam template r", "render"),
        ("gloam run de", "demo\ndecoy model.gguf"),
        ("gloam serve demo --po", "--port"),
        ("gloam run demo --po", ""),
        ("gloam run demo --cache-type q", "q8_0\nq4_0"),
    ],
)
def test_bash_completes(prefix, tmp_path, line, offers):
    (tmp_path / "decoy model.gguf").touch()
    script = """. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _gloam gloam "${@: -1}" "${@: -2:1}"; printf '%s\\n' "${COMPREPLY[@]}" """
    completions = prefix / "share/bash-completion/completions/gloam"
    assert output("bash", "-c", script, completions, *line.split(), cwd=tmp_path) == offers + "\n"
