"""Model files as recipes, which `pewter_testing::image_model` expands to the same bytes as this module.

    MODEL.txt            a line for each file of the model: its path, and its source in parts/
    parts/PART.header    the bytes of a safetensors or GGUF file that precede its tensors
    parts/PART.fills     the whole file's length and SHA-256, then a line for each run of values:
                             OFFSET COUNT SEED F32|F16|BF16 CENTRE SPREAD
                             OFFSET COUNT SEED blocks BLOCK_BYTES [POSITION SCALE]...
    parts/ anything else is copied

Offsets count from the end of the header. Quantised blocks are hashed bytes with an f16 scale at each
POSITION.
"""

import hashlib
import json
import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from oracle import Json, Tensors, write_json

DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Where a block has its f16 scales, and the ratios between them that centre its values on zero.
SCALES = {"Q8_0": {0: 1.0}, "Q4_K": {0: 1.0, 2: 7.5}, "Q5_K": {0: 1.0, 2: 15.5}, "Q6_K": {208: 1.0}}
LARGEST_F16 = 65504


@dataclass
class Entry:
    """A tensor of uniform values. Each of `gains` scales an equal share of the rows."""

    shape: tuple[int, ...]
    dtype: str
    centre: float
    deviation: float
    gains: tuple[float, ...]


Table = dict[str, Entry]


@dataclass
class Part:
    """A file of a model: its name in parts/, its bytes, and the values of its tensors."""

    source: str
    content: bytes
    tensors: Tensors = field(default_factory=dict)


def hashes(seed: int, count: int) -> Any:
    mixed: Any = np.arange(count, dtype=np.uint32) + np.uint32(seed)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return mixed ^ (mixed >> 16)


def uniform(seed: int, count: int) -> Any:
    """From -1 to 1, exact in f32."""
    return (hashes(seed, count) >> 8).astype(np.float32) / np.float32(1 << 23) - np.float32(1)


def blocks(seed: int, count: int, block_bytes: int, scales: dict[int, Any]) -> Any:
    data = (hashes(seed, count * block_bytes) >> 24).astype(np.uint8).reshape(count, block_bytes)
    data[data == 0x80] = 0  # No quantiser writes -128 in Q8_0.
    factors = np.float32(1) + np.float32(0.25) * uniform(seed ^ 0xFFFFFFFF, count)
    for position, scale in scales.items():
        data[:, position : position + 2] = (factors * scale).astype("<f2")[:, None].view(np.uint8)
    return data


def fill(entry: Entry, gain: float, seed: int) -> tuple[str, bytes, torch.Tensor]:
    """One share of a tensor: its rule after the offset, its bytes and its values."""
    count = math.prod(entry.shape) // len(entry.gains)
    if entry.dtype in DENSE:
        centre, spread = np.float32(gain * entry.centre), np.float32(gain * entry.deviation * math.sqrt(3))
        stored = torch.from_numpy(centre + spread * uniform(seed, count)).to(DENSE[entry.dtype])
        rule = f"{count} {seed} {entry.dtype} {centre!s} {spread!s}"
        return rule, stored.view(torch.uint8).numpy().tobytes(), stored.float()
    kind = gguf.GGMLQuantizationType[entry.dtype]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count, ratios = count // block_values, SCALES[entry.dtype]
    unit = gguf.dequantize(blocks(seed, count, block_bytes, ratios), kind).std()
    scales = {at: np.float32(f"{gain * entry.deviation * ratio / unit:.3g}") for at, ratio in ratios.items()}
    data = blocks(seed, count, block_bytes, scales)
    rule = f"{count} {seed} blocks {block_bytes}" + "".join(f" {at} {by!s}" for at, by in scales.items())
    return rule, data.tobytes(), torch.from_numpy(gguf.dequantize(data, kind)).flatten()


def stored_bytes(entry: Entry) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.dtype]]
    return int(math.prod(entry.shape) // block_values * block_bytes)


class Recipes:
    """Writes recipes to `folder`, and the models that they expand to under `scratch`."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.parts, self.scratch = folder, folder / "parts", scratch
        self.parts.mkdir(parents=True)

    def copied(self, source: str, content: bytes) -> Part:
        (self.parts / source).write_bytes(content)
        return Part(source, content)

    def json(self, name: str, value: Json) -> Part:
        path = self.parts / f"{name}.json"
        write_json(path, value)
        return Part(path.name, path.read_bytes())

    def safetensors(self, name: str, table: Table) -> Part:
        header: Json = {"__metadata__": {"format": "pt"}}
        offset = 0
        for key, entry in table.items():
            end = offset + (8 if entry.dtype == "I64" else stored_bytes(entry))
            header[key] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [offset, end]}
            offset = end
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return self.filled(name, len(text).to_bytes(8, "little") + text, table, alignment=1)

    def gguf(self, name: str, table: Table, writer: Any) -> Part:
        """`writer` is a GGUFWriter with the metadata."""
        for key, entry in table.items():
            kind = gguf.GGMLQuantizationType[entry.dtype]
            writer.add_tensor_info(key, entry.shape, np.dtype(np.float32), stored_bytes(entry), kind)
        path = self.scratch / f"{name}.header"
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header, alignment = path.read_bytes(), writer.data_alignment
        return self.filled(name, header + bytes(-len(header) % alignment), table, alignment)

    def filled(self, name: str, header: bytes, table: Table, alignment: int) -> Part:
        data, lines, tensors = bytearray(), [], {}
        for key, entry in table.items():
            if entry.dtype == "I64":  # A batch norm's count of batches.
                data += bytes(8)
                tensors[key] = torch.tensor(0)
                continue
            shares = []
            for index, gain in enumerate(entry.gains):
                rule, stored, values = fill(entry, gain, zlib.crc32(f"{name} {key} {index}".encode()))
                lines.append(f"{len(data)} {rule}\n")
                data += stored
                shares.append(values)
            data += bytes(-len(data) % alignment)
            tensors[key] = torch.cat(shares).reshape(entry.shape)
            if len(entry.shape) > 1 and tensors[key].abs().max() > LARGEST_F16:
                raise RuntimeError(f"{name}: {key} does not fit f16, as published matrices do")
        content = header + bytes(data)
        (self.parts / f"{name}.header").write_bytes(header)
        summary = f"{len(content)} {hashlib.sha256(content).hexdigest()}\n"
        (self.parts / f"{name}.fills").write_text(summary + "".join(lines))
        return Part(f"{name}.fills", content, tensors)

    def model(self, name: str, files: dict[str, Part]) -> Path:
        lines = [f"{path} {part.source}\n" for path, part in files.items()]
        (self.folder / f"{name}.txt").write_text("".join(lines))
        for path, part in files.items():
            target = self.scratch / name / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(part.content)
        return self.scratch / name
