"""Runs llama.cpp's benchmarks for tests that are named as `pewter bench --tests` names them."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Test:
    work: str
    tokens: int
    depth: int = 0
    parallel: int = 1

    @classmethod
    def parse(cls, name: str) -> "Test":
        found = re.fullmatch(r"(pp|tg)(\d+)(?:@d(\d+))?(?:x(\d+))?", name)
        if not found:
            sys.exit(f"{name!r} is not a test; write pp512, tg128, tg128@d8192 or tg128@d128x32")
        return cls(found[1], int(found[2]), int(found[3] or 0), int(found[4] or 1))

    def __str__(self) -> str:
        depth = f"@d{self.depth}" if self.depth else ""
        return f"{self.work}{self.tokens}{depth}" + (f"x{self.parallel}" if self.parallel > 1 else "")


def output_of(command: list[str], timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, timeout=timeout
        )
    except FileNotFoundError:
        sys.exit(f"{command[0]} was not found; --help shows how to name it")
    except subprocess.TimeoutExpired as error:
        sys.exit(
            f"{' '.join(command)} ran past {timeout} s:\n{(error.stderr or b'').decode(errors='replace')}"
        )
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return result


@dataclass(frozen=True)
class Peer:
    bench: str
    batched_bench: str
    on_gpu: bool
    threads: list[str]

    def rates(self, model: Path, tests: list[Test], repetitions: int) -> dict[Test, float]:
        rates = {test: self.parallel_rate(model, test) for test in tests if test.parallel > 1}
        alone = [test for test in tests if test.parallel == 1]
        for depth in sorted({test.depth for test in alone}):
            command = [
                self.bench,
                *self.loading(model),
                "-o",
                "json",
                "-d",
                str(depth),
                "-r",
                str(repetitions),
            ]
            for flag, work in (("-p", "pp"), ("-n", "tg")):
                lengths = [str(test.tokens) for test in alone if (test.work, test.depth) == (work, depth)]
                command += [flag, ",".join(lengths) or "0"]
            for row in json.loads(output_of(command).stdout):
                rates[Test("pp" if row["n_prompt"] else "tg", row["n_prompt"] or row["n_gen"], depth)] = row[
                    "avg_ts"
                ]
        return rates

    def parallel_rate(self, model: Path, test: Test) -> float:
        if test.work != "tg" or not test.depth:
            sys.exit(
                f"llama-batched-bench cannot run {test}; it generates after a prompt, as in tg128@d128x8"
            )
        context = (test.depth + test.tokens) * test.parallel
        sizes = ["-npp", str(test.depth), "-ntg", str(test.tokens), "-c", str(context)]
        # The first of the two includes compiling shaders.
        sizes += ["-npl", ",".join([str(test.parallel)] * (2 if self.on_gpu else 1))]
        result = output_of([self.batched_bench, *self.loading(model), *sizes, "--output-format", "jsonl"])
        return max(map(float, re.findall(r'"speed_tg": ([\d.]+)', result.stdout + result.stderr)))

    def loading(self, model: Path) -> list[str]:
        return ["-m", str(model), "-ngl", "99" if self.on_gpu else "0", "-fa", "1", *self.threads]
