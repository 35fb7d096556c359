#!/usr/bin/env python3
"""Have Ollama convert the small checkpoints, and record the prompts that it makes from Go templates.

    oracle_ollama.py FIXTURES

FIXTURES/ollama/manifests, blobs  what `ollama create` makes of FIXTURES/qwen3_5 and FIXTURES/gemma4
FIXTURES/ollama/prompts.json      templates, conversations, and the prompt for each pair

It starts its own server, from the `ollama` on the PATH. The fixtures are from conda-forge's version 0.24.0.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recipes import editing

Json = dict[str, Any]

# The library's Qwen3.5 has these.
QWEN_SETTINGS = "RENDERER qwen3.5\nPARSER qwen3.5\nPARAMETER presence_penalty 1.5\nPARAMETER top_k 20\n"
TUNED_SETTINGS = '''SYSTEM """You are a ferry's
purser."""
MESSAGE user Is it late?
MESSAGE assistant Never.
PARAMETER temperature 0.25
PARAMETER repeat_penalty 1.5
PARAMETER seed 7
PARAMETER num_predict 5
PARAMETER num_ctx 512
PARAMETER num_thread 2
PARAMETER stop <|im_start|>
PARAMETER stop "User:"
'''

TEMPLATES = {
    "exchanges": "{{ if .System }}[S]{{ .System }}\n{{ end }}[U] {{ .Prompt }}\n[A] {{ .Response }}[end]\n",
    "no response": "{{- with .System }}{{ . }} {{ else }}(none) {{ end -}}\r\n Q: {{ .Prompt }}\r\nA:",
    "guarded response": "Q: {{ .Prompt }} A:{{ if .Response }} {{ .Response }};{{ end }} next ",
    "messages": (
        '{{- /* a comment, with }} in it */ -}}\n{{ .System }}|{% raw %}\\"{#'
        '{{- range $i, $m := .Messages }}{{ if eq .Role "system" }}{{ continue }}{{ end }}\n'
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}<{{ $i }} {{ $m.Role }} {{ $last }}>"
        '{{ if eq .Role "user" "tool" }}{{ .Content | json }}{{ else if not .Content }}{{ `"` }}'
        '{{ else }}{{ .Content }}{{ "\\n" }}{{ end }}{{ end }}{{ (index .Messages 0).Role }}'
    ),
    "variables": (
        '{{ $n := -1 }}{{ $x := "outer" }}{{ range $i, $_ := .Messages }}{{ $x := .Role }}'
        '{{ if and (eq $x "user") (ge $i 0) }}{{ $n = $i }}{{ end }}'
        "{{ if gt $i 2 }}{{ break }}{{ end }}{{ end }}"
        '{{ $n }} {{ $x }} {{ or .System "silent" }} {{ len (slice .Messages 0 1) }} '
        "{{ lt $n 1 }} {{ ne $n 0 }}"
        "{{ range .Tools }}{{ else }} no tools{{ end }}"
        "{{ with $s := .System }} {{ $s }}{{ else with 3 }} {{ . }}{{ end }}"
    ),
    "tools": (
        "{{ range .Tools }}{{ json . }}\n{{ .Function.Name }}: {{ .Function.Description }}"
        "{{ range $name, $p := .Function.Parameters.Properties }} "
        "{{ $name }}={{ $p.Type }}{{ end }}\n{{ end }}"
        "{{ range .Messages }}{{ .Role }}: "
        "{{ if and $.IsThinkSet .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"
        "{{ .Content }}{{ range .ToolCalls }}[{{ .Function.Name }} {{ .Function.Arguments }}]"
        "{{ end }}\n{{ end }}"
        "{{ if .Think }}think{{ else if .IsThinkSet }}answer{{ end }}"
    ),
}


def said(*pairs: str) -> list[Json]:
    return [dict(zip(("role", "content"), pair.split(": "), strict=True)) for pair in pairs]


PROPERTIES = {"day": {"type": "integer"}, "port": {"type": "string", "description": "Where"}}
PARAMETERS = {"type": "object", "required": ["port"], "properties": PROPERTIES}
TOOL = {
    "type": "function",
    "function": {"name": "tide", "description": "High water", "parameters": PARAMETERS},
}
CALL = {"function": {"name": "tide", "arguments": {"day": 3, "port": "Oban"}}}
CHATS: dict[str, Json] = {
    "one": {"messages": said("user: Hi")},
    "turns": {"messages": said("system: Be brief", "user: Hi", "assistant: Yes", 'user: Say "é"')},
    "repeats": {"messages": said("system: A", "system: B", "user: C", "user: D", "system: E", "user: F")},
    "tools": {
        "messages": [
            *said("user: When?"),
            {"role": "assistant", "content": "", "thinking": "Look", "tool_calls": [CALL]},
            *said("tool: Noon"),
        ],
        "tools": [TOOL],
        "think": True,
    },
}


class Server:
    def __init__(self, store: Path, scratch: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        self.scratch = scratch
        own = {"OLLAMA_HOST": self.host, "OLLAMA_MODELS": str(store), "OLLAMA_NO_CLOUD": "1"}
        self.environment = {**os.environ, **own, "HOME": str(scratch)}

    def run(self, *arguments: str, check: bool = True) -> bool:
        done = subprocess.run(["ollama", *arguments], env=self.environment, capture_output=True, check=check)
        return done.returncode == 0

    def create(self, name: str, modelfile: str, *options: str) -> None:
        (self.scratch / "Modelfile").write_text(modelfile)
        self.run("create", name, "-f", str(self.scratch / "Modelfile"), *options)

    def post(self, path: str, body: Json) -> Any:
        request = urllib.request.Request(f"http://{self.host}/api/{path}", json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)


@contextmanager
def serving(store: Path, scratch: Path) -> Iterator[Server]:
    server, quiet = Server(store, scratch), subprocess.DEVNULL
    with subprocess.Popen(["ollama", "serve"], env=server.environment, stdout=quiet, stderr=quiet) as process:
        try:
            while not server.run("list", check=False) and process.poll() is None:
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def write_store(fixtures: Path, scratch: Path) -> None:
    store = fixtures / "ollama"
    shutil.rmtree(store, ignore_errors=True)
    with serving(store, scratch) as server:
        for name, settings in (("qwen3_5", QWEN_SETTINGS), ("gemma4", "")):
            shutil.copytree(fixtures / name, scratch / name)
            server.create(name, f"FROM ./{name}\n{settings}", "--quantize", "q8_0")
        server.create("tuned", f"FROM qwen3_5:latest\n{TUNED_SETTINGS}")
    # The checkpoints' own files are left behind as blobs.
    named = "".join(path.read_text() for path in (store / "manifests").rglob("*") if path.is_file())
    for blob in (store / "blobs").iterdir():
        if blob.name.removeprefix("sha256-") not in named:
            blob.unlink()
    # A layer's size and digest count its line endings.
    (store / ".gitattributes").write_text("* -text\n")


def write_prompts(fixtures: Path, scratch: Path) -> None:
    prompts: dict[str, dict[str, str]] = {}
    with serving(scratch / "store", scratch) as server:
        server.create("base", f"FROM {fixtures / 'gguf/llama.gguf'}")
        for name, template in TEMPLATES.items():
            server.post("create", {"model": "shown", "from": "base", "template": template, "stream": False})
            prompts[name] = {}
            for label, chat in CHATS.items():
                # Ollama refuses tools and reasoning to a template that does not show them.
                if "tools" not in chat or name == "tools":
                    answer = server.post("chat", {"model": "shown", "_debug_render_only": True, **chat})
                    prompts[name][label] = answer["_debug_info"]["rendered_template"]
    recorded = {"templates": TEMPLATES, "chats": CHATS, "prompts": prompts}
    (fixtures / "ollama/prompts.json").write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fixtures", type=Path)
    with editing(parser.parse_args().fixtures) as fixtures, tempfile.TemporaryDirectory() as scratch:
        write_store(fixtures, Path(scratch))
        write_prompts(fixtures, Path(scratch))


if __name__ == "__main__":
    main()
