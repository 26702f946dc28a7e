"""bench, perplexity and info."""

import pytest
from data import DSA, FLASH, HELDOUT, read_json


def test_bench_runs_every_combination(gloam):
    rows = gloam.json("bench", DSA, "-p", "0,8", "-n", 2, "-d", "0,2000", "--sequences", "1,3")
    tests = [(row["depth"], row["n_prompt"], row["n_gen"], row["sequences"]) for row in rows]
    assert tests == [
        (depth, *lengths, sequences)
        for depth in (0, 2000)
        for lengths in ((8, 0), (0, 2))
        for sequences in (1, 3)
    ]
    assert all(row["tokens_per_s"] > 0 and row["roofline_share"] > 0 for row in rows)


def test_bench_times_rounds_of_drafts_where_they_fit_a_pass(gloam):
    rows = gloam.json(
        "bench", DSA, "-p", 0, "-n", 2, "--sequences", "1,9", "--draft", 3, "--profile"
    )
    assert [(row["sequences"], row["drafts"]) for row in rows] == [(1, 0), (9, 0), (1, 3)]
    calls = {entry["operation"]: entry["calls"] for entry in rows[-1]["profile"]}
    assert (calls["draft head"], calls["head"]) == (3, 1)


def test_a_profile_sums_the_layers_of_one_step(gloam):
    prefill, decode = gloam.json("bench", "demo", "-p", 16, "-n", 4, "-r", 1, "--profile")
    router = [
        next(entry for entry in row["profile"] if entry["operation"] == "router")
        for row in (prefill, decode)
    ]
    weights = 3 * 4 * 256  # layers with experts, experts, width
    assert [entry["calls"] for entry in router] == [3, 3]
    assert [entry["bytes"] for entry in router] == [4 * weights] * 2
    # In the last layer, only the row whose logits are read reaches the experts.
    n_routed = 2 * 16 + 1
    assert [entry["flops"] for entry in router] == [2 * n_routed * weights // 3, 2 * weights]
    assert all(entry["seconds"] > 0 for entry in router)


def test_bench_prints_a_table(gloam):
    table = gloam("bench", "demo", "-p", 4, "-n", 2, "-d", 8, "-r", 1, "--profile").stdout
    assert all(words in table for words in ("pp4 @8", "tg2 @8", "attention output"))
    assert "nan" not in table
    assert "no test" in gloam.complaint("bench", "demo", "-p", 0, "-n", 0)


def test_bench_reports_in_markdown(gloam):
    report = gloam("bench", "demo", "-p", 4, "-n", 2, "-r", 1, "--report").stdout
    heading, facts, checks, table = report.split("\n\n")
    assert heading.startswith("### gloam ") and "- Back end: " in facts and " GB/s" in facts
    assert checks.startswith("```text\n") and checks.endswith(" passed, 0 failed, 0 skipped\n```")
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert [row[0] for row in rows] == ["pp4", "tg2"]
    assert all(float(row[1]) > 0 and row[3].endswith(" %") for row in rows)


def test_perplexity_matches_the_golden(gloam):
    expected = read_json(f"goldens/{FLASH.stem}.json")["perplexity"]
    result = gloam.json("perplexity", "demo", "-f", HELDOUT)
    assert result["tokens"] == expected["windows"] * (expected["window"] - 1)
    assert result["perplexity"] == pytest.approx(expected["all"], rel=0.01)


SHORT = ("perplexity", "demo", "-f", HELDOUT, "-c", 40, "--chunks", 2)


def test_a_model_does_not_diverge_from_itself(gloam):
    result = gloam.json(*SHORT, "--against", FLASH)
    assert (result["tokens"], result["kl_divergence"], result["same_top_token"]) == (78, 0, 1)
    assert gloam.json(*SHORT, "--decode")["perplexity"] == pytest.approx(result["perplexity"], 0.01)


@pytest.mark.parametrize("flags", [("--max-experts", 1), ("--cache-type", "Q4_0")])
def test_settings_apply_to_the_first_model_only(gloam, flags):
    result = gloam.json(*SHORT, "--against", "demo", *flags)
    assert result["reference_perplexity"] == gloam.json(*SHORT)["perplexity"]
    assert result["kl_divergence"] > 1e-4


def test_the_reference_can_run_on_another_back_end(gloam):
    result = gloam.json(*SHORT, "--backend", "cpu", "--against", "demo", "--against-backend", "ref")
    assert 0 < result["kl_divergence"] < 0.01


def test_a_short_text_is_one_window(gloam):
    text = "Once upon a time"
    result = gloam.json("perplexity", "demo", "-f", "-", stdin=text.encode())
    assert result["tokens"] == len(gloam.json("tokenize", "demo", "-p", text)) - 1
    assert "too short" in gloam.complaint("perplexity", "demo", "-f", "-", stdin=b"a")


def test_info_shows_the_shape_the_plan_and_the_kernels(gloam):
    text = gloam("info", DSA, "--backend", "cpu", "-c", 256, "--index-cache-type", "q8_0").stdout
    text = " ".join(text.split())
    for words in ("glm-dsa", "schedule FsFs", "MTP block yes", "Q4_K 43", "context 256 tokens"):
        assert words in text
    for words in ("indexer keys Q8_0", "Kernels in decode", "Kernels in prefill", "experts="):
        assert words in text
    assert "not unfused: " in text


def test_a_kernel_can_be_forced(gloam):
    flags = ("info", "demo", "--backend", "cpu", "--kernel")
    assert "experts=unfused" in gloam(*flags, "experts=unfused").stdout
    assert "absent" in gloam(*flags, "experts=absent", status=1).stderr
