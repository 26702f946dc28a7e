"""GLM-5.3-Flash: its folders, the GGUF files of five writers, the prefix cache and the pipeline."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
from checkpoints import Model, write_safetensors
from data import DATA, NEXT, read_json
from ranks import launcher
from serving import PROSE, Server, await_true, user
from test_convert import fp8_and_its_values

RUN = ("--raw", "-p", PROSE[:150], "-n", 12, "--ignore-eos", "--backend", "cpu", "-t", 1, "-c", 128)
RUN += ("--temp", 1, "--seed", 7)
USER = 2011  # <|user|>
KINDS = gguf.GGUFValueType


@pytest.fixture(scope="module")
def path(gloam, tmp_path_factory):
    converted = tmp_path_factory.mktemp("hybrid") / "next.gguf"
    gloam("convert", NEXT, converted, "--type", "f32", "-t", 1)
    return converted


@pytest.fixture(scope="module")
def model(path):
    return Model(path)


@pytest.fixture(scope="module")
def answer(gloam, path):
    return gloam.json("run", path, *RUN, "--draft", 2)


def stored_tensors():
    data = (NEXT / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(
            data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]],
            {"F32": "f4", "BF16": "u2"}[entry["dtype"]],
        ).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def folder_with(folder, tensors=None, **settings):
    shutil.copytree(NEXT, folder, dirs_exist_ok=True)
    config = read_json("tiny-next/config.json")
    config["text_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        write_safetensors(folder / "model.safetensors", tensors)
    return folder


def test_conversion_writes_the_names_of_llama_cpp(model):
    logs = stored_tensors()["model.language_model.layers.0.self_attn.A_log"]
    assert np.allclose(model.values("blk.0.ssm_a"), -np.exp(logs))
    assert list(model.tensors["blk.0.ssm_conv1d_q.weight"].shape) == [4, 1, 96]
    assert list(model.tensors["blk.2.indexer_compressor_ape.weight"].shape) == [32, 4]
    assert "blk.4.hc_ffn_fn.weight" in model.tensors
    assert "blk.5.hc_ffn_fn.weight" not in model.tensors
    assert model.keys["glm5-next.attention.head_count_kv"] == [0, 0, 1, 0, 1, 1]
    assert model.keys["glm5-next.swiglu_clamp_shexp"] == [10] * 6


def test_fp8_equals_its_dequantised_twin(gloam, tmp_path):
    twin, fp8, rng = stored_tensors(), {}, np.random.default_rng(0)
    for name in [name for name in twin if re.search(r"layers\.[12]\..*_proj\.weight", name)]:
        codes, scales, twin[name] = fp8_and_its_values(rng, twin[name].shape, (128, 128))
        fp8 |= {name: codes, name + "_scale_inv": scales}
    for name, tensors in ("twin", twin), ("fp8", twin | fp8):
        gloam("convert", folder_with(tmp_path / "m", tensors), tmp_path / name, "--type", "f32")
    assert fp8 and (tmp_path / "fp8").read_bytes() == (tmp_path / "twin").read_bytes()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(index_kpool=16), "index_kpool is supported only as 4"),
        (dict(hc_mult=2), "hc_mult"),
        (dict(qk_rope_head_dim=32), "qk_rope_head_dim"),
        (dict(index_kpool_always_select_tail=False), "always_select_tail"),
        (dict(indexer_types=["full"] * 4 + ["shared"]), "every latent layer full"),
        (dict(linear_attn_config=dict(num_heads=3, head_dim=32)), "linear_lower_bound"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_other_maths_are_refused(gloam, tmp_path, settings, words):
    assert words in gloam.complaint(
        "convert", folder_with(tmp_path / "m", **settings), tmp_path / "out"
    )


def renamed(items, pairs):
    def name_of(name):
        for pattern, replacement in pairs:
            name = re.sub(pattern, replacement, name)
        return name

    return {name_of(name): value for name, value in items.items()}


def with_decay(tensors, change):
    return {name: change(t) if name.endswith("ssm_a") else t for name, t in tensors.items()}


def with_one_limit(keys):
    kept = {key: value for key, value in keys.items() if not re.search("clamp|kpool_|share_", key)}
    return kept | {"glm5-next.swiglu_limit": 10.0}


def unsloth(keys, tensors):
    keys = {key: value for key, value in keys.items() if not re.search("kpool_|share_", key)}
    tensors = {name: t[None] if "conv1d" in name else t for name, t in tensors.items()}
    keys = renamed(keys, [("^glm5-next", "glm5next")])
    return keys | {"general.architecture": "glm5next"}, tensors


def early(keys, tensors):
    keys = keys | {"tokenizer.ggml.pre": "glm5"}
    return keys, renamed(tensors, [("indexer_compressor_", "indexer.kpool_")])


def reap(keys, tensors):
    keys = {key: value for key, value in with_one_limit(keys).items() if "kpool" not in key}
    new_keys = [("hyper_connection.count", "attention.hc.mult"), ("kda.gate", "ssm.gate")]
    new_keys += [("hyper_connection.sinkhorn_iterations", "attention.hc.sinkhorn_iters")]
    new_keys += [("hyper_connection.epsilon", "attention.hc.eps")]
    names = [("indexer_compressor_", "indexer.kpool_"), (r"((hc|kpool)_\w+)\.weight", r"\1")]
    return renamed(keys, new_keys), renamed(with_decay(tensors, np.negative), names)


def ds4(keys, tensors):
    unwritten = "gating|head_count_kv|_mla|rope|indexer.types|expert_group"
    keys = {k: value for k, value in with_one_limit(keys).items() if not re.search(unwritten, k)}
    keys |= {"glm5-next.attention.key_length": 64, "glm5-next.linear_attention.head_count": 3}
    keys |= {"glm5-next.attention.rope_dimension_count": 0, "glm5-next.trunk_block_count": 5}
    keys |= {"glm5-next.layer_types": [0, 0, 1, 0, 1, 1]}
    new_keys = [("kda.head_dim", "kda.head_dimension"), (r"\.(kda|ssm)\.", ".linear_attention.")]
    names = [("indexer_compressor_", "indexer.pool_"), ("ssm_a$", "kda_a_log.weight")]
    names += [("ssm_dt.bias", "kda_dt_bias.weight"), ("ssm_norm", "kda_o_norm")]
    names += [(r"ssm_conv1d_(\w)", r"kda_\1_conv"), ("ssm_", "kda_")]
    names += [(r"(blk\.[013]\.)attn_(q|k|v|output)\.", r"\1kda_\2.")]
    tensors = renamed(with_decay(tensors, lambda t: np.log(-t)), names)
    return renamed(keys, [*new_keys, ("kpool", "pool_size")]), tensors


def written(target, model, dialect):
    keys, tensors = dialect(model.keys, {name: model.values(name) for name in model.tensors})
    writer = gguf.GGUFWriter(target, keys["general.architecture"])
    for key, value in keys.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, KINDS.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("dialect", [unsloth, early, reap, ds4])
def test_every_dialect_gives_the_same_answer(gloam, tmp_path, model, answer, dialect):
    done = gloam("run", written(tmp_path / "m.gguf", model, dialect), *RUN, "--draft", 2, "--json")
    ours = json.loads(done.stdout)
    assert "warning" not in done.stderr
    assert (ours["tokens"], ours["draft"]) == (answer["tokens"], answer["draft"])


def test_the_draft_file_of_the_reap_fork_drafts(gloam, tmp_path, path, model, answer):
    def draft_file(keys, tensors):
        tensors = {n: t for n, t in reap(keys, tensors)[1].items() if n.startswith("blk.5.")}
        names = [("blk.5.nextn.shared_head_norm", "output_norm"), ("blk.5", "blk.0")]
        keys = {"general.architecture": "glm5-next-mtp", "glm5-next-mtp.block_count": 1}
        return keys, renamed(tensors, names)

    drafts = written(tmp_path / "mtp.gguf", model, draft_file)
    ours = gloam.json("run", path, *RUN, "--draft", 2, "--draft-model", drafts)
    assert (ours["tokens"], ours["draft"]) == (answer["tokens"], answer["draft"])


def flipped(keys, tensors):
    return keys, with_decay(tensors, np.negative)


def reap_flipped(keys, tensors):
    return reap(*flipped(keys, tensors))


def two_decays(keys, tensors):
    return keys, tensors | {"blk.1.kda_a_log.weight": tensors["blk.1.ssm_a"]}


def unbounded(keys, tensors):
    return {key: value for key, value in keys.items() if "lower_bound" not in key}, tensors


def uneven_limits(keys, tensors):
    return keys | {"glm5-next.swiglu_clamp_exp": [10.0, 10.0, 7.0, 10.0, 10.0, 10.0]}, tensors


@pytest.mark.parametrize(
    ("dialect", "words"),
    [
        (flipped, "it is -exp(A_log); how this file stores the decay cannot be told"),
        (reap_flipped, "it is exp(A_log); how this file stores the decay cannot be told"),
        (two_decays, "blk.1.kda_a_log.weight is not supported"),
        (unbounded, "kda.gate_lower_bound is missing"),
        (uneven_limits, "swiglu_clamp_exp is 7 in layer 2"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_doubtful_file_is_refused(gloam, tmp_path, model, dialect, words):
    assert words in gloam.complaint("info", written(tmp_path / "m.gguf", model, dialect))


def test_quantising_keeps_the_small_tensors_of_any_dialect(gloam, tmp_path, model):
    gloam("quantize", written(tmp_path / "m.gguf", model, ds4), tmp_path / "q.gguf", "q4_0")
    assert len(gloam.json("run", tmp_path / "q.gguf", *RUN)["tokens"]) == 12
    types = Model(tmp_path / "q.gguf").types
    names = "0.kda_q", "0.kda_f_b", "0.kda_q_conv", "0.hc_ffn_fn", "2.indexer.pool_ape"
    assert [types[f"blk.{name}.weight"] for name in names] == ["Q4_0", "Q8_0", "F32", "F32", "F32"]


def test_drafts_do_not_change_the_text(gloam, path, answer):
    for draft in 0, "auto":
        assert gloam.json("run", path, *RUN, "--draft", draft)["tokens"] == answer["tokens"]


def test_a_pipeline_gives_the_tokens_of_one_process(gloam, path, answer):
    ours = launcher(gloam, 3).json("run", path, *RUN, "--draft", 2, "-ub", 16, "--layers", "2,1,2")
    assert (ours["tokens"], ours["draft"]) == (answer["tokens"], answer["draft"])


def test_a_turn_a_retry_and_an_edit_start_from_checkpoints(gloam, tmp_path, path):
    def ask(server, messages, n_read):
        """The answer, when the server has read the first n_read tokens of these messages before."""
        result = server.chat(messages, max_tokens=6, ignore_eos=True, logprobs=True)
        assert n_read - 512 <= result["cached_tokens"] <= n_read
        return [entry["token"] for entry in result["logprobs"]["content"]], result

    chat = [user(PROSE[:300]), {"role": "assistant", "content": "Go on."}, user(PROSE[:5000])]
    edited = [*chat[:2], user(PROSE[:4000] + " Or not.")]
    with Server(gloam, tmp_path, path, "-c", 4096, "-np", 2) as server:
        tokens, first = ask(server, chat, 0)
        n_shared = len(server.tokens(PROSE[:300] + PROSE[:4000])) + 30
        assert first["prompt_tokens"] > n_shared > 1024
        assert ask(server, chat, first["prompt_tokens"])[0] == tokens
        turn = [*chat, first["message"], user("And then?")]
        next_tokens, second = ask(server, turn, first["total_tokens"])
        ask(server, edited, n_shared)
    with Server(gloam, tmp_path, path, "-c", 4096, "-np", 2) as server:
        assert ask(server, turn, second["prompt_tokens"])[0] == next_tokens


def test_a_long_message_or_answer_can_change_anywhere(gloam, tmp_path, path):
    def n_cached(prompt, n_tokens=1):
        body = {"prompt": prompt, "max_tokens": n_tokens, "logit_bias": {"9": 100}}
        usage = server.json("/v1/completions", body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    text = np.random.default_rng(1).integers(0, 2000, 5000).tolist()
    with Server(gloam, tmp_path, path, "-c", 5120, "-np", 1, "--cache-tokens", 8192) as server:
        n_cached(text)
        for n_shared in 4700, 2300, 900:
            assert n_shared - 512 <= n_cached([*text[:n_shared], 2001, 5]) <= n_shared
        n_cached([7], 600)
        assert n_cached([7, *590 * [9], 2001, 5]) >= 384


def n_reused(server, prompt):
    """The prompt's cached tokens, once all that it has left in the cache is on the disk."""
    n_cached = server.complete(prompt, max_tokens=1)["cached_tokens"]
    await_true(lambda: server.metric("pages_unsaved") == 0)
    return n_cached


def test_the_disk_has_the_checkpoints_that_memory_has_lost(gloam, tmp_path, path):
    flags = "-c", 512, "--cache-tokens", 2048, "--checkpoints", 3
    system, history = [*range(70), USER], [*range(70), USER, *range(80), USER]
    with Server(gloam, tmp_path, path, *flags) as server:
        n_reused(server, history + 60 * [1])
        for side_request in range(4):
            server.complete([side_request, 7], max_tokens=1)
        assert n_reused(server, history + 60 * [1] + [USER, 2]) >= len(history) + 59
    # These change the rest of the page that the checkpoint lies in.
    with Server(gloam, tmp_path, path, *flags) as server:
        assert n_reused(server, [*history, 2, 3]) == len(history) - 1
        assert n_reused(server, [*system, 2, 3]) == len(system) - 1


def test_old_checkpoints_do_not_crowd_a_chat_off_the_disk(gloam, tmp_path, path):
    flags, chat = ("-c", 1024, "--draft", 0, "--cache-disk", 0.0009), []
    with Server(gloam, tmp_path, path, *flags) as server:
        for _ in range(12):
            chat += [*range(63), USER]
            n_reused(server, chat)
    with Server(gloam, tmp_path, path, *flags) as server:
        assert n_reused(server, [*chat, 5]) >= len(chat) - 1


def test_another_running_server_resumes_a_text_that_fills_its_pool(gloam, tmp_path, path):
    flags = "-c", 256, "--cache-tokens", 256, "--cache-dir", tmp_path / "cache"
    prompt, settings = [*range(230)], {"max_tokens": 4, "logprobs": 2}
    with (
        Server(gloam, tmp_path, path, *flags) as first,
        Server(gloam, tmp_path / "other", path, *flags) as second,
    ):
        expected = first.complete(prompt, **settings)["logprobs"]
        await_true(lambda: first.metric("pages_unsaved") == 0)
        result = second.complete(prompt, **settings)
        assert (result["cached_tokens"], result["logprobs"]) == (229, expected)


def test_the_published_template_is_recognised(gloam, tmp_path):
    folder = folder_with(tmp_path / "m")
    shutil.copy(DATA / "templates/GLM-5.3-Flash.jinja", folder / "chat_template.jinja")
    gloam("convert", folder, tmp_path / "m.gguf")
    assert re.search(r"chat format +glm-5\.3", gloam("info", tmp_path / "m.gguf").stdout)
