"""The files of image models, which no converter writes, so their recipes are written directly."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from oracle import Json, Tensors
from recipes import DENSE, Run, Values, quantised_blocks, recipe_of, seed_of, write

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
    """A file of a model: its bytes and, if it holds weights, their values and its runs."""

    content: bytes
    tensors: Tensors = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    # Where among the fixtures it was first written.
    path: str | None = None


def fill(entry: Entry, gain: float, seed: int, offset: int) -> tuple[Run, torch.Tensor]:
    """One share of a tensor, and its values."""
    count = math.prod(entry.shape) // len(entry.gains)
    if entry.dtype in DENSE:
        centre, spread = np.float32(gain * entry.centre), np.float32(gain * entry.deviation * math.sqrt(3))
        series = Values(seed, centre, spread, "F32")
        values = series.at(np.arange(count)).to(DENSE[entry.dtype]).float()
        return Run(offset, entry.dtype, series, 0, [(count, 1)]), values
    kind = gguf.GGMLQuantizationType[entry.dtype]
    count //= gguf.GGML_QUANT_SIZES[kind][0]
    blocks = quantised_blocks(seed, entry.dtype, count, gain * entry.deviation)
    run = Run(offset, "blocks", blocks, 0, [(count, 1)])
    return run, torch.from_numpy(gguf.dequantize(np.frombuffer(run.stored(), np.uint8), kind))


def stored_bytes(entry: Entry) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.dtype]]
    return int(math.prod(entry.shape) // block_values * block_bytes)


class Recipes:
    """Writes recipes among the `fixtures`, and the models that they expand to under `scratch`."""

    def __init__(self, fixtures: Path, scratch: Path) -> None:
        self.fixtures, self.scratch = fixtures, scratch

    def json(self, value: Json) -> Part:
        return Part((json.dumps(value, indent=2) + "\n").encode())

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
        data, runs, tensors = bytearray(header), [], {}
        for key, entry in table.items():
            if entry.dtype == "I64":  # A batch norm's count of batches.
                data += bytes(8)
                tensors[key] = torch.tensor(0)
                continue
            shares = []
            for index, gain in enumerate(entry.gains):
                run, values = fill(entry, gain, seed_of(f"{name} {key} {index}"), len(data))
                runs.append(run)
                data += run.stored()
                shares.append(values)
            data += bytes(-len(data) % alignment)
            tensors[key] = torch.cat(shares).reshape(entry.shape)
            if len(entry.shape) > 1 and tensors[key].abs().max() > LARGEST_F16:
                raise RuntimeError(f"{name}: {key} does not fit f16, as published matrices do")
        return Part(bytes(data), tensors, runs)

    def model(self, name: str, files: dict[str, Part]) -> Path:
        for file, part in files.items():
            path = f"images/models/{name}/{file}"
            write(self.scratch / name / file, part.content)
            if not part.runs:
                write(self.fixtures / path, part.content)
            elif part.path:
                write(self.fixtures / f"{path}.recipe", f"same as {part.path}\n".encode())
            else:
                write(self.fixtures / f"{path}.recipe", recipe_of(part.content, part.runs))
                part.path = path
        return self.scratch / name
