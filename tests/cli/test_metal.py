"""The program on Metal, with the emulator for a GPU."""

import re
import subprocess

import pytest
from data import DSA, GREETING, ROOT

HELLO = ("run", "demo", "-p", "Hello!", "--reasoning", "off", "--temp", 0, "-n", 3)


@pytest.fixture
def self_tests(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: list(tmp_path.glob("gloam/self-tests/*"))


@pytest.fixture
def emulated(gloam, self_tests):
    path = gloam.path.parent / "metal-emulator/gloam"
    if not path.exists():
        pytest.skip("the Metal emulator is built only on x86-64 Linux")
    return type(gloam)(path)


def assert_greets(done):
    assert done.stdout.strip() and GREETING.startswith(done.stdout.strip())


def lacking_address_spaces(source, folder):
    """Clang gives a bare pointer or reference, and a global, address spaces that Metal refuses."""
    (folder / "kernels.metal").write_text(source)
    emulator = ROOT / "tests/metal_emulator"
    command = "clang -x clcpp -cl-std=clc++ -cl-no-stdinc -w -fsyntax-only -Xclang -ast-print"
    paths = [f"-I{folder}", f"-I{emulator}", emulator / "kernels.clcpp"]
    printed = subprocess.check_output([*command.split(), *paths], text=True)
    own = printed.partition("using namespace metal;")[2].partition("\nnamespace {")[0]
    assert "choose_tokens" in own
    variable = r"^(?!__constant|typedef)\w[^(\n]*[=;]"
    return re.findall(f"^.*__generic.*|{variable}", own, re.MULTILINE)


def test_every_pointer_and_global_names_its_address_space(emulated, tmp_path):
    source = (emulated.path.parent.parent / "metal/kernels.metal").read_text()
    assert not lacking_address_spaces(source, tmp_path)
    faults = [
        "const int LIMIT = 1;",
        "struct Row { const float *at; };",
        "INLINE void clear(float &x) { x = 0.0F; }",
        "INLINE uint bits_of(float x) { return *reinterpret_cast<uint *>(&x); }",
    ]
    assert len(lacking_address_spaces(source + "\n".join(faults), tmp_path)) == len(faults)


def test_kernels_are_tested_on_the_first_start_alone(emulated, self_tests, monkeypatch):
    done = emulated(*HELLO)
    assert_greets(done)
    assert len(self_tests()) == 1
    monkeypatch.setenv("GLOAM_EMULATOR_FAULT", "barriers")
    assert "Memory plan on metal" in emulated("info", "demo").stdout
    assert "failed its check" in emulated("info", "demo", "--cache-type", "q8_0", status=1).stderr


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("compile", "the kernels do not compile: error:"), ("barriers", "attend decode rows=3")],
)
def test_a_faulty_gpu_is_an_error(emulated, self_tests, monkeypatch, fault, reason):
    monkeypatch.setenv("GLOAM_EMULATOR_FAULT", fault)
    for flags in ((), ("--backend", "metal")):
        complaint = emulated.complaint(*HELLO, *flags)
        assert "failed its check" in complaint and reason in complaint
        assert "--backend cpu" in complaint and not self_tests()
    assert_greets(emulated(*HELLO, "--backend", "cpu"))


def test_check_stops_at_kernels_that_do_not_compile(emulated, monkeypatch):
    monkeypatch.setenv("GLOAM_EMULATOR_FAULT", "compile")
    done = emulated("check", "--small", status=1)
    assert "do not compile" in done.stderr and done.stdout.count("FAIL") <= 1


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ([], "slots-2"),
        (["--max-experts", 1], "slots"),
        (["--kernel", "experts=slots-unfused"], "slots-unfused"),
    ],
)
def test_the_down_kernel_follows_the_active_experts_or_is_forced(emulated, flags, kernel):
    lines = emulated("info", DSA, *flags).stdout
    assert re.search(r"^  experts +experts=(\S+)", lines, re.MULTILINE)[1] == kernel


def test_a_kernel_is_timed_against_the_roofline(emulated):
    words = "decode rows=1 width=2048"
    line = emulated("check", "--time", "--op", "route", "--case", words).stdout.splitlines()[-1]
    assert "[f32]" in line and float(line.split()[0]) > 0


def test_a_model_beyond_the_working_set_runs_and_names_the_sysctl(emulated, monkeypatch):
    monkeypatch.setenv("GLOAM_EMULATOR_FAULT", "memory")
    command = "`sudo sysctl iogpu.wired_limit_mb=12288`"
    done = emulated(*HELLO, "-c", 64)
    assert_greets(done)
    assert re.search(r"the GPU holds [1-9]\d* of", done.stderr) and command in done.stderr
    assert command in emulated("info", "demo", "-c", 64).stdout
    assert command not in emulated("info", "demo", "--vram", "1M", status=1).stderr


def test_the_formula_has_every_dependency_of_the_build():
    group = (ROOT / "tools/setup.sh").read_text().partition("    build)")[2].partition(";;")[0]
    needed = set(re.findall(r"need \S+ (\w\S*)", group))
    listed = re.findall(r'depends_on "(\S+)"', (ROOT / "Formula/gloam.rb").read_text())
    assert "jansson" in needed and needed <= set(listed)


def test_the_formula_names_its_branch():
    """Homebrew clones `master` otherwise, whatever the repository's default is."""
    assert re.search(r'^  head .*branch: "main"', (ROOT / "Formula/gloam.rb").read_text(), re.M)
