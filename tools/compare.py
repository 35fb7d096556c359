"""Time Pewter beside llama.cpp on the same files, and print a Markdown table of tokens per second.

The two take turns, and each one's best mean counts: llama.cpp's first round can include seconds of
shader compilation, and a shared machine only ever slows a round down.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def run_json(command: list[str]) -> Any:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return json.loads(result.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--pewter", default="target/release/pewter")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("-p", default="512", help="prompt tokens")
    parser.add_argument("-n", default="128", help="generated tokens")
    parser.add_argument("-d", default="0", help="tokens in the context beforehand")
    parser.add_argument("-r", default="5", help="repetitions in a round")
    parser.add_argument("-t", help="CPU threads")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    shared = ["-p", options.p, "-n", options.n, "-d", options.d, "-r", options.r]
    shared += ["-t", options.t] if options.t else []
    layers = "99" if options.device == "gpu" else "0"

    print("| model | test | llama.cpp | Pewter | ratio |\n|---|---|--:|--:|--:|")
    for model in options.models:
        theirs: dict[str, float] = {}
        ours: dict[str, float] = {}
        for _ in range(options.rounds):
            peer = [options.llama_bench, "-m", str(model), "-ngl", layers, "-fa", "1", "-o", "json", *shared]
            for row in run_json(peer):
                test = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
                theirs[test] = max(theirs.get(test, 0), row["avg_ts"])
            pewter = [
                options.pewter,
                "bench",
                "-m",
                str(model),
                "--device",
                options.device,
                "--json",
                *shared,
            ]
            for row in run_json(pewter):
                test = row["test"].split()[0]
                ours[test] = max(ours.get(test, 0), row["tokens_per_second"])
        for test, rate in theirs.items():
            print(
                f"| {model.stem} | {test} | {rate:,.1f} | {ours[test]:,.1f} | {ours[test] / rate:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
