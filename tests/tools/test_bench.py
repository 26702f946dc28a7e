"""The scripts of bench/."""

import json
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import chart
import compare
import weights
from shapes import MIXES, MODELS, list_tensors
from synth_gguf import write_model

SMALL = replace(
    MODELS["glm-5.2"], layers=4, dense_layers=1, embd=256, dense_ff=256, expert_ff=256, experts=4,
    experts_used=2, heads=1, q_rank=256, index_heads=2, index_top_k=16,
)  # fmt: skip

# Answers as llama-bench does, and is faster with the smaller -ub; the larger fails at depth.
PEER = """#!{python}
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if flags["-d"] != "0" and flags["-ub"] == "4096":
    sys.exit("out of memory")
for ubatch in map(int, flags["-ub"].split(",")):
    print(json.dumps(dict(
        n_prompt=int(flags["-p"]), n_gen=int(flags["-n"]), n_depth=int(flags["-d"]),
        n_ubatch=ubatch, avg_ts=4096 / ubatch, gpu_info="a card", build_commit="abc")))
"""


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(weights, "POOL_BLOCKS", 4099)


def run_script(monkeypatch, script, *arguments):
    monkeypatch.setattr(sys, "argv", ["script", *map(str, arguments)])
    return script.main()


def test_the_real_shapes_have_the_published_sizes():
    tensors = list_tensors(MODELS["glm-4.7-flash"], "q4_k_m", mtp=False)
    assert len(tensors) == 844
    assert round(sum(t.size for t in tensors) / 1e9, 1) == 18.1
    assert len(list_tensors(MODELS["glm-5.2"], "q2k_q3k", mtp=True)) == 1524
    assert len(list_tensors(MODELS["glm-4.5-air"], "q4_k_m", mtp=True)) == 803
    qwen = list_tensors(MODELS["qwen3-30b-a3b"], "q6_k", mtp=False)
    assert round(sum(t.weights for t in qwen) / 1e9, 1) == 30.5


def test_the_mixed_file_has_four_types():
    tensors = list_tensors(MODELS["glm-4.7-flash"], "mixed", mtp=False)
    assert {t.kind.name for t in tensors} == {"F32", "Q4_K", "Q5_K", "Q6_K", "Q8_0"}


@pytest.mark.parametrize("mix", MIXES)
def test_every_mix_loads_and_runs(gloam, tmp_path, mix):
    write_model(tmp_path / "model.gguf", SMALL, mix, mtp=True)
    answer = gloam.json("run", tmp_path / "model.gguf", "-p", "the", "-n", 3, "--ignore-eos")
    assert len(answer["tokens"]) == 3


@pytest.mark.parametrize("name", ["glm-4.5-air", "qwen3-30b-a3b"])
def test_the_grouped_shapes_load_and_run(gloam, tmp_path, name):
    small = replace(
        MODELS[name], layers=2, embd=256, dense_ff=96, expert_ff=96, experts=9, vocab=1024
    )
    write_model(tmp_path / "model.gguf", small, "q4_k_m", mtp=small.is_glm)
    answer = gloam.json("run", tmp_path / "model.gguf", "-p", "the", "-n", 3, "--ignore-eos")
    assert len(answer["tokens"]) == 3


def test_the_hybrid_shape_loads_and_runs(gloam, tmp_path):
    assert len(list_tensors(MODELS["glm-5.3-flash"], "q2k_q3k", mtp=True)) == 1412
    sizes = dict(layers=4, embd=256, dense_ff=256, expert_ff=256, experts=9, heads=2, vocab=1024)
    small = replace(MODELS["glm-5.3-flash"], **sizes, q_rank=256, context=64)
    write_model(tmp_path / "model.gguf", small, "q2k_q3k", mtp=True)
    answer = gloam.json("run", tmp_path / "model.gguf", "-p", "the", "-n", 3, "--ignore-eos")
    assert len(answer["tokens"]) == 3


def test_results_are_merged_and_drawn(gloam, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(compare.FILES, "small <1>", (SMALL, "q4_k_m"))
    peer, output = tmp_path / "the peer", tmp_path / "results.json"
    peer.write_text(PEER.format(python=sys.executable))
    peer.chmod(0o755)
    common = ["--models", "small <1>", "--folder", tmp_path, "-o", output, "-r", 1, "--tests"]
    assert run_script(monkeypatch, compare, "--llama-bench", peer, *common, "pp8", "tg2@1k") == 0
    assert run_script(monkeypatch, compare, "--gloam", gloam.path, *common, "pp8") == 0
    assert run_script(monkeypatch, compare, "--gloam", "false", *common, "tg2x4") == 1
    assert "not measured in this run: gloam on small <1> tg2x4" in capsys.readouterr().err

    results = json.loads(output.read_text())["small <1>"]
    assert {test: row["llama.cpp"] for test, row in results.items()} == {"pp8": 8, "tg2@1k": 8}
    assert results["pp8"]["gloam"] > 0 and results["pp8"]["limit"] > 0

    run_script(monkeypatch, chart, output, "--title", "A & B", "-o", tmp_path / "chart.svg")
    words = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"A & B: tokens per second", "small <1>", "pp8", "8.0"} <= words
