#!/usr/bin/env python3
"""Build a small checkpoint of each family that has no script of its own, and transformers' logits for it.

    oracle_families.py OUT --llama-source DIR [NAME ...]

OUT/families/NAME       the checkpoint in its published layout, without a tokenizer
OUT/families/NAME.gguf  the same by llama.cpp's converter
OUT/families/NAME-mlx   the same by mlx-lm, which quantises nothing here
OUT/logits/NAME        as oracle.py writes them

Every matrix holds values that Q8_0 keeps exactly, so all of a model's files share one reference. The tokens
are chosen so that no router comes near a tie, which any rounding could tip.
"""

import argparse
import json
import math
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
from oracle_multimodal import GEMMA, QWEN, draw, write_gemma_tokenizer, write_qwen_tokenizer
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
# For towers that Pewter passes over.
TOWER: Json = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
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
            "vocab_size": VOCABULARY,
            "num_hidden_layers": 6,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "sliding_window": 24,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "vocab_size": VOCABULARY,  # mlx-lm reads it here.
        "mm_tokens_per_image": 4,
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
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16},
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
        "text_config": GEMMA["text_config"]
        | {
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "num_key_value_heads": 2,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False,
            "enable_moe_block": True,
            "num_experts": EXPERTS,
            "top_k_experts": CHOSEN,
            "moe_intermediate_size": INNER,
        },
        "vision_config": GEMMA["vision_config"] | {"num_hidden_layers": 1, "use_clipped_linears": False},
        "audio_config": None,
        "vocab_size": GEMMA["text_config"]["vocab_size"],  # mlx-lm reads it here.
    },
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
        if config["model_type"] == "gemma4" and re.search(r"language_model.*k_norm", name):
            tensor = tensor / math.sqrt(len(tensor))  # Gemma does not scale its attention scores.
        tensors[name] = tensor.bfloat16()
    return tensors


def apart(module: str, names: tuple[str, str, str]) -> Callable[[str, Tensor], Tensors]:
    """Gives each expert tensors of its own."""

    def published(name: str, tensor: Tensor) -> Tensors:
        name = name.replace(".mlp.", f".{module}.")
        stem, _, last = name.rpartition(".")
        if last not in ("gate_up_proj", "down_proj"):
            return {name: tensor}
        parts = (
            dict(zip(names, tensor.chunk(2, 1), strict=False)) if last != "down_proj" else {names[2]: tensor}
        )
        return {
            f"{stem}.{at}.{part}.weight": all_[at].clone()
            for part, all_ in parts.items()
            for at in range(EXPERTS)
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
    return {name.removeprefix("model."): tensor}


def write_phi_tokenizer(folder: Path) -> None:
    """The converter takes any other class for SentencePiece."""
    write_tokenizer(folder)
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"tokenizer_class": "GPT2Tokenizer"})


LAYOUTS: dict[str, Callable[[str, Tensor], Tensors]] = {
    "mixtral": apart("block_sparse_moe", ("w1", "w3", "w2")),
    "qwen3_moe": apart("mlp", ("gate_proj", "up_proj", "down_proj")),
    "qwen3_next": apart("mlp", ("gate_proj", "up_proj", "down_proj")),
    "gemma3": beside_tower,
    "ministral3": beside_tower,
    "granitemoe": granite,
    "gpt_oss": gpt_oss,
}
TOKENIZERS: dict[str, Callable[[Path], Any]] = {
    "qwen3_5_moe": write_qwen_tokenizer,
    "gemma4_moe": write_gemma_tokenizer,
    "phi3": write_phi_tokenizer,
}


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
    if any(report.values()):
        raise RuntimeError(f"{folder} did not load cleanly: {report}")
    return model.float()


def clear_tokens(model: Any) -> Tensor:
    """Each is the first of some random ones with which every router has its margin."""
    margins: list[Tensor] = []

    def note(router: Any, _: Any, results: tuple[Tensor, ...]) -> None:
        logits = results[0].log() if "Gemma" in type(router).__name__ else results[0]
        best = logits.topk(CHOSEN + 1).values
        margins.append((best[:, -2] - best[:, -1]) / (logits - logits.mean(-1, keepdim=True)).std())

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
            torch.manual_seed(0)
            folder, kept = Path(directory, name), out / "families" / name
            write_checkpoint(folder, name)
            keep_model(folder, kept)
            model = load_model(folder)
            write_logits(out, name, model, clear_tokens(model), some_columns(VOCABULARY))
            if name == "phi3":  # Past its original context, it turns all positions otherwise.
                write_logits(
                    out, "phi3-long", model, torch.randint(32, VOCABULARY, (150,)), some_columns(VOCABULARY)
                )
            # The converter joins `gate` and `up` only if it is asked to.
            options = {"qwen3_5_moe": ["--no-mtp", "--fuse-gate-up-exps"], "qwen3_next": ["--no-mtp"]}.get(
                name, []
            )
            tools.convert(folder, kept.with_suffix(".gguf"), "q8_0", *options)
            write_mlx(folder, kept.with_name(f"{name}-mlx"), Path(directory, f"{name}-mlx"))


if __name__ == "__main__":
    main()
