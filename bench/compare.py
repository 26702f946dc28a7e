#!/usr/bin/env python3
"""Time gloam and llama.cpp on synthetic models of real size, and save the results as JSON.

    compare.py --gloam build/gloam --llama-bench PATH --llama-batched-bench PATH -o h100.json
    compare.py --gloam build/gloam --llama-bench PATH --models flash-slice --tests pp256 tg32 \\
        -o cpu.json

Only the programs that are named run. Results are added to those already in the output file, so
one engine can be timed again without the other. Models that are not in --folder are written there.

ppN is the prefill of N tokens and tgN the decode of N. @32k starts at depth 32,768, and x4 is four
sequences at once, added up. llama.cpp has flash attention, all layers on the GPU, and the better
of -ub 512 and -ub 4096.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shapes import MODELS
from synth_gguf import write_model

FILES = {
    "flash": (MODELS["glm-4.7-flash"], "q4_k_m"),
    "flash-q6_k": (MODELS["glm-4.7-flash"], "q6_k"),
    "flash-q8_0": (MODELS["glm-4.7-flash"], "q8_0"),
    "flash-mixed": (MODELS["glm-4.7-flash"], "mixed"),
    "flash-slice": (replace(MODELS["glm-4.7-flash"], layers=8), "q4_k_m"),
    "glm-5.2-slice": (replace(MODELS["glm-5.2"], layers=11), "q2k_q3k"),
    "air-slice": (replace(MODELS["glm-4.5-air"], layers=16), "q4_k_m"),
    "qwen3": (MODELS["qwen3-30b-a3b"], "q6_k"),
}
TESTS = ["tg128", "tg128@32k", "tg128@128k", "tg128x4", "tg128x32"]
TESTS += ["pp512", "pp4096", "pp512@32k", "pp512@128k"]
UBATCHES = (4096, 512)


@dataclass(frozen=True)
class Test:
    n_prompt: int
    n_gen: int
    depth: int = 0
    sequences: int = 1

    def __str__(self) -> str:
        work = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        depth = f"@{self.depth // 1024}k" if self.depth else ""
        return work + depth + (f"x{self.sequences}" if self.sequences > 1 else "")


Figures = dict[str, float | str]
Measured = Iterator[tuple[Test, Figures]]


def parse_test(name: str) -> Test:
    match = re.fullmatch(r"(pp|tg)([1-9]\d*)(?:@(\d+)k|x([1-9]\d*))?", name)
    if not match or (match[1] == "pp" and match[4]):
        raise argparse.ArgumentTypeError(f"{name} is not like pp512, tg128@32k or tg128x4")
    lengths = (int(match[2]), 0) if match[1] == "pp" else (0, int(match[2]))
    return Test(*lengths, int(match[3] or 0) * 1024, int(match[4] or 1))


def listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(numbers) - {0}))) or "0"


def lengths(tests: list[Test]) -> list[str]:
    return ["-p", listed(t.n_prompt for t in tests), "-n", listed(t.n_gen for t in tests)]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    print(shlex.join(words), file=sys.stderr, flush=True)
    done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if done.returncode:
        print(f"failed with status {done.returncode}:\n{done.stderr[-1500:]}", file=sys.stderr)
    return done


def json_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def time_gloam(args: argparse.Namespace, file: Path, tests: list[Test]) -> Measured:
    done = run(
        args.gloam, "bench", file, *lengths(tests), "-d", tests[0].depth,
        "--sequences", listed(t.sequences for t in tests), "-r", args.repetitions, "--json",
        *shlex.split(args.gloam_flags),
    )  # fmt: skip
    for row in [] if done.returncode else json.loads(done.stdout):
        speed = row["tokens_per_s"]
        figures = {"gloam": speed, "limit": speed / row["roofline_share"]}
        test = Test(row["n_prompt"], row["n_gen"], row["depth"], row["sequences"])
        yield test, {**figures, "gloam ran": done.stderr.strip()}


def time_llama(args: argparse.Namespace, file: Path, tests: list[Test]) -> Measured:
    # A deep test starts with a real prefill, so it runs once, with the first -ub that fits.
    depth = tests[0].depth
    rows = []
    for ubatch in map(str, UBATCHES) if depth else [listed(UBATCHES)]:
        done = run(
            args.llama_bench, "-m", file, *lengths(tests), "-d", depth, "-fa", "on", "-ngl", 999,
            "-b", max(UBATCHES), "-ub", ubatch, "-r", 1 if depth else args.repetitions,
            "-o", "jsonl", *shlex.split(args.llama_flags),
        )  # fmt: skip
        rows += json_lines(done.stdout)
        if not done.returncode:
            break
    for row in sorted(rows, key=lambda row: row["avg_ts"]):  # the best comes last, and stays
        device = row["gpu_info"] or f"{row['n_threads']} threads of {row['cpu_info']}"
        ran = f"{row['build_commit']} on {device}, -ub {row['n_ubatch']}"
        test = Test(row["n_prompt"], row["n_gen"], row["n_depth"])
        yield test, {"llama.cpp": row["avg_ts"], "llama.cpp ran": ran}


def time_llama_batched(args: argparse.Namespace, file: Path, tests: list[Test]) -> Measured:
    context = max(t.sequences for t in tests) * (max(t.n_gen for t in tests) + 128)
    rows = []
    # It makes one run of each test, so each is asked for twice, and the first warms it up.
    for cache in ("--kv-unified", "--no-kv-unified"):
        counts = listed(t.sequences for t in tests)
        done = run(
            args.llama_batched_bench, "-m", file, "-c", context, "-fa", "on", "-ngl", 999, cache,
            "-npp", 1, "-ntg", listed(t.n_gen for t in tests), "-npl", f"{counts},{counts}",
            "--output-format", "jsonl",
        )  # fmt: skip
        rows += [{**row, "cache": cache} for row in json_lines(done.stdout)]
    for row in sorted(rows, key=lambda row: row["speed_tg"]):
        ran = f"llama-batched-bench {row['cache']}"
        yield Test(0, row["tg"], 0, row["pl"]), {"llama.cpp": row["speed_tg"], "llama.cpp ran": ran}


def measure(args: argparse.Namespace, file: Path) -> Measured:
    """Tests that one process can run together share it, and so its loading time."""
    groups: dict[tuple[int, bool], list[Test]] = {}
    for test in args.tests:
        groups.setdefault((test.depth, test.sequences > 1), []).append(test)
    for (_, batched), tests in groups.items():
        if args.gloam:
            yield from time_gloam(args, file, tests)
        if args.llama_bench and not batched:
            yield from time_llama(args, file, tests)
        if args.llama_batched_bench and batched:
            yield from time_llama_batched(args, file, tests)


def print_table(results: dict[str, dict[str, Figures]]) -> None:
    columns = ("gloam", "llama.cpp", "limit")
    print(f"| model | test | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    for model, tests in results.items():
        for test, figures in tests.items():
            cells = (f"{figures[c]:,.1f}" if c in figures else "" for c in columns)
            print(f"| {model} | {test} | {' | '.join(cells)} |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for program in ("gloam", "llama-bench", "llama-batched-bench"):
        parser.add_argument(f"--{program}", metavar="PROGRAM")
    parser.add_argument("--models", nargs="+", choices=FILES, default=["flash", "glm-5.2-slice"])
    parser.add_argument("--tests", nargs="+", type=parse_test, default=[*map(parse_test, TESTS)])
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    parser.add_argument("--gloam-flags", default="", help="more flags, as in --gloam-flags='-t 8'")
    parser.add_argument("--llama-flags", default="", help="more flags for llama-bench")
    parser.add_argument("-o", "--output", type=Path, required=True)
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    results = json.loads(args.output.read_text()) if args.output.exists() else {}
    missing = []
    for name in args.models:
        file = args.folder / f"{name}.gguf"
        if not file.exists():
            print(f"writing {file}", file=sys.stderr, flush=True)
            args.folder.mkdir(parents=True, exist_ok=True)
            write_model(file, *FILES[name])
        expected = {(test, "gloam") for test in args.tests if args.gloam}
        for test in args.tests:
            if args.llama_batched_bench if test.sequences > 1 else args.llama_bench:
                expected.add((test, "llama.cpp"))
        for test, figures in measure(args, file):
            results.setdefault(name, {}).setdefault(str(test), {}).update(figures)
            expected -= {(test, engine) for engine in figures}
            # Saved at once, since a long run may be cut short.
            args.output.write_text(json.dumps(results, indent=1) + "\n")
        missing += sorted(f"{engine} on {name} {test}" for test, engine in expected)
    print_table(results)
    if missing:
        print(f"not measured in this run: {', '.join(missing)}", file=sys.stderr)
    return 1 if missing else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, json.JSONDecodeError) as error:
        sys.exit(f"compare.py: {error}")
