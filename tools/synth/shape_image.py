"""Write an image model with a real one's shapes and random weights, to measure speed, memory and agreement.

bf16 writes a diffusers folder, or one .safetensors file for esrgan-x4. q8_0 writes Flux.2's low-memory set
without configs: two GGUFs, vae.safetensors and tokenizer.json. Weights are drawn on CUDA if there is one, and
on one kind of device both forms start from the same ones. Needs the PyPI packages torch, tokenizers and
gguf. The shapes are listed here because importing diffusers can take longer than writing the files.
"""

import argparse
import os
import string
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from image_shapes import (
    DEVICE,
    Json,
    Weights,
    bfl_weights,
    encoder_weights,
    flux2_weights,
    upscaler_weights,
    vae_weights,
    z_image_weights,
)
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from weight_files import Job, shard_jobs, write_gguf, write_json, write_safetensors

# Writes to one file take turns, so small shards are written sooner.
SHARD_BYTES = 1 << 30

QWEN3_4B: Json = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
TINY_ENCODER = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
VAE: Json = {
    "act_fn": "silu",
    "in_channels": 3,
    "out_channels": 3,
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "norm_num_groups": 32,
    "mid_block_add_attention": True,
    "force_upcast": True,
    "sample_size": 1024,
}
FLUX2_VAE = VAE | {
    "_class_name": "AutoencoderKLFlux2",
    "latent_channels": 32,
    "patch_size": [2, 2],
    "batch_norm_eps": 1e-4,
    "use_quant_conv": True,
    "use_post_quant_conv": True,
}
Z_IMAGE_VAE = VAE | {
    "_class_name": "AutoencoderKL",
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
TINY_VAE = {"block_out_channels": [64, 64, 128, 128]}
SCHEDULER: Json = {
    "_class_name": "FlowMatchEulerDiscreteScheduler",
    "num_train_timesteps": 1000,
    "shift": 3.0,
}
DYNAMIC_SHIFT: Json = {
    "use_dynamic_shifting": True,
    "time_shift_type": "exponential",
    "base_image_seq_len": 256,
    "max_image_seq_len": 4096,
    "base_shift": 0.5,
    "max_shift": 1.15,
}
TINY_HEADS = 3

PAD, END = "<|endoftext|>", "<|im_end|>"
CONTROL_TOKENS, THINKING_TOKENS = [PAD, "<|im_start|>", END], ["<think>", "</think>"]
QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MERGES = [("\u0120", letter) for letter in string.ascii_lowercase]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def stand_in_tokenizer() -> Any:
    """Qwen's rules and special tokens over single bytes and a few merges."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in MERGES]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in THINKING_TOKENS])
    return tokenizer


def write_encoder_gguf(path: Path, config: Json) -> None:
    writer, layers = gguf.GGUFWriter(path, "qwen3"), config["num_hidden_layers"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer, kinds = stand_in_tokenizer(), gguf.TokenType
    tokens = [tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size())]
    added = dict.fromkeys(CONTROL_TOKENS, kinds.CONTROL) | dict.fromkeys(THINKING_TOKENS, kinds.USER_DEFINED)
    unused = [f"[PAD{index}]" for index in range(len(tokens), config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + unused)
    writer.add_token_types(
        [added.get(token, kinds.NORMAL) for token in tokens] + [kinds.UNUSED] * len(unused)
    )
    writer.add_token_merges([" ".join(pair) for pair in MERGES])
    writer.add_eos_token_id(tokens.index(END))
    writer.add_pad_token_id(tokens.index(PAD))
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, layers)
    weights = {names.get_name(name, [".weight"]): weight for name, weight in encoder_weights(config).items()}
    write_gguf(writer, weights, lambda _: True)


@dataclass(frozen=True)
class Pipeline:
    """The configs of a diffusers folder."""

    index: Json
    encoder: Json
    transformer: Json
    vae: Json
    scheduler: Json
    transformer_weights: Weights


def flux2_klein(encoder: Json, heads: int, double_blocks: int, single_blocks: int, tiny: bool) -> Pipeline:
    encoder = encoder | TINY_ENCODER if tiny else encoder
    index = {
        "_class_name": "Flux2KleinPipeline",
        "is_distilled": True,
        "text_encoder": ["transformers", "Qwen3ForCausalLM"],
    }
    transformer = {
        "_class_name": "Flux2Transformer2DModel",
        "in_channels": 128,
        "out_channels": None,
        "patch_size": 1,
        "num_attention_heads": TINY_HEADS if tiny else heads,
        "attention_head_dim": 128,
        "mlp_ratio": 3.0,
        "num_layers": double_blocks,
        "num_single_layers": single_blocks,
        "joint_attention_dim": 3 * encoder["hidden_size"],
        "timestep_guidance_channels": 256,
        "guidance_embeds": False,
        "axes_dims_rope": [32, 32, 32, 32],
        "rope_theta": 2000,
        "eps": 1e-6,
    }
    vae = FLUX2_VAE | TINY_VAE if tiny else FLUX2_VAE
    return Pipeline(index, encoder, transformer, vae, SCHEDULER | DYNAMIC_SHIFT, flux2_weights(transformer))


def z_image_turbo(tiny: bool) -> Pipeline:
    encoder, heads = (QWEN3_4B | TINY_ENCODER, TINY_HEADS) if tiny else (QWEN3_4B, 30)
    index = {"_class_name": "ZImagePipeline", "text_encoder": ["transformers", "Qwen3Model"]}
    transformer = {
        "_class_name": "ZImageTransformer2DModel",
        "in_channels": 16,
        "all_patch_size": [2],
        "all_f_patch_size": [1],
        "dim": 128 * heads,
        "n_heads": heads,
        "n_kv_heads": heads,
        "n_layers": 30,
        "n_refiner_layers": 2,
        "cap_feat_dim": encoder["hidden_size"],
        "qk_norm": True,
        "norm_eps": 1e-5,
        "axes_dims": [32, 48, 48],
        "axes_lens": [1536, 512, 512],
        "rope_theta": 256.0,
        "t_scale": 1000.0,
    }
    vae = Z_IMAGE_VAE | TINY_VAE if tiny else Z_IMAGE_VAE
    scheduler = SCHEDULER | {"use_dynamic_shifting": False}
    return Pipeline(index, encoder, transformer, vae, scheduler, z_image_weights(transformer))


def folder_jobs(out: Path, pipeline: Pipeline, shard_bytes: int) -> Iterator[Job]:
    stem, encoder = "diffusion_pytorch_model", encoder_weights(pipeline.encoder)
    yield from shard_jobs(out / "text_encoder", "model", pipeline.encoder, encoder, shard_bytes)
    yield from shard_jobs(
        out / "transformer", stem, pipeline.transformer, pipeline.transformer_weights, shard_bytes
    )
    yield from shard_jobs(out / "vae", stem, pipeline.vae, vae_weights(pipeline.vae), SHARD_BYTES)
    write_json(out / "scheduler" / "scheduler_config.json", pipeline.scheduler)
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "pad_token": PAD,
        "eos_token": END,
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(out / "tokenizer" / "tokenizer_config.json", settings)
    stand_in_tokenizer().save(str(out / "tokenizer" / "tokenizer.json"))
    parts = {"transformer": pipeline.transformer, "vae": pipeline.vae, "scheduler": pipeline.scheduler}
    classes = {name: ["diffusers", config["_class_name"]] for name, config in parts.items()}
    classes["tokenizer"] = ["transformers", "Qwen2Tokenizer"]
    write_json(out / "model_index.json", pipeline.index | classes)


def low_memory_jobs(out: Path, pipeline: Pipeline, transformer_file: str, encoder_file: str) -> Iterator[Job]:
    out.mkdir(exist_ok=True)
    yield partial(write_encoder_gguf, out / encoder_file, pipeline.encoder)
    transformer = bfl_weights(pipeline.transformer_weights)
    writer = gguf.GGUFWriter(out / transformer_file, "flux")
    yield partial(write_gguf, writer, transformer, lambda name: "_blocks." in name)
    yield partial(write_safetensors, out / "vae.safetensors", vae_weights(pipeline.vae))
    stand_in_tokenizer().save(str(out / "tokenizer.json"))


PIPELINES: dict[str, Callable[[bool], Pipeline]] = {
    # encoder, heads, double blocks, single blocks
    "flux2-klein-4b": partial(flux2_klein, QWEN3_4B, 24, 5, 20),
    "flux2-klein-9b": partial(flux2_klein, QWEN3_8B, 32, 8, 24),
    "z-image-turbo": z_image_turbo,
}
GGUF_FILES = {
    "flux2-klein-4b": ("flux-2-klein-4b-Q8_0.gguf", "Qwen3-4B-Q8_0.gguf"),
    "flux2-klein-9b": ("flux-2-klein-9b-Q8_0.gguf", "Qwen3-8B-Q8_0.gguf"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*PIPELINES, "esrgan-x4"])
    parser.add_argument("form", choices=["bf16", "q8_0"])
    parser.add_argument("out", type=Path, help="a folder; for esrgan-x4, a .safetensors file")
    parser.add_argument(
        "--tiny", action="store_true", help="a small model of the same layout, to try on a CPU"
    )
    options = parser.parse_args()
    if options.form == "q8_0" and options.model not in GGUF_FILES:
        parser.error(f"only {' and '.join(GGUF_FILES)} have a q8_0 form; write bf16")

    started, out = time.perf_counter(), options.out
    out.parent.mkdir(parents=True, exist_ok=True)
    if DEVICE == "cuda":
        torch.cuda.init()
    jobs: Iterable[Job]
    if options.model == "esrgan-x4":
        jobs = [partial(write_safetensors, out, upscaler_weights(2 if options.tiny else 23))]
    elif options.form == "q8_0":
        jobs = low_memory_jobs(out, PIPELINES[options.model](options.tiny), *GGUF_FILES[options.model])
    else:
        # Tiny models get shards too.
        shard_bytes = SHARD_BYTES // 64 if options.tiny else SHARD_BYTES
        jobs = folder_jobs(out, PIPELINES[options.model](options.tiny), shard_bytes)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()
    size = sum(path.stat().st_size for path in [out, *out.rglob("*")] if path.is_file())
    print(
        f"{out}: {size / 1e9:.2f} GB, drawn on {DEVICE} and written in {time.perf_counter() - started:.1f} s"
    )


if __name__ == "__main__":
    main()
