"""The names and shapes of real image models' tensors, and random values for them."""

import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

Json = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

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
