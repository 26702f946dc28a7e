import json
import re
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
from checkpoints import FAMILIES, Checkpoint, Model, stacked
from data import GREETING

ROUTER = "model.layers.1.mlp.gate.weight"
EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.gguf"


@pytest.fixture
def small():
    return Checkpoint("glm4moe")


@pytest.mark.parametrize("family", FAMILIES)
def test_it_writes_the_keys_and_tensors_of_the_known_files(gloam, tmp_path, out, family):
    """llama.cpp converted the first two; the others are those that match transformers."""
    checkpoint = Checkpoint(family)
    gloam("convert", checkpoint.write(tmp_path / "a folder", n_shards=3), out)
    ours, known = Model(out), checkpoint.original
    assert ours.tensors.keys() == known.tensors.keys()
    for name in known.tensors:
        tolerance = 1e-6 if name == "rope_freqs.weight" else 0
        assert list(ours.tensors[name].shape) == list(known.tensors[name].shape)
        assert np.allclose(ours.values(name), known.values(name), rtol=tolerance, atol=0), name
    for key, value in known.keys.items():
        if key == "tokenizer.ggml.tokens" and family not in ("flash", "dsa"):
            continue  # those files number their fillers from 0
        if key == "general.architecture" or not key.startswith("general."):
            assert (ours.keys[key], ours.key_types[key]) == (value, known.key_types[key]), key


def fp8_and_its_values(rng, shape, block):
    """Random E4M3 codes, a scale for each block of rows and columns, and their products."""
    codes = np.arange(256)
    exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
    sizes = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)
    e4m3 = np.where(codes < 128, sizes, -sizes).astype("f4")
    stored = rng.choice(codes[codes & 127 != 127], shape).astype("u1")
    *planes, n_rows, n_columns = shape
    rows, columns = block[0] or n_rows, block[1] or n_columns
    scales = rng.random((*planes, -(-n_rows // rows), -(-n_columns // columns)), "f4")
    spread = scales.repeat(rows, -2).repeat(columns, -1)[..., :n_rows, :n_columns]
    return stored, scales, e4m3[stored] * spread


def compressed(**weights):
    return dict(quant_method="compressed-tensors", config_groups=dict(g=dict(weights=weights)))


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize(
    ("suffix", "block", "squeezed", "settings"),
    [
        ("_scale_inv", (48, 96), (), dict(weight_block_size=[48, 96])),
        ("_scale", (48, 96), (), compressed(strategy="block", block_structure=[48, 96])),
        ("_scale", (1, None), (), compressed(strategy="channel")),
        ("_scale", (1, None), (-1,), dict(quant_method="fbgemm_fp8")),
        ("_scale", (None, None), (-1, -2), dict(quant_method="fp8")),
    ],
    ids=["blocks", "compressed blocks", "channels", "a vector of channels", "tensors"],
)
def test_fp8_equals_its_dequantised_twin(
    gloam, tmp_path, is_stacked, suffix, block, squeezed, settings
):
    """The blocks leave partial ones at both edges, and straddle the heads of kv_b_proj."""
    checkpoint, fp8, rng = Checkpoint("dsa"), {}, np.random.default_rng(0)
    if is_stacked:
        checkpoint.tensors = stacked(checkpoint.tensors)
    for name, weight in checkpoint.tensors.items():
        if "layers.2." in name and "proj" in name:
            stored, scales, checkpoint.tensors[name] = fp8_and_its_values(rng, weight.shape, block)
            fp8 |= {name: stored, name + suffix: scales.squeeze(squeezed)}
    gloam("convert", checkpoint.write(tmp_path / "m"), tmp_path / "twin", "--type", "f32")
    checkpoint.tensors |= fp8 | {"model.layers.2.self_attn.o_proj.input_scale": np.ones((), "f4")}
    checkpoint.config["quantization_config"] = settings
    gloam("convert", checkpoint.write(tmp_path / "m"), tmp_path / "fp8", "--type", "f32")
    assert fp8 and (tmp_path / "fp8").read_bytes() == (tmp_path / "twin").read_bytes()


@pytest.mark.parametrize("shape", [(3, 1), (1, 32), (0,), (2, 2, 2)])
def test_fp8_scales_that_do_not_fit_are_refused(gloam, tmp_path, out, small, shape):
    small.tensors |= {EXPERT: np.ones((32, 32), "u1"), EXPERT + "_scale": np.ones(shape, "f4")}
    assert f"{EXPERT}_scale has neither" in refusal(gloam, small.write(tmp_path / "m"), out)


@pytest.mark.parametrize("family", ["glm4moe", "qwen3moe"])
def test_stacked_experts_convert_alike(gloam, tmp_path, out, family):
    checkpoint = Checkpoint(family)
    gloam("convert", checkpoint.write(tmp_path / "m"), tmp_path / "apart")
    checkpoint.tensors = stacked(checkpoint.tensors)
    gloam("convert", checkpoint.write(tmp_path / "m"), out)
    assert out.read_bytes() == (tmp_path / "apart").read_bytes()
    out.unlink()
    name = "model.layers.1.mlp.experts.gate_up_proj"
    checkpoint.tensors[name] = checkpoint.tensors[name].swapaxes(1, 2)
    assert ", 32, 64], but config.json" in refusal(gloam, checkpoint.write(tmp_path / "m"), out)


def test_half_precision_keeps_its_type_and_bits(gloam, tmp_path, out, small):
    bits = (small.tensors["lm_head.weight"].view("u4") >> 16).astype("u2")
    small.tensors = {name: t.astype("f2") for name, t in small.tensors.items()}
    small.tensors["lm_head.weight"] = bits
    gloam("convert", small.write(tmp_path / "m"), out)
    ours = Model(out)
    names = ["output", "blk.1.ffn_up_exps", "blk.1.ffn_gate_inp", "output_norm"]
    assert [ours.types[f"{name}.weight"] for name in names] == ["BF16", "F16", "F32", "F32"]
    assert ours.tensors["output.weight"].data.tobytes() == bits.tobytes()


@pytest.mark.parametrize(
    "spelling",
    [{"index_topk_pattern": "FSFS"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}],
)
def test_the_schedule_survives_convert_and_quantize(gloam, tmp_path, out, spelling):
    checkpoint = Checkpoint("dsa")
    checkpoint.config |= spelling | {"indexer_types": None}
    gloam("convert", checkpoint.write(tmp_path / "m"), tmp_path / "whole", "--type", "BF16")
    gloam("quantize", tmp_path / "whole", out, "F16")
    assert Model(out).keys["glm-dsa.attention.indexer.types"] == [True, False, True, False]
    assert GREETING in gloam("run", out, "-p", "Hello", "--temp", 0).stdout


def test_the_mtp_block_alone_drafts_for_the_trunk_alone(gloam, tmp_path, small):
    folder, trunk, block = small.write(tmp_path / "m"), tmp_path / "trunk", tmp_path / "block"
    gloam("convert", folder, trunk, "--no-mtp")
    gloam("convert", folder, block, "--mtp")
    assert Model(trunk).keys["glm4moe.block_count"] == 2
    assert {name[:5] for name in Model(block).tensors} == {"token", "outpu", "blk.2"}
    run = ("--raw", "-p", "the", "-n", 20, "--temp", 0, "--draft", 1, "--ignore-eos")
    apart = gloam("run", trunk, "--draft-model", block, *run)
    assert apart.stdout == gloam("run", FAMILIES["glm4moe"][0], *run).stdout
    assert "drafts accepted" in apart.stderr and "no MTP" not in apart.stderr
    assert "no MTP block" in gloam("run", trunk, "-p", "the", "-n", 0).stderr


def test_a_folder_runs_and_is_converted_once_while_it_is_unchanged(gloam, tmp_path, cache, small):
    folder = small.write(tmp_path / "m")
    run = ("run", folder, "--raw", "-p", "the", "-n", 4, "--temp", 0)
    assert "converting" in gloam(*run).stderr
    assert "converting" not in gloam(*run).stderr
    small.config["max_position_embeddings"] = 1000
    small.write(folder)
    assert "converting" in gloam(*run).stderr
    (only,) = cache.rglob("*.gguf")
    assert Model(only).keys["glm4moe.context_length"] == 1000


def test_files_saved_on_windows_convert_alike(gloam, tmp_path, out, small):
    folder = small.write(tmp_path / "m", n_shards=2)
    (folder / "chat_template.jinja").write_text("one\ntwo\n")
    gloam("convert", folder, tmp_path / "clean")
    for path in folder.glob("*.j*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    gloam("convert", folder, out)
    assert out.read_bytes() == (tmp_path / "clean").read_bytes()


def refusal(gloam, folder, out, *flags):
    message = gloam.complaint("convert", folder, out, *flags)
    assert not list(out.parent.iterdir())
    return message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mamba"}, '"mamba" is not supported'),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a whole number"),
        ({"vocab_size": 2**62}, "vocab_size must be a whole number"),
        ({"vocab_size": 100}, "is not below vocab_size"),
        ({"moe_intermediate_size": 64}, "shape [32, 32], but config.json implies [64, 32]"),
        ({"num_hidden_layers": 1}, "has no place in the model"),
        ({"hidden_act": "gelu"}, 'hidden_act is supported only as "silu"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, "scaling that is not supported"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "scaling that is not supported"),
        ({"n_group": 2}, "routing by expert groups"),
        ({"topk_method": "greedy"}, "topk_method is supported only"),
        ({"sliding_window": 16}, "sliding_window is supported only"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types is supported only"),
        ({"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types must"),
        ({"logits_scaling": 8}, "logits_scaling is supported only as 1"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method is supported only"),
        ({"attention_bias": False}, "_proj.bias has no place"),
        ({"use_qk_norm": False}, "_norm.weight has no place"),
        ({"eos_token_id": [1, 2, 3, 4]}, "more than three tokens"),
    ],
)
def test_a_bad_config_is_refused(gloam, tmp_path, out, small, change, words):
    small.config |= change
    assert words in refusal(gloam, small.write(tmp_path / "m"), out)


def test_an_unknown_setting_is_named_when_converting_and_when_running(gloam, tmp_path, out, small):
    assert "warning" not in gloam("convert", small.write(tmp_path / "plain"), out).stderr
    out.unlink()
    small.config |= {"value_scale": 2, "use_cache": True, "unset": None}
    converted = gloam("convert", small.write(tmp_path / "m"), out).stderr
    for message in converted, gloam("run", out, "--raw", "-p", "the", "-n", 1).stderr:
        assert re.findall(r"config_json\.(\w+)", message) == ["value_scale"]


def template(*pieces):
    single = [{"Sequence" if piece == "A" else "SpecialToken": {"id": piece}} for piece in pieces]
    return dict(type="TemplateProcessing", single=single)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["normalizer"], dict(type="NFKC"), 'normalizer "NFKC"'),
        (
            ["normalizer"],
            dict(type="Sequence", normalizers=[dict(type="NFC"), dict(type="Lowercase")]),
            'normalizer "Lowercase"',
        ),
        (["pre_tokenizer", "pretokenizers", 0, "type"], "Punctuation", '"Punctuation"'),
        (["pre_tokenizer", "pretokenizers", 0, "behavior"], "Removed", "behavior"),
        (["pre_tokenizer", "pretokenizers", 0, "pattern"], dict(Regex="a"), "pattern"),
        (["pre_tokenizer", "pretokenizers", 1, "add_prefix_space"], True, "add_prefix_space"),
        (["pre_tokenizer", "pretokenizers", 1, "use_regex"], True, "use_regex"),
        (["post_processor"], dict(type="RobertaProcessing"), '"RobertaProcessing"'),
        (["post_processor"], template("A", "<|im_end|>"), "TemplateProcessing"),
        (["decoder"], dict(type="Metaspace"), 'decoder "Metaspace"'),
        (["model", "type"], "Unigram", 'model "Unigram"'),
        (["model", "ignore_merges"], True, "ignore_merges"),
        (["model", "dropout"], 0.1, "dropout"),
        (["model", "end_of_word_suffix"], "</w>", "end_of_word_suffix"),
        (["model", "unk_token"], "<|endoftext|>", "unk_token"),
        (["added_tokens", 1, "rstrip"], True, '"<|im_start|>" has rstrip'),
    ],
)
def test_a_step_that_the_tokenizer_lacks_is_named(gloam, tmp_path, out, small, path, value, words):
    place = small.tokenizer
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    assert words in refusal(gloam, small.write(tmp_path / "m"), out)


def test_the_tokenizers_steps_and_stops_are_carried(gloam, tmp_path, out):
    checkpoint = Checkpoint("llama")
    checkpoint.tokenizer |= dict(
        normalizer=dict(type="NFC"),
        pre_tokenizer=dict(type="ByteLevel", add_prefix_space=False, use_regex=True),
        post_processor=template("<|im_start|>", "A"),
    )
    folder = checkpoint.write(tmp_path / "m")
    (folder / "generation_config.json").write_text('{"eos_token_id": [259, 258]}')
    settings = dict(
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        added_tokens_decoder={270: dict(content="<late>")},
        chat_template=[dict(name="rag", template="one"), dict(name="default", template="two")],
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    gloam("convert", folder, out)
    keys = {key.split(".")[-1]: value for key, value in Model(out).keys.items()}
    assert (keys["normalizer"], keys["pre"], keys["add_bos_token"]) == ("NFC", "gpt-2", True)
    assert (keys["eos_token_id"], keys["eot_token_id"]) == (258, 259)
    assert (keys["tokens"][270], keys["chat_template"]) == ("<late>", "two")


def test_a_glm_whose_eos_token_is_the_users_keeps_its_three_stops(gloam, tmp_path, out):
    checkpoint = Checkpoint("flash")
    checkpoint.config["eos_token_id"] = [2004, 2011, 2013]
    folder = checkpoint.write(tmp_path / "m")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|user|>"}')
    gloam("convert", folder, out)
    keys = Model(out).keys
    stops = {keys[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")}
    assert stops == {2004, 2011, 2013}


def test_llamas_biases_are_paired_as_its_rows_are(gloam, tmp_path, out):
    checkpoint = Checkpoint("llama")
    checkpoint.config["attention_bias"] = True
    for name, weight in list(checkpoint.tensors.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            checkpoint.tensors[name.replace("weight", "bias")] = weight[:, 0]
    gloam("convert", checkpoint.write(tmp_path / "m"), out)
    ours = Model(out)
    for name in ("blk.1.attn_q", "blk.1.attn_k", "blk.1.attn_v"):
        assert np.array_equal(ours.values(f"{name}.bias"), ours.values(f"{name}.weight")[:, 0])


def test_parts_of_two_models_do_not_mix(gloam, tmp_path, small):
    """The two differ in one weight of the last part, and their first parts in nothing else."""
    split, name = ("--split-max-size", "0.1M"), "model.layers.2.eh_proj.weight"
    ours = gloam("convert", small.write(tmp_path / "m"), tmp_path / "a", *split).stdout.split()
    again = gloam("convert", tmp_path / "m", tmp_path / "b", *split, "-t", 1).stdout.split()
    assert [Path(p).read_bytes() for p in ours] == [Path(p).read_bytes() for p in again]
    small.tensors[name] = small.tensors[name].copy()
    small.tensors[name][5, 5] += 1
    others = gloam("convert", small.write(tmp_path / "m"), tmp_path / "c", *split).stdout.split()
    gloam("info", ours[0])
    Path(others[1]).replace(ours[1])
    assert f"{ours[1]} and the first part do not belong" in gloam.complaint("info", ours[0])


@pytest.mark.parametrize("command", ["convert", "quantize", "imatrix"])
def test_what_a_killed_run_left_does_not_block_the_next(gloam, tmp_path, out, small, command):
    model = FAMILIES["glm4moe"][0]
    (tmp_path / "text").write_text("the text")
    arguments = dict(
        convert=(small.write(tmp_path / "m"), out),
        quantize=(model, out, "Q8_0"),
        imatrix=(model, "-f", tmp_path / "text", "-o", out),
    )[command]
    gloam(command, *arguments)
    whole = out.read_bytes()
    out.replace(f"{out}.partial").write_bytes(b"\xff" * 2 * len(whole))
    gloam(command, *arguments)
    assert [path.read_bytes() for path in out.parent.iterdir()] == [whole]


@pytest.mark.parametrize("mix", ["F32", "BF16", "Q4_K_M"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_refused(gloam, tmp_path, out, small, mix, value):
    small.tensors[EXPERT] = small.tensors[EXPERT].copy()
    small.tensors[EXPERT][-1, -1] = value
    flags = ("--type", mix, "--split-max-size", "0.02M")
    message = refusal(gloam, small.write(tmp_path / "m"), out, *flags)
    assert "blk.1.ffn_up_exps.weight holds a NaN" in message


def test_bad_tensors_are_refused(gloam, tmp_path, out, small):
    small.tensors[ROUTER] = small.tensors[ROUTER].astype("i1")
    assert "has the type I8" in refusal(gloam, small.write(tmp_path / "m"), out)
    small.tensors[ROUTER] = small.tensors[ROUTER].astype("u1")
    assert "_scale_inv is missing" in refusal(gloam, small.write(tmp_path / "m"), out)
    del small.tensors[ROUTER]
    assert f"{ROUTER} is missing" in refusal(gloam, small.write(tmp_path / "m"), out)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("model-2.safetensors", None, "model-2.safetensors: No such file"),
        ("model-2.safetensors", lambda b: b[:-1], "cut off"),
        ("model-2.safetensors", lambda b: b[:5], "not a safetensors file"),
        ("model-2.safetensors", lambda b: b"version https://git-lfs.github.com", "LFS pointer"),
        ("model-2.safetensors", lambda b: b.replace(b"[32, 32]", b"[32, 33]"), "do not fit"),
        ("model.safetensors.index.json", lambda b: b.replace(b"model-", b"../m-"), "this folder"),
        ("tokenizer.json", lambda b: b.replace(b"ByteLevel", b"Metaspace"), "not byte-level"),
        ("config.json", lambda b: b[:-9], "config.json"),
    ],
)
def test_a_damaged_file_is_refused(gloam, tmp_path, out, small, name, damage, words):
    path = small.write(tmp_path / "m", n_shards=2) / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert words in refusal(gloam, path.parent, out)


def test_a_write_that_fails_leaves_the_old_file(gloam, tmp_path, out, small):
    out.write_bytes(b"GGUF, an older one")
    done = subprocess.run(
        gloam.command("convert", small.write(tmp_path / "m"), out),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        check=False,
    )
    assert done.returncode == 1 and b"cannot write" in done.stderr
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"GGUF, an older one"]


def test_it_replaces_no_file_of_the_checkpoint(gloam, tmp_path, small):
    for path in small.write(tmp_path / "m").iterdir():
        assert "not a GGUF file to replace" in gloam.complaint("convert", path.parent, path)
