#!/usr/bin/env python3
"""Build small Qwen3.5 and Gemma 4 checkpoints with their towers, and transformers' logits for text.

    oracle_multimodal.py OUT --llama-source DIR

OUT/qwen3_5, gemma4          checkpoints in the published layout, with a tokenizer and a processor
OUT/gguf/NAME                the model and its mmproj file, by llama.cpp's converter
OUT/gguf/qwen3_5-apart.gguf  the model in the converter's earlier layout, which fuses no tensors
OUT/variants, OUT/logits     as oracle.py writes them

Every matrix holds values that Q8_0 keeps exactly, so all of a model's files share one reference.
"""

import argparse
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from oracle import (
    MIN_EFFECT,
    TRAINING_TEXT,
    VOCABULARY,
    WIDTHS,
    Json,
    LlamaCpp,
    Tensors,
    new_model,
    some_columns,
    write_json,
    write_logits,
    write_tensors,
)
from recipes import editing, seeded
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor

TOKEN_COUNT = 200  # Far enough for a sliding window's ring of 128 to wrap.

QWEN_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_SPECIAL += ["<|image_pad|>", "<|video_pad|>"]
QWEN_PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
QWEN: Json = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "vision_start_token_id": 3,
    "vision_end_token_id": 4,
    "image_token_id": 5,
    "video_token_id": 6,
    "text_config": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "eos_token_id": 0,
        "tie_word_embeddings": True,
        **WIDTHS,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 4096,
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "attn_output_gate": True,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "vision_config": {
        "model_type": "qwen3_5",
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "hidden_act": "gelu_pytorch_tanh",
        "num_heads": 2,
        "in_channels": 3,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "num_position_embeddings": 36,
        "deepstack_visual_indexes": [],
        "out_hidden_size": WIDTHS["hidden_size"],
    },
}
QWEN_PROCESSOR: Json = {
    "size": {"longest_edge": 262_144, "shortest_edge": 4096},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}

GEMMA_MEDIA = {
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
    "video_token": "<|video|>",
}
GEMMA_SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", *GEMMA_MEDIA.values(), "<|turn>", "<turn|>", "<|think|>"]
GEMMA_SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>']
# llama.cpp's converter makes control tokens of only those that are named here.
GEMMA_NAMES = {"sot_token": "<|turn>", "eot_token": "<turn|>", "think_token": "<|think|>", **GEMMA_MEDIA}
GEMMA_VOCABULARY = 389
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn>{{ ('model' if message.role == 'assistant' else message.role) + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|' + part.type + '|>' }}"
    "{% endfor %}{% endif %}{{ '<turn|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn>model\\n' }}{% endif %}"
)
GEMMA: Json = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    **{f"{name}_id": GEMMA_SPECIAL.index(text) for name, text in GEMMA_MEDIA.items()},
    "eoa_token_index": GEMMA_SPECIAL.index("<audio|>"),
    "eos_token_id": [1, GEMMA_SPECIAL.index("<turn|>")],
    "vision_soft_tokens_per_image": 70,
    "text_config": {
        "model_type": "gemma4_text",
        "vocab_size": GEMMA_VOCABULARY,
        "vocab_size_per_layer_input": GEMMA_VOCABULARY,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 2,
        "tie_word_embeddings": True,
        **WIDTHS,
        "hidden_size_per_layer_input": 32,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 4096,
        "num_hidden_layers": 5,
        "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "sliding_window": 24,
        "head_dim": 256,
        "global_head_dim": 512,
        "final_logit_softcapping": 30.0,
        "attention_k_eq_v": False,
        "enable_moe_block": False,
        "use_bidirectional_attention": None,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    },
    "vision_config": {
        "model_type": "gemma4_vision",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 216,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "standardize": False,
        "use_clipped_linears": True,
    },
    "audio_config": {
        "model_type": "gemma4_audio",
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "output_proj_dims": 64,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "subsampling_conv_channels": [128, 8],
        "conv_kernel_size": 5,
        "residual_weight": 0.5,
        "attention_chunk_size": 12,
        "attention_context_left": 13,
        "attention_context_right": 0,
        "attention_logit_cap": 50.0,
        "use_clipped_linears": True,
    },
}

# By a pattern in the tensor's name.
GAINS: dict[str, dict[str, float]] = {
    # So that full attention has a say.
    "qwen3_5": {"q_norm.weight|o_proj.weight": 2},
    # Logits large enough to feel the cap.
    "gemma4": {"language_model.norm.weight": 8},
}
# The residual reaches millions, while every weight still fits f16.
LARGE_GAINS = {
    "qwen3_5": {"layers.0.post_attention_layernorm.weight": 4096, "layers.2.input_layernorm.weight": 4},
    "gemma4": {"layers.0.pre_feedforward_layernorm.weight": 2048, "layers.3.layer_scalar": 2**22},
}


def draw(name: str, shape: torch.Size, gain: float) -> Tensor:
    """Values that keep activations near 1 and make the tensor matter. They depend on its name alone."""
    if name.endswith(("_min", "_max")):  # Tight enough to clip.
        centre, spread = -2.0 if name.endswith("_min") else 2.0, 0.5
    elif name.endswith("A_log"):  # A slow decay, so that the state remembers.
        centre, spread = -2.5, 1.5
    elif name.endswith("layer_scalar"):
        centre, spread = 0.7, 0.2
    elif name.endswith(("bias", "per_dim_scale", "position_embedding_table")):
        centre, spread = 0, 0.5
    elif len(shape) == 1:
        centre, spread = 1, 0.5
    elif len(shape) == 2:  # The steps have a standard deviation of 76.
        return seeded(name, shape, 0, gain * 2.0 ** -round(math.log2(76 * math.sqrt(shape[1]))), "steps")
    else:
        centre, spread = 0, math.sqrt(3 / math.prod(shape[1:]))
    return seeded(name, shape, gain * centre, gain * spread)


def draw_all(config: Json, gains: dict[str, float]) -> Tensors:
    def gain_of(name: str) -> float:
        return math.prod(gain for pattern, gain in gains.items() if re.search(pattern, name))

    state = new_model(config).state_dict()
    heads = ("lm_head.weight", "proj_out.weight")
    return {name: draw(name, like.shape, gain_of(name)) for name, like in state.items() if name not in heads}


def write_qwen_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    words = Regex(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(words, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(QWEN_PLAIN),
        special_tokens=QWEN_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TRAINING_TEXT], trainer)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in QWEN_PLAIN])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    write_json(folder / "tokenizer_config.json", settings)
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE)


def write_gemma_tokenizer(
    folder: Path, special: list[str] = GEMMA_SPECIAL, names: Json = GEMMA_NAMES, extra: Sequence[str] = ()
) -> Any:
    """`names` are those of special tokens, and `extra` is more text to learn from."""
    learner, first = Tokenizer(models.BPE()), [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    size = GEMMA_VOCABULARY - len(first)
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=["\n"], show_progress=False)
    learner.train_from_iterator([TRAINING_TEXT, *extra], trainer)
    learnt = json.loads(learner.to_str())["model"]
    vocabulary = {text: index for index, text in enumerate([*first, *learnt["vocab"]])}
    loaders: Any = transformers
    tokenizer = loaders.GemmaTokenizer(
        vocabulary, [tuple(pair) for pair in learnt["merges"]], mask_token=None
    )
    tokenizer.add_tokens([AddedToken(text, special=True) for text in special], special_tokens=True)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    named = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    settings = {"tokenizer_class": "GemmaTokenizer", "mask_token": None, **named, **names}
    write_json(folder / "tokenizer_config.json", settings)
    (folder / "chat_template.jinja").write_text(GEMMA_TEMPLATE)
    return loaders.AutoTokenizer.from_pretrained(folder)


def write_qwen(folder: Path) -> Tensors:
    tensors = {}
    for name, tensor in draw_all(QWEN, GAINS["qwen3_5"]).items():
        if "language_model" in name and name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor - 1
        # As published, two tensors of each linear layer are F32.
        tensors[name] = tensor if name.endswith(("A_log", "linear_attn.norm.weight")) else tensor.bfloat16()
    # So is the unused draft head.
    layer, width = "model.language_model.layers.1.", QWEN["text_config"]["hidden_size"]
    shapes = {
        f"layers.0.{name.removeprefix(layer)}": like.shape for name, like in tensors.items() if layer in name
    }
    shapes["fc.weight"] = torch.Size([width, 2 * width])
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"{norm}.weight"] = torch.Size([width])
    tensors |= {f"mtp.{name}": torch.zeros(shape).bfloat16() for name, shape in shapes.items()}
    shard = "model.safetensors-00001-of-00001.safetensors"
    write_tensors(folder / shard, tensors)
    index = {"metadata": {}, "weight_map": dict.fromkeys(sorted(tensors), shard)}
    write_json(folder / "model.safetensors.index.json", index)
    write_json(folder / "config.json", QWEN)
    write_json(folder / "preprocessor_config.json", QWEN_PROCESSOR)
    write_qwen_tokenizer(folder)
    return tensors


def write_gemma(folder: Path) -> Tensors:
    tensors = {}
    for name, tensor in draw_all(GEMMA, GAINS["gemma4"]).items():
        if name.endswith("k_norm.weight"):  # Gemma does not scale its attention scores.
            tensor = tensor / math.sqrt(len(tensor))
        tensors[name] = tensor.bfloat16()
    # As published, a layer that borrows its keys and values still has weights for them.
    for part in ("k_proj", "v_proj", "k_norm"):
        name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
        tensors[name.format(3)] = torch.zeros_like(tensors[name.format(1)])
    write_tensors(folder / "model.safetensors", tensors)
    write_json(folder / "config.json", GEMMA)
    loaders: Any = transformers
    soft_tokens = GEMMA["vision_soft_tokens_per_image"]
    processor = loaders.Gemma4Processor(
        tokenizer=write_gemma_tokenizer(folder),
        image_processor=loaders.Gemma4ImageProcessor(max_soft_tokens=soft_tokens),
        video_processor=loaders.Gemma4VideoProcessor(),
        feature_extractor=loaders.Gemma4AudioFeatureExtractor(),
        image_seq_length=soft_tokens,
    )
    processor.to_json_file(folder / "processor_config.json")
    return tensors


def load_model(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_text())
    model, report = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise RuntimeError(f"{folder} did not load cleanly: {report}")
    return model


def write_references(out: Path, name: str, tensors: Tensors, tokens: Tensor) -> None:
    model = load_model(out / name)
    columns = some_columns(model.config.text_config.vocab_size)
    usual = write_logits(out, name, model, tokens)[:, columns]
    gains = {f"model.language_model.{key}": gain for key, gain in LARGE_GAINS[name].items()}
    changes = {key: tensors[key] * gain for key, gain in gains.items()}
    write_tensors(out / "variants" / f"{name}-large" / "changes.safetensors", changes)
    model.load_state_dict(changes, strict=False)
    peaks: list[float] = []
    norm = model.model.language_model.norm
    norm.register_forward_pre_hook(lambda _, inputs: peaks.append(float(inputs[0].abs().max())))
    large = write_logits(out, f"{name}-large", model, tokens, columns)[:, columns]
    if peaks[0] < 1e6 or (large - usual).norm() < MIN_EFFECT * usual.norm():
        raise RuntimeError(f"the residual of {name} reaches only {peaks[0]}, or the logits do not change")


def write_ggufs(out: Path, tools: LlamaCpp) -> None:
    for name in LARGE_GAINS:
        folder = out / "gguf" / name
        folder.mkdir(parents=True, exist_ok=True)
        tools.convert(out / name, folder / f"{name}-q8_0.gguf", "q8_0", pre="qwen35")
        tools.convert(out / name, folder / f"mmproj-{name}-q8_0.gguf", "q8_0", "--mmproj")
    with mock.patch("conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES", ()):
        tools.convert(out / "qwen3_5", out / "gguf" / "qwen3_5-apart.gguf", "q8_0", "--no-mtp", pre="qwen35")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--llama-source", type=Path, required=True, help="holds convert_hf_to_gguf.py")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    tokens = torch.randint(len(GEMMA_SPECIAL), VOCABULARY, (TOKEN_COUNT,))
    with editing(arguments.out) as out:
        for name, write in (("qwen3_5", write_qwen), ("gemma4", write_gemma)):
            write_references(out, name, write(out / name), tokens)
        write_ggufs(out, LlamaCpp(arguments.llama_source, Path()))


if __name__ == "__main__":
    main()
