#!/usr/bin/env python3
"""Quantise one small mixture of experts in each form whose scales lie in tensors of their own.

    oracle_scaled.py OUT --llama-source DIR

OUT/scaled/NAME       FP8 in blocks, compressed-tensors' FP8 and NVFP4, and mlx-lm's rarer modes
OUT/scaled/NAME.gguf  all but the last by llama.cpp's converter
OUT/logits/NAME       transformers' logits, from the weights as each form's own library restores them
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
import transformers
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from oracle import (
    VOCABULARY,
    Json,
    LlamaCpp,
    Tensors,
    some_columns,
    write_json,
    write_logits,
    write_tensors,
    write_tokenizer,
)
from oracle_families import CONFIGS, GATED, apart, clear_tokens, drawn, keep_model, load_model
from recipes import editing
from torch import Tensor

CONFIG: Json = (
    CONFIGS["qwen3_moe"]
    | {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 3, "num_hidden_layers": 1}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
)
BLOCK = 32
FP8 = torch.float8_e4m3fn
MLX_MODES: dict[str, Json] = {
    "mlx-2bit": {"q_bits": 2},
    "mlx-3bit": {"q_bits": 3},
    "mlx-mxfp8": {"q_mode": "mxfp8"},
    "mlx-nvfp4": {"q_mode": "nvfp4"},
}


def write_folder(folder: Path, tensors: Tensors, quantization: Json | None = None) -> Path:
    write_tensors(folder / "model.safetensors", tensors)
    write_json(
        folder / "config.json", CONFIG | ({"quantization_config": quantization} if quantization else {})
    )
    write_tokenizer(folder)
    return folder


def is_quantized(name: str) -> bool:
    return name.endswith("_proj.weight")


def uneven(matrix: Tensor) -> Tensor:
    """Rows and blocks then differ in their scales, so that a scale in the wrong place shows."""
    blocks = 2 ** torch.rand(len(matrix) // BLOCK, matrix.shape[1] // BLOCK).mul(2).sub(1)
    return matrix * blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1).to(matrix.dtype)


def in_blocks(folder: Path, dense: Tensors) -> Any:
    tensors = dict(dense)
    for name in filter(is_quantized, dense):
        blocks = dense[name].float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(FP8).max
        tensors[name] = (blocks / scales).to(FP8).reshape(dense[name].shape)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    write_folder(folder, tensors, settings)
    loaders: Any = transformers
    options = loaders.FineGrainedFP8Config(weight_block_size=(BLOCK, BLOCK), dequantize=True)
    return loaders.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=options
    ).float()


def compressed(folder: Path, dense: Tensors, preset: str, form: str) -> Tensors:
    """Returns the restored weights."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    tensors, restored, weights = dict(dense), dict(dense), scheme.weights
    for name in filter(is_quantized, dense):
        matrix = dense[name].float()
        groups = matrix.unflatten(1, (-1, weights.group_size or matrix.shape[1]))
        groups = groups.reshape(1, 1, -1) if weights.strategy == "tensor" else groups
        whole = generate_gparam(matrix.min(), matrix.max()) if weights.num_bits == 4 else None
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), weights, whole)
        codes = quantize(matrix, scales, zeros, weights, global_scale=whole)
        restored[name] = fake_quantize(matrix, scales, zeros, weights, global_scale=whole)
        if whole is None:
            tensors |= {
                name: codes.to(FP8),
                f"{name}_scale": scales.flatten() if scales.numel() == 1 else scales,
            }
        else:
            del tensors[name]
            tensors |= {f"{name}_packed": pack_fp4_to_uint8(codes), f"{name}_scale": scales.to(FP8)}
            tensors |= {
                f"{name}_global_scale": whole,
                name.replace("weight", "input_global_scale"): torch.ones(1),
            }
    settings = QuantizationConfig(
        config_groups={"group_0": scheme}, format=form, quantization_status="compressed"
    )
    write_folder(folder, tensors, settings.model_dump(mode="json"))
    return restored


def restored_by_mlx(folder: Path) -> Tensors:
    model, tensors = mlx_lm.load(str(folder))[0], {}
    model.set_dtype(mx.float32)
    for path, module in model.named_modules():
        if "weight" not in module:
            continue
        array = module.weight
        if "scales" in module:
            parts = array, module.scales, module.get("biases")
            array = mx.dequantize(*parts, module.group_size, module.bits, module.mode, dtype=mx.float32)
        tensor = torch.tensor(np.array(array))
        for at, matrix in enumerate(tensor if "switch_mlp" in path else [tensor]):
            tensors[f"{path.replace('switch_mlp', f'experts.{at}')}.weight"] = matrix.clone()
    return tensors


def write_all(out: Path, scratch: Path, tools: LlamaCpp) -> None:
    torch.manual_seed(0)
    dense = {key: part for item in drawn(CONFIG).items() for key, part in apart("mlp", GATED)(*item).items()}
    dense |= {name: uneven(dense[name]) for name in filter(is_quantized, dense)}
    source = write_folder(scratch / "dense", dense)
    restored = {
        "fp8-whole": compressed(scratch / "fp8-whole", dense, "FP8", "float-quantized"),
        "fp8-rows": compressed(scratch / "fp8-rows", dense, "FP8_DYNAMIC", "float-quantized"),
        "nvfp4": compressed(scratch / "nvfp4", dense, "NVFP4", "nvfp4-pack-quantized"),
    }
    for name, options in MLX_MODES.items():
        mlx_lm.convert(str(source), str(scratch / name), quantize=True, **options)
        restored[name] = restored_by_mlx(scratch / name)
    models = {
        name: load_model(write_folder(scratch / "restored" / name, it)) for name, it in restored.items()
    }
    shutil.rmtree(out / "scaled", ignore_errors=True)
    for name, model in (models | {"fp8-blocks": in_blocks(scratch / "fp8-blocks", dense)}).items():
        keep_model(scratch / name, out / "scaled" / name)
        write_logits(out, name, model, clear_tokens(model)[:24], some_columns(VOCABULARY))
        if name not in MLX_MODES:
            tools.convert(scratch / name, out / "scaled" / f"{name}.gguf", "auto")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--llama-source", type=Path, required=True, help="holds convert_hf_to_gguf.py")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    with editing(arguments.out) as out, tempfile.TemporaryDirectory() as directory:
        write_all(out, Path(directory), LlamaCpp(arguments.llama_source, Path()))


if __name__ == "__main__":
    main()
