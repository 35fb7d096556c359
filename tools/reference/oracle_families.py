#!/usr/bin/env python3
"""Build a small checkpoint of each family that has no script of its own, and transformers' logits for it.

    oracle_families.py OUT --llama-source DIR [NAME ...]

OUT/families/NAME       the checkpoint in its published layout, with a tokenizer only if it has a tower
OUT/families/NAME.gguf  the same by llama.cpp's converter
OUT/families/NAME.mmproj  its tower, by the same
OUT/families/NAME-mlx   the same by mlx-lm, which quantises nothing here
OUT/logits/NAME        as oracle.py writes them, and NAME-pictures and NAME-sound

Every matrix holds values that Q8_0 keeps exactly, so all of a model's files share one reference. The tokens
are chosen so that no router comes near a tie, which any rounding could tip.
"""

import argparse
import importlib
import json
import math
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import mlx_lm
import torch
import transformers
from oracle import (
    BASES,
    DECODER,
    RELATIVES,
    VOCABULARY,
    WIDTHS,
    YARN,
    Json,
    LlamaCpp,
    Tensors,
    new_model,
    some_columns,
    write_json,
    write_logits,
    write_tensors,
    write_tokenizer,
)
from oracle_multimodal import GEMMA, GEMMA_VOCABULARY, QWEN, draw
from oracle_processors import GEMMA3_MEDIA, GEMMA3_SPECIAL, PROCESSORS, write_media_references
from recipes import editing
from torch import Tensor

EXPERTS, CHOSEN, INNER = 5, 2, 32
TOKEN_COUNT = 70
MIN_MARGIN = 0.25  # Between the last chosen logit and the next, in the logits' standard deviations.

COUNTS: Json = {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
QWEN_COUNTS: Json = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": INNER}


def without(config: Json, *keys: str) -> Json:
    return {key: value for key, value in config.items() if key not in keys}


def named(model_type: str, model_class: str) -> Json:
    return {"model_type": model_type, "architectures": [model_class]}


# The converters take the size of these families' heads from their number.
LLAMA = without(BASES["llama"], "head_dim") | {
    "rope_scaling": None,
    "intermediate_size": INNER,
    "num_attention_heads": 6,
}
PHI_PAIRS = 12
TOWER: Json = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 112,
    "patch_size": 14,
}
LARGE_GEMMA: Json = GEMMA["text_config"] | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 193,  # Its ring then has room for a picture.
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}
QWEN_VL: Json = (
    QWEN
    | named("qwen3_vl", "Qwen3VLForConditionalGeneration")
    | {
        "text_config": without(DECODER, "bos_token_id")
        | {"model_type": "qwen3_vl_text", "head_dim": 64, "num_hidden_layers": 3, "rope_theta": 1e4}
        | {
            "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [12, 10, 10]}
        },
        "vision_config": QWEN["vision_config"]
        | {"model_type": "qwen3_vl", "depth": 3, "deepstack_visual_indexes": [0, 1]},
    }
)
SIGMOID: Json = {
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": CHOSEN,
    "moe_intermediate_size": INNER,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
LATENT: Json = DECODER | {
    "num_key_value_heads": DECODER["num_attention_heads"],
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 96,
    "rope_theta": 100.0,
    "max_position_embeddings": 128,
    "attention_bias": False,
    "tie_word_embeddings": False,
}
DEEPSEEK_YARN: Json = YARN | {
    "type": "yarn",
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "beta_fast": 2.0,
    "beta_slow": 0.5,
}
LFM: Json = (
    without(DECODER, "rms_norm_eps", "hidden_act")
    | named("lfm2", "Lfm2ForCausalLM")
    | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "num_attention_heads": 6}
    | {"norm_eps": 1e-5, "conv_L_cache": 3, "conv_bias": False, "rope_theta": 1e4}
)
GRANITE: Json = (
    LLAMA
    | RELATIVES["granite"]
    | named("granitemoehybrid", "GraniteMoeHybridForCausalLM")
    | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
    }
    | {"mamba_n_heads": 3, "mamba_d_head": 64, "mamba_n_groups": 1, "mamba_d_state": 128, "mamba_expand": 2}
    | {"mamba_d_conv": 4, "mamba_conv_bias": True, "mamba_proj_bias": False, "attention_bias": False}
    | {"shared_intermediate_size": WIDTHS["intermediate_size"], "tie_word_embeddings": True}
)
NEMOTRON: Json = (
    without(DECODER, "rms_norm_eps", "hidden_act", "rope_theta")
    | named("nemotron_h", "NemotronHForCausalLM")
    | {"head_dim": 64, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": False, "mlp_hidden_act": "relu2"}
    | {"mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 64, "conv_kernel": 4}
    | {
        "attention_bias": False,
        "mamba_proj_bias": False,
        "mlp_bias": False,
        "use_bias": False,
        "use_conv_bias": True,
    }
    | {"time_step_limit": [0.0, math.inf]}
)
CONFIGS: dict[str, Json] = {
    "qwen3_next": without(QWEN["text_config"], "mtp_num_hidden_layers", "rope_parameters", "layer_types")
    | QWEN_COUNTS
    | named("qwen3_next", "Qwen3NextForCausalLM")
    | {
        "num_hidden_layers": 2,
        "tie_word_embeddings": False,
        "shared_expert_intermediate_size": WIDTHS["intermediate_size"],
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
    },
    # As Gemma 3 4B's does, this leaves out what equals the default.
    "gemma3": named("gemma3", "Gemma3ForConditionalGeneration")
    | {
        "text_config": WIDTHS
        | {
            "model_type": "gemma3_text",
            "vocab_size": GEMMA_VOCABULARY,
            "num_hidden_layers": 6,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "sliding_window": 24,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "vocab_size": GEMMA_VOCABULARY,  # mlx-lm reads it here.
        "mm_tokens_per_image": 16,
        **{f"{name}_index": GEMMA3_SPECIAL.index(text) for name, text in GEMMA3_MEDIA.items()},
        "tie_word_embeddings": True,
    },
    "ministral3": named("mistral3", "Mistral3ForConditionalGeneration")
    | {
        "text_config": without(BASES["llama"], "architectures", "rope_scaling", "rope_theta")
        | {
            "model_type": "ministral3",
            "max_position_embeddings": 128,
            "sliding_window": None,
            "rope_parameters": YARN
            | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.7}
            | {"beta_fast": 2.0, "beta_slow": 0.5},
        },
        # The converter names the projector's matrices only if there are layers of their numbers.
        "vision_config": TOWER
        | {
            "model_type": "pixtral",
            "num_hidden_layers": 3,
            "head_dim": 16,
            "hidden_act": "silu",
            "rope_theta": 1e4,
        },
        "image_token_index": 3,
        "spatial_merge_size": 2,
        "tie_word_embeddings": False,
    },
    "phi3": without(DECODER, "rope_theta")
    | named("phi3", "Phi3ForCausalLM")
    | {
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.75,
        "rope_theta": 1e4,
        "pad_token_id": 0,
        "sliding_window": 40,
        "original_max_position_embeddings": 128,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + pair / 4 for pair in range(PHI_PAIRS)],
            "long_factor": [1.0 + 4 * pair for pair in range(PHI_PAIRS)],
        },
    },
    "mixtral": LLAMA | COUNTS | named("mixtral", "MixtralForCausalLM") | {"sliding_window": None},
    "granitemoe": LLAMA
    | COUNTS
    | RELATIVES["granite"]
    | named("granitemoe", "GraniteMoeForCausalLM")
    | {"tie_word_embeddings": True, "attention_bias": False},
    "qwen3_moe": BASES["qwen3"]
    | QWEN_COUNTS
    | named("qwen3_moe", "Qwen3MoeForCausalLM")
    | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "qwen3_5_moe": QWEN
    | named("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")
    | {
        "text_config": without(QWEN["text_config"], "intermediate_size", "mtp_num_hidden_layers")
        | QWEN_COUNTS
        | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": WIDTHS["intermediate_size"]},
        "vision_config": QWEN["vision_config"] | {"model_type": "qwen3_5_moe", "depth": 1},
    },
    "gemma4_moe": GEMMA
    | {
        "text_config": LARGE_GEMMA
        | {
            "enable_moe_block": True,
            "num_experts": EXPERTS,
            "top_k_experts": CHOSEN,
            "moe_intermediate_size": INNER,
        },
        "vision_config": GEMMA["vision_config"] | {"num_hidden_layers": 1, "use_clipped_linears": False},
        "audio_config": None,
        "vocab_size": GEMMA["text_config"]["vocab_size"],  # mlx-lm reads it here.
    },
    "gemma4_unified": without(GEMMA, "vision_soft_tokens_per_image")
    | named("gemma4_unified", "Gemma4UnifiedForConditionalGeneration")
    | {
        "text_config": LARGE_GEMMA | {"model_type": "gemma4_unified_text"},
        "vision_config": {
            "model_type": "gemma4_unified_vision",
            "mm_embed_dim": WIDTHS["hidden_size"],
            "output_proj_dims": WIDTHS["hidden_size"],
            "mm_posemb_size": 64,
            "patch_size": 4,
            "pooling_kernel_size": 3,
        },
        "audio_config": {"model_type": "gemma4_unified_audio", "audio_embed_dim": 640},
        "vocab_size": GEMMA["text_config"]["vocab_size"],
    },
    "qwen3_vl": QWEN_VL,
    "qwen3_vl_moe": QWEN_VL
    | named("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration")
    | {
        "text_config": QWEN_VL["text_config"]
        | QWEN_COUNTS
        | {
            "model_type": "qwen3_vl_moe_text",
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }
        | {
            "tie_word_embeddings": False,
            "rope_scaling": {"rope_type": "default", "mrope_section": [12, 10, 10]},
        },
        "vision_config": QWEN_VL["vision_config"] | {"model_type": "qwen3_vl_moe"},
        "tie_word_embeddings": False,
    },
    "deepseek_v3": LATENT
    | SIGMOID
    | named("deepseek_v3", "DeepseekV3ForCausalLM")
    | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "rope_scaling": DEEPSEEK_YARN},
    "deepseek_v2": LATENT
    | SIGMOID
    | named("deepseek_v2", "DeepseekV2ForCausalLM")
    | {"q_lora_rank": None, "scoring_func": "softmax", "norm_topk_prob": False, "n_shared_experts": 2}
    | {"n_routed_experts": 6, "n_group": 3, "topk_group": 1, "topk_method": "group_limited_greedy"}
    | {"rope_scaling": DEEPSEEK_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    # As published, it does not say how it scores.
    "glm4_moe_lite": LATENT
    | without(SIGMOID, "scoring_func")
    | named("glm4_moe_lite", "Glm4MoeLiteForCausalLM")
    | {"rope_scaling": None, "num_nextn_predict_layers": 1},
    "glm4_moe": DECODER
    | SIGMOID
    | named("glm4_moe", "Glm4MoeForCausalLM")
    | {"head_dim": 64, "partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True}
    | {"tie_word_embeddings": False, "rope_theta": 1e4, "rope_scaling": None},
    "lfm2": without(LFM, "intermediate_size")
    | {
        "block_ff_dim": 220,
        "block_auto_adjust_ff_dim": True,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
    }
    | {"block_dim": WIDTHS["hidden_size"]},
    "lfm2_moe": LFM
    | QWEN_COUNTS
    | named("lfm2_moe", "Lfm2MoeForCausalLM")
    | {"num_dense_layers": 1, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
    "granite4": GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 160},
    "granite4_moe": GRANITE | COUNTS,
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4},
    "nemotron_h_moe": NEMOTRON
    | without(SIGMOID, "first_k_dense_replace")
    | {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4, "moe_latent_size": 64}
    | {"moe_shared_expert_intermediate_size": WIDTHS["intermediate_size"]},
    "gpt_oss": DECODER
    | COUNTS
    | named("gpt_oss", "GptOssForCausalLM")
    | {
        "intermediate_size": INNER,
        "head_dim": 64,
        "attention_bias": True,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-5,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 24,
        "swiglu_limit": 7.0,
        "rope_theta": 100.0,
        "max_position_embeddings": 128,
        "rope_scaling": YARN | {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False},
    },
}
MXFP4: Json = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
}
# The converter joins `gate` and `up` only if it is asked to.
OPTIONS = {"qwen3_5_moe": ["--no-mtp", "--fuse-gate-up-exps"], "qwen3_next": ["--no-mtp"]}
DRAFT_TENSOR = "model.layers.2.enorm.weight"
LESS_ONE = r"^model\.(language_model|layers|norm)(.*(?<!attn\.)norm)?\.weight"


def drawn(config: Json) -> Tensors:
    """By the names that transformers has for them in memory."""
    tensors = {}
    for name, like in new_model(config).state_dict().items():
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        is_stack = ".experts." in name and like.dim() == 3
        shape = torch.Size([like.shape[0] * like.shape[1], like.shape[2]]) if is_stack else like.shape
        tensor = draw(name, shape, 1).reshape(like.shape)
        if config["model_type"] in ("qwen3_5_moe", "qwen3_next", "gemma3") and re.search(LESS_ONE, name):
            tensor = tensor - 1
        if config["model_type"].startswith("gemma4") and re.search(r"language_model.*k_norm", name):
            tensor = tensor / math.sqrt(len(tensor))  # Gemma does not scale its attention scores.
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            tensor = tensor / 4  # It tips some choices, and decides none alone.
        tensors[name] = tensor.bfloat16()
    return tensors


def apart(module: str, names: tuple[str, str, str]) -> Callable[[str, Tensor], Tensors]:
    """Gives each expert tensors of its own."""

    def published(name: str, tensor: Tensor) -> Tensors:
        name = name.replace(".mlp.", f".{module}.")
        stem, _, last = name.rpartition(".")
        if last not in ("gate_up_proj", "up_proj", "down_proj"):
            return {name: tensor}
        parts = dict(zip(names, tensor.chunk(2, 1), strict=False))
        if last != "gate_up_proj":
            parts = {names[2 if last == "down_proj" else 1]: tensor}
        return {
            f"{stem}.{at}.{part}.weight": all_[at].clone()
            for part, all_ in parts.items()
            for at in range(len(all_))
        }

    return published


def granite(name: str, tensor: Tensor) -> Tensors:
    renamed = {"experts.gate_up_proj": "input_linear.weight", "experts.down_proj": "output_linear.weight"}
    for old, new in (renamed | {"router.weight": "router.layer.weight"}).items():
        name = name.replace(old, new)
    return {name: tensor}


def gpt_oss(name: str, tensor: Tensor) -> Tensors:
    """Random codes, and for `gate` and `up` scales so large that the clamps matter."""
    if not name.endswith("_proj"):
        return {name: tensor}
    blocks = (EXPERTS, tensor.shape[2], tensor.shape[1] // 32)
    least = 123 if "gate_up" in name else 118
    return {
        f"{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(least, least + 3, blocks, dtype=torch.uint8),
    }


def beside_tower(name: str, tensor: Tensor) -> Tensors:
    """The names from before transformers 4.52, which it still saves."""
    name = name.replace("model.language_model.", "language_model.model.").replace(
        "lm_head", "language_model.lm_head"
    )
    name = re.sub(r"vision_tower\.(?=embeddings|encoder|post_)", "vision_tower.vision_model.", name)
    return {name.removeprefix("model."): tensor}


def by_inputs(name: str, tensor: Tensor) -> Tensors:
    """Qwen3-VL's experts have a row for each input."""
    return {name: tensor.mT.contiguous() if ".experts." in name else tensor}


def nemotron(name: str, tensor: Tensor) -> Tensors:
    return apart("mixer", GATED)(name.replace("model.", "backbone."), tensor)


def unified(name: str, tensor: Tensor) -> Tensors:
    name = re.sub(r"embed_vision\.(?=patch_|pos_)", "vision_embedder.", name)
    return {name.replace("multimodal_embedder.", ""): tensor}


def with_draft_layer(name: str, tensor: Tensor) -> Tensors:
    """The layer after the last predicts a further token. Only one of its tensors is here."""
    draft = {DRAFT_TENSOR: tensor.clone()} if name == "model.norm.weight" else {}
    return apart("mlp", GATED)(name, tensor) | draft


def write_phi_tokenizer(folder: Path) -> None:
    """The converter takes any other class for SentencePiece."""
    write_tokenizer(folder)
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"tokenizer_class": "GPT2Tokenizer"})


GATED = ("gate_proj", "up_proj", "down_proj")
LAYOUTS: dict[str, Callable[[str, Tensor], Tensors]] = {
    **dict.fromkeys(
        ("qwen3_moe", "qwen3_next", "deepseek_v2", "deepseek_v3", "glm4_moe"), apart("mlp", GATED)
    ),
    "glm4_moe_lite": with_draft_layer,
    "lfm2_moe": apart("feed_forward", ("w1", "w3", "w2")),
    "qwen3_vl_moe": by_inputs,
    "granite4_moe": granite,
    "nemotron_h": nemotron,
    "nemotron_h_moe": nemotron,
    "gemma4_unified": unified,
    "mixtral": apart("block_sparse_moe", ("w1", "w3", "w2")),
    "gemma3": beside_tower,
    "ministral3": beside_tower,
    "granitemoe": granite,
    "gpt_oss": gpt_oss,
}
TOKENIZERS: dict[str, Callable[[Path], Any]] = PROCESSORS | {"phi3": write_phi_tokenizer}


def write_checkpoint(folder: Path, name: str) -> None:
    config = CONFIGS[name]
    layout: Callable[[str, Tensor], Tensors] = LAYOUTS.get(name, lambda key, tensor: {key: tensor})
    tensors = {key: part for item in drawn(config).items() for key, part in layout(*item).items()}
    write_tensors(folder / "model.safetensors", tensors)
    write_json(folder / "config.json", config | ({"quantization_config": MXFP4} if name == "gpt_oss" else {}))
    TOKENIZERS.get(name, write_tokenizer)(folder)


def load_model(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_text())
    loaders: Any = transformers
    options = (
        {"quantization_config": loaders.Mxfp4Config(dequantize=True)}
        if "quantization_config" in config
        else {}
    )
    model, report = getattr(loaders, config["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
    )
    report["unexpected_keys"].discard(DRAFT_TENSOR)  # transformers knows it by its published layer alone.
    if any(report.values()):
        raise RuntimeError(f"{folder} did not load cleanly: {report}")
    return model.float()


def margins_of(router: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """How far each token is from another choice of experts, in standard deviations of what decides it."""
    merits = logits.log() if "Gemma" in type(router).__name__ else logits
    bias = getattr(router, "e_score_correction_bias", inputs[1] if len(inputs) > 1 else None)
    if bias is not None:
        merits = merits.sigmoid() + bias
    deviation = (merits - merits.mean(-1, keepdim=True)).std()
    margins = torch.full(merits.shape[:-1], math.inf)
    if getattr(router, "num_group", 1) > 1:
        groups = merits.unflatten(-1, (router.num_group, -1))
        best = groups.topk(1 if bias is None else 2).values.sum(-1).sort(descending=True)
        margins = best.values[:, router.topk_group - 1] - best.values[:, router.topk_group]
        dropped = best.indices[:, router.topk_group :, None].expand(-1, -1, groups.shape[-1])
        merits = groups.scatter(1, dropped, -math.inf).flatten(1)
    chosen = merits.topk(CHOSEN + 1).values
    return torch.minimum(margins, chosen[:, -2] - chosen[:, -1]) / deviation


def clear_tokens(model: Any) -> Tensor:
    """Each is the first of some random ones with which every router has its margin."""
    margins: list[Tensor] = []

    def note(router: Any, inputs: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> None:
        margins.append(margins_of(router, inputs, results[0]))

    hooks = [
        one.register_forward_hook(note) for one in model.modules() if type(one).__name__.endswith("Router")
    ]
    if not hooks:
        return torch.randint(32, VOCABULARY, (TOKEN_COUNT,))
    tokens = torch.empty(0, dtype=torch.long)
    while len(tokens) < TOKEN_COUNT:
        tries = torch.cat([tokens.expand(8, -1), torch.randint(32, VOCABULARY, (8, 1))], 1)
        margins.clear()
        model(input_ids=tries, use_cache=False)
        clear = tries[torch.stack(margins).reshape(len(hooks), *tries.shape)[:, :, -1].amin(0) > MIN_MARGIN]
        tokens = clear[0] if len(clear) else tokens
    for hook in hooks:
        hook.remove()
    return tokens


def write_mlx(folder: Path, to: Path, scratch: Path) -> None:
    mlx_lm.convert(str(folder), str(scratch))
    keep_model(scratch, to)


def keep_model(folder: Path, to: Path) -> None:
    to.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(folder / name, to)


def as_for_real_files(family: str) -> Any:
    """For some families the converter asks the tokenizer for tokens that only the real one has."""
    plain = importlib.import_module("conversion.base").TextModel._set_vocab_gpt2
    stack = ExitStack()
    for name in ("glm.Glm4MoeModel", "glm.Glm4MoeLiteModel", "nemotron.NemotronHModel"):
        stack.enter_context(mock.patch(f"conversion.{name}.set_vocab", plain))
    if family == "nemotron_h":
        # The published config names its own code, so the converter reads it without the default experts.
        stack.enter_context(mock.patch("conversion.base.AutoConfig.from_pretrained", side_effect=ValueError))
    return stack


def write_family(out: Path, directory: Path, tools: LlamaCpp, name: str) -> None:
    torch.manual_seed(0)
    folder, kept = Path(directory, name), out / "families" / name
    write_checkpoint(folder, name)
    keep_model(folder, kept)
    model = load_model(folder)
    write_logits(out, name, model, clear_tokens(model), some_columns(VOCABULARY))
    if name == "phi3":  # Past its original context, it turns all positions otherwise.
        write_logits(out, "phi3-long", model, torch.randint(32, VOCABULARY, (150,)), some_columns(VOCABULARY))
    with as_for_real_files(name):
        tools.convert(folder, kept.with_suffix(".gguf"), "q8_0", *OPTIONS.get(name, []))
    if name in PROCESSORS:
        shutil.copytree(folder, kept, dirs_exist_ok=True)
        tools.convert(folder, kept.with_suffix(".mmproj"), "f16", "--mmproj")
        write_media_references(out, name, model)
    write_mlx(folder, kept.with_name(f"{name}-mlx"), Path(directory, f"{name}-mlx"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--llama-source", type=Path, required=True, help="holds convert_hf_to_gguf.py")
    parser.add_argument("names", nargs="*", default=list(CONFIGS))
    arguments = parser.parse_intermixed_args()

    torch.set_grad_enabled(False)
    tools = LlamaCpp(arguments.llama_source, Path())
    with editing(arguments.out) as out, tempfile.TemporaryDirectory() as directory:
        for name in arguments.names:
            write_family(out, Path(directory), tools, name)


if __name__ == "__main__":
    main()
