"""Real agents and SDKs, with the set-up that docs/serving.md gives. Only scripts/test-clients runs these."""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pytest
import scripted
from conftest import DATA, ROOT, TEMPLATES, Server
from scripted import answering, calling

HERE = Path(__file__).parent
MODULES = DATA / "agents" / "npm" / "node_modules"
QUESTION, NOTE, ANSWER = "What does the note say?", "TIN-IS-SOFT", "The note says that tin is soft."
SUMMARY = "SUMMARY-OF-THE-LOG"

assert [name for _, name in socket.if_nameindex()] == ["lo"], (
    "run scripts/test-clients, which cuts off the network"
)


def set_up(client: str) -> str:
    """The first block of code under the client's heading."""
    docs = (ROOT / "docs" / "serving.md").read_text()
    block = re.search(rf"^### {client}\n.*?^```\w+\n(.*?)^```", docs, re.MULTILINE | re.DOTALL)
    assert block
    return block[1]


class Desk:
    """A new home with a project in it, and a server on the default port."""

    may_fail = False

    def __init__(self, home: Path, serve: Callable[..., Server]) -> None:
        self.home, self.project, self.start = home, home / "project", serve
        self.write("project/note.txt", f"{NOTE}\n")
        self.write("project/log.txt", "".join(f"The ferry left at tide {tide}.\n" for tide in range(300)))
        subprocess.run(["git", "init", "-q", self.project], check=True)

    def write(self, name: str, text: str) -> None:
        (self.home / name).parent.mkdir(exist_ok=True)
        (self.home / name).write_text(text)

    def serve(self, says: Sequence[str], cues: Mapping[str, Sequence[str]], *options: str) -> None:
        model = scripted.build(self.home / "model", says, cues, bpe=DATA / "smollm2" / "tokenizer.json")
        template = TEMPLATES / "Qwen3.5-4B.jinja"
        self.server = self.start("-m", model, "--chat-template", template, "--port", "8080", *options)

    def run(self, *command: str | Path) -> str:
        path = f"{MODULES / '.bin'}{os.pathsep}{os.environ['PATH']}"
        ran = subprocess.run(
            command,
            cwd=self.project,
            env={"HOME": str(self.home), "PWD": str(self.project), "PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        print(ran.stderr[-1500:], ran.stdout[-1500:], *self.server.log)
        assert ran.returncode == 0 or self.may_fail
        return ran.stdout

    def refusals(self) -> list[str]:
        return [line for line in self.server.log if " POST " in line and "error=" in line]


@pytest.fixture
def desk(tmp_path: Path, serve: Callable[..., Server]) -> Desk:
    return Desk(tmp_path, serve)


def codex(desk: Desk) -> str:
    desk.write(".codex/config.toml", set_up("Codex CLI"))
    return desk.run("codex", "exec", QUESTION)


def claude_code(desk: Desk) -> str:
    return desk.run("bash", "-c", set_up("Claude Code") + 'claude -p "$0"', QUESTION)


def opencode(desk: Desk) -> str:
    desk.write("project/opencode.json", set_up("opencode"))
    return desk.run("opencode", "run", QUESTION)


# Each agent's tool for commands, its parameter, and words that only its request for a summary has.
AGENTS = {
    codex: ("exec_command", "cmd", "CONTEXT CHECKPOINT"),
    claude_code: ("Bash", "command", "<summary>"),
    opencode: ("bash", "command", "## Objective"),
}


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_finishes_a_turn(desk: Desk, agent: Callable[[Desk], str]) -> None:
    tool, parameter, _ = AGENTS[agent]
    desk.serve(calling(tool, **{parameter: "cat note.txt"}), {NOTE: answering(ANSWER)})
    assert ANSWER in agent(desk)
    assert desk.refusals() == []


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_compacts_and_goes_on(desk: Desk, agent: Callable[[Desk], str]) -> None:
    """The model reads the log again and again, until it is shown a summary."""
    tool, parameter, asking = AGENTS[agent]
    cues = {
        asking: answering(SUMMARY),
        SUMMARY: calling(tool, **{parameter: "cat note.txt"}),
        NOTE: answering(ANSWER),
    }
    desk.serve(calling(tool, **{parameter: "cat log.txt"}), cues)
    assert ANSWER in agent(desk)
    # The others are told the context, and compact before it is full.
    assert agent != claude_code or "context_length_exceeded" in desk.refusals()[0]


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_runs_no_call_that_broke_off(desk: Desk, agent: Callable[[Desk], str]) -> None:
    """The reply ends inside a command that could be run as it stands."""
    tool, parameter, _ = AGENTS[agent]
    says = [
        "Hm.",
        "</think>",
        "<tool_call>",
        f"\n<function={tool}>\n<parameter={parameter}>\n",
        "cat note.txt",
    ]
    desk.serve(says, {f"<function={tool}>": answering(ANSWER), NOTE: answering("It ran.")})
    desk.may_fail = True
    assert "It ran." not in agent(desk)
    assert any("generated=5" in line for line in desk.server.log)


def test_codex_calls_a_custom_tool_in_a_namespace(desk: Desk) -> None:
    """For its own models Codex sends `additional_tools`, and runs commands through one that takes code."""
    code = 'text(await tools.exec_command({cmd: "cat note.txt"}))'
    desk.serve(calling("exec", input=code), {NOTE: answering(ANSWER)})
    desk.write(".codex/config.toml", set_up("Codex CLI").replace('model = "local"', ""))
    assert ANSWER in desk.run("codex", "exec", QUESTION)
    assert desk.refusals() == []


def test_claude_code_goes_on_after_files_that_the_model_cannot_see(desk: Desk) -> None:
    picture = ROOT / "tests" / "fixtures" / "attachments" / "rings.png"
    (desk.project / "rings.png").write_bytes(picture.read_bytes())
    desk.write(
        "project/note.pdf", "%PDF-1.4\n1 0 obj <</Type /Catalog>> endobj\ntrailer <</Root 1 0 R>>\n%%EOF\n"
    )
    cues = {
        "could not be shown": calling("Read", file_path=str(desk.project / "note.pdf")),
        "A PDF or other document": calling("ToolSearch", query="select:WebFetch"),
        "can be called now": answering(ANSWER),
    }
    desk.serve(calling("Read", file_path=str(desk.project / "rings.png")), cues)
    assert ANSWER in claude_code(desk)
    assert desk.refusals() == []


def test_ai_sdk(desk: Desk) -> None:
    desk.serve(calling("read", name="note"), {NOTE: answering(ANSWER)})
    (desk.project / "node_modules").symlink_to(MODULES)
    desk.write("project/main.mjs", set_up("Vercel's AI SDK") + (HERE / "ai_sdk.mjs").read_text())
    assert desk.run("node", "main.mjs", NOTE).splitlines() == [f"I will say: {ANSWER} | {ANSWER}"] * 6
    assert desk.refusals() == []


def test_langchain(desk: Desk) -> None:
    desk.serve(calling("read", name="note"), {NOTE: answering(ANSWER)}, "--pooling", "mean")
    program = (HERE / "lang_chain.py").read_text()
    desk.write("project/main.py", f"{set_up('LangChain')}{program}\nmain(pewter, model, embeddings)\n")
    assert desk.run(sys.executable, "main.py", NOTE).splitlines() == [ANSWER] * 6
    [refusal] = desk.refusals()
    assert "/v1/embeddings 400" in refusal
