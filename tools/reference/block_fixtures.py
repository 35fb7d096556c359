"""Write tests/fixtures/blocks: what the `gguf` package makes of each block type.

usage: python tools/reference/block_fixtures.py
Needs the PyPI packages gguf and numpy. All numbers are little-endian.

TYPE.bin holds 512 elements as random blocks, then their f32 values.
quantize.bin holds 1024 f32 values, then those as Q8_0, then as Q4_0.
"""

from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "blocks"
TYPES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
ELEMENTS = 512


def decoding_fixture(name: str, rng: np.random.Generator) -> bytes:
    """Any bytes are a block; those that decode to a NaN or an infinity are drawn again."""
    kind = gguf.GGMLQuantizationType[name]
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks: list[bytes] = []
    values: list[bytes] = []
    while len(blocks) * block_len < ELEMENTS:
        block = rng.integers(0, 256, block_bytes, dtype=np.uint8)
        with np.errstate(invalid="ignore"):
            decoded = gguf.dequantize(block, kind)
        if np.isfinite(decoded).all():
            blocks.append(block.tobytes())
            values.append(decoded.astype("<f4").tobytes())
    return b"".join(blocks + values)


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


if __name__ == "__main__":
    main()
