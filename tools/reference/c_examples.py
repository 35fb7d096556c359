"""Writes what the diffusion and VAE blocks in examples/c should print, computed by PyTorch in f64.

Usage: python tools/reference/c_examples.py tests/fixtures/c
"""

import math
import sys
from pathlib import Path

import gguf
import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6


class Values:
    """The sequence of `random_weight` in common.h."""

    def __init__(self) -> None:
        self.state = 1

    def take(self, scale: float, *dims: int) -> Tensor:
        values = []
        for _ in range(math.prod(dims)):
            self.state = (self.state * 1664525 + 1013904223) % 2**32
            values.append(((self.state >> 24) / 128 - 1) * scale)
        return torch.tensor(values, dtype=torch.float64).reshape(dims)

    def layer(self, scale: float, *dims: int) -> tuple[Tensor, Tensor]:
        return self.take(scale, *dims), self.take(0.5, dims[0])


def through_q8_0(weight: Tensor) -> Tensor:
    kind = gguf.GGMLQuantizationType.Q8_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.float().numpy(), kind), kind)).double()


def diffusion_block() -> Tensor:
    text, side, heads, head, width, hidden = 4, 4, 2, 32, 64, 96
    values = Values()
    qkv = through_q8_0(values.take(0.25, 3 * width, width))
    q_norm, k_norm = values.take(2, head), values.take(2, head)
    attention_out = values.take(0.25, width, width)
    mlp_in = through_q8_0(values.take(0.125, 2 * hidden, width))
    mlp_out = values.take(0.25, width, hidden)
    x = values.take(1, text + side * side, width)
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = values.take(1, 6, width)

    places = [(i, 0, 0) for i in range(text)] + [(0, *divmod(i, side)) for i in range(side * side)]
    positions = torch.tensor(places, dtype=torch.float64)
    rates = [2000 ** (-torch.arange(0, size, 2).double() / size) for size in (8, 12, 12)]
    angles = torch.cat([torch.outer(positions[:, axis], rate) for axis, rate in enumerate(rates)], dim=1)

    def prepare(vectors: Tensor, weight: Tensor) -> Tensor:
        pairs = torch.view_as_complex(torch.unflatten(F.rms_norm(vectors, [head], weight, EPS), -1, (-1, 2)))
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    h = F.layer_norm(x, [width], eps=EPS) * (1 + scale) + shift
    q, k, v = F.linear(h, qkv).reshape(-1, 3, heads, head).permute(1, 2, 0, 3).contiguous()
    mixed = F.scaled_dot_product_attention(prepare(q, q_norm), prepare(k, k_norm), v)
    x = x + gate * F.linear(mixed.transpose(0, 1).flatten(1), attention_out)

    h = F.layer_norm(x, [width], eps=EPS) * (1 + mlp_scale) + mlp_shift
    opening, up = F.linear(h, mlp_in).chunk(2, dim=1)
    result: Tensor = x + mlp_gate * F.linear(F.silu(opening) * up, mlp_out)
    return result


def vae_block() -> Tensor:
    channels, groups = 16, 4
    values = Values()
    rounds = [(values.layer(2, channels), values.layer(0.125, channels, channels, 3, 3)) for _ in range(2)]
    attention_norm = values.layer(2, channels)
    qkv, attention_out = values.layer(0.5, 3 * channels, channels), values.layer(0.5, channels, channels)
    conv_out = values.layer(0.125, 3, channels, 3, 3)
    x = h = values.take(1, 1, channels, 5, 6)

    for norm, conv in rounds:
        h = F.conv2d(F.silu(F.group_norm(h, groups, *norm, EPS)), *conv, padding=1)
    x = x + h

    tokens = F.group_norm(x, groups, *attention_norm, EPS).flatten(2).transpose(1, 2)
    q, k, v = F.linear(tokens, *qkv).chunk(3, dim=2)
    x = x + F.linear(F.scaled_dot_product_attention(q, k, v), *attention_out).transpose(1, 2).reshape(x.shape)
    return F.conv2d(F.interpolate(x, scale_factor=2, mode="nearest"), *conv_out, padding=1)


def main() -> None:
    for block in diffusion_block, vae_block:
        lines = (" ".join(f"{value:.5f}" for value in row) + "\n" for row in block().flatten(0, -2).tolist())
        (Path(sys.argv[1]) / f"{block.__name__}.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
