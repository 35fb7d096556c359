"""Measures the tables of docs/limits.md, on Linux.

Each request goes to a new `pewter serve` on loopback, on the CPU, that may allocate 1 GB. `refusals` sends
what lies past each limit, and fails unless the answer is a 4xx within a second of processor time. `growth`
sends a usual input and one ten times as large. `answers` asks for long answers that are not streamed.

    cargo build --release && cargo build -p pewter-testing --example fixtures
    python3 tools/bench/limits.py refusals growth answers
"""

import argparse
import base64
import contextlib
import http.client
import io
import json
import os
import re
import resource
import subprocess
import sys
import time
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
DATA = Path(os.environ.get("PEWTER_TEST_DATA", ROOT / "target/test-data"))
MEMORY_CAP = 1_000_000_000
MIB = 1 << 20
PROSE = (ROOT / "tests/cli/ferry.txt").read_text()
CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"


@dataclass
class Request:
    path: str
    body: bytes
    model: str = "text"
    content_type: str = "application/json"
    padding: int = 0
    clients: int = 1


@dataclass
class Cost:
    status: int
    answer: str
    seconds: float
    megabytes: float


def model_path(name: str) -> Path:
    if real := {"text": "gguf/smollm2-q8_0.gguf", "speech": "whisper"}.get(name):
        return DATA / real
    expanded = subprocess.check_output([ROOT / "target/debug/examples/fixtures"], cwd=ROOT, text=True).strip()
    return Path(expanded, "images/models/flux2-klein" if name == "image" else name)


@contextlib.contextmanager
def server(pewter: str, model: str) -> Iterator[tuple[Path, int]]:
    """Its folder in /proc, and its port."""
    pooling = ["--pooling", "mean"] if model == "text" else []
    process = subprocess.Popen(
        [
            pewter,
            "serve",
            "--device",
            "cpu",
            "-t",
            "1",
            "--port",
            "0",
            "-m",
            str(model_path(model)),
            *pooling,
        ],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP)),
    )
    try:
        assert process.stdout
        ports = (found[1] for line in process.stdout if (found := re.search(r"http://[\d.]+:(\d+)", line)))
        yield Path(f"/proc/{process.pid}"), int(next(ports, None) or sys.exit(f"cannot serve {model}"))
    finally:
        process.kill()
        process.wait()


def usage(process: Path) -> tuple[float, float]:
    """Processor seconds, and peak resident megabytes."""
    ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    peak = re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak[1]) * 1024 / 1e6 if peak else 0


def send(port: int, request: Request) -> tuple[int, str]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    headers = {"Content-Type": request.content_type, "X-Padding": "a" * request.padding}
    try:
        # A server may answer before it has read everything.
        with contextlib.suppress(ConnectionError):
            connection.request("POST", request.path, request.body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        return 0, repr(error)


def measure(pewter: str, request: Request) -> Cost:
    with server(pewter, request.model) as (process, port), ThreadPoolExecutor(request.clients) as pool:
        idle, _ = usage(process)
        status, answer = min(pool.map(lambda _: send(port, request), range(request.clients)))
        seconds, megabytes = usage(process)
        return Cost(status, answer, (seconds - idle) / request.clients, megabytes)


def post(path: str, model: str = "text", **fields: Any) -> Request:
    return Request(path, json.dumps(fields, separators=(",", ":")).encode(), model)


def chat(content: Any = "Hi", model: str = "text", **fields: Any) -> Request:
    return post(CHAT, model, **{"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields)


def form(path: str, model: str, fields: list[tuple[str, bytes]]) -> Request:
    head = b'--between\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    body = b"".join(head % name.encode() + value + b"\r\n" for name, value in fields) + b"--between--\r\n"
    return Request(path, body, model, "multipart/form-data; boundary=between")


def prose(length: int) -> str:
    return (PROSE * (length // len(PROSE) + 1))[:length]


def saved(image: Image.Image, kind: str) -> bytes:
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def blank(width: int, height: int) -> bytes:
    return saved(Image.new("1", (width, height)), "PNG")


def picture(file: bytes) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": "data:;base64," + base64.b64encode(file).decode()}}


def silence(seconds: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 1, 1000, 0, "NONE", ""))
        sound.writeframes(b"\x80" * 1000 * seconds)
    return file.getvalue()


def recording(file: bytes) -> dict[str, Any]:
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode()}}


def transcription(file: bytes, *fields: tuple[str, bytes]) -> Request:
    return form("/v1/audio/transcriptions", "speech", [("file", file), *fields])


def edit(*files: bytes) -> Request:
    return form("/v1/images/edits", "image", [("prompt", b"Night"), *(("image[]", file) for file in files)])


def drawing(**fields: Any) -> Request:
    return post("/v1/images/generations", "image", **{"prompt": "Night"} | fields)


def schema(body: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "schema": body}


def shaped(**body: Any) -> Request:
    return chat(response_format=schema(body))


def doubling(keyword: str, levels: int) -> Request:
    """A schema with 2 ** levels paths, that ends in something which cannot be enforced."""
    links = {f"n{n}": {keyword: [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(levels)}
    return shaped(**{"$ref": "#/$defs/n0", "$defs": links | {f"n{levels}": {"not": {}}}})


def calling(arguments: list[str]) -> Request:
    calls = [{"function": {"name": "f", "arguments": text}} for text in arguments]
    return chat(messages=[{"role": "assistant", "tool_calls": calls}])


def tools(count: int, **function: Any) -> list[Any]:
    return [{"function": {"name": f"f{n}"} | function} for n in range(count)]


def at_once(request: Request, clients: int) -> Request:
    request.clients = clients
    return request


def zeros(count: int) -> str:
    return '{"a":[' + "0," * count + "0]}"


REFUSALS: dict[str, Callable[[], Request]] = {
    "head of 1 MiB": lambda: Request(CHAT, b"{}", padding=MIB),
    "body of 65 MiB": lambda: chat("a" * 65 * MIB),
    "body of 63 MiB, all text": lambda: chat("a" * 63 * MIB),
    "body of 63 MiB, from 24 clients": lambda: at_once(chat("a" * 63 * MIB), 24),
    "prompt of 1.9 million ids, from 24 clients": lambda: at_once(
        post(COMPLETIONS, prompt=[5] * 1_900_000), 24
    ),
    "body nested 8 million deep": lambda: Request(CHAT, b"[" * 8_000_000),
    "body of 8 million numbers": lambda: post(COMPLETIONS, prompt=[5] * 8_000_000),
    "body of 2 million objects": lambda: chat(chat_template_kwargs={"a": [{"a": 0}] * 2_000_000}),
    "body of 8 million numbers in calls": lambda: calling([zeros(100_000)] * 80),
    "form of 100,000 fields": lambda: transcription(b"", *[("a", b"a")] * 100_000),
    "form field of 60 MiB": lambda: transcription(b"", ("prompt", b"a" * 60 * MIB)),
    "wrong field of 15 MiB": lambda: chat(temperature="a" * 15 * MIB),
    "prompt of 1.9 million ids": lambda: post(COMPLETIONS, prompt=[5] * 1_900_000),
    "prompt of 1 MB": lambda: chat(prose(1_000_000)),
    "prompt of 1 MB, one word": lambda: chat(" " * 1_000_000),
    "prompt of 15 MiB": lambda: chat(prose(15 * MIB)),
    "prompt of 15 MiB, one word": lambda: chat(" " * 15 * MIB),
    "prompt of 15 MiB, control tokens": lambda: chat("<|im_end|>" * (15 * MIB // 10)),
    "prompt of 15 MiB, counted": lambda: Request("/v1/messages/count_tokens", chat(" " * 15 * MIB).body),
    "prompt of 15 MiB, echoed 128 times": lambda: post(COMPLETIONS, prompt=prose(15 * MIB), echo=True, n=128),
    "prompt too long after 127 others": lambda: post(
        COMPLETIONS, prompt=[prose(30_000)] * 127 + [prose(99_000)], response_format={"type": "json_object"}
    ),
    "conversation of 80,000 messages": lambda: chat(messages=[{"role": "user", "content": ""}] * 80_000),
    "conversation of 30,000 calls": lambda: calling(["{}"] * 30_000),
    "conversation of 30,000 results": lambda: chat(messages=[{"role": "tool", "content": "a"}] * 30_000),
    "conversation of 1.9 million values": lambda: chat(chat_template_kwargs={"a": [0] * 1_900_000}),
    "conversation of 60 MiB": lambda: chat(tools=tools(1, parameters={"data": "a" * 60 * MIB})),
    "conversation of 15 MiB": lambda: chat(tools=tools(1, parameters={"data": "a" * 15 * MIB})),
    "tools, 20,000": lambda: chat(tools=tools(20_000), tool_choice="required"),
    "tools, 50,000 that change 30,000 times": lambda: post(
        "/v1/responses",
        tools=[{"name": str(n)} for n in range(50_000)],
        input=[{"type": "configuration_update", "tools": {"replace": []}}] * 30_000,
    ),
    "replies, 129": lambda: chat(n=129),
    "alternatives, 21": lambda: chat(logprobs=True, top_logprobs=21),
    "biases, 200,000": lambda: chat(logit_bias={n: 1 for n in range(200_000)}),
    "stop strings, 1 million": lambda: chat(stop=["a"] * 1_000_000),
    "stop string of 15 MiB": lambda: chat(stop="a" * 15 * MIB),
    "schema of 1 million values": lambda: shaped(enum=list(range(1_000_000))),
    "schema of 2,001 properties": lambda: shaped(properties={n: True for n in range(2001)}),
    "schema of 15 MiB": lambda: shaped(const=prose(15 * MIB)),
    "schema of 15 MiB, for 128 prompts": lambda: post(
        COMPLETIONS, prompt=["a"] * 128, response_format=schema({"const": "a" * 15 * MIB})
    ),
    "schema with a pattern of 600 kB": lambda: shaped(type="string", pattern="\\w" * 300_000),
    "schema of 21,000 Unicode classes": lambda: shaped(type="string", pattern="(?i)" + "\\pL" * 21_000),
    "schema of 4,000 formats": lambda: shaped(prefixItems=[{"format": "uri"}] * 4000),
    "schema of 4,000 ranges": lambda: shaped(prefixItems=[{"maximum": 3**36 + n} for n in range(4000)]),
    "schema of 4,000 long lists": lambda: shaped(
        prefixItems=[{"minItems": n, "maxItems": 99_999 + n} for n in range(4000)]
    ),
    "schema with a pattern that explodes": lambda: shaped(type="string", pattern="((a{999}){999}){999}\\b"),
    "schema that doubles 60 times by anyOf": lambda: doubling("anyOf", 60),
    "schema that doubles 60 times by allOf": lambda: doubling("allOf", 60),
    "embedding of 2,049 inputs": lambda: post(EMBEDDINGS, input=["a"] * 2049),
    "embedding of 15 MiB": lambda: post(EMBEDDINGS, input=" " * 15 * MIB),
    "embedding too long after 64 others": lambda: post(EMBEDDINGS, input=[prose(200)] * 64 + [prose(99_000)]),
    "embedding of too many dimensions": lambda: post(EMBEDDINGS, input=prose(4000), dimensions=9999),
    "attachments, 1,001": lambda: chat([picture(blank(8, 8))] * 1001, "gemma4"),
    "pictures past the context": lambda: chat([picture(blank(10_000, 10_000))] * 1000, "gemma4"),
    "recordings past the context": lambda: chat([recording(silence(29))] * 1000, "gemma4"),
    "picture of 121 million pixels": lambda: chat([picture(blank(11_000, 11_000))], "gemma4"),
    "recording of 10 hours, for Gemma": lambda: chat([recording(silence(36_000))], "gemma4"),
    "image of 8192x8192": lambda: drawing(size="8192x8192"),
    "image of 1,001 steps": lambda: drawing(steps=1001),
    "image prompt of 32,000 characters": lambda: drawing(prompt=prose(32_000)),
    "edit of 12 pictures": lambda: edit(*[blank(64, 64)] * 12),
    "edit of 200 million pixels": lambda: edit(*[blank(10_000, 10_000)] * 2),
}


def photo(times: int) -> Request:
    size = (round(1920 * times**0.5), round(1080 * times**0.5))
    noise = Image.merge("RGB", [Image.effect_noise((size[0] // 4, size[1] // 4), 40) for _ in "RGB"])
    return chat([picture(saved(noise.resize(size), "JPEG"))], "idefics3")


GROWTH: dict[str, Callable[[int], Request]] = {
    "prompt": lambda times: chat(prose(2000 * times)),
    "recording": lambda times: transcription((FIXTURES / "sound/long.mp3").read_bytes() * times),
    "picture": photo,
    "batch": lambda times: post(EMBEDDINGS, input=[f"{n}. {prose(80)}" for n in range(32 * times)]),
}


def refusals(pewter: str, only: str) -> bool:
    print("| request | status | processor s | peak MB | answer |\n|---|--:|--:|--:|---|")
    holds = True
    for name in filter(re.compile(only).search, REFUSALS):
        cost = measure(pewter, REFUSALS[name]())
        is_sound = 400 <= cost.status < 500 and cost.seconds < 1 and len(cost.answer) < 10_000
        said = cost.answer.partition('"message":"')[2] or cost.answer
        row = f"| {name} | {cost.status} | {cost.seconds:.2f} | {cost.megabytes:.0f} | {said[:90]} |"
        print(row + ("" if is_sound else " FAILED"), flush=True)
        holds &= is_sound
    return holds


def growth(pewter: str, only: str) -> bool:
    print("| input | times | processor s | peak MB | usage |\n|---|--:|--:|--:|---|")
    holds = True
    for name in filter(re.compile(only).search, GROWTH):
        for times in (1, 10):
            cost = measure(pewter, GROWTH[name](times))
            said = json.loads(cost.answer)["usage"] if cost.status == 200 else f"FAILED: {cost.answer}"
            print(f"| {name} | {times} | {cost.seconds:.2f} | {cost.megabytes:.0f} | {said} |", flush=True)
            holds &= cost.status == 200
    return holds


def answers(pewter: str, only: str) -> bool:
    print("| replies | answers MB | peak MB | longest wait for /health, s |\n|---|--:|--:|--:|")
    long = {"max_tokens": 1500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "seed": 1}
    requests = {
        "32 to one request": chat("Hi", "llama", n=32, **long),
        "one to each of 32 requests": at_once(chat("Hi", "llama", **long), 32),
    }
    holds = True
    for name in filter(re.compile(only).search, requests):
        request, longest = requests[name], 0.0
        with server(pewter, request.model) as (process, port), ThreadPoolExecutor(request.clients) as pool:
            sent = [pool.submit(send, port, request) for _ in range(request.clients)]
            while not all(it.done() for it in sent):
                started, health = time.monotonic(), http.client.HTTPConnection("127.0.0.1", port)
                health.request("GET", "/health")
                health.getresponse().read()
                longest = max(longest, time.monotonic() - started)
                time.sleep(0.1)
            size = sum(len(it.result()[1]) for it in sent) / 1e6
            print(f"| {name} | {size:.0f} | {usage(process)[1]:.0f} | {longest:.2f} |", flush=True)
            holds &= all(it.result()[0] == 200 for it in sent)
    return holds


def main() -> None:
    tables = {"refusals": refusals, "growth": growth, "answers": answers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--pewter", default=str(ROOT / "target/release/pewter"))
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to measure")
    options = parser.parse_args()
    sys.exit(not all([tables[name](options.pewter, options.only) for name in options.tables]))


if __name__ == "__main__":
    main()
