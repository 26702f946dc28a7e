import os
import re
import shlex
import subprocess

import pytest
from data import HELDOUT, ROOT


def commands_of(gloam):
    return re.findall(r"^  (\w+(?: \w+)?) ", gloam("--help").stdout, re.MULTILINE)


def test_every_command_has_help_and_every_flag_is_in_the_manual(gloam):
    pages = [*(ROOT / "docs").glob("*.md"), *(ROOT / "docs/reference").glob("*.md")]
    manual = "".join(page.read_text() for page in pages)
    assert {"run", "bench", "template render"} <= set(commands_of(gloam))
    for command in commands_of(gloam):
        text = gloam(*command.split(), "--help").stdout
        assert f"Usage: gloam {command}" in text
        assert text == gloam("help", *command.split()).stdout
        for short, long in re.findall(r"^  (?:(-\w+),)? +(--[\w-]+)", text, re.MULTILINE):
            assert long in manual or (short and re.search(f"`{short}[ `]", manual)), long


def test_version(gloam):
    assert re.fullmatch(r"gloam \d+\.\d+\.\d+\n", gloam("--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Usage:"),
        ("rnu demo", "did you mean 'run'?"),
        ("benchmark demo", "did you mean 'bench'?"),
        ("template", "did you mean 'template render'?"),
        ("template prase", "did you mean 'template parse'?"),
        ("hlep", "did you mean 'help'?"),
        ("--verison", "did you mean '--version'?"),
        ("-m model.gguf", "a command comes first, as in 'gloam run demo'"),
        ("frobnicate", "unknown command 'frobnicate'\n"),
        ("model.gguf -p Hi", "a command comes first, as in 'gloam run model.gguf'"),
        ("run demo -hf a/b", "hf:OWNER/REPO"),
        ("run demo --repeat-penalty 1.1", "frequency_penalty"),
        ("run demo -ctk", "-ctk needs a value"),
        ("run demo -ctk q2_k", "--cache-type needs one of"),
        ("quantize demo out Q8_0 --split-max-size 5", "such as 500M"),
        ("run demo --top_k 1", "did you mean '--top-k'?"),
        ("run demo --temperature 1", "did you mean '--temp'?"),
        ("run demo --hlep", "did you mean '--help'?"),
        ("serve demo --flash-atn on", "did you mean '--flash-attn'?"),
        ("serve demo --reasoning-format none", "apart from the answer"),
        ("run demo --profile", "run does not take --profile"),
        ("run", "needs a model"),
        ("run demo hello", "unexpected argument 'hello'"),
        ("run demo -p", "-p needs a value"),
        ("run demo -p a -f b", "--prompt cannot go with --file"),
        ("run demo --raw", "--raw needs a text"),
        ("run demo --json=yes", "takes no value"),
        ("run demo -n 1x", "whole number"),
        ("run demo -n 99999999999999999999", "whole number"),
        ("run demo --draft 16", "from 0 to 15"),
        ("run demo -ub 16385", "from 1 to 16384"),
        ("run demo --temp nan", "needs a number"),
        ("run demo --top-p 1.5", "from 0 to 1"),
        ("run demo --backend gpu", "auto|ref|cpu|cuda"),
        ("run demo --cache-type q2_k", "f32|f16"),
        ("bench demo -p 1,,2", "whole number"),
        ("bench demo -p " + ",".join("1" * 33), "at most 32"),
        ("perplexity demo", "needs --file"),
        ("template render", "needs --format"),
    ],
)
def test_bad_usage_is_explained(gloam, arguments, words):
    assert words in gloam.complaint(*shlex.split(arguments), status=2)


def test_a_first_word_shows_the_help_of_its_commands(gloam):
    both = gloam("template", "render", "-h").stdout + "\n" + gloam("template", "parse", "-h").stdout
    assert gloam("template", "--help").stdout == gloam("help", "template").stdout == both


def test_a_mistyped_model_gets_a_suggestion(gloam):
    assert "did you mean 'glm-4.7-flash'?" in gloam.complaint("run", "glm4.7-flash")
    assert "No such file" in gloam.complaint("run", "glm-4.7-flash.gguf")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-ctk q8_0", "--cache-type q8_0"),
        ("-t 7 --threads -1 --color --prio 2", ""),
        ("--spec-type none", "--draft 0"),
        ("--draft 0 --spec-type draft-mtp --spec-draft-n-max=3", "--draft 3"),
        ("--backend ref -ngl 0", "--backend cpu"),
    ],
)
def test_llama_cpp_flags_set_their_counterparts(gloam, theirs, ours):
    def plan(flags):
        lines = gloam("info", "demo", *flags.split()).stdout.splitlines()
        return [line for line in lines if "free" not in line and "argin" not in line]

    assert plan(theirs) == plan(ours)


def test_llama_cpp_flags_without_a_counterpart_say_why(gloam):
    flags = "-fa demo -ngl 99 -fa on --jinja --fit off -fitt 1024 -ctv q8_0 -np 4 -p Hi -n 0"
    flags += " --repeat-penalty 1.0"
    noted = re.findall(
        r"^gloam: (\S+) has no effect: \S", gloam("run", *flags.split()).stderr, re.M
    )
    assert noted == "-fa -ngl -fa --jinja --fit -fitt -ctv -np --repeat-penalty".split()


def test_spellings_of_a_flag_agree(gloam):
    expected = gloam.json("tokenize", "demo", "-p", "-a=b")
    assert gloam.json("tokenize", "--prompt=-a=b", "-m", "demo") == expected


def test_a_shared_flag_that_does_nothing_says_so(gloam):
    assert "--temp has no effect on tokenize" in gloam("tokenize", "demo", "--temp", 1).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("tokenize", "demo", "-f", HELDOUT),
        ("run", "demo", "--backend", "cpu", "--raw", "-p", "Once"),
    ],
)
def test_a_closed_pipe_ends_it_quietly(gloam, arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(gloam.command(*arguments), **pipes) as process:
        process.stdout.close()
        assert b"gloam:" not in process.stderr.read()
        assert process.wait() == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
def test_a_full_disk_is_a_failure(gloam):
    with open("/dev/full", "wb") as full:
        done = subprocess.run(
            gloam.command("--help"), stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert done.returncode == 1
    assert b"No space left" in done.stderr
