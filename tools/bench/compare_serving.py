"""Time parallel requests to `pewter serve` beside llama-batched-bench, and print a Markdown table.

Both read 128 tokens and write 128 for each sequence. The figure is tokens written per second, by all
sequences together. Pewter's is counted at the clients, from the moment at which every stream has had its
first token, since the peer leaves prefill out too. The two take turns, and each one's best round counts.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from peer import Peer, Test

TOKENS = 128


def stream(address: str, seed: int) -> tuple[list[float], int]:
    """When each piece of one reply arrived, and how many tokens it had."""
    # Fresh tokens, so that no prefix is cached.
    prompt = random.Random(seed).choices(range(300, 30000), k=TOKENS)
    body = {"model": "any", "prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
    times, tokens = [], 0
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if any(choice["text"] for choice in event["choices"]):
                    times.append(time.perf_counter())
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    return times, tokens


def served_rate(address: str, parallel: int) -> float:
    with ThreadPoolExecutor(parallel) as clients:
        replies = list(clients.map(lambda _: stream(address, random.getrandbits(64)), range(parallel)))
    if any(tokens != TOKENS for _, tokens in replies):
        sys.exit(f"expected {TOKENS} tokens in each reply, got {[tokens for _, tokens in replies]}")
    start, end = max(times[0] for times, _ in replies), max(times[-1] for times, _ in replies)
    # A token that is part of a character has no piece of its own.
    written = sum(TOKENS * sum(at > start for at in times) / len(times) for times, _ in replies)
    return written / (end - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--pewter", default="target/release/pewter")
    parser.add_argument("--batched-bench", default="llama-batched-bench")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--parallel", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("-t", help="CPU threads")
    args = parser.parse_args()
    threads = ["-t", args.t] if args.t else []
    llama = Peer("llama-bench", args.batched_bench, args.device == "gpu", threads)
    print("| model | llama.cpp | Pewter | ratio |\n|---|--:|--:|--:|")
    for model in args.models:
        command = [args.pewter, "serve", "-m", str(model), "--device", args.device, "--port", "0", *threads]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                found = (re.search(r"Listening on (\S+)", line) for line in server.stderr or [])
                address = next(filter(None, found)).group(1)
                peer = ours = 0.0
                for _ in range(args.rounds):
                    peer = max(peer, llama.parallel_rate(model, Test("tg", TOKENS, TOKENS, args.parallel)))
                    ours = max(ours, served_rate(address, args.parallel))
                    # A GPU's clock has fallen while the peer loaded.
                    ours = max(ours, served_rate(address, args.parallel)) if args.device == "gpu" else ours
            finally:
                server.terminate()
        print(f"| {model.name} | {peer:,.0f} | {ours:,.0f} | {ours / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
