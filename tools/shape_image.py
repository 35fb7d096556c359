"""Write an image model with a real one's shapes and random weights, to measure speed, memory and agreement.

bf16 writes a diffusers folder, or one .safetensors file for esrgan-x4. q8_0 writes Flux.2's low-memory set
without configs: two GGUFs, vae.safetensors and tokenizer.json. Weights are drawn on CUDA if there is one, and
on one kind of device both forms start from the same ones. Needs the PyPI packages torch, tokenizers and
gguf. The shapes are listed here because importing diffusers can take longer than writing the files.
"""

import argparse
import json
import math
import os
import re
import string
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as T
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch import Tensor

Json = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
Job = Callable[[], None]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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

# A tensor is scaled by every gain whose key occurs in its name.
ENCODER_GAINS = {"q_norm": 1.5}
# Sharp enough that attention is no plain average, and too soft for dozens of blocks to be chaotic.
TRANSFORMER_GAINS = {"norm_q": 2.0, "norm_added_q": 2.0}
# Few pixels clip.
VAE_GAINS = {"decoder.conv_out": 0.5}

# Black Forest Labs' names for diffusers' modules. Those that get one name are fused, in this order.
BFL_NAMES = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "time_guidance_embed.timestep_embedder.linear_1": "time_in.in_layer",
    "time_guidance_embed.timestep_embedder.linear_2": "time_in.out_layer",
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}
BFL_DOUBLE_NAMES = {
    **{f"attn.to_{part}": "img_attn.qkv" for part in "qkv"},
    **{f"attn.add_{part}_proj": "txt_attn.qkv" for part in "qkv"},
    "attn.norm_q": "img_attn.norm.query_norm",
    "attn.norm_k": "img_attn.norm.key_norm",
    "attn.norm_added_q": "txt_attn.norm.query_norm",
    "attn.norm_added_k": "txt_attn.norm.key_norm",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "ff.linear_in": "img_mlp.0",
    "ff.linear_out": "img_mlp.2",
    "ff_context.linear_in": "txt_mlp.0",
    "ff_context.linear_out": "txt_mlp.2",
}
BFL_SINGLE_NAMES = {
    "attn.to_qkv_mlp_proj": "linear1",
    "attn.to_out": "linear2",
    "attn.norm_q": "norm.query_norm",
    "attn.norm_k": "norm.key_norm",
}


@dataclass(frozen=True)
class Weight:
    """A tensor that is drawn only when it is written."""

    shape: tuple[int, ...]
    draw: Callable[[], Tensor]
    dtype: torch.dtype = torch.bfloat16

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)


Weights = dict[str, Weight]


def draw(name: str, shape: tuple[int, ...], gain: float) -> Tensor:
    """Values that keep activations near 1 and make each tensor matter. They depend on the name alone."""
    generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))
    values = torch.empty(shape, device=DEVICE)
    if name.endswith(("bias", "running_mean")):
        values.normal_(0, 0.3 * gain, generator=generator)
    elif name.endswith("pad_token"):
        values.normal_(0, gain, generator=generator)
    elif len(shape) == 1:
        values.uniform_(0.5 * gain, 1.5 * gain, generator=generator)
    else:
        values.normal_(0, gain / math.sqrt(math.prod(shape[1:])), generator=generator)
    if name.endswith("timestep_embedder.linear_1.weight"):
        # In bf16 diffusers rounds the timestep by up to 4 in 1000, which scrambles the fast sinusoids.
        frequencies = torch.logspace(0, -4, shape[1] // 2, device=DEVICE).repeat(2)
        values *= 1.5 / (1 + 200 * frequencies)
    return values.bfloat16()


def random_weights(shapes: Shapes, gains: dict[str, float]) -> Weights:
    def weight(name: str, shape: tuple[int, ...]) -> Weight:
        if name.endswith("num_batches_tracked"):
            return Weight(shape, partial(torch.zeros, shape, dtype=torch.int64), torch.int64)
        gain = math.prod(value for key, value in gains.items() if key in name)
        return Weight(shape, partial(draw, name, shape, gain))

    return {name: weight(name, shape) for name, shape in shapes.items()}


def plain(modules: Shapes) -> Shapes:
    return {f"{name}.weight": shape for name, shape in modules.items()}


def biased(modules: Shapes) -> Shapes:
    return plain(modules) | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def repeated(prefix: str, count: int, block: Shapes) -> Shapes:
    return {f"{prefix}.{index}.{name}": shape for index in range(count) for name, shape in block.items()}


def encoder_weights(config: Json) -> Weights:
    width, ffn, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (ffn, width),
        "mlp.up_proj": (ffn, width),
        "mlp.down_proj": (width, ffn),
    }
    modules = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    modules |= repeated("model.layers", config["num_hidden_layers"], layer)
    if not config["tie_word_embeddings"]:
        modules["lm_head"] = (config["vocab_size"], width)
    return random_weights(plain(modules), ENCODER_GAINS | {"embed_tokens": math.sqrt(width)})


def flux2_weights(config: Json) -> Weights:
    head, channels = config["attention_head_dim"], config["in_channels"]
    width = head * config["num_attention_heads"]
    ffn = int(width * config["mlp_ratio"])
    projections = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
    double: Shapes = {f"attn.{name}": (width, width) for name in projections}
    double |= {f"attn.norm_{name}": (head,) for name in ("q", "k", "added_q", "added_k")}
    for stream in ("ff", "ff_context"):
        double |= {f"{stream}.linear_in": (2 * ffn, width), f"{stream}.linear_out": (width, ffn)}
    single: Shapes = {
        "attn.to_qkv_mlp_proj": (3 * width + 2 * ffn, width),
        "attn.norm_q": (head,),
        "attn.norm_k": (head,),
        "attn.to_out": (width, width + ffn),
    }
    modules: Shapes = {
        "x_embedder": (width, channels),
        "context_embedder": (width, config["joint_attention_dim"]),
        "time_guidance_embed.timestep_embedder.linear_1": (width, config["timestep_guidance_channels"]),
        "time_guidance_embed.timestep_embedder.linear_2": (width, width),
        "double_stream_modulation_img.linear": (6 * width, width),
        "double_stream_modulation_txt.linear": (6 * width, width),
        "single_stream_modulation.linear": (3 * width, width),
        **repeated("transformer_blocks", config["num_layers"], double),
        **repeated("single_transformer_blocks", config["num_single_layers"], single),
        "norm_out.linear": (2 * width, width),
        "proj_out": (channels, width),
    }
    return random_weights(plain(modules), TRANSFORMER_GAINS)


def z_image_weights(config: Json) -> Weights:
    width, text, patch, clock = config["dim"], config["cap_feat_dim"], 4 * config["in_channels"], 256
    head, ffn = width // config["n_heads"], 8 * width // 3
    block = plain(
        {
            **{f"attention.to_{name}": (width, width) for name in ("q", "k", "v", "out.0")},
            **{f"attention.norm_{name}": (head,) for name in "qk"},
            **{f"{name}_norm{index}": (width,) for name in ("attention", "ffn") for index in (1, 2)},
            "feed_forward.w1": (ffn, width),
            "feed_forward.w2": (width, ffn),
            "feed_forward.w3": (ffn, width),
        }
    )
    modulated = block | biased({"adaLN_modulation.0": (4 * width, clock)})
    shapes = biased(
        {
            "all_x_embedder.2-1": (width, patch),
            "cap_embedder.1": (width, text),
            "t_embedder.mlp.0": (1024, 256),
            "t_embedder.mlp.2": (clock, 1024),
            "all_final_layer.2-1.adaLN_modulation.1": (width, clock),
            "all_final_layer.2-1.linear": (patch, width),
        }
    )
    shapes |= {"cap_embedder.0.weight": (text,), "x_pad_token": (1, width), "cap_pad_token": (1, width)}
    shapes |= repeated("noise_refiner", config["n_refiner_layers"], modulated)
    shapes |= repeated("context_refiner", config["n_refiner_layers"], block)
    shapes |= repeated("layers", config["n_layers"], modulated)
    return random_weights(shapes, TRANSFORMER_GAINS)


def vae_weights(config: Json) -> Weights:
    widths, latent, depth = (
        config["block_out_channels"],
        config["latent_channels"],
        config["layers_per_block"],
    )
    modules: Shapes = {}

    def resnets(block: str, count: int, inputs: int, outputs: int) -> None:
        for name in (f"{block}.resnets.{index}" for index in range(count)):
            modules.update({f"{name}.norm1": (inputs,), f"{name}.conv1": (outputs, inputs, 3, 3)})
            modules.update({f"{name}.norm2": (outputs,), f"{name}.conv2": (outputs, outputs, 3, 3)})
            if inputs != outputs:
                modules[f"{name}.conv_shortcut"] = (outputs, inputs, 1, 1)
            inputs = outputs

    for half, way, stages, count, inputs, outputs in (
        ("encoder", "down", widths, depth, 3, 2 * latent),
        ("decoder", "up", widths[::-1], depth + 1, latent, 3),
    ):
        modules[f"{half}.conv_in"] = (stages[0], inputs, 3, 3)
        for index, width in enumerate(stages):
            resnets(f"{half}.{way}_blocks.{index}", count, stages[max(index - 1, 0)], width)
            if index < len(stages) - 1:
                modules[f"{half}.{way}_blocks.{index}.{way}samplers.0.conv"] = (width, width, 3, 3)
        attention, widest = f"{half}.mid_block.attentions.0", widths[-1]
        resnets(f"{half}.mid_block", 2, widest, widest)
        modules[f"{attention}.group_norm"] = (widest,)
        modules |= {f"{attention}.to_{name}": (widest, widest) for name in ("q", "k", "v", "out.0")}
        modules |= {f"{half}.conv_norm_out": (stages[-1],), f"{half}.conv_out": (outputs, stages[-1], 3, 3)}
    if config["use_quant_conv"]:
        modules |= {"quant_conv": (2 * latent, 2 * latent, 1, 1), "post_quant_conv": (latent, latent, 1, 1)}
    shapes = biased(modules)
    if "batch_norm_eps" in config:
        shapes |= {
            "bn.running_mean": (4 * latent,),
            "bn.running_var": (4 * latent,),
            "bn.num_batches_tracked": (),
        }
    return random_weights(shapes, VAE_GAINS)


def upscaler_weights(blocks: int, features: int = 64, growth: int = 32) -> Weights:
    dense: Shapes = {
        f"rdb{part}.conv{index + 1}": (outputs, features + index * growth, 3, 3)
        for part in (1, 2, 3)
        for index, outputs in enumerate([growth] * 4 + [features])
    }
    shapes = biased(
        {
            "conv_first": (features, 3, 3, 3),
            **repeated("body", blocks, dense),
            **{f"conv_{name}": (features, features, 3, 3) for name in ("body", "up1", "up2", "hr")},
            "conv_last": (3, features, 3, 3),
        }
    )
    # Each block multiplies its input by about 1.2.
    weights = random_weights(shapes, {"conv_body.weight": 1.2**-blocks, "conv_last": 0.8, "bias": 0.2})
    return weights | {"conv_last.bias": Weight((3,), partial(torch.full, (3,), 0.5, dtype=torch.bfloat16))}


def bfl_weights(weights: Weights) -> Weights:
    def swapped(weight: Weight) -> Tensor:
        return weight.draw().roll(weight.shape[0] // 2, 0)

    def stacked(parts: list[Weight]) -> Tensor:
        return torch.cat([part.draw() for part in parts])

    groups: dict[str, list[Weight]] = {}
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        if block := re.fullmatch(r"(single_)?transformer_blocks\.(\d+)\.(.+)", module):
            kind, names = ("single", BFL_SINGLE_NAMES) if block[1] else ("double", BFL_DOUBLE_NAMES)
            renamed = f"{kind}_blocks.{block[2]}.{names[block[3]]}"
        else:
            renamed = BFL_NAMES[module]
        if module == "norm_out.linear":  # The shift comes before the scale.
            weight = Weight(weight.shape, partial(swapped, weight))
        groups.setdefault(renamed + (".scale" if len(weight.shape) == 1 else ".weight"), []).append(weight)
    return {
        name: Weight((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), partial(stacked, parts))
        for name, parts in groups.items()
    }


def host_bytes(tensor: Tensor) -> Any:
    # PyTorch reuses pinned buffers, which spares a page fault for every 4 kB.
    flat = tensor.reshape(-1).view(torch.uint8)
    return torch.empty(len(flat), dtype=torch.uint8, pin_memory=flat.is_cuda).copy_(flat).numpy()


def q8_0_blocks(tensor: Tensor) -> Tensor:
    values = tensor.float().reshape(-1, 32)
    scales = values.abs().amax(1, keepdim=True) / 127
    levels = (values / scales).round().to(torch.int8)
    return torch.cat([scales.half().view(torch.uint8), levels.view(torch.uint8)], 1)


def write_json(path: Path, value: Json) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_safetensors(path: Path, weights: Weights) -> None:
    # The widest type first keeps every tensor aligned.
    ordered = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, weight in ordered:
        start, end = end, end + weight.nbytes
        dtype = {torch.bfloat16: "BF16", torch.int64: "I64"}[weight.dtype]
        header[name] = {"dtype": dtype, "shape": weight.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, weight in ordered:
            file.write(host_bytes(weight.draw()))


def shard_jobs(folder: Path, stem: str, config: Json, weights: Weights, most_bytes: int) -> Iterator[Job]:
    write_json(folder / "config.json", config)
    total, filled = sum(weight.nbytes for weight in weights.values()), 0
    if total <= most_bytes:
        yield partial(write_safetensors, folder / f"{stem}.safetensors", weights)
        return
    shards: dict[int, Weights] = {}
    for name, weight in weights.items():
        shards.setdefault(filled // most_bytes, {})[name] = weight
        filled += weight.nbytes
    files: dict[str, str] = {}
    for number, shard in enumerate(shards.values(), 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        files |= dict.fromkeys(shard, file)
        yield partial(write_safetensors, folder / file, shard)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    write_json(folder / f"{stem}.safetensors.index.json", index)


def write_gguf(writer: gguf.GGUFWriter, weights: Weights, quantised: Callable[[str], bool]) -> None:
    kinds = {
        name: T.F32 if len(weight.shape) == 1 else T.Q8_0 if quantised(name) else T.BF16
        for name, weight in weights.items()
    }
    for name, weight in weights.items():
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kinds[name])
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kinds[name])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    encoders = {T.F32: Tensor.float, T.BF16: Tensor.bfloat16, T.Q8_0: q8_0_blocks}
    for name, weight in weights.items():
        writer.write_tensor_data(host_bytes(encoders[kinds[name]](weight.draw())))
    writer.close()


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
