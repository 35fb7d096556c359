"""Starts `pewter serve` for the tests, which scripts/test-server runs."""

import os
import re
import signal
import subprocess
import threading
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import pytest

ROOT = Path(__file__).resolve().parents[2]
PEWTER = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug" / "pewter"
DATA = ROOT / os.environ.get("PEWTER_TEST_DATA", "target/test-data")
FIXTURES = ROOT / "tests" / "fixtures"
QUANTIZED = DATA / "gguf" / "smollm2-q8_0.gguf"
SMOLLM2 = QUANTIZED if QUANTIZED.exists() else DATA / "smollm2"

# The servers are on this machine, whatever proxy the environment names.
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1,localhost"


class Server:
    """`pewter serve ARGUMENTS` on the CPU, and on a free port unless they name one."""

    def __init__(self, *arguments: str | Path) -> None:
        port = [] if "--port" in arguments else ["--port", "0"]
        count = os.environ.get("PEWTER_TEST_THREADS")
        limit = ["-t", count] if count and "-t" not in arguments else []
        self.process = subprocess.Popen(
            [PEWTER, "serve", "--device", "cpu", *port, *limit, *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env={name: value for name, value in os.environ.items() if name != "PEWTER_API_KEY"},
        )
        assert self.process.stderr
        self.log: list[str] = []
        for line in self.process.stderr:
            self.log.append(line)
            if listening := re.match(r"Listening on (http://\S+:(\d+))", line):
                self.url, self.port = listening[1], int(listening[2])
                break
        else:
            raise RuntimeError(f"the server exited with {self.process.wait()}: {''.join(self.log)}")
        # A full pipe would block the server.
        threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True).start()

    def metric(self, name: str) -> float:
        """The sum of a metric's series."""
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", response.read().decode(), re.MULTILINE)
        assert values, f"there is no metric {name}"
        return sum(map(float, values))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(timeout=40)
        finally:
            self.process.kill()


@pytest.fixture
def serve() -> Iterator[Callable[..., Server]]:
    """Starts servers that last for one test: `serve("-m", FIXTURES / "llama")`."""
    with ExitStack() as servers:
        yield lambda *arguments: servers.enter_context(Server(*arguments))


@pytest.fixture(scope="session")
def server() -> Iterator[Server]:
    """The real SmolLM2, as `smollm2`, shared by every test."""
    with Server("-m", f"smollm2={SMOLLM2}") as running:
        yield running
