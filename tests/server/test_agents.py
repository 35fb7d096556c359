"""Requests in the shapes that agents send, to a scripted model behind Qwen3.5's template.

The model's cues tell what reached its prompt. scripts/test-clients runs the agents themselves.
"""

import base64
import json
from collections.abc import Iterator
from typing import Any

import anthropic
import openai
import pytest
import scripted
from common import anthropic_client, openai_client, wait_until
from conftest import FIXTURES, TEMPLATES, Server
from scripted import answering, calling
from wire import APIS, CHAT, MESSAGES, RESPONSES, asking, pieces, post, reply


def function(name: str, **properties: str) -> Any:
    described = {key: {"type": kind} for key, kind in properties.items()}
    return {
        "name": name,
        "parameters": {"type": "object", "properties": described, "required": [*properties]},
    }


LINES = ['a "tin" \\ cup\n', "é 🥫\n", "the end"]
TEXT, LARGE = "".join(LINES), 12345678901234567890123
OPENING = ["Hm.", "</think>", "<tool_call>"]
WRITING = [*OPENING, "\n<function=write>\n", "<parameter=input>\n", *LINES, "\n</parameter>\n</function>\n"]
THOUGHTS = [f"Step {number}. " for number in range(8)]
WRITE, FIND = function("write", input="string"), function("find", word="string")
NOTES = {
    "type": "namespace",
    "name": "notes",
    "description": "Notes.",
    "tools": [{"type": "function", **FIND}],
}
PDF = base64.b64encode(b"%PDF-1.4\n").decode()
PNG = base64.b64encode((FIXTURES / "attachments" / "rings.png").read_bytes()).decode()
CUES = {
    "WRITE": [*WRITING, "</tool_call>"],
    "GIVE-UP": [*OPENING, "\n<function=write>\n<parameter=input>\nhalf"],
    "COUNT": calling("count", to=str(LARGE)),
    "PONDER": [*THOUGHTS, "</think>", "\n\nDone."],
    "SEARCH": calling("tool_search", query="notes"),
    '"name": "notes__find"': calling("notes__find", word="tin"),
    "<function=notes__find>": answering("Found."),
    "could not be shown": answering("Not shown."),
    f"\n{LARGE}\n": answering("Exact."),
    "TIN-IS-SOFT": answering("Soft."),
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    model = scripted.build(tmp_path_factory.mktemp("agent"), answering("Hello."), CUES)
    with Server("-m", model, "--chat-template", TEMPLATES / "Qwen3.5-4B.jinja", "-c", "8192") as server:
        yield server


def respond(server: Server, **request: Any) -> Any:
    """A streamed response, as the official client checks its events and puts them together."""
    with openai_client(server).responses.stream(model="m", **request) as stream:
        return stream.get_final_response()


def text(server: Server, route: str, body: Any) -> str:
    return reply(server, route, body)["text"]


def test_a_namespace_is_flattened_and_restored(agent: Server) -> None:
    tools = [{"type": "web_search"}, NOTES]
    hints: Any = {
        "text": {"verbosity": "low"},
        "truncation": "auto",
        "include": ["reasoning.encrypted_content"],
    }
    user = {"role": "user", "content": "Find tin."}
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    for request in [{"input": [user], "tools": tools}, {"input": [added, user]}]:
        call = post(agent, RESPONSES, {**request, **hints})["output"][-1]
        assert (call["namespace"], call["name"], json.loads(call["arguments"])) == (
            "notes",
            "find",
            {"word": "tin"},
        )
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Nothing."}
        assert text(agent, RESPONSES, {**request, "input": [*request["input"], call, result]}) == "Found."
    assert respond(agent, input=[added, user]).output[-1].namespace == "notes"
    wait_until(lambda: any('"web_search"' in line for line in agent.log))


def test_tools_come_and_go_within_a_conversation(agent: Server) -> None:
    def is_offered(route: str, **request: Any) -> bool:
        return "calls" in reply(agent, route, {**asking(route, "Hi"), **request})

    user = {"role": "user", "content": "Hi"}
    removal = {"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "notes"}]}}
    assert not is_offered(RESPONSES, tools=[NOTES], input=[removal, user])
    assert is_offered(RESPONSES, input=[{"type": "configuration_update", "tools": {"add": [NOTES]}}, user])
    tools = [NOTES, {"type": "function", **WRITE}]
    for allowed in [{"name": "find", "namespace": "notes"}, {"name": "write"}]:
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", **allowed}]}
        assert is_offered(RESPONSES, tools=tools, tool_choice=choice) == ("namespace" in allowed)

    tool = {"name": "notes__find", "input_schema": FIND["parameters"], "defer_loading": True}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "notes__find"}}
    assert is_offered(MESSAGES, messages=[user, {"role": "system", "content": [addition]}])
    assert not is_offered(MESSAGES, tools=[tool], messages=[user, {"role": "system", "content": [removal]}])
    assert is_offered(MESSAGES, tools=[{"type": "web_search_20250305", "name": "web_search"}, tool])
    assert not is_offered(CHAT, web_search_options={})


def test_a_client_searches_for_tools(agent: Server) -> None:
    search = {
        "type": "tool_search",
        "execution": "client",
        "parameters": function("", query="string")["parameters"],
    }
    first = respond(agent, input="SEARCH", tools=[search])
    call = first.output[-1]
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "notes"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [NOTES]}
    assert (
        respond(agent, input=[found], previous_response_id=first.id, tools=[search]).output[-1].name == "find"
    )


def test_a_custom_tool_takes_text(agent: Server) -> None:
    grammar = {"syntax": "lark", "definition": "start: /.+/"}
    tool = {"type": "custom", "name": "write", "format": {"type": "grammar", **grammar}}
    request: Any = {"model": "m", "input": "WRITE", "tools": [tool]}
    events: Any = list(openai_client(agent).responses.create(**request, stream=True))
    deltas = [it.delta for it in events if it.type == "response.custom_tool_call_input.delta" and it.delta]
    call = events[-1].response.output[-1]
    assert (call.type, call.name, call.input, "".join(deltas)) == ("custom_tool_call", "write", TEXT, TEXT)
    assert len(deltas) >= len(LINES)
    earlier = {**call.to_dict(), "input": "TIN-IS-SOFT"}
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Written."}
    assert text(agent, RESPONSES, {**request, "input": [earlier, result]}) == "Soft."

    tool = {"type": "custom", "custom": {"name": "write", "format": {"type": "grammar", "grammar": grammar}}}
    request = {**asking(CHAT, "WRITE"), "model": "m", "tools": [tool]}
    [call] = openai_client(agent).chat.completions.create(**request).choices[0].message.tool_calls
    assert (call.custom.name, call.custom.input) == ("write", TEXT)
    earlier = {**call.to_dict(), "custom": {"name": "write", "input": "TIN-IS-SOFT"}}
    request["messages"] += [
        {"role": "assistant", "tool_calls": [earlier]},
        {"role": "tool", "content": "Written."},
    ]
    assert text(agent, CHAT, request) == "Soft."


@pytest.mark.parametrize("route", APIS)
def test_a_call_is_streamed_as_it_is_written(agent: Server, route: str) -> None:
    events = post(agent, route, asking(route, "WRITE", [WRITE], stream=True))
    name, *arguments = [piece for piece in pieces(route, events) if piece[0] != "reasoning"]
    assert name == ("name", "write") and len(arguments) >= len(LINES)
    assert json.loads("".join(piece for _, piece in arguments)) == {"input": TEXT}


@pytest.mark.parametrize("route", APIS)
@pytest.mark.parametrize(("cue", "limit"), [("WRITE", 5), ("WRITE", 7), ("GIVE-UP", 99)])
def test_a_call_that_breaks_off_cannot_be_run(agent: Server, route: str, cue: str, limit: int) -> None:
    request = asking(
        route, cue, [WRITE], **{"max_output_tokens" if route == RESPONSES else "max_tokens": limit}
    )
    assert "calls" not in reply(agent, route, request)
    events = post(agent, route, {**request, "stream": True})
    assert ("name", "write") in pieces(route, events)
    arguments = "".join(piece for kind, piece in pieces(route, events) if kind == "arguments")
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments or "{}")
    if route == CHAT:
        assert events[-1]["choices"][0]["finish_reason"] == "length"
    elif route == RESPONSES:
        done = [it["item"] for it in events if it["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"] and all(it["type"] != "function_call" for it in done)
        assert events[-1]["type"] == "response.incomplete"
    else:
        [index] = [it["index"] for it in events if it.get("content_block", {}).get("type") == "tool_use"]
        assert {"type": "content_block_stop", "index": index} not in events
        assert events[-2]["delta"]["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("route", APIS)
def test_a_large_integer_keeps_its_digits(agent: Server, route: str) -> None:
    request = asking(route, "COUNT", [function("count", to="integer")])
    assert reply(agent, route, request)["calls"] == [["count", {"to": LARGE}]]
    assert text(agent, route, after_a_call(route, "Done.", json.dumps({"input": LARGE}))) == "Exact."


def after_a_call(route: str, result: Any, arguments: str = "{}") -> Any:
    request = asking(route, "Look.", [WRITE])
    call = {"name": "write", "arguments": arguments}
    if route == RESPONSES:
        request["input"] += [
            {"type": "function_call", "call_id": "c", **call},
            {"type": "function_call_output", "call_id": "c", "output": result},
        ]
    elif route == CHAT:
        request["messages"] += [
            {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "c", "content": result},
        ]
    else:
        request["messages"] += [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "write", "input": json.loads(arguments)}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]},
        ]
    return request


NOTE = base64.b64encode(b"TIN-IS-SOFT").decode()
DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}


@pytest.mark.parametrize(
    ("route", "part", "expected"),
    [
        (CHAT, {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}}, "Not shown."),
        (CHAT, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}, "Not shown."),
        (RESPONSES, {"type": "input_file", "file_data": PDF}, "Not shown."),
        (RESPONSES, {"type": "input_file", "file_data": f"data:text/plain;base64,{NOTE}"}, "Soft."),
        (RESPONSES, {"type": "input_image", "file_id": "a"}, "Not shown."),
        (MESSAGES, DOCUMENT, "Not shown."),
        (MESSAGES, PICTURE, "Not shown."),
        (MESSAGES, {"type": "document", "source": {"type": "text", "data": "TIN-IS-SOFT"}}, "Soft."),
        (MESSAGES, {"type": "search_result", "content": [{"type": "text", "text": "TIN-IS-SOFT"}]}, "Soft."),
        (MESSAGES, {"type": "tool_reference", "tool_name": "TIN-IS-SOFT"}, "Soft."),
        (MESSAGES, {"type": "novel", "held": ["TIN-IS-SOFT"]}, "Soft."),
    ],
)
def test_no_part_of_a_result_ends_a_run(agent: Server, route: str, part: Any, expected: str) -> None:
    assert text(agent, route, after_a_call(route, [part])) == expected


@pytest.mark.parametrize("block", [DOCUMENT, PICTURE])
def test_what_follows_a_result_is_the_tools_too(agent: Server, block: Any) -> None:
    request = after_a_call(MESSAGES, "Read one file.")
    request["messages"][-1]["content"].append(block)
    assert text(agent, MESSAGES, request) == "Not shown."


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_earlier_arguments_need_not_be_json(agent: Server, route: str) -> None:
    assert text(agent, route, after_a_call(route, "That failed.", '{"input": "TIN-IS-SOFT')) == "Soft."


def test_another_providers_records_keep_their_text(agent: Server) -> None:
    user = {"role": "user", "content": "And?"}
    search = {"type": "web_search_call", "id": "a", "action": {"type": "search", "query": "TIN-IS-SOFT"}}
    assert text(agent, RESPONSES, {"input": [user, search, user]}) == "Soft."
    search = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "TIN-IS-SOFT"}}
    messages = [user, {"role": "assistant", "content": [search]}, user]
    assert text(agent, MESSAGES, {"messages": messages, "max_tokens": 9}) == "Soft."


@pytest.mark.parametrize(
    "roles",
    [
        "system system user",
        "user system",
        "user user",
        "system",
        "assistant user",
        "user assistant system user",
    ],
)
def test_every_order_of_roles_is_taken_with_all_its_text(agent: Server, roles: str) -> None:
    for marked in range(len(roles.split())):
        messages = [{"role": role, "content": "Hi."} for role in roles.split()]
        messages[marked]["content"] = "TIN-IS-SOFT"
        assert text(agent, CHAT, {"messages": messages}) == "Soft."
        assert (
            text(agent, MESSAGES, {"messages": messages, "system": "Be brief.", "max_tokens": 9}) == "Soft."
        )
        items = json.loads(json.dumps(messages).replace('"system"', '"developer"'))
        assert text(agent, RESPONSES, {"input": items, "instructions": "Be brief."}) == "Soft."


def test_reasoning_is_also_a_summary(agent: Server) -> None:
    events: Any = list(openai_client(agent).responses.create(model="m", input="PONDER", stream=True))
    summary = "".join(it.delta for it in events if it.type == "response.reasoning_summary_text.delta")
    assert summary.strip() == "".join(THOUGHTS).strip()
    assert events[-1].response.output[0].summary[0].text == summary


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 3}}),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 3}}),
        (CHAT, {"reasoning": {"max_tokens": 3}}),
        (CHAT, {"thinking_budget": 3}),
        (RESPONSES, {"thinking_token_budget": 3}),
    ],
)
def test_a_budget_closes_the_reasoning(agent: Server, route: str, fields: Any) -> None:
    said = reply(agent, route, asking(route, "PONDER", **fields))
    assert said["reasoning"] == "".join(THOUGHTS[:3]).strip() and said["text"]


def test_each_switch_for_reasoning_reaches_the_template(agent: Server) -> None:
    def prompt_tokens(**fields: Any) -> int:
        return post(agent, CHAT, asking(CHAT, "Hi", max_tokens=1, **fields))["usage"]["prompt_tokens"]

    on, off = (prompt_tokens(chat_template_kwargs={"enable_thinking": it}) for it in [True, False])
    assert on != off
    for fields, expected in [
        ({"enable_thinking": False}, off),
        ({"think": False}, off),
        ({"think": "high"}, on),
        ({"reasoning": {"enabled": False}}, off),
        ({"reasoning": {"effort": "none"}}, off),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, off),
    ]:
        assert prompt_tokens(**fields) == expected, fields


def test_a_full_context_is_told_as_agents_expect(agent: Server) -> None:
    long = "tin " * 3000
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 120\d\d tokens > 8191 maximum"):
        anthropic_client(agent).messages.create(**asking(MESSAGES, long), model="m", stream=True)
    with pytest.raises(openai.BadRequestError) as caught:
        openai_client(agent).responses.create(model="m", input=long)
    assert caught.value.code == "context_length_exceeded"
