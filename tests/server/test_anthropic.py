"""Anthropic's official client against the real SmolLM2."""

import json
from typing import Any

import anthropic
import pytest
from common import CITIES, CITY, FRANCE, MODEL, WEATHER, anthropic_client
from conftest import Server

TOOLS: Any = [{"name": "get_weather", "description": "The weather in a city", "input_schema": CITY}]
GREEDY: Any = {"model": MODEL, "max_tokens": 80, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def client(server: Server) -> anthropic.Anthropic:
    return anthropic_client(server)


def test_models(client: anthropic.Anthropic) -> None:
    assert [(model.id, model.max_input_tokens) for model in client.models.list()] == [(MODEL, 8192)]


def test_plain_streamed_and_counted_agree(client: anthropic.Anthropic) -> None:
    # More than a page, so that the second request finds it in the cache.
    prompt: Any = {"system": [{"type": "text", "text": "Be brief and be right. " * 11}], "messages": FRANCE}
    whole = client.messages.create(**GREEDY, **prompt)
    [block] = whole.content
    assert "Paris" in block.text and whole.stop_reason == "end_turn"
    count = client.messages.count_tokens(model=MODEL, **prompt).input_tokens
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (count, 0)

    with client.messages.stream(**GREEDY, **prompt) as stream:
        kinds = list(dict.fromkeys(event.type for event in stream if event.type != "text"))
        final = stream.get_final_message()
    blocks = [f"content_block_{stage}" for stage in ["start", "delta", "stop"]]
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]
    assert final.content[0].type == "text" and "Paris" in final.content[0].text
    assert (final.usage.input_tokens, final.usage.cache_read_input_tokens) == (count - 64, 64)


def test_stop_reasons(client: anthropic.Anthropic) -> None:
    cut = client.messages.create(**{**GREEDY, "max_tokens": 2}, messages=FRANCE)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
    started = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    stopped = client.messages.create(**GREEDY, messages=started, stop_sequences=["never", "is"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        "is",
        " Par",
    )


def test_tools(client: anthropic.Anthropic) -> None:
    options = {**GREEDY, "tools": TOOLS, "messages": WEATHER}
    whole = client.messages.create(**options, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    [call] = whole.content
    assert (whole.stop_reason, call.name) == ("tool_use", "get_weather") and call.input["city"] in CITIES

    with client.messages.stream(**options, tool_choice={"type": "tool", "name": "get_weather"}) as stream:
        [streamed] = stream.get_final_message().content
    assert streamed.type == "tool_use" and streamed.input == call.input

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    turns = [*WEATHER, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    after = client.messages.create(
        **{**options, "messages": turns, "max_tokens": 4}, tool_choice={"type": "none"}
    )
    assert after.content[0].text


def test_schema(client: anthropic.Anthropic) -> None:
    config: Any = {"format": {"type": "json_schema", "schema": CITY}}
    answer = client.messages.create(**GREEDY, messages=FRANCE, output_config=config)
    assert json.loads(answer.content[0].text)["city"] in CITIES


@pytest.mark.parametrize("stream", [False, True])
def test_errors(client: anthropic.Anthropic, stream: bool) -> None:
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    for content, expected in [(" tin" * 9000, "8192"), ([picture], "takes no pictures")]:
        messages: Any = [{"role": "user", "content": content}]
        with pytest.raises(anthropic.BadRequestError, match=expected) as caught:
            client.messages.create(**GREEDY, messages=messages, stream=stream)
        body: Any = caught.value.body
        assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
