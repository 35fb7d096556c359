"""Starts `pewter serve` and a browser for the tests, which scripts/test-server runs."""

import os
import re
import shutil
import signal
import subprocess
import threading
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import pytest
from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
PEWTER = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug" / "pewter"
DATA = ROOT / os.environ.get("PEWTER_TEST_DATA", "target/test-data")
TEMPLATES = DATA / "vocab" / "templates"
# tests/fixtures, with its recipes expanded.
FIXTURES = Path(subprocess.check_output([PEWTER.parent / "examples/fixtures"], cwd=ROOT, text=True).strip())
QUANTIZED = DATA / "gguf" / "smollm2-q8_0.gguf"
SMOLLM2 = QUANTIZED if QUANTIZED.exists() else DATA / "smollm2"

# The servers are on this machine, whatever proxy the environment names.
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1,localhost"
expect.set_options(timeout=60_000)


def image_model(name: str) -> Path:
    """A small model with random weights: its folder, or its file if it has only one."""
    folder = FIXTURES / "images" / "models" / name
    return next(folder.glob(f"{name}.safetensors"), folder)


class Server:
    """`pewter serve ARGUMENTS` on the CPU, and on a free port unless they name one."""

    def __init__(self, *arguments: str | Path, user: int | None = None) -> None:
        port = [] if "--port" in arguments else ["--port", "0"]
        count = os.environ.get("PEWTER_TEST_THREADS")
        limit = ["-t", count] if count and "-t" not in arguments else []
        self.process = subprocess.Popen(
            [PEWTER, "serve", "--device", "cpu", *port, *limit, *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            user=user,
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
    with Server("-m", f"smollm2={SMOLLM2}", "--pooling", "mean") as running:
        yield running


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """A page that must raise no error and break no rule of its security policy."""
    problems: list[str] = []

    def note(message: ConsoleMessage) -> None:
        # Chromium logs the failed requests that some tests ask for.
        if message.type == "error" and "/v1/" not in message.location["url"]:
            problems.append(message.text)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("console", note)
        page.on("pageerror", lambda error: problems.append(str(error)))
        yield page
    assert problems == []
