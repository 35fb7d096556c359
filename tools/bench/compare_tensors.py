"""Time Pewter's tensor ops beside PyTorch's on CUDA, and print a Markdown table.

Both get the same sizes and the same method: rounds of ten runs and a wait, for a warm-up and then for
as long again, of which the median round counts.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable

import torch
from torch.nn import functional

RUNS = 10
PERIOD = 0.7
SQUARE = (4096, 4096)
IMAGE = (1, 256, 512, 512)
HEADS = (1, 4608, 24, 128)


def prepare(name: str) -> tuple[Callable[[], torch.Tensor] | None, int]:
    """The op of this name in `tensor_bench`, if PyTorch has it, and its floating-point operations."""
    op, type_name, *rest = name.split()
    dtype = {"f32": torch.float32, "f16": torch.float16}.get(type_name, torch.bfloat16)

    def make(shape: tuple[int, ...]) -> torch.Tensor:
        return (2 * torch.rand(shape, device="cuda") - 1).to(dtype)

    a, b, image, weight = make(SQUARE), make(SQUARE), make(IMAGE), make((256, 256, 3, 3))
    q, k, v = (make(HEADS).transpose(1, 2) for _ in range(3))
    if rest == ["one-row"]:
        return (
            lambda: a[:1] @ b if op == "gemm" else functional.scaled_dot_product_attention(q[:, :, :1], k, v)
        ), 0
    ops: dict[str, tuple[Callable[[], torch.Tensor] | None, int]] = {
        "gemm": (lambda: a @ (b.T if rest else b), 2 * 4096**3),
        "linear": (None, 2 * 4096**3),
        "conv2d": (lambda: functional.conv2d(image, weight, padding=1), 2 * 9 * 256**2 * 512**2),
        "attention": (lambda: functional.scaled_dot_product_attention(q, k, v), 4 * 4608**2 * 24 * 128),
        "group_norm": (lambda: functional.group_norm(image, 32), 0),
        "layer_norm": (lambda: functional.layer_norm(a, (4096,)), 0),
        "softmax": (lambda: a.softmax(-1), 0),
        "add": (lambda: a + b, 0),
    }
    return ops[op]


def seconds(op: Callable[[], torch.Tensor]) -> float:
    for _ in ("warm-up", "measuring"):
        times: list[float] = []
        start = time.perf_counter()
        while time.perf_counter() - start < PERIOD or len(times) < 3:
            before = time.perf_counter()
            for _run in range(RUNS):
                op()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - before)
    return statistics.median(times) / RUNS


def cell(taken: float, operations: int) -> str:
    rate = f" ({operations / taken / 1e12:.0f} TFLOP/s)" if operations else ""
    return f"{1e3 * taken:.3f}{rate}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", default="target/release/examples/tensor_bench")
    output = subprocess.run([parser.parse_args().bench], stdout=subprocess.PIPE, text=True, check=True).stdout
    chain, *figures = (json.loads(line) for line in output.splitlines())
    print(f"{figures[0]['device']}, PyTorch {torch.__version__}\n")
    print("| op | Pewter, ms | PyTorch, ms |\n|---|--:|--:|")
    for figure in figures:
        op, operations = prepare(figure["name"])
        peer = cell(seconds(op), operations) if op else ""
        print(f"| {figure['name']} | {cell(figure['seconds'], operations)} | {peer} |")
    batched, waiting = chain["batched_seconds"], chain["waiting_seconds"]
    print(
        f"\nA chain of {chain['ops']} small ops: {1e3 * batched:.2f} ms in a batch, {1e3 * waiting:.2f} ms "
        f"waiting on each ({waiting / batched:.1f}x). After the first of {chain['iterations']} iterations: "
        f"{chain['later_allocations']} allocations, {chain['later_compilations']} compilations, "
        f"{chain['later_submissions']} submissions."
    )


if __name__ == "__main__":
    main()
