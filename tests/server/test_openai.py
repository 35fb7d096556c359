"""OpenAI's official client against the real SmolLM2."""

import json
import math
from typing import Any, Literal

import openai
import pytest
from common import CITIES, FRANCE, FUNCTION, MODEL, WEATHER, openai_client
from conftest import Server
from pydantic import BaseModel

TOOLS: Any = [{"type": "function", "function": FUNCTION}]
GREEDY: Any = {"model": MODEL, "temperature": 0}


class Capital(BaseModel):
    city: Literal["Paris", "Oslo"]
    large: bool


@pytest.fixture(scope="module")
def client(server: Server) -> openai.OpenAI:
    return openai_client(server)


def say(client: openai.OpenAI, messages: Any = FRANCE, **options: Any) -> Any:
    return client.chat.completions.create(**{**GREEDY, "messages": messages, "max_tokens": 12, **options})


def test_models(client: openai.OpenAI) -> None:
    [model] = client.models.list()
    assert model == client.models.retrieve(MODEL)
    described: Any = model.to_dict()
    assert (model.id, described["context_length"]) == (MODEL, 8192)
    assert described["capabilities"]["tools"] and not described["capabilities"]["reasoning"]


def test_plain_and_streamed_agree(client: openai.OpenAI) -> None:
    messages = [{"role": "developer", "content": "Be brief."}, *FRANCE]
    whole = say(client, messages, model="any name", max_tokens=60)
    [choice] = whole.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens

    *chunks, last = say(client, messages, max_tokens=60, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1


def test_limits_and_stops(client: openai.OpenAI) -> None:
    cut = say(client, max_completion_tokens=3)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)
    text = say(client).choices[0].message.content
    [stopped] = say(client, stop="ance i").choices
    assert (stopped.finish_reason, stopped.message.content) == ("stop", text[: text.index("ance i")])

    # In SmolLM2's vocabulary, 2 ends a turn.
    assert say(client, logit_bias={"2": 100}).usage.completion_tokens == 0
    assert say(client, logit_bias={"2": 100}, extra_body={"ignore_eos": True}).usage.completion_tokens == 12


def test_a_last_assistant_message_is_continued(client: openai.OpenAI) -> None:
    started = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    assert say(client, started, max_tokens=1).choices[0].message.content == " Paris"


def test_seed_and_n(client: openai.OpenAI) -> None:
    def draw(seed: int, **options: Any) -> list[str]:
        answer = say(client, temperature=3, seed=seed, max_tokens=4, **options)
        assert [choice.index for choice in answer.choices] == list(range(options.get("n", 1)))
        return [choice.message.content for choice in answer.choices]

    assert draw(7) == draw(7) != draw(8)
    assert len(set(draw(7, n=3))) == 3
    greedy = say(client, max_tokens=4)
    assert draw(7, extra_body={"top_k": 1}) == [greedy.choices[0].message.content]
    assert draw(7, extra_body={"min_p": 1}) == [greedy.choices[0].message.content]
    usage = say(client, max_tokens=4, n=3).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (greedy.usage.prompt_tokens, 12)


def test_logprobs(client: openai.OpenAI) -> None:
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 4}
    [choice] = say(client, **options).choices
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    for token in tokens:
        top = [candidate.logprob for candidate in token.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] == token.logprob
        assert 0.3 < sum(map(math.exp, top)) <= 1.0001
    parts = [chunk.choices[0].logprobs for chunk in say(client, stream=True, **options)]
    assert [token.token for part in parts if part for token in part.content] == [
        token.token for token in tokens
    ]


def test_bias_and_penalties(client: openai.OpenAI) -> None:
    def count(**options: Any) -> list[str]:
        answer: Any = client.completions.create(
            **GREEDY, prompt="a b " * 3 + "a", max_tokens=12, logprobs=0, **options
        )
        return list(answer.choices[0].logprobs.tokens)

    # In SmolLM2's vocabulary, 260 is " the".
    assert count(logit_bias={"260": 100}) == [" the"] * 12
    assert len(set(count(frequency_penalty=2, presence_penalty=2))) > len(set(count()))


def test_completions(client: openai.OpenAI) -> None:
    prompts = ["1, 2, 3, 4,", "Monday, Tuesday, Wednesday,"]
    answer = client.completions.create(**GREEDY, prompt=prompts, n=2, stop=",", echo=True)
    expected = [prompts[0] + " 5"] * 2 + [prompts[1] + " Thursday"] * 2
    assert [choice.text for choice in answer.choices] == expected

    # The client's type for a chunk is that of a whole answer, which must have a finish reason.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks: Any = list(lenient.completions.create(**GREEDY, prompt=prompts[0], stream=True, max_tokens=3))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5,"
    assert chunks[-1].choices[0].finish_reason == "length"

    ids: Any = client.completions.create(**GREEDY, prompt=[260, 260], logprobs=1)
    assert (ids.usage.prompt_tokens, ids.usage.completion_tokens) == (2, 16)
    logprobs = ids.choices[0].logprobs
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:index])) for index in range(16)]


def test_tools(client: openai.OpenAI) -> None:
    options = {"tools": TOOLS, "max_tokens": 80}
    [choice] = say(client, WEATHER, tool_choice="required", parallel_tool_calls=False, **options).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "get_weather",
    )
    assert json.loads(call.function.arguments)["city"] in CITIES

    named = {"type": "function", "function": {"name": "get_weather"}}
    chunks = [chunk.choices[0] for chunk in say(client, WEATHER, tool_choice=named, stream=True, **options)]
    delta, *rest = [delta for chunk in chunks for delta in chunk.delta.tool_calls or []]
    assert (delta.index, delta.type, delta.function.name) == (0, "function", "get_weather")
    assert "".join(it.function.arguments for it in rest) == call.function.arguments
    assert delta.id != call.id and chunks[-1].finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    [after] = say(
        client, [*WEATHER, choice.message, result], tools=TOOLS, tool_choice="none", max_tokens=4
    ).choices
    assert after.message.content and after.message.tool_calls is None


def test_schema(client: openai.OpenAI) -> None:
    answer = client.chat.completions.parse(**GREEDY, messages=FRANCE, response_format=Capital, max_tokens=60)
    assert isinstance(answer.choices[0].message.parsed, Capital)
    asked = [{"role": "user", "content": 'Repeat this JSON exactly: {"a": 1}'}]
    [choice] = say(client, asked, response_format={"type": "json_object"}, max_tokens=60).choices
    assert isinstance(json.loads(choice.message.content), dict)


def test_embeddings(client: openai.OpenAI) -> None:
    texts = ["The cat sleeps.", "A kitten is asleep.", "Invoice 4471 is overdue"]
    floats = client.embeddings.create(model=MODEL, input=texts, encoding_format="float")
    cat, kitten, invoice = (item.embedding for item in floats.data)
    assert len(cat) == 576 and math.hypot(*cat) == pytest.approx(1)
    assert math.dist(cat, kitten) < math.dist(cat, invoice)

    # By default the client asks for base64, which its own type does not allow.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    [decoded] = lenient.embeddings.create(model=MODEL, input=texts[0]).data
    [alone] = client.embeddings.create(model=MODEL, input=texts[0], encoding_format="float").data
    assert decoded.embedding == pytest.approx(alone.embedding, abs=1e-7)
    short = lenient.embeddings.create(model=MODEL, input=texts[0], dimensions=8)
    length = math.hypot(*alone.embedding[:8])
    assert short.data[0].embedding == pytest.approx([x / length for x in alone.embedding[:8]], abs=1e-6)
    assert short.usage.prompt_tokens == 5


@pytest.mark.parametrize("stream", [False, True])
def test_errors(client: openai.OpenAI, stream: bool) -> None:
    with pytest.raises(openai.BadRequestError, match=r"9\d\d\d tokens > 8191 maximum") as caught:
        say(client, [{"role": "user", "content": " tin" * 9000}], stream=stream)
    assert (caught.value.code, caught.value.type) == ("context_length_exceeded", "invalid_request_error")
    with pytest.raises(openai.BadRequestError) as caught:
        say(client, modalities=["text", "audio"], stream=stream)
    assert caught.value.param == "modalities"
    with pytest.raises(openai.BadRequestError, match="schema"):
        schema = {"name": "wrong", "schema": {"type": "metal"}}
        say(client, response_format={"type": "json_schema", "json_schema": schema}, stream=stream)


def test_responses(client: openai.OpenAI) -> None:
    options = {**GREEDY, "input": FRANCE[0]["content"], "instructions": "Be brief.", "max_output_tokens": 60}
    whole = client.responses.create(**options)
    assert "Paris" in whole.output_text and whole.status == "completed"

    events: Any = list(client.responses.create(**options, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]
    assert "".join(getattr(event, "delta", "") for event in events) == whole.output_text
    assert events[-1].response.usage.total_tokens == whole.usage.total_tokens

    cut = client.responses.create(**{**options, "max_output_tokens": 2}, top_logprobs=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [len(token.top_logprobs) for token in cut.output[0].content[0].logprobs] == [2, 2]
    second = client.responses.create(**{**options, "max_output_tokens": 1}, previous_response_id=whole.id)
    assert second.usage.input_tokens > whole.usage.total_tokens


def test_responses_with_tools_and_schema(client: openai.OpenAI) -> None:
    options = {**GREEDY, "tools": [{"type": "function", "strict": True, **FUNCTION}], "max_output_tokens": 80}
    named: Any = {"type": "function", "name": "get_weather"}
    with client.responses.stream(**options, input=WEATHER, tool_choice=named) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        [call] = stream.get_final_response().output
    assert call.type == "function_call" and call.arguments == "".join(deltas)
    assert json.loads(call.arguments)["city"] in CITIES

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    turns: Any = [*WEATHER, call, result]
    assert client.responses.create(**GREEDY, input=turns, max_output_tokens=4).output_text

    parsed = client.responses.parse(**GREEDY, input=FRANCE, text_format=Capital, max_output_tokens=60)
    assert isinstance(parsed.output_parsed, Capital)
