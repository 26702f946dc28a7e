#!/usr/bin/env python3
"""Write tests/data's random models with grouped-query attention, and transformers' logits for them.

Run it from the root of the checkout. It needs torch, transformers 5, safetensors and gguf.
Its arguments name the architectures to write; without any, it writes all.
"""

import copy
import re
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from safetensors.torch import save_file

DATA = Path("tests/data")
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
GRANITE_TOKENS = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>"]
PAIRED_ROPE = ("llama", "granitemoe")  # in GGUF, their RoPE turns neighbouring dimensions
UNSEEN_BYTES = ["\u0104", "\u00c0"]  # 4 and 192, for which SmolLM2 has no token either
N_VOCABULARY, N_TOKENS, N_LAYERS = 272, 100, 2
POSITIONS = list(range(0, N_TOKENS, 3))  # whose logits are kept
CLEAR_MARGIN = 3e-3  # between the last chosen expert and the next; F16 moves scores by about 3e-4

COMMON = dict(
    vocab_size=N_VOCABULARY, hidden_size=32, intermediate_size=64, num_hidden_layers=N_LAYERS,
    max_position_embeddings=512, rms_norm_eps=1e-5, bos_token_id=None, eos_token_id=None,
)  # fmt: skip
CONFIGS: dict[str, Any] = {
    "glm4moe": transformers.Glm4MoeConfig(
        **COMMON, num_attention_heads=6, num_key_value_heads=2, head_dim=32, attention_bias=True,
        use_qk_norm=True, first_k_dense_replace=1, n_routed_experts=4, num_experts_per_tok=2,
        moe_intermediate_size=32, routed_scaling_factor=2.5,
        rope_parameters=dict(rope_type="default", rope_theta=1e3, partial_rotary_factor=0.5),
    ),
    "qwen3moe": transformers.Qwen3MoeConfig(
        **COMMON, num_attention_heads=4, num_key_value_heads=1, head_dim=64, num_experts=6,
        num_experts_per_tok=3, moe_intermediate_size=32, norm_topk_prob=True,
        rope_parameters=dict(rope_type="default", rope_theta=1e3),
    ),
    "llama": transformers.LlamaConfig(
        **COMMON | dict(hidden_size=64), num_attention_heads=4, num_key_value_heads=2, head_dim=32,
        tie_word_embeddings=True,
        rope_parameters=dict(
            rope_type="llama3", rope_theta=1e4, factor=8.0, low_freq_factor=1.0,
            high_freq_factor=4.0, original_max_position_embeddings=64,
        ),
    ),
    # The epsilon is large enough to show whether it follows the residual's multiplier.
    "granitemoe": transformers.GraniteMoeConfig(
        **COMMON | dict(rms_norm_eps=0.02, intermediate_size=32), num_attention_heads=4,
        num_key_value_heads=2, head_dim=32, num_local_experts=5, num_experts_per_tok=2,
        embedding_multiplier=3.0, residual_multiplier=0.4, attention_multiplier=0.1,
        logits_scaling=1.5, tie_word_embeddings=True,
        rope_parameters=dict(rope_type="default", rope_theta=1e3),
    ),
}  # fmt: skip


def randomize(module: Any) -> None:
    """Values that F16 holds exactly, and large enough for every one to show in the logits."""
    for name, weight in module.state_dict().items():
        values = torch.randn(weight.shape)
        if weight.dim() > 1:
            values /= weight.shape[-1] ** 0.5
        else:
            values = 0.3 * values + ("norm" in name)
        weight.copy_(values.half())


def make_mtp_block(model: Any) -> Any:
    """Transformers has no MTP block, so this is one of its decoder layers with the adapter."""
    block, width = copy.deepcopy(model.model.layers[-1]), model.config.hidden_size
    block.enorm, block.hnorm = copy.deepcopy(model.model.norm), copy.deepcopy(model.model.norm)
    block.shared_head = torch.nn.ModuleDict({"norm": copy.deepcopy(model.model.norm)})
    block.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
    randomize(block)
    return block


def draft_logits(model: Any, block: Any, tokens: Any) -> Any:
    """Slot t joins the hidden state at t with token t + 1."""
    hidden = model.model(tokens[:, :-1]).last_hidden_state
    embedded = model.model.embed_tokens(tokens[:, 1:])
    x = block.eh_proj(torch.cat([block.enorm(embedded), block.hnorm(hidden)], -1))
    turns = model.model.rotary_emb(x, torch.arange(N_TOKENS)[None])
    mask = torch.full((N_TOKENS, N_TOKENS), -torch.inf).triu(1)[None, None]
    y = block(x, attention_mask=mask, position_embeddings=turns)
    return model.lm_head(block.shared_head.norm(y))


def routing_margin(model: Any, block: Any, tokens: Any) -> float:
    """The closest that any router comes to choosing another expert."""
    margins = [float("inf")]

    def note(router: Any, inputs: Any) -> None:
        scores = inputs[0] @ router.weight.T
        if hasattr(router, "e_score_correction_bias"):
            scores = scores.sigmoid() + router.e_score_correction_bias
        best = scores.topk(model.config.num_experts_per_tok + 1).values
        margins.append(float((best[..., -2] - best[..., -1]).min()))

    layers = [layer for layer in (*model.model.layers, block) if layer is not None]
    modules = [module for layer in layers for module in layer.modules()]
    hooks = [m.register_forward_pre_hook(note) for m in modules if "Router" in type(m).__name__]
    if block is None:
        model(tokens[:, :-1])
    else:
        draft_logits(model, block, tokens)
    for hook in hooks:
        hook.remove()
    return min(margins)


def gguf_tensors(arch: str, weights: dict[str, Any], head_dim: int) -> dict[str, Any]:
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names = gguf.get_tensor_name_map(kind, N_LAYERS + 1)
    tensors: dict[str, Any] = {}
    for name, weight in weights.items():
        block = re.sub(r"model\.layers\.(\d+).*", r"blk.\1", name)
        if name.endswith("experts.gate_up_proj"):
            gate, up = weight.chunk(2, 1)
            tensors |= {f"{block}.ffn_gate_exps.weight": gate, f"{block}.ffn_up_exps.weight": up}
        elif name.endswith("experts.down_proj"):
            tensors[f"{block}.ffn_down_exps.weight"] = weight
        elif name.endswith("router.weight"):
            tensors[f"{block}.ffn_gate_inp.weight"] = weight
        else:
            if arch in PAIRED_ROPE and re.search("[qk]_proj", name):
                halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[-1])
                weight = halves.transpose(1, 2).reshape(weight.shape)
            name = name.replace("correction_bias", "correction.bias")
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = weight
    return tensors


def add_vocabulary(writer: Any, arch: str) -> None:
    special = SPECIAL_TOKENS + GRANITE_TOKENS * (arch == "granitemoe")
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(c) for c in (*printable, *range(256, 512 - len(printable)))]
    normal = [letter for letter in letters if letter not in UNSEEN_BYTES] + ["th", "the"]
    n_fillers = N_VOCABULARY - len(normal) - len(special)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(normal + special + [f"[PAD{i}]" for i in range(n_fillers)])
    writer.add_token_types([1] * len(normal) + [3] * len(special) + [5] * n_fillers)
    writer.add_token_merges(["t h", "th e"])


def add_keys(writer: Any, arch: str, c: Any) -> None:
    writer.add_block_count(N_LAYERS + (arch == "glm4moe"))
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_key_length(c.head_dim)
    writer.add_value_length(c.head_dim)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    writer.add_rope_freq_base(c.rope_parameters["rope_theta"])
    if hasattr(c, "num_local_experts"):
        writer.add_expert_count(c.num_local_experts)
        writer.add_expert_used_count(c.num_experts_per_tok)
    if hasattr(c, "logits_scaling"):
        writer.add_attention_scale(c.attention_multiplier)
        writer.add_embedding_scale(c.embedding_multiplier)
        writer.add_residual_scale(c.residual_multiplier)
        writer.add_logit_scale(c.logits_scaling)
    if hasattr(c, "moe_intermediate_size"):
        writer.add_expert_feed_forward_length(c.moe_intermediate_size)
    if arch == "glm4moe":
        writer.add_rope_dimension_count(c.head_dim // 2)
        writer.add_nextn_predict_layers(1)
        writer.add_leading_dense_block_count(c.first_k_dense_replace)
        writer.add_expert_shared_count(c.n_shared_experts)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_scale(c.routed_scaling_factor)
        writer.add_expert_weights_norm(c.norm_topk_prob)


def write_gguf(arch: str, config: Any, tensors: dict[str, Any]) -> None:
    writer = gguf.GGUFWriter(DATA / f"random-{arch}.gguf", arch)
    add_keys(writer, arch, config)
    add_vocabulary(writer, arch)
    for name, weight in tensors.items():
        is_matrix = weight.dim() > 1 and "ffn_gate_inp" not in name
        writer.add_tensor(name, (weight.half() if is_matrix else weight).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_fixture(arch: str, config: Any) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomize(model.eval())
    tokens = torch.randint(256, (1, N_TOKENS + 1))
    block = make_mtp_block(model) if arch == "glm4moe" else None
    # At a near tie, rounding may rightly choose another expert, which changes all later logits.
    while routing_margin(model, block, tokens) < CLEAR_MARGIN:
        tokens = torch.randint_like(tokens, 256)
    goldens = {
        "tokens": tokens[0].int(),
        "logit_positions": torch.tensor(POSITIONS).int(),
        "logits": model(tokens).logits[0, POSITIONS],
    }
    weights = dict(model.state_dict())
    if block is not None:
        weights |= block.state_dict(prefix=f"model.layers.{N_LAYERS}.")
        goldens["draft_logits"] = draft_logits(model, block, tokens)[0, POSITIONS]
    tensors = gguf_tensors(arch, weights, config.head_dim)
    if config.tie_word_embeddings:
        del tensors["output.weight"]
    if arch == "llama":
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        unscaled = config.rope_parameters["rope_theta"] ** -exponents
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq
    write_gguf(arch, config, tensors)
    save_file(goldens, DATA / f"goldens/random-{arch}.safetensors")
    config.to_json_file(DATA / f"goldens/random-{arch}.json")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for architecture in sys.argv[1:] or CONFIGS:
        write_fixture(architecture, CONFIGS[architecture])
