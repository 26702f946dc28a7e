"""The GGUF metadata of a synthetic model, with a vocabulary of the real size."""

import itertools

from shapes import MIXES, Model

Scalar = bool | int | float | str
Value = Scalar | list[bool] | list[int] | list[float] | list[str]

LAST_TOKENS = 60  # the special ones, then fillers
CONTROL_TOKENS = """<|endoftext|> [MASK] [gMASK] [sMASK] <sop> <eop> <|system|> <|user|>
    <|assistant|> <|observation|> <|begin_of_image|> <|end_of_image|> <|begin_of_video|>
    <|end_of_video|> <|begin_of_audio|> <|end_of_audio|> <|begin_of_transcription|>
    <|end_of_transcription|>""".split()
ADDED_TOKENS = """<|code_prefix|> <|code_middle|> <|code_suffix|> <think> </think> <tool_call>
    </tool_call> <tool_response> </tool_response> <arg_key> </arg_key> <arg_value> </arg_value>
    /nothink <|begin_of_box|> <|end_of_box|> <|image|> <|video|>""".split()
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


def tokenizer_metadata(size: int) -> dict[str, Value]:
    """Byte-level BPE: all 256 bytes, then short lower-case words, then GLM's special tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(c) for c in (*printable, *range(256, 512 - len(printable)))]
    letters = "etaoinshrdlcumwfgypbvkjxqz"
    words = (
        first + "".join(rest)
        for length in itertools.count(1)
        for first in "\u0120" + letters  # U+0120 stands for the space byte
        for rest in itertools.product(letters, repeat=length)
    )
    merged = list(itertools.islice(words, size - LAST_TOKENS - len(tokens)))
    tokens += merged + CONTROL_TOKENS + ADDED_TOKENS
    types = [NORMAL] * (size - LAST_TOKENS)
    types += [CONTROL] * len(CONTROL_TOKENS) + [USER_DEFINED] * len(ADDED_TOKENS)
    types += [UNUSED] * (size - len(tokens))
    tokens += [f"[PAD{i}]" for i in range(len(tokens), size)]
    roles = {
        "eos": "<|endoftext|>", "padding": "<|endoftext|>", "unknown": "<|endoftext|>",
        "bos": "[gMASK]", "eot": "<|user|>", "eom": "<|observation|>",
    }  # fmt: skip
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "glm4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in merged],
        **{f"tokenizer.ggml.{role}_token_id": tokens.index(text) for role, text in roles.items()},
    }


def attention_metadata(m: Model) -> dict[str, Value]:
    if m.kv_heads:
        return {
            "attention.head_count_kv": m.kv_heads,
            "attention.key_length": m.v_dim,
            "attention.value_length": m.v_dim,
        }
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": m.q_rank,
        "attention.kv_lora_rank": m.kv_rank,
        "attention.key_length": m.kv_rank + m.rope_dim,
        "attention.value_length": m.kv_rank,
        "attention.key_length_mla": m.nope_dim + m.rope_dim,
        "attention.value_length_mla": m.v_dim,
    }


def hybrid_metadata(m: Model, blocks: int) -> dict[str, Value]:
    return {
        "attention.head_count_kv": [int(not m.is_linear(i)) for i in range(blocks)],
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.types": [True] * m.layers,
        "attention.indexer.kpool": 4,
        "ssm.conv_kernel": 4,
        "kda.head_dim": m.linear_dim,
        "kda.gate_lower_bound": -5.0,
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "swiglu_clamp_exp": [10.0] * blocks,
        "swiglu_clamp_shexp": [10.0] * blocks,
    }


def model_metadata(m: Model, mix: str, mtp: bool) -> dict[str, Value]:
    keys: dict[str, Value] = {
        "block_count": m.layers + mtp,
        "context_length": m.context,
        "embedding_length": m.embd,
        "feed_forward_length": m.dense_ff,
        "vocab_size": m.vocab,
        "leading_dense_block_count": m.dense_layers,
        "attention.head_count": m.heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **attention_metadata(m),
        "rope.freq_base": m.rope_base,
        "rope.dimension_count": m.rope_dim,
        "expert_count": m.experts,
        "expert_used_count": m.experts_used,
        "expert_feed_forward_length": m.expert_ff,
    }
    if m.is_glm:
        keys |= {
            "expert_shared_count": 1,
            "expert_group_count": 1,
            "expert_group_used_count": 1,
            # Sigmoid. Real Flash files may lack this key: loaders then infer it from the layer
            # count, which would give a slice softmax.
            "expert_gating_func": 2,
            "expert_weights_scale": m.expert_scale,
            "expert_weights_norm": True,
        }
    if mtp:
        keys["nextn_predict_layers"] = 1
    if m.index_heads:
        keys["attention.indexer.head_count"] = m.index_heads
        keys["attention.indexer.key_length"] = m.index_dim
        keys["attention.indexer.top_k"] = m.index_top_k
        keys["attention.indexer.types"] = [m.has_indexer(i) for i in range(m.layers)]
    if m.linear_dim:
        keys |= hybrid_metadata(m, m.layers + mtp)
        del keys["rope.freq_base"]
    return {
        "general.architecture": m.arch,
        "general.type": "model",
        "general.name": f"{m.name} (synthetic, {m.layers} layers)",
        "general.file_type": MIXES[mix][1],
        "general.quantization_version": 2,
        **{f"{m.arch}.{key}": value for key, value in keys.items()},
        **tokenizer_metadata(m.vocab),
    }
