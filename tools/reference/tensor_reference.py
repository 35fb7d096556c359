"""Write tests/fixtures/tensor.safetensors: PyTorch's answers for each tensor op and the transformer example.

usage: python tools/reference/tensor_reference.py
Needs the PyPI packages torch and safetensors.

CASE.0, CASE.1 and so on are a case's operands in f32, and CASE is its result in f64. Each case's settings are
repeated in crates/runtime/tests/ops/anchors.rs.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

FIXTURE = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "tensor.safetensors"
# A power of two, so that it is the same in f32 and f64.
EPS = 2.0**-7

Case = tuple[str, Callable[..., Tensor], list[Tensor]]


def randoms(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [2 * torch.randn(shape) for shape in shapes]


def elementwise_cases() -> Iterator[Case]:
    yield "copy", torch.clone, randoms((2, 3))
    yield "add", torch.add, randoms((2, 1, 4), (3, 1))
    yield "mul", torch.mul, randoms((4,), (2, 3, 4))
    yield "scale", lambda x: -1.5 * x, randoms((5,))
    yield "add_scaled", lambda a, b: torch.add(a, b, alpha=0.25), randoms((2, 3), (3,))
    yield "add_gated", torch.addcmul, randoms((2, 3, 4), (2, 1, 4), (2, 3, 4))
    activations: dict[str, Callable[[Tensor], Tensor]] = {
        "silu": F.silu,
        "gelu": F.gelu,
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "leaky_relu": lambda x: F.leaky_relu(x, 0.25),
    }
    for name, function in activations.items():
        yield name, function, [torch.linspace(-7, 7, 24)]
    yield "swiglu", lambda gate, up: F.silu(gate) * up, randoms((2, 5), (2, 5))
    yield "concat", lambda *parts: torch.cat(parts, 1), randoms((2, 1, 3), (2, 4, 3), (2, 2, 3))
    yield "upsample", lambda x: F.interpolate(x, scale_factor=2, mode="nearest"), randoms((2, 2, 3, 4))


def norm_cases() -> Iterator[Case]:
    scores = 2 * torch.randn(3, 7)
    scores[1, :3] = -math.inf
    yield "softmax", lambda x: F.softmax(x, -1), [scores]
    yield "rms_norm", lambda x, weight: F.rms_norm(x, [7], weight, EPS), randoms((3, 7), (7,))
    yield "head_norm", lambda x, weight: F.rms_norm(x, [4], None, EPS) * weight, randoms((3, 2, 4), (2, 4))
    yield "layer_norm", lambda x, *affine: F.layer_norm(x, [7], *affine, EPS), randoms((3, 7), (7,), (7,))
    yield (
        "ada_layer_norm",
        lambda x, scale, shift: F.layer_norm(x, [5], eps=EPS) * (1 + scale) + shift,
        randoms((2, 3, 5), (2, 1, 5), (2, 1, 5)),
    )
    yield "group_norm", lambda x, *affine: F.group_norm(x, 3, *affine, EPS), randoms((2, 6, 3, 2), (6,), (6,))


def product_cases() -> Iterator[Case]:
    yield "embedding", lambda table: F.embedding(torch.tensor([3, 0, 3, 1]), table), randoms((4, 5))
    yield "matmul", torch.matmul, randoms((2, 1, 3, 4), (3, 4, 5))
    yield (
        "gemm",
        lambda a, b, c: torch.baddbmm(c, a, b, alpha=0.5, beta=-2),
        randoms((2, 3, 4), (2, 4, 5), (3, 1)),
    )
    yield "linear", F.linear, randoms((2, 3, 4), (5, 4), (5,))
    yield (
        "conv2d",
        lambda *operands: F.conv2d(*operands, stride=(2, 3), padding=(1, 2)),
        randoms((2, 3, 6, 7), (4, 3, 3, 2), (4,)),
    )
    yield (
        "conv2d_uneven",
        lambda x, weight: F.conv2d(F.pad(x, (2, 0, 0, 1)), weight, stride=2),
        randoms((1, 2, 6, 5), (3, 2, 3, 3)),
    )


def angles(positions: Tensor, size: int, theta: float) -> Tensor:
    return torch.outer(positions.double(), theta ** -(torch.arange(0, size, 2).double() / size))


def rope_halves(x: Tensor, turns: Tensor) -> Tensor:
    """Llama's form, on [.., tokens, size]. Elements past the pairs stay."""
    first, second, rest = x.tensor_split([turns.shape[1], 2 * turns.shape[1]], -1)
    turned = torch.complex(first, second) * torch.polar(torch.ones_like(turns), turns)
    return torch.cat([turned.real, turned.imag, rest], -1)


def rope_adjacent(x: Tensor, turns: Tensor) -> Tensor:
    """Flux's form, on [tokens, heads, size]."""
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(turns), turns)[:, None]).flatten(-2)


def head_cases() -> Iterator[Case]:
    yield "rope_halves", lambda x: rope_halves(x, angles(torch.arange(5, 8), 6, 1e4)), randoms((2, 2, 3, 8))
    ids = torch.tensor([[0, 0, 0], [1, 0, 3], [1, 2, 5]])
    turns = torch.cat([angles(ids[:, axis], size, 2000) for axis, size in enumerate([2, 4, 6])], -1)
    yield "rope_adjacent", lambda x: rope_adjacent(x, turns), randoms((3, 2, 12))

    attend = F.scaled_dot_product_attention
    yield (
        "attention_gqa",
        lambda *heads: attend(*(x.transpose(1, 2) for x in heads), enable_gqa=True).transpose(1, 2),
        randoms((2, 3, 6, 4), (2, 5, 2, 4), (2, 5, 2, 3)),
    )
    yield (
        "attention_causal",
        lambda q, k, v: attend(q[None], k[None], v[None], causal_lower_right(3, 5), scale=0.25)[0],
        randoms((2, 3, 4), (2, 5, 4), (2, 5, 4)),
    )
    yield (
        "attention_padding",
        lambda q, k, v, mask: attend(q, k, v, mask[:, None, None] != 0),
        [*randoms((2, 2, 3, 4), (2, 2, 4, 4), (2, 2, 4, 4)), torch.tensor([[1.0, 1, 1, 0], [0, 1, 0, 1]])],
    )
    # One query of the first head sees no key.
    mask = torch.tensor([[[1.0, 0, 1], [0, 0, 0]], [[0, 1, 1], [1, 1, 0]]])
    yield (
        "attention_mask",
        lambda q, k, v, mask: attend(q, k, v, mask != 0),
        [*randoms((2, 2, 4), (2, 3, 4), (2, 3, 4)), mask],
    )


def transformer() -> Tensor:
    """The logits of examples/transformer.rs, whose made-up weights are repeated here."""
    tokens, vocabulary, width, heads, hidden, layers = [3, 1, 4, 1, 5, 9], 10, 32, 4, 64, 2
    state = 1

    def weight(rows: int, columns: int) -> Tensor:
        nonlocal state
        values = []
        for _ in range(rows * columns):
            state = (state * 1_664_525 + 1_013_904_223) % 2**32
            values.append(((state >> 16) / 32768 - 1) * 2 / math.sqrt(columns))
        return torch.tensor(values, dtype=torch.float64).view(rows, columns)

    table = weight(vocabulary, width)
    turns = angles(torch.arange(len(tokens)), width, 1e4)
    x = table[tokens] * math.sqrt(width) + torch.stack([turns.sin(), turns.cos()], -1).flatten(1)
    for _ in range(layers):
        layer = torch.nn.TransformerEncoderLayer(
            width,
            heads,
            hidden,
            dropout=0,
            activation="gelu",
            norm_first=True,
            bias=False,
            dtype=torch.float64,
        )
        for matrix in [
            layer.self_attn.in_proj_weight,
            layer.self_attn.out_proj.weight,
            layer.linear1.weight,
            layer.linear2.weight,
        ]:
            matrix.data = weight(*matrix.shape)
        x = layer(x, torch.nn.Transformer.generate_square_subsequent_mask(len(tokens), dtype=torch.float64))
    return F.linear(F.layer_norm(x, [width]), weight(vocabulary, width)).detach()


def main() -> None:
    torch.manual_seed(0)
    tensors = {}
    for name, function, operands in [*elementwise_cases(), *norm_cases(), *product_cases(), *head_cases()]:
        tensors[name] = function(*(operand.double() for operand in operands)).contiguous()
        tensors |= {f"{name}.{index}": operand for index, operand in enumerate(operands)}
    save_file(tensors | {"transformer": transformer()}, FIXTURE)


if __name__ == "__main__":
    main()
