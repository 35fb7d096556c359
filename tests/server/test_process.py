"""`pewter serve` as a process: its options, its signals, and what it does with nothing to do."""

import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anthropic
import openai
import pytest
from common import FRANCE, MODEL, anthropic_client, openai_client, wait_until
from conftest import FIXTURES, PEWTER, Server

LLAMA = FIXTURES / "llama"


def test_aliases_and_the_key(serve: Callable[..., Server]) -> None:
    embedder = FIXTURES / "gguf" / "embedding.gguf"
    server = serve("-m", LLAMA, "-m", f"q={FIXTURES / 'qwen2'}", "-m", embedder, "--api-key", "k", "-c", "99")
    assert server.url.startswith("http://127.0.0.1:")
    client = openai_client(server, "k")
    models: Any = list(client.models.list())
    described = [(model.id, model.context_length, model.capabilities["chat"]) for model in models]
    assert described == [("llama", 99, True), ("q", 99, True), ("embedding", 99, False)]
    assert (
        anthropic_client(server, "k").messages.create(model="q", messages=FRANCE, max_tokens=1).model == "q"
    )
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="qwen2", messages=FRANCE)
    with pytest.raises(openai.BadRequestError, match="embed"):
        client.chat.completions.create(model="embedding", messages=FRANCE)
    with pytest.raises(openai.AuthenticationError):
        openai_client(server).models.list()
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client(server).messages.count_tokens(model="q", messages=FRANCE)


def test_idle_unload_frees_the_weights(serve: Callable[..., Server]) -> None:
    server = serve("-m", FIXTURES / "gguf" / "llama.gguf", "--idle-unload", "0.2s")
    for _ in range(2):
        assert openai_client(server).completions.create(model="m", prompt=[5], max_tokens=1).usage
        wait_until(lambda: server.metric("pewter_model_loaded") == 0)
        if sys.platform == "linux":
            wait_until(lambda: "llama.gguf" not in Path(f"/proc/{server.process.pid}/maps").read_text())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--idle-unload", "soon"], "such as 90s"),
        (["-m", f"={LLAMA}"], "ALIAS=M"),
        (["-m", str(LLAMA)], "two models are called llama"),
        ([], "the API key is empty"),
    ],
)
def test_wrong_usage(arguments: list[str], expected: str) -> None:
    command: list[str | Path] = [PEWTER, "serve", "--device", "cpu", "--port", "0", "-m", LLAMA, *arguments]
    environment = {"PEWTER_API_KEY": "k" if arguments else ""}
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    assert ran.returncode == 2 and expected in ran.stderr


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_lets_a_reply_finish_and_a_second_cuts_one(
    serve: Callable[..., Server], stop: int, status: int
) -> None:
    server = serve("-m", LLAMA, "-c", "200000")
    options: Any = {"model": "m", "messages": FRANCE, "stream": True, "extra_body": {"ignore_eos": True}}
    create = openai_client(server).chat.completions.create
    endless, finite = create(**options), create(**options, max_tokens=500)

    def refuses_connections() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    server.process.send_signal(stop)
    wait_until(refuses_connections)
    assert list(finite)[-1].choices[0].finish_reason == "length"
    assert server.process.poll() is None
    server.process.send_signal(stop)
    with pytest.raises(openai.APIError, match="the server is stopping"):
        list(endless)
    assert server.process.wait(timeout=10) == status


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_idle_server_does_not_run(server: Server) -> None:
    def activity() -> tuple[int, int]:
        """Clock ticks of processor time, and how often the threads have woken."""
        process = Path(f"/proc/{server.process.pid}")
        user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
        lines = [line for status in process.glob("task/*/status") for line in status.read_text().splitlines()]
        return int(user) + int(system), sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)

    client = openai_client(server)
    client.chat.completions.create(model=MODEL, messages=FRANCE, max_tokens=2)
    time.sleep(0.5)
    ticks, wakes = activity()
    time.sleep(2)
    # Spare threads of earlier tests may end meanwhile.
    assert activity()[0] - ticks <= 1 and activity()[1] - wakes <= 2
