"""Hugging Face folders, made by undoing the conversion of the GGUF files in tests/data."""

import functools
import json
import re

import gguf
import numpy as np
from data import DATA, DSA, FLASH, read_json

LATENT = dict(
    hidden_size=256, intermediate_size=512, moe_intermediate_size=256, max_position_embeddings=1024,
    n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2, norm_topk_prob=True,
    num_attention_heads=4, num_hidden_layers=4, num_nextn_predict_layers=1, q_lora_rank=128,
    qk_rope_head_dim=32, v_head_dim=64, rms_norm_eps=1e-5, vocab_size=2048, pad_token_id=2004,
)  # fmt: skip
FAMILIES = {
    "flash": (FLASH, LATENT | dict(
        model_type="glm4_moe_lite", first_k_dense_replace=1, kv_lora_rank=128, qk_nope_head_dim=64,
        rope_theta=1e6, rope_scaling=None, routed_scaling_factor=1.8)),
    "dsa": (DSA, LATENT | dict(
        model_type="glm_moe_dsa", first_k_dense_replace=2, kv_lora_rank=64, qk_nope_head_dim=32,
        rope_parameters=dict(rope_theta=8e6, rope_type="default"), routed_scaling_factor=2.5,
        index_head_dim=64, index_n_heads=8, index_topk=64, indexer_types=["full", "shared"] * 2)),
} | {
    name: (DATA / f"random-{name}.gguf", read_json(f"goldens/random-{name}.json"))
    for name in ("glm4moe", "qwen3moe", "granitemoe", "llama")
}  # fmt: skip

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
NAMES = dict(
    pair.split("=")
    for pair in """
    token_embd=model.embed_tokens output_norm=model.norm output=lm_head attn_norm=input_layernorm
    ffn_norm=post_attention_layernorm post_attention_norm=post_attention_layernorm
    attn_q=@q_proj attn_k=@k_proj attn_v=@v_proj attn_output=@o_proj attn_q_norm=@q_norm
    attn_k_norm=@k_norm attn_q_a=@q_a_proj attn_q_a_norm=@q_a_layernorm attn_q_b=@q_b_proj
    attn_kv_a_mqa=@kv_a_proj_with_mqa attn_kv_a_norm=@kv_a_layernorm attn_k_b=@kv_b_proj
    indexer.attn_q_b=@indexer.wq_b indexer.attn_k=@indexer.wk indexer.k_norm=@indexer.k_norm
    indexer.proj=@indexer.weights_proj ffn_gate_inp=mlp.gate nextn.eh_proj=eh_proj
    nextn.enorm=enorm nextn.hnorm=hnorm nextn.shared_head_norm=shared_head.norm
    nextn.embed_tokens=embed_tokens nextn.shared_head_head=shared_head.head
    """.replace("@", "self_attn.").split()
)
DTYPES = {"float32": "F32", "float16": "F16", "uint16": "BF16", "uint8": "F8_E4M3", "int8": "I8"}


class Model:
    """A GGUF file, as llama.cpp's own Python reader sees it."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.keys = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
        self.key_types = {k: f.types for k, f in reader.fields.items()}
        self.tensors = {t.name: t for t in reader.tensors}
        self.types = {t.name: t.tensor_type.name for t in reader.tensors}

    def values(self, name):
        return gguf.dequantize(self.tensors[name].data, self.tensors[name].tensor_type)


known_model = functools.cache(Model)  # of a file in tests/data; the reader is slow


def stored_tensors(model, config):
    for name in model.tensors:
        layer, stem, suffix = re.fullmatch(r"(?:blk\.(\d+)\.)?(.+)\.(\w+)", name).groups()
        prefix, values = f"model.layers.{layer}." if layer else "", model.values(name)
        network = re.fullmatch(r"ffn_(gate|up|down)(|_exps|_shexp)", stem)
        if stem == "attn_k_b":
            both = [values.transpose(0, 2, 1), model.values(name.replace("k_b", "v_b"))]
            values = np.concatenate(both, 1).reshape(-1, config["kv_lora_rank"])
        if stem in ("attn_q", "attn_k") and config["model_type"] in ("llama", "granitemoe"):
            pairs = values.reshape(-1, config["head_dim"] // 2, 2, values.shape[-1])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        if network and network[2] == "_exps":
            for e, expert in enumerate(values):
                yield f"{prefix}mlp.experts.{e}.{network[1]}_proj.weight", expert
        elif network:
            yield f"{prefix}mlp.{network[2] and 'shared_experts.'}{network[1]}_proj.weight", values
        elif stem == "exp_probs_b":
            yield f"{prefix}mlp.gate.e_score_correction_bias", values
        elif stem not in ("attn_v_b", "rope_freqs"):
            yield f"{prefix}{NAMES[stem]}.{suffix}", values


def stacked(tensors):
    """The same, with each layer's experts in two tensors, as transformers 5 holds them."""
    result = {name: t for name, t in tensors.items() if ".mlp.experts." not in name}
    for prefix in {name.split(".experts.")[0] for name in tensors.keys() - result.keys()}:
        n_experts = len(tensors[f"{prefix}.gate.weight"])
        gate, up, down = (
            np.stack(
                [tensors[f"{prefix}.experts.{e}.{kind}_proj.weight"] for e in range(n_experts)]
            )
            for kind in ("gate", "up", "down")
        )
        result[f"{prefix}.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        result[f"{prefix}.experts.down_proj"] = down
    return dict(sorted(result.items()))


def with_granite_names(tensors):
    def renamed(name):
        name = name.replace("mlp.gate.", "block_sparse_moe.router.layer.")
        name = name.replace("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight")
        return name.replace("mlp.experts.down_proj", "block_sparse_moe.output_linear.weight")

    return {renamed(name): t for name, t in stacked(tensors).items()}


def tokenizer_of(keys):
    tokens = [*enumerate(keys["tokenizer.ggml.tokens"])]
    types = keys["tokenizer.ggml.token_type"]
    pattern = SPLIT % ("{1,3}" if keys["tokenizer.ggml.pre"] == "glm4" else "")
    steps = [
        dict(type="Split", pattern=dict(Regex=pattern)),
        dict(type="ByteLevel", use_regex=False),
    ]
    return dict(
        pre_tokenizer=dict(type="Sequence", pretokenizers=steps),
        added_tokens=[
            dict(id=i, content=t, special=types[i] == 3) for i, t in tokens if types[i] in (3, 4)
        ],
        model=dict(
            type="BPE",
            vocab={t: i for i, t in tokens if types[i] == 1},
            merges=[merge.split(" ") for merge in keys["tokenizer.ggml.merges"]],
        ),
    )


def write_safetensors(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, t in tensors.items():
        offsets = [end, end := end + t.nbytes]
        header[name] = dict(dtype=DTYPES[t.dtype.name], shape=t.shape, data_offsets=offsets)
    text = json.dumps(header).encode()
    data = b"".join(t.tobytes() for t in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


class Checkpoint:
    def __init__(self, family):
        path, config = FAMILIES[family]
        self.original, self.config = known_model(path), dict(config)
        self.tensors = dict(stored_tensors(self.original, config))
        if family == "granitemoe":
            self.tensors = with_granite_names(self.tensors)
        self.tokenizer = tokenizer_of(self.original.keys)

    def write(self, folder, n_shards=1):
        folder.mkdir(exist_ok=True)
        files = {"config.json": self.config, "tokenizer.json": self.tokenizer}
        shards = [f"model-{i + 1}.safetensors" for i in range(n_shards)]
        places = {name: shards[i % n_shards] for i, name in enumerate(self.tensors)}
        if n_shards == 1:
            write_safetensors(folder / "model.safetensors", self.tensors)
        else:
            files["model.safetensors.index.json"] = {"weight_map": places}
            for shard in shards:
                held = {name: t for name, t in self.tensors.items() if places[name] == shard}
                write_safetensors(folder / shard, held)
        for name, contents in files.items():
            (folder / name).write_text(json.dumps(contents, indent=1))
        if template := self.original.keys.get("tokenizer.chat_template"):
            (folder / "chat_template.jinja").write_bytes(template.encode())
        return folder
