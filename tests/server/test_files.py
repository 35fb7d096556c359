"""A model whose files change while it is in use, and a machine that has no thread to give."""

import json
import os
import resource
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path

import pytest
import scripted
from common import wait_until
from conftest import FIXTURES, PEWTER, Server
from wire import CHAT, asking, post

COMPLETIONS = "/v1/completions"
WEIGHTS = "model.safetensors"
LLAMA = FIXTURES / "llama"


def says(server: Server) -> str:
    return post(server, COMPLETIONS, {"prompt": "Hi"})["choices"][0]["text"]


def refusal(request: Callable[[], object]) -> str:
    with pytest.raises(urllib.error.HTTPError) as caught:
        request()
    assert caught.value.status == 503
    return json.load(caught.value)["error"]["message"]


def shrink(path: Path) -> None:
    """What `cp` does first."""
    os.truncate(path, 0)


def scramble(path: Path) -> None:
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size // 2)
        file.write(bytes(size // 4))


def test_new_files_are_loaded_before_the_next_request(tmp_path: Path, serve: Callable[..., Server]) -> None:
    served = scripted.build(tmp_path / "served", ["tin"])
    server = serve("-m", served)
    assert says(server) == "tin"
    shutil.copytree(scripted.build(tmp_path / "lead", ["lead", " is soft"]), served, dirs_exist_ok=True)
    assert says(server) == "lead is soft"

    shrink(served / WEIGHTS)
    assert WEIGHTS in refusal(lambda: says(server))
    for file in scripted.build(tmp_path / "zinc", ["zinc"]).iterdir():
        file.rename(served / file.name)
    assert says(server) == "zinc"

    tokenizer = served / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"zinc"', '"iron"'))
    assert says(server) == "iron"
    shutil.rmtree(served)
    assert says(server) == "iron" and server.metric("pewter_model_loads_total") == 4


@pytest.mark.parametrize("spoil", [shrink, scramble])
def test_a_reply_under_way_ends_with_the_files_name(
    tmp_path: Path, serve: Callable[..., Server], spoil: Callable[[Path], None]
) -> None:
    weights = shutil.copytree(LLAMA, tmp_path / "llama") / WEIGHTS
    server = serve("-m", weights.parent, "-c", "200000")
    short = asking(CHAT, "Hi", temperature=0, max_tokens=8)
    before = post(server, CHAT, short)["choices"]
    endless = json.dumps(asking(CHAT, "Hi", ignore_eos=True, stream=True)).encode()
    with urllib.request.urlopen(server.url + CHAT, endless) as stream:
        spoil(weights)
        last = json.loads(stream.read().decode().rpartition("data: ")[2])
    assert f"{weights} was written over" in last["error"]["message"]
    shutil.copyfile(LLAMA / WEIGHTS, weights)
    assert post(server, CHAT, short)["choices"] == before


@pytest.mark.parametrize("spoil", [shrink, scramble])
def test_a_command_ends_with_the_files_name(tmp_path: Path, spoil: Callable[[Path], None]) -> None:
    weights = shutil.copytree(LLAMA, tmp_path / "llama") / WEIGHTS
    command: list[str | Path] = [
        PEWTER,
        "embed",
        "--device",
        "cpu",
        "--pooling",
        "mean",
        "-m",
        weights.parent,
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, bufsize=1) as process:
        assert process.stdin and process.stdout
        process.stdin.write("tin\n")
        assert process.stdout.readline().startswith("[")
        spoil(weights)
        output, errors = process.communicate("lead\n", timeout=60)
    assert (process.returncode, output) == (1, "") and f"{weights} was written over" in errors


def test_a_name_is_looked_up_at_each_load(
    tmp_path: Path, serve: Callable[..., Server], monkeypatch: pytest.MonkeyPatch
) -> None:
    repository = tmp_path / "models--org--tiny"

    def pull(commit: str, word: str) -> None:
        snapshot = scripted.build(repository / "snapshots" / commit, [word])
        (snapshot / "generation_config.json").write_text("{}")
        (snapshot / "chat_template.jinja").write_text("{{ messages[0].content }}")
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pull("a" * 40, "tin")
    server = serve("-m", "org/tiny", "--idle-unload", "0.05s")
    assert says(server) == "tin"
    wait_until(lambda: server.metric("pewter_model_loaded") == 0)
    shutil.rmtree(repository)
    assert "org/tiny" in refusal(lambda: says(server))
    pull("b" * 40, "lead")
    assert says(server) == "lead"


@pytest.mark.skipif(sys.platform != "linux", reason="it changes another process's limits")
def test_no_thread_to_start_is_a_503() -> None:
    # The limit does not bind root.
    user = 65534 if os.geteuid() == 0 else None
    with Server("-m", LLAMA, user=user) as server:

        def limit_threads(most: int) -> None:
            command = ["prlimit", f"--pid={server.process.pid}", f"--nproc={most}:"]
            subprocess.run(command, user=user, check=True)

        limit_threads(1)
        request = asking(CHAT, "Hi", max_tokens=1)
        assert "thread" in refusal(lambda: post(server, CHAT, request))
        # What needs no thread of its own waits for the one that there is.
        raw = {"prompt": "Hi", "max_tokens": 1, "n": 3, "ignore_eos": True}
        assert post(server, COMPLETIONS, raw)["usage"]["completion_tokens"] == 3
        limit_threads(resource.getrlimit(resource.RLIMIT_NPROC)[0])
        assert post(server, CHAT, request)["choices"]
