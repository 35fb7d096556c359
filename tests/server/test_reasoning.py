"""Reasoning, through both clients. SmolLM2 has none, so a template has it copy some from examples."""

from collections.abc import Iterator
from typing import Any

import pytest
from common import anthropic_client, openai_client
from conftest import SMOLLM2, Server

TEMPLATE = """\
{%- set thinks = enable_thinking is not false -%}
{%- for _ in range(4) -%}
Q: Hi{{ '\\n' }}A:{{ '<think>Greet them.</think>' if thinks }}Hello!{{ '\\n' }}
{%- endfor -%}
Q: {{ messages[-1].content }}{{ '\\n' }}A:{{ '<think>' if thinks }}"""
HI: Any = [{"role": "user", "content": "Hi"}]
THOUGHT, ANSWER = "Greet them.", "Hello!"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    template = tmp_path_factory.mktemp("reasoning") / "template.jinja"
    template.write_text(TEMPLATE)
    with Server("-m", SMOLLM2, "--chat-template", template) as server:
        yield server


def test_chat_completions(thinker: Server) -> None:
    def say(**options: Any) -> Any:
        create = openai_client(thinker).chat.completions.create
        return create(model="m", messages=HI, temperature=0, max_tokens=20, stop="\n", **options)

    whole = say()
    assert (whole.choices[0].message.reasoning_content, whole.choices[0].message.content) == (THOUGHT, ANSWER)
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens
    deltas = [chunk.choices[0].delta for chunk in say(stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == THOUGHT
    assert "".join(delta.content or "" for delta in deltas) == ANSWER

    switched = {"chat_template_kwargs": {"enable_thinking": False}}
    for off in [say(reasoning_effort="none"), say(extra_body=switched)]:
        assert off.choices[0].message.to_dict() == {"role": "assistant", "content": ANSWER, "refusal": None}


def test_responses(thinker: Server) -> None:
    create = openai_client(thinker).responses.create
    events: Any = list(create(model="m", input="Hi", temperature=0, max_output_tokens=12, stream=True))
    reasoning, message = events[-1].response.output
    assert (reasoning.type, reasoning.content[0].text) == ("reasoning", THOUGHT)
    assert message.content[0].text.startswith(ANSWER)
    assert (
        "".join(event.delta for event in events if event.type == "response.reasoning_text.delta") == THOUGHT
    )
    assert {event.output_index for event in events if event.type == "response.output_text.delta"} == {1}


def test_messages(thinker: Server) -> None:
    def say(thinking: Any) -> list[tuple[str, str]]:
        options: Any = {"max_tokens": 20, "stop_sequences": ["\n"], "extra_body": {"temperature": 0}}
        with anthropic_client(thinker).messages.stream(
            model="m", messages=HI, thinking=thinking, **options
        ) as stream:
            return [(block.type, getattr(block, block.type)) for block in stream.get_final_message().content]

    assert say({"type": "enabled", "budget_tokens": 1024}) == [("thinking", THOUGHT), ("text", ANSWER)]
    assert say({"type": "disabled"}) == [("text", ANSWER)]
