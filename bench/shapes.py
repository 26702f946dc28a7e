"""The real models' shapes, and the type that each tensor has in a quantisation mix."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    name: str
    arch: str
    layers: int
    dense_layers: int
    embd: int
    dense_ff: int
    expert_ff: int
    experts: int
    experts_used: int
    expert_scale: float
    heads: int
    context: int
    rope_base: float
    q_rank: int = 0
    kv_heads: int = 0  # 0: latent attention; else grouped, with heads of v_dim
    vocab: int = 154_880
    kv_rank: int = 512
    rope_dim: int = 64
    nope_dim: int = 192
    v_dim: int = 256
    index_heads: int = 0  # 0: dense attention, no indexer
    index_dim: int = 128
    index_top_k: int = 2048
    mtp_has_own_vocab: bool = False  # the MTP layer carries its own embedding and head
    skew: float = 0.02  # the spread of the router's bias, which makes some experts favourites
    linear_dim: int = 0  # not 0: a hybrid, with linear attention in three layers of four

    @property
    def is_glm(self) -> bool:
        """Only GLMs have a shared expert, and a router with a bias and a scale."""
        return self.arch != "qwen3moe"

    def is_linear(self, layer: int) -> bool:
        return self.linear_dim > 0 and layer % 4 != 3 and layer < self.layers

    def has_indexer(self, layer: int) -> bool:
        """IndexShare: layers 0, 1, 2, 6, 10, ... select keys; the rest reuse the last choice."""
        if self.linear_dim:
            return not self.is_linear(layer)
        return self.index_heads > 0 and (layer < 2 or layer % 4 == 2)


MODELS = {
    "glm-4.7-flash": Model(
        name="GLM-4.7-Flash", arch="deepseek2", layers=47, dense_layers=1, embd=2048,
        dense_ff=10240, expert_ff=1536, experts=64, experts_used=4, expert_scale=1.8, heads=20,
        q_rank=768, context=202_752, rope_base=1e6, mtp_has_own_vocab=True,
    ),
    "glm-5.2": Model(
        name="GLM-5.2", arch="glm-dsa", layers=78, dense_layers=3, embd=6144,
        dense_ff=12288, expert_ff=2048, experts=256, experts_used=8, expert_scale=2.5, heads=64,
        q_rank=2048, context=1_048_576, rope_base=8e6, index_heads=32,
    ),
    "glm-5.3-flash": Model(
        name="GLM-5.3-Flash", arch="glm5-next", layers=45, dense_layers=3, embd=4096,
        dense_ff=12288, expert_ff=2048, experts=288, experts_used=8, expert_scale=2.5, heads=64,
        q_rank=1536, context=1_048_576, rope_base=0, rope_dim=0, nope_dim=256, index_heads=32,
        linear_dim=128,
    ),
    "glm-4.5-air": Model(
        name="GLM-4.5-Air", arch="glm4moe", layers=46, dense_layers=1, embd=4096,
        dense_ff=10944, expert_ff=1408, experts=128, experts_used=8, expert_scale=1.0, heads=96,
        kv_heads=8, v_dim=128, context=131_072, rope_base=1e6, vocab=151_552,
        mtp_has_own_vocab=True,
    ),
    "qwen3-30b-a3b": Model(
        name="Qwen3-30B-A3B", arch="qwen3moe", layers=48, dense_layers=0, embd=2048,
        dense_ff=6144, expert_ff=768, experts=128, experts_used=8, expert_scale=1.0, heads=32,
        kv_heads=4, v_dim=128, rope_dim=128, context=40_960, rope_base=1e6, vocab=151_936,
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Type:
    name: str
    ggml_id: int
    block: int = 1  # weights per block
    size: int = 4  # bytes per block


F32 = Type("F32", 0)
BF16 = Type("BF16", 30, 1, 2)
Q4_0 = Type("Q4_0", 2, 32, 18)
Q5_0 = Type("Q5_0", 6, 32, 22)
Q8_0 = Type("Q8_0", 8, 32, 34)
Q2_K = Type("Q2_K", 10, 256, 84)
Q3_K = Type("Q3_K", 11, 256, 110)
Q4_K = Type("Q4_K", 12, 256, 144)
Q5_K = Type("Q5_K", 13, 256, 176)
Q6_K = Type("Q6_K", 14, 256, 210)

# For rows that are no multiple of 256 long (attn_k_b's are 192).
NARROW_ROW_TYPE = {Q2_K: Q4_0, Q3_K: Q4_0, Q4_K: Q5_0, Q5_K: Q8_0, Q6_K: Q8_0}
# Base type and general.file_type. q2k_q3k is the quantiser's Q2_K preset.
MIXES = {
    "q4_k_m": (Q4_K, 15),
    "q6_k": (Q6_K, 18),
    "q8_0": (Q8_0, 7),
    "q2k_q3k": (Q2_K, 10),
    "mixed": (Q4_K, 15),
    "bf16": (BF16, 32),
}
# In the manner of Unsloth's dynamic files: the layers take each matrix's types in turn.
MIXED_TYPES = {
    "attn_q_a": (Q5_K, Q6_K, Q4_K),
    "attn_q_b": (Q8_0, Q5_K),
    "attn_kv_a_mqa": (Q8_0,),
    "attn_k_b": (Q8_0,),
    "attn_v_b": (Q8_0,),
    "attn_output": (Q5_K, Q4_K, Q6_K),
    "ffn_down": (Q6_K,),
    "ffn_gate_exps": (Q4_K, Q4_K, Q4_K, Q5_K),
    "ffn_down_exps": (Q5_K, Q6_K, Q4_K),
    "ffn_gate_shexp": (Q5_K, Q8_0),
    "ffn_up_shexp": (Q5_K, Q6_K),
    "ffn_down_shexp": (Q8_0, Q6_K),
}


def matrix_type(mix: str, name: str, row: int, layer: int, blocks: int) -> Type:
    """The type llama-quantize gives a matrix of `layer`, in a file of `blocks` layers."""
    kind = MIXES[mix][0]
    if name == "output" and kind not in (Q8_0, BF16):
        kind = Q6_K
    elif name.startswith("ssm_") and kind != BF16:
        kind = Q8_0
    elif mix == "mixed" and name in MIXED_TYPES:
        kind = MIXED_TYPES[name][layer % len(MIXED_TYPES[name])]
    elif mix == "q2k_q3k" and name.startswith(("ffn_down", "attn_output")):
        kind = Q3_K
    elif mix == "q4_k_m" and (name.startswith("ffn_down") or name == "attn_v"):
        eighth = blocks // 8
        if layer < eighth or layer >= 7 * blocks // 8 or (layer - eighth) % 3 == 2:
            kind = Q6_K
    return kind if row % kind.block == 0 else NARROW_ROW_TYPE[kind]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # GGUF order: row length first
    kind: Type
    spread: float  # standard deviation of the weights
    mean: float = 0.0

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.weights // self.kind.block * self.kind.size


def list_tensors(m: Model, mix: str, mtp: bool) -> list[Tensor]:
    blocks = m.layers + mtp
    tensors: list[Tensor] = []
    layer, prefix = 0, ""

    def matrix(name: str, *shape: int, gain: float = 1.0) -> None:
        kind = F32 if name == "ffn_gate_inp" else matrix_type(mix, name, shape[0], layer, blocks)
        spread = gain / math.sqrt(shape[0])
        tensors.append(Tensor(f"{prefix}{name}.weight", shape, kind, spread))

    def norm(name: str, length: int) -> None:
        tensors.append(Tensor(f"{prefix}{name}.weight", (length,), F32, 0.05, 1.0))

    def bias(name: str, length: int, spread: float = 0.02) -> None:
        tensors.append(Tensor(f"{prefix}{name}.bias", (length,), F32, spread))

    def floats(name: str, *shape: int, spread: float, mean: float = 0.0) -> None:
        tensors.append(Tensor(f"{prefix}{name}", shape, F32, spread, mean))

    def embedding(name: str) -> None:
        matrix(name, m.embd, m.vocab, gain=math.sqrt(m.embd))

    def ffn(suffix: str, width: int, *stack: int) -> None:
        matrix(f"ffn_gate{suffix}", m.embd, width, *stack)
        matrix(f"ffn_up{suffix}", m.embd, width, *stack)
        matrix(f"ffn_down{suffix}", width, m.embd, *stack, gain=0.3)

    def latent_attention() -> None:
        matrix("attn_q_a", m.embd, m.q_rank)
        norm("attn_q_a_norm", m.q_rank)
        matrix("attn_q_b", m.q_rank, m.heads * (m.nope_dim + m.rope_dim), gain=2.0)
        matrix("attn_kv_a_mqa", m.embd, m.kv_rank + m.rope_dim)
        norm("attn_kv_a_norm", m.kv_rank)
        # Stored transposed: its true fan-in is the latent.
        matrix("attn_k_b", m.nope_dim, m.kv_rank, m.heads, gain=math.sqrt(m.nope_dim / m.kv_rank))
        matrix("attn_v_b", m.kv_rank, m.v_dim, m.heads)

    def linear_attention() -> None:
        channels = m.heads * m.linear_dim
        for part in "qkv":
            matrix(f"attn_{part}", m.embd, channels)
            floats(f"ssm_conv1d_{part}.weight", 4, 1, channels, spread=0.5)
        for gate in "fg":
            matrix(f"ssm_{gate}_a", m.embd, m.linear_dim)
            matrix(f"ssm_{gate}_b", m.linear_dim, channels)
        matrix("ssm_beta", m.embd, m.heads)
        floats("ssm_a", m.heads, spread=0.1, mean=-1.0)
        floats("ssm_dt.bias", channels, spread=1.0, mean=-4.0)
        norm("ssm_norm", m.linear_dim)

    def hyper_connections() -> None:
        for site in ("attn", "ffn"):
            floats(f"hc_{site}_fn.weight", 4 * m.embd, 24, spread=1 / math.sqrt(4 * m.embd))
            floats(f"hc_{site}_base.weight", 24, spread=0.5)
            floats(f"hc_{site}_scale.weight", 3, spread=0.05, mean=0.5)

    def grouped_attention() -> None:
        for name, heads in (("attn_q", m.heads), ("attn_k", m.kv_heads), ("attn_v", m.kv_heads)):
            matrix(name, m.embd, heads * m.v_dim)
            if m.is_glm:
                bias(name, heads * m.v_dim)
            elif name != "attn_v":
                norm(f"{name}_norm", m.v_dim)

    matrix("output", m.embd, m.vocab, gain=2.0)
    norm("output_norm", m.embd)
    embedding("token_embd")
    for layer in range(blocks):
        is_mtp = layer == m.layers
        prefix = f"blk.{layer}."
        norm("attn_norm", m.embd)
        if m.linear_dim and not is_mtp:
            hyper_connections()
        if m.kv_heads:
            grouped_attention()
        elif m.is_linear(layer):
            linear_attention()
        else:
            latent_attention()
        head_dim = m.linear_dim if m.is_linear(layer) else m.v_dim
        matrix("attn_output", m.heads * head_dim, m.embd, gain=0.15)
        if m.has_indexer(layer) or (is_mtp and m.index_heads):
            matrix("indexer.attn_q_b", m.q_rank, m.index_heads * m.index_dim)
            matrix("indexer.attn_k", m.embd, m.index_dim)
            norm("indexer.k_norm", m.index_dim)
            bias("indexer.k_norm", m.index_dim)
            matrix("indexer.proj", m.embd, m.index_heads)
            if m.linear_dim:
                gate_spread = 1 / math.sqrt(m.embd)
                floats("indexer_compressor_gate.weight", m.embd, m.index_dim, spread=gate_spread)
                floats("indexer_compressor_ape.weight", m.index_dim, 4, spread=0.5)
        norm("post_attention_norm" if m.arch == "glm4moe" else "ffn_norm", m.embd)
        if layer < m.dense_layers:
            ffn("", m.dense_ff)
        else:
            matrix("ffn_gate_inp", m.embd, m.experts)
            ffn("_exps", m.expert_ff, m.experts)
            if m.is_glm:
                bias("exp_probs_b", m.experts, m.skew)
                ffn("_shexp", m.expert_ff)
        if is_mtp:
            matrix("nextn.eh_proj", 2 * m.embd, m.embd)
            for name in ("enorm", "hnorm", "shared_head_norm"):
                norm(f"nextn.{name}", m.embd)
            if m.mtp_has_own_vocab:
                embedding("nextn.embed_tokens")
                matrix("nextn.shared_head_head", m.embd, m.vocab, gain=2.0)
    return tensors
