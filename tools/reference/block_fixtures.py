"""Write tests/fixtures/blocks, what the `gguf` package makes of each block type, and the IQ types' codebooks.

usage: python tools/reference/block_fixtures.py LIBRARY
Needs the PyPI packages gguf and numpy. LIBRARY is llama.cpp's libggml-base, which decodes the types that the
package does not. All numbers are little-endian.

TYPE.bin holds 512 elements as random blocks, then their f32 values.
quantize.bin holds 1024 f32 values, then those as Q8_0, then as Q4_0.
"""

import ctypes
import sys
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "tests" / "fixtures" / "blocks"
TYPES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
GRID_TYPES = "IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ1_S"  # In the order of crates/quant/src/grids.rs.
LATER_TYPES = f"{GRID_TYPES} IQ1_M MXFP4"
LIBRARY_TYPES = {"Q1_0": 128, "Q2_0": 64}  # The elements in a block of 18 bytes.
ELEMENTS = 512


def decoding_fixture(name: str, rng: np.random.Generator) -> bytes:
    """Any bytes are a block; those that decode to a NaN or an infinity are drawn again."""
    kind = gguf.GGMLQuantizationType[name]
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks: list[bytes] = []
    values: list[bytes] = []
    while len(blocks) * block_len < ELEMENTS:
        block = rng.integers(0, 256, block_bytes, dtype=np.uint8)
        with np.errstate(invalid="ignore", over="ignore"):
            decoded = gguf.dequantize(block, kind)
        if np.isfinite(decoded).all():
            blocks.append(block.tobytes())
            values.append(decoded.astype("<f4").tobytes())
    return b"".join(blocks + values)


def library_fixture(name: str, library: ctypes.CDLL, rng: np.random.Generator) -> bytes:
    blocks = rng.integers(0, 256, (ELEMENTS // LIBRARY_TYPES[name], 18), dtype=np.uint8)
    blocks[:, :2] = rng.standard_normal((len(blocks), 1)).astype("<f2").view(np.uint8)
    values = np.empty(ELEMENTS, "<f4")
    library[f"dequantize_row_{name.lower()}"](blocks.ctypes, values.ctypes, ctypes.c_int64(ELEMENTS))
    return bytes(blocks.tobytes() + values.tobytes())


def grid_entries(name: str) -> bytes:
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    levels = np.searchsorted(kind.grid_map, kind.grid[0, 0])
    places = np.arange(levels.shape[1])
    return bytes((levels << (places % 4 * 8 + places // 4 * 4)).sum(1).astype("<u4").tobytes())


def values_to_quantize(rng: np.random.Generator) -> NDArray[np.float32]:
    values = (rng.standard_normal((32, 32)) * np.logspace(-7, 4, 32)[:, None]).astype(np.float32)
    values[1] = 0
    # Halfway between two codes: of Q8_0, then of Q4_0.
    values[2] = np.arange(32) - 15.5
    values[2, 0] = 127
    values[3] = np.arange(32) / 2 - 8
    # Just short of halfway.
    values[4] = np.nextafter(values[2], np.float32(0))
    values[4, 0] = 127
    # The largest magnitude with both signs, in both orders.
    values[5, :2] = [1, -1]
    values[6, :2] = [-1, 1]
    return values


def main() -> None:
    rng = np.random.default_rng(0)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in TYPES.split():
        (FOLDER / f"{name}.bin").write_bytes(decoding_fixture(name, rng))
    values = values_to_quantize(rng)
    quantized = [gguf.quantize(values, gguf.GGMLQuantizationType[name]) for name in ("Q8_0", "Q4_0")]
    (FOLDER / "quantize.bin").write_bytes(b"".join(part.tobytes() for part in [values, *quantized]))
    for name in LATER_TYPES.split():
        (FOLDER / f"{name}.bin").write_bytes(decoding_fixture(name, rng))
    library = ctypes.CDLL(sys.argv[1])
    for name in LIBRARY_TYPES:
        (FOLDER / f"{name}.bin").write_bytes(library_fixture(name, library, rng))
    (ROOT / "crates/quant/src/grids.bin").write_bytes(b"".join(map(grid_entries, GRID_TYPES.split())))


if __name__ == "__main__":
    main()
