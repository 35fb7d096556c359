#!/usr/bin/env python3
"""Convert the checkpoints in FIXTURES with mlx-lm and mlx-vlm, and add transformers' logits for the results.

    oracle_mlx.py FIXTURES

FIXTURES/mlx/NAME            the checkpoint NAME as mlx-lm wrote it or, if it has towers, as mlx-vlm did
FIXTURES/mlx/NAME-text.json  mlx-lm's config for the latter, whose tensors it writes alike, but for the towers
FIXTURES/mlx/blocks          a matrix for each width and group; expected.bin has their values, as safetensors
FIXTURES/logits              mlx-NAME, also with -pictures and -sound, as oracle.py writes them,
                             from the dequantised weights

Seeded codes, scales and biases replace the converters' own, except in qwen2 and blocks; see recipes.py.
"""

import argparse
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
import oracle
import oracle_multimodal
import oracle_pictures
import oracle_sound
import torch
from mlx_vlm.convert import convert as convert_with_towers
from oracle import TOKEN_COUNT, VOCABULARY, Json, Tensors, write_json, write_logits, write_tensors
from PIL import Image
from recipes import WHOLE, editing, refill_mlx
from torch import Tensor

BITS = (2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)
NUMBER_TYPES = ("float16", "bfloat16", "float32")
MLX_DISTANCE = 0.002  # In relative L2, between mlx-lm in f32 and transformers.
# mlx-vlm replaces this with its own when it converts a model.
LOAD_PROCESSOR = oracle_pictures.LOADERS.AutoProcessor.from_pretrained
QWEN3_5_NORMS = ("layernorm.weight", "q_norm.weight", "k_norm.weight", "language_model.norm.weight")


def by_module(settings: dict[str, tuple[int, int]]) -> Callable[[str, Any], Json | bool]:
    """Gives the modules whose paths end so their own bits and group."""

    def predicate(path: str, _: Any) -> Json | bool:
        own = [
            {"bits": bits, "group_size": group}
            for end, (bits, group) in settings.items()
            if path.endswith(end)
        ]
        return own[0] if own else True

    return predicate


TEXT_MODELS: dict[str, Json] = {
    "llama": {
        "dtype": "float16",
        "q_group_size": 32,
        "quant_predicate": by_module(
            {"k_proj": (3, 32), "v_proj": (6, 32), "o_proj": (4, 128), "up_proj": (5, 32), "lm_head": (8, 32)}
        ),
    },
    # What most people have. Rows of 160 are no whole groups, so one matrix of each layer stays dense.
    "qwen2": {},
    "qwen3": {
        "dtype": "float32",
        "q_group_size": 32,
        "q_bits": 6,
        "quant_predicate": by_module({"embed_tokens": (8, 32), "o_proj": (8, 128), "q_proj": (2, 32)}),
    },
}
MODELS_WITH_TOWERS: dict[str, Json] = {
    # The gate of a linear layer then has another type than the matrices beside it.
    "qwen3_5": {
        "q_group_size": 32,
        "quant_predicate": by_module(
            {"in_proj_z": (6, 32), "in_proj_a": (8, 32), "out_proj": (6, 128), "o_proj": (4, 64)}
        ),
    },
    "gemma4": {"q_group_size": 32},
}


def load_arrays(folder: Path) -> Any:
    return mx.load(str(folder / "model.safetensors"))


def dequantized(arrays: Any, module: str, settings: Json) -> Tensor:
    scales, biases = (arrays[f"{module}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
    values = mx.dequantize(
        arrays[f"{module}.weight"], scales, biases, settings["group_size"], settings["bits"]
    )
    return torch.tensor(np.array(values))


def decoder_tensors(folder: Path) -> Tensors:
    """The language model of an MLX folder, as transformers has it."""
    config, arrays, tensors = json.loads((folder / "config.json").read_text()), load_arrays(folder), {}
    for name, array in arrays.items():
        module, _, part = name.rpartition(".")
        if part in ("scales", "biases"):
            continue
        if array.dtype == mx.uint32:
            tensor = dequantized(arrays, module, config["quantization"].get(module, config["quantization"]))
        else:
            tensor = torch.tensor(np.array(array.astype(mx.float32)))
        name = name.replace("language_model.model.", "model.language_model.")
        if config["model_type"] == "qwen3_5" and name.endswith(QWEN3_5_NORMS):
            tensor = tensor - 1
        tensors[name] = tensor.transpose(1, 2) if name.endswith("conv1d.weight") else tensor
    return tensors


def write_reference(fixtures: Path, name: str, model: Any, converted: Path, tokens: Tensor) -> None:
    """`converted` is mlx-lm's folder, which mlx-lm also runs to show that it was read rightly."""
    model.load_state_dict(decoder_tensors(converted), strict=False)
    logits = write_logits(fixtures, f"mlx-{name}", model, tokens)
    own = mlx_lm.load(str(converted))[0]
    own.set_dtype(mx.float32)
    own_logits = torch.tensor(np.array(own(mx.array(tokens[None].tolist()))[0]))
    distance = float((own_logits - logits).norm() / logits.norm())
    print(f"{name}: mlx-lm is {distance:.1e} from transformers")
    if not distance < MLX_DISTANCE:
        raise RuntimeError(f"mlx-lm and transformers disagree on {name}")


def write_media_references(fixtures: Path, name: str, model: Any) -> None:
    """`model` has the converted language model already. Of a tower, only what was quantised has changed."""
    folder = fixtures / "mlx" / name
    settings, arrays = json.loads((folder / "config.json").read_text())["quantization"], load_arrays(folder)
    for module in (key.removesuffix(".scales") for key in arrays if key.endswith(".scales")):
        if not module.startswith("language_model."):
            path = module.replace("vision_tower.", "visual.") if name == "qwen3_5" else module
            weight = dequantized(arrays, module, settings.get(module, settings))
            model.get_parameter(f"model.{path}.weight").copy_(weight)
    processor = oracle_pictures.LOADERS.AutoProcessor.from_pretrained(fixtures / name)
    pictures: list[Any] = [Image.open(fixtures / "pictures" / file) for file in ("wide.png", "tall.webp")]
    inputs = oracle_pictures.prepare(processor, pictures, oracle_pictures.QUESTION, {})
    oracle_pictures.write_reference(fixtures / "logits" / f"mlx-{name}-pictures.safetensors", model, inputs)
    if name == "gemma4":
        oracle_sound.write_gemma_logits(fixtures, model, f"mlx-{name}")


def with_vocabulary(source: Path, copy: Path) -> Path:
    """mlx-lm takes Gemma 4's vocabulary from the top of its config, and otherwise assumes the real one."""
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] != "gemma4":
        return source
    shutil.copytree(source, copy)
    write_json(copy / "config.json", config | {"vocab_size": config["text_config"]["vocab_size"]})
    return copy


def keep(converted: Path, folder: Path) -> None:
    shutil.copytree(converted, folder, ignore=shutil.ignore_patterns("README.md"))


def require_same_decoder(text: Path, whole: Path) -> None:
    alone, arrays = load_arrays(text), load_arrays(whole)
    decoder = {name: array for name, array in arrays.items() if name.startswith("language_model.")}
    if alone.keys() != decoder.keys() or not all(
        array.dtype == alone[name].dtype and mx.array_equal(array, alone[name])
        for name, array in decoder.items()
    ):
        raise RuntimeError(f"mlx-lm and mlx-vlm wrote different language models to {text} and {whole}")


def write_blocks(folder: Path) -> None:
    mx.random.seed(0)
    pairs = itertools.product(enumerate(BITS), enumerate(GROUPS))
    cases = [(bits, group, NUMBER_TYPES[(i + j) % 3], "usual") for (i, bits), (j, group) in pairs]
    cases += [(bits, 64, "bfloat16", "tiny") for bits in (4, 6, 8)]
    settings: Json = {"bits": 4, "group_size": 64}
    arrays, expected = {}, {}
    for bits, group, dtype, size in cases:
        module = f"model.{size}_{dtype}_{bits}_{group}"
        # Tiny weights have scales of which f16 keeps only a few bits.
        spread = 0.02 if size == "usual" else 3e-7 * 2**bits
        matrix = (spread * mx.random.normal((3, 256))).astype(getattr(mx, dtype))
        for part, array in zip(("weight", "scales", "biases"), mx.quantize(matrix, group, bits), strict=True):
            arrays[f"{module}.{part}"] = array
        settings[module] = {"bits": bits, "group_size": group}
        expected[module] = dequantized(arrays, module, settings[module])
    write_json(folder / "config.json", {"quantization": settings})
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    write_tensors(folder / "expected.bin", expected)


def write_all(fixtures: Path) -> None:
    out = fixtures / "mlx"
    torch.manual_seed(0)
    tokens = torch.randint(len(oracle_multimodal.GEMMA_SPECIAL), VOCABULARY, (TOKEN_COUNT,))
    shutil.rmtree(out, ignore_errors=True)
    write_blocks(out / "blocks")
    with tempfile.TemporaryDirectory() as directory:
        for name, options in (TEXT_MODELS | MODELS_WITH_TOWERS).items():
            text, whole, copy = (Path(directory, f"{name}-{kind}") for kind in ("text", "whole", "copy"))
            source = with_vocabulary(fixtures / name, copy)
            mlx_lm.convert(str(source), str(text), quantize=True, **options)
            if name in TEXT_MODELS:
                if f"mlx/{name}/model.safetensors" not in WHOLE:
                    refill_mlx(text)
                keep(text, out / name)
                write_reference(fixtures, name, oracle.load_model(source), text, tokens)
                continue
            convert_with_towers(str(source), str(whole), quantize=True, **options)
            require_same_decoder(text, whole)
            refill_mlx(text)
            refill_mlx(whole)
            keep(whole, out / name)
            shutil.copy(text / "config.json", out / f"{name}-text.json")
            model = oracle_multimodal.load_model(source)
            write_reference(fixtures, name, model, text, tokens)
            with mock.patch("transformers.AutoProcessor.from_pretrained", LOAD_PROCESSOR):
                write_media_references(fixtures, name, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fixtures", type=Path)
    torch.set_grad_enabled(False)
    with editing(parser.parse_args().fixtures) as fixtures:
        write_all(fixtures)


if __name__ == "__main__":
    main()
