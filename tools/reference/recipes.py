"""Weight files as recipes, which `pewter_testing::fixture` expands to the same bytes as this module.

Weights are drawn with `seeded`, and real converters then write their files from them. `editing` finds
the seeded runs in those files, so a recipe expands to exactly what the converter wrote.

FILE.recipe stands for FILE. Its first line is the file's SHA-256, and a line for each run follows:

    OFFSET F32|F16|BF16|Q8_0 SEED CENTRE SPREAD F32|BF16|steps : VIEW
    OFFSET blocks SEED BLOCK_BYTES [POSITION SCALE]... : VIEW

See `Values` and `Blocks`. A VIEW, START [COUNT STRIDE]..., picks the values or blocks of a run as NumPy's
`as_strided` does. After an empty line come all bytes that no run gives, such as the header. A file that
is the same as another has the one line `same as PATH`, with that file's path among the fixtures.
"""

import hashlib
import json
import math
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
BLOCK = 32  # The values in a block of Q8_0. Runs of values are sought in pieces of this many.
KEY_BYTES = 16
# Where a block has its f16 scales, and the ratios between them that centre its values on zero.
SCALES = {
    **{kind: {0: 1.0} for kind in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS")},
    **{kind: {0: 1.0, 2: ratio} for kind, ratio in (("Q4_1", -7.5), ("Q5_1", -15.5))},
    **{kind: {0: 1.0, 2: ratio} for kind, ratio in (("Q4_K", 7.5), ("Q5_K", 15.5))},
    "Q2_K": {80: 1.0, 82: 1.5},
    "Q3_K": {108: 1.0},
    "Q6_K": {208: 1.0},
}
# These are committed as their converters wrote them.
WHOLE = ("gguf/granite-narrow.gguf", "gguf/idefics3/idefics3-q8_0.gguf", "mlx/qwen2/model.safetensors")


def hashes(seed: int, indices: Any) -> Any:
    mixed: Any = indices.astype(np.uint32) + np.uint32(seed)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return mixed ^ (mixed >> 16)


def uniform(seed: int, indices: Any) -> Any:
    """From -1 to 1, exact in f32."""
    return (hashes(seed, indices) >> 8).astype(np.float32) / np.float32(1 << 23) - np.float32(1)


def round_away(values: Any) -> Any:
    """Halves go away from zero, as in C and Rust."""
    return np.trunc(values.astype(np.float64) + np.copysign(0.5, values)).astype(np.int8)


@dataclass(frozen=True)
class Values:
    """Uniform values within `spread` of `centre`, rounded to F32 or BF16.

    With the rounding `steps`, they are -127 to 127 times `spread`, and each block has one at either end.
    If `spread` is a power of two, every type that they can be stored in then keeps them exactly.
    """

    seed: int
    centre: np.float32
    spread: np.float32
    rounding: str

    def __str__(self) -> str:
        return f"{self.seed} {self.centre!s} {self.spread!s} {self.rounding}"

    def at(self, indices: Any) -> torch.Tensor:
        noise = uniform(self.seed, indices)
        if self.rounding != "steps":
            return torch.from_numpy(self.centre + self.spread * noise).to(DENSE[self.rounding]).float()
        noise = np.where(indices % BLOCK == indices // BLOCK % BLOCK, np.copysign(1, noise), noise)
        return torch.from_numpy(self.centre + self.spread * round_away(127 * noise))

    def stored(self, dtype: str, indices: Any) -> bytes:
        if dtype in DENSE:
            return bytes(self.at(indices).to(DENSE[dtype]).view(torch.uint8).numpy().tobytes())
        blocks = self.at(indices).numpy().reshape(-1, BLOCK)
        scales = np.abs(blocks).max(1, keepdims=True) / np.float32(127)
        codes = round_away(blocks * (1 / scales))
        return bytes(np.hstack([scales.astype("<f2").view(np.uint8), codes.view(np.uint8)]).tobytes())


@dataclass(frozen=True)
class Blocks:
    """Hashed bytes, with an f16 within a quarter of each of `scales` at its position in every block."""

    seed: int
    block_bytes: int
    scales: tuple[tuple[int, np.float32], ...] = ()

    def __str__(self) -> str:
        return f"{self.seed} {self.block_bytes}" + "".join(f" {at} {by!s}" for at, by in self.scales)

    def stored(self, _dtype: str, indices: Any) -> bytes:
        places = indices[:, None] * self.block_bytes + np.arange(self.block_bytes)
        data = (hashes(self.seed, places) >> 24).astype(np.uint8)
        data[data == 0x80] = 0  # No quantiser writes -128 in Q8_0.
        factors = np.float32(1) + np.float32(0.25) * uniform(self.seed ^ 0xFFFFFFFF, indices)
        for position, scale in self.scales:
            data[:, position : position + 2] = (factors * scale).astype("<f2")[:, None].view(np.uint8)
        return bytes(data.tobytes())


Series = Values | Blocks
ZEROS = Values(0, np.float32(0), np.float32(0), "F32")
# How many values or blocks of each series have been drawn here, or are in the recipes that were expanded.
DRAWN: dict[Series, int] = {}


@dataclass
class Run:
    offset: int
    dtype: str
    series: Series
    start: int
    # Counts and strides, the outermost first.
    dims: list[tuple[int, int]]
    length: int = field(default=0, compare=False)

    def __str__(self) -> str:
        view = "".join(f" {count} {stride}" for count, stride in self.dims)
        return f"{self.offset} {self.dtype} {self.series} : {self.start}{view}"

    @staticmethod
    def parse(line: str) -> "Run":
        (offset, dtype, seed, *rule), view = (half.split() for half in line.split(":"))
        start, *dims = map(int, view)
        series: Series
        if dtype == "blocks":
            scales = zip(map(int, rule[1::2]), map(np.float32, rule[2::2]), strict=True)
            series = Blocks(int(seed), int(rule[0]), tuple(scales))
        else:
            series = Values(int(seed), np.float32(rule[0]), np.float32(rule[1]), rule[2])
        return Run(int(offset), dtype, series, start, list(zip(dims[::2], dims[1::2], strict=True)))

    def indices(self) -> Any:
        indices = np.array([self.start])
        for count, stride in self.dims:
            indices = (indices[:, None] + stride * np.arange(count)).flatten()
        return indices

    def stored(self) -> bytes:
        return self.series.stored(self.dtype, self.indices())


def drawn(series: Series, count: int) -> Any:
    """Notes that files may hold these, and returns their indices."""
    DRAWN[series] = max(count, DRAWN.get(series, 0))
    return np.arange(count)


def seed_of(name: str) -> int:
    return zlib.crc32(name.encode())


def seeded(
    name: str, shape: tuple[int, ...], centre: float, spread: float, rounding: str = "BF16"
) -> torch.Tensor:
    series = Values(seed_of(name), np.float32(centre), np.float32(spread), rounding)
    return series.at(drawn(series, math.prod(shape))).reshape(shape)


def quantised_blocks(seed: int, kind_name: str, count: int, deviation: float) -> Blocks:
    """`count` blocks of a GGUF type, whose values have about that standard deviation."""
    import gguf  # Late, so that it is the copy which llama.cpp's converter needs.

    kind = gguf.GGMLQuantizationType[kind_name]
    ratios = tuple((at, np.float32(ratio)) for at, ratio in SCALES[kind_name].items())
    unit = Blocks(seed, gguf.GGML_QUANT_SIZES[kind][1], ratios)
    data = np.frombuffer(unit.stored("blocks", np.arange(count)), np.uint8).reshape(count, -1)
    found = gguf.dequantize(data, kind).std()
    scales = ((at, np.float32(f"{deviation * ratio / found:.3g}")) for at, ratio in SCALES[kind_name].items())
    return replace(unit, scales=tuple(scales))


def refill_gguf(path: Path) -> None:
    """Puts seeded blocks in the place of a quantiser's, which no recipe could give. The header stays."""
    import gguf

    content = bytearray(path.read_bytes())
    for tensor in gguf.GGUFReader(path).tensors:
        kind = tensor.tensor_type
        if kind.name not in DENSE:
            count = tensor.n_bytes // gguf.GGML_QUANT_SIZES[kind][1]
            deviation = float(gguf.dequantize(tensor.data, kind).std())
            series = quantised_blocks(seed_of(tensor.name), kind.name, count, deviation)
            start = tensor.data_offset
            content[start : start + tensor.n_bytes] = series.stored("blocks", drawn(series, count))
    path.write_bytes(content)


def refill_mlx(folder: Path) -> None:
    """As `refill_gguf`, for the codes, scales and biases of an MLX folder."""
    path = folder / "model.safetensors"
    content = bytearray(path.read_bytes())
    header_end = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:header_end]), memoryview(content)[header_end:]
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    for module in (name.removesuffix(".scales") for name in header if name.endswith(".scales")):
        codes, scales, biases = (
            data[slice(*header[f"{module}.{part}"]["data_offsets"])]
            for part in ("weight", "scales", "biases")
        )
        seed, dtype = seed_of(module), header[f"{module}.scales"]["dtype"]
        hashed = Blocks(seed, KEY_BYTES)
        codes[:] = hashed.stored("blocks", drawn(hashed, math.ceil(len(codes) / KEY_BYTES)))[: len(codes)]
        written = torch.frombuffer(scales, dtype=DENSE[dtype]).float()
        # MLX writes scales of both signs. The biases centre each group on zero.
        scale = float(f"{written.abs().mean():.3g}") * (-1) ** seed
        middle = (2 ** settings.get(module, settings)["bits"] - 1) / 2
        for part, centre in ((scales, scale), (biases, -middle * scale)):
            series = Values(seed ^ 0xFFFFFFFF, np.float32(centre), np.float32(centre / 4), "F32")
            part[:] = series.stored(dtype, drawn(series, len(written)))
    path.write_bytes(content)


class Finder:
    """Finds what has been drawn in a file of any format, in whatever type and order of rows it has there."""

    def __init__(self) -> None:
        # By their first bytes: a piece's type, series and place, and all of its series in that type.
        self.pieces: dict[bytes, tuple[str, Series, int, int, bytes]] = {}
        self.add(ZEROS, "F32", 1, BLOCK)
        for series, count in DRAWN.items():
            if isinstance(series, Blocks):
                self.add(series, "blocks", count, 1)
            elif series.spread and count >= BLOCK:
                for dtype in (*DENSE, "Q8_0"):
                    self.add(series, dtype, count // BLOCK, BLOCK)

    def add(self, series: Series, dtype: str, pieces: int, units: int) -> None:
        with np.errstate(over="ignore"):
            stored = series.stored(dtype, np.arange(pieces * units))
        length = len(stored) // pieces
        for index in range(pieces):
            key = stored[index * length : index * length + KEY_BYTES]
            self.pieces.setdefault(key, (dtype, series, index, length, stored))

    def runs(self, content: bytes) -> list[Run]:
        runs, offset = [], 0
        while offset < len(content):
            step = 1
            if piece := self.pieces.get(content[offset : offset + KEY_BYTES]):
                dtype, series, index, length, stored = piece
                if content.startswith(stored[index * length : (index + 1) * length], offset):
                    units, step = 1 if dtype == "blocks" else BLOCK, length
                    runs.append(Run(offset, dtype, series, index * units, [(units, 1)], length))
            offset += step
        while len(shorter := folded(runs)) < len(runs):
            runs = shorter
        return runs


def folded(runs: list[Run]) -> list[Run]:
    """Joins each row of neighbours that have one shape and evenly spaced starts."""

    def follows(last: Run, run: Run) -> bool:
        is_alike = (last.dtype, last.series, last.dims) == (run.dtype, run.series, run.dims)
        return is_alike and last.offset + last.length == run.offset

    rows: list[list[Run]] = []
    for run in runs:
        row = rows[-1] if rows else []
        is_even = len(row) < 2 or run.start - row[-1].start == row[1].start - row[0].start
        if row and is_even and follows(row[-1], run):
            row.append(run)
        else:
            rows.append([run])

    def joined(first: Run, *rest: Run) -> Run:
        if not rest:
            return first
        count, stride = 1 + len(rest), rest[0].start - first.start
        (inner_count, inner_stride), *inner = first.dims
        if stride == inner_count * inner_stride:
            dims = [(count * inner_count, inner_stride), *inner]
        else:
            dims = [(count, stride), *first.dims]
        return replace(first, dims=dims, length=count * first.length)

    return [joined(*row) for row in rows]


def recipe_of(content: bytes, runs: list[Run]) -> bytes:
    rest, end = bytearray(), 0
    for run in runs:
        rest += content[end : run.offset]
        end = run.offset + len(run.stored())
    lines = [hashlib.sha256(content).hexdigest(), *map(str, runs)]
    recipe = "\n".join(lines).encode() + b"\n\n" + rest + content[end:]
    expand(recipe)
    return recipe


def expand(recipe: bytes) -> bytes:
    text, _, rest = recipe.partition(b"\n\n")
    checksum, *lines = text.decode().splitlines()
    content, used = bytearray(), 0
    for run in map(Run.parse, lines):
        gap = run.offset - len(content)
        content += rest[used : used + gap] + run.stored()
        used += gap
        drawn(run.series, int(run.indices().max()) + 1)
    content += rest[used:]
    if hashlib.sha256(content).hexdigest() != checksum:
        raise RuntimeError("a recipe expands to other bytes than it was made from")
    return bytes(content)


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def files_in(folder: Path) -> dict[str, bytes]:
    """All but the images, which oracle_images.py writes on its own."""
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    return {name: (folder / name).read_bytes() for name in names if not name.startswith("images/")}


@contextmanager
def editing(fixtures: Path) -> Iterator[Path]:
    """An expanded copy of `fixtures`. What changes there is written back, as a recipe if it has weights."""
    before = {
        name.removesuffix(".recipe"): expand(content) if name.endswith(".recipe") else content
        for name, content in files_in(fixtures).items()
    }
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, "fixtures")
        copy.mkdir()
        for name, content in before.items():
            write(copy / name, content)
        yield copy
        after = files_in(copy)
    finder = Finder()
    for name in before | after:
        if before.get(name) == after.get(name):
            continue
        for old in (name, f"{name}.recipe"):
            (fixtures / old).unlink(missing_ok=True)
        if name in after:
            runs = [] if name in WHOLE else finder.runs(after[name])
            if any(run.series != ZEROS for run in runs):
                write(fixtures / f"{name}.recipe", recipe_of(after[name], runs))
            else:
                write(fixtures / name, after[name])
