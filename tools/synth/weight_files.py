"""Writes weights to safetensors and GGUF files, drawing one at a time."""

import json
import math
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as T
from image_shapes import Json, Weights
from torch import Tensor

Job = Callable[[], None]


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
