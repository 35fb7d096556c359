"""Time Pewter beside llama.cpp on the same files, and print Markdown tables of tokens per second.

The two take turns, and each one's best mean counts: llama.cpp's first round can include seconds of
shader compilation, and a shared machine only ever slows a round down. A second table holds `pewter bench`
against the wall clock of `pewter generate`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from peer import Peer, Test, output_of

COPIED_BYTES = 1 << 30
# What a Mac's profile lacks on a Vulkan GPU, in the words of llama.cpp's variables.
NOT_ON_A_MAC = ["INTEGER_DOT_PRODUCT", "COOPMAT", "COOPMAT2"]


def gpu_bandwidth() -> float:
    """Bytes read and written in a second by a large copy, through PyTorch on CUDA."""
    try:
        import torch
    except ImportError:
        sys.exit("measuring a GPU's bandwidth needs PyTorch with CUDA; install it, or give --bandwidth")
    source = torch.rand(COPIED_BYTES // 4, device="cuda")
    target, best = torch.empty_like(source), 0.0
    for _ in range(20):
        started = time.perf_counter()
        for _copy in range(20):
            target.copy_(source)
        torch.cuda.synchronize()
        best = max(best, 20 * 2 * COPIED_BYTES / (time.perf_counter() - started))
    return best


def cpu_bandwidth(threads: int) -> float:
    """Bytes moved in a second by all threads together, in a search or a copy, whichever moves more."""
    import numpy as np

    sources, targets = (np.array_split(np.ones(COPIED_BYTES, np.uint8), threads) for _ in range(2))
    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for work, operands in 10 * [(np.max, [sources]), (np.copyto, [targets, sources])]:
            started = time.perf_counter()
            list(pool.map(work, *operands))
            best = max(best, len(operands) * COPIED_BYTES / (time.perf_counter() - started))
    return best


def compare(
    peer: Peer, pewter: list[str], model: Path, tests: list[Test], options: argparse.Namespace
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {"model": model.stem, "test": str(test), "peer": 0, "pewter": 0} for test in tests
    ]
    bench = [
        pewter[0],
        "bench",
        *pewter[1:],
        "--json",
        "-r",
        str(options.r),
        "--tests",
        ",".join(map(str, tests)),
    ]
    for _ in range(options.rounds):
        theirs = peer.rates(model, tests, options.r)
        for row, test, ours in zip(rows, tests, json.loads(output_of(bench).stdout), strict=True):
            row["peer"] = max(row["peer"], round(theirs[test], 1))
            row["pewter"] = max(row["pewter"], round(ours["tokens_per_second"], 1))
            row["token_bytes"] = ours["step_bytes"] and ours["step_bytes"] // test.parallel
            row["device"] = ours["device"]
    return rows


def wall_clock(pewter: list[str], tokens: int) -> tuple[float, float]:
    """Seconds from starting `generate` to its first text, and tokens per second from there to its last."""
    command = [pewter[0], "generate", *pewter[1:], "--raw", "--temp", "0", "-n", str(tokens + 1), "1, 2, 3,"]
    # The reply may end early, but being greedy it is the same both times.
    tokens = len(json.loads(output_of([*command, "--json"]).stdout)["tokens"]) - 1
    started, times = time.perf_counter(), []
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        while process.stdout and os.read(process.stdout.fileno(), 1 << 16):
            times.append(time.perf_counter())
        errors = process.communicate()[1].decode()
    if process.returncode != 0 or len(times) < 2:
        sys.exit(f"{' '.join(command)} failed:\n{errors}")
    return times[0] - started, tokens / (times[-1] - times[0])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", help="GGUF files; FILE=pp512,tg128@d8192 gives one its own tests"
    )
    parser.add_argument("--pewter", default="target/release/pewter")
    parser.add_argument("--llama-bench", default="llama-bench", help="llama-batched-bench lies beside it")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--gpu-profile", help="a Mac's kernels, beside llama.cpp without int8 or matrices")
    parser.add_argument("--gpu-memory", help="as Pewter's option")
    parser.add_argument("-p", default="512", help="prompt tokens")
    parser.add_argument("-n", default="128", help="generated tokens")
    parser.add_argument("-d", default="0", help="tokens in the context beforehand")
    parser.add_argument("-r", type=int, default=5, help="repetitions in a round")
    parser.add_argument("-t", type=int, help="CPU threads")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--bandwidth", type=float, help="the memory's, in GB/s; by default it is measured")
    parser.add_argument("--json", type=Path, help="where to write the figures, for chart.py")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    threads, on_gpu = ["-t", str(options.t)] if options.t else [], options.device == "gpu"
    limits = ["--gpu-memory", options.gpu_memory] if options.gpu_memory else []
    if options.gpu_profile:
        limits += ["--gpu-profile", options.gpu_profile]
        os.environ.update({f"GGML_VK_DISABLE_{feature}": "1" for feature in NOT_ON_A_MAC})
    peer = Peer(
        options.llama_bench,
        "llama-batched-bench".join(options.llama_bench.rsplit("llama-bench", 1)),
        on_gpu,
        threads,
    )
    lengths = [("pp", n) for n in options.p.split(",")] + [("tg", n) for n in options.n.split(",")]
    usual = [
        Test(work, int(n), int(depth)) for depth in options.d.split(",") for work, n in lengths if int(n)
    ]
    if options.bandwidth:
        bandwidth = 1e9 * options.bandwidth
    else:
        bandwidth = gpu_bandwidth() if on_gpu else cpu_bandwidth(options.t or os.cpu_count() or 1)

    print(f"Memory bandwidth: {bandwidth / 1e9:,.1f} GB/s\n")
    print("| model | test | llama.cpp | Pewter | ratio | share of bandwidth |\n|---|---|--:|--:|--:|--:|")
    figures, clocked = [], []
    for named in options.models:
        file, _, names = named.partition("=")
        tests = [Test.parse(name) for name in names.split(",")] if names else usual
        pewter = [options.pewter, "-m", file, "--device", options.device, *threads, *limits]
        for row, test in zip(compare(peer, pewter, Path(file), tests, options), tests, strict=True):
            share = f"{row['token_bytes'] * row['pewter'] / bandwidth:.0%}" if row["token_bytes"] else ""
            rates = f"{row['peer']:,.1f} | {row['pewter']:,.1f} | {row['pewter'] / row['peer']:.2f}"
            print(f"| {row['model']} | {test} | {rates} | {share} |", flush=True)
            figures.append(row)
            if test == Test("tg", test.tokens):
                waits, paces = zip(
                    *(wall_clock(pewter, test.tokens) for _ in range(options.rounds)), strict=True
                )
                clocked.append(
                    f"| {row['model']} | {min(waits):.2f} | {max(paces):,.1f} | {row['pewter']:,.1f} |"
                )
    print(
        "\n| model | seconds to the first token | `generate` | `bench` |\n|---|--:|--:|--:|",
        *clocked,
        sep="\n",
    )
    if options.json:
        rows = ",\n".join(f"  {json.dumps(row)}" for row in figures)
        options.json.write_text(f'{{"bandwidth": {bandwidth:.4g}, "rows": [\n{rows}\n]}}\n')


if __name__ == "__main__":
    main()
