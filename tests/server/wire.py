"""Plain requests to the three chat APIs, and their answers in one form."""

import json
import urllib.request
from collections.abc import Iterable
from typing import Any

from conftest import Server

CHAT, RESPONSES, MESSAGES = APIS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")


def post(server: Server, route: str, body: Any) -> Any:
    """An answer, or a stream's events."""
    with urllib.request.urlopen(server.url + route, json.dumps(body).encode(), timeout=120) as answer:
        if not body.get("stream"):
            return json.load(answer)
        return [json.loads(line[len("data:") :]) for line in answer if line.startswith(b"data: {")]


def asking(route: str, text: str, functions: Iterable[Any] = (), **fields: Any) -> Any:
    """A request of one message, with `functions` as that API's tools."""
    messages = [{"role": "user", "content": text}]
    if route == RESPONSES:
        return {"input": messages, "tools": [{"type": "function", **it} for it in functions], **fields}
    if route == CHAT:
        return {
            "messages": messages,
            "tools": [{"type": "function", "function": it} for it in functions],
            **fields,
        }
    tools = [{"input_schema" if key == "parameters" else key: it[key] for key in it} for it in functions]
    return {"messages": messages, "tools": tools, "max_tokens": 500, **fields}


def pieces(route: str, answer: Any) -> list[tuple[str, str]]:
    """Each piece of `reasoning`, `text`, `name` and `arguments` in an answer or a stream."""
    found: list[tuple[str, Any]] = []
    is_stream = isinstance(answer, list)
    for it in (
        answer if is_stream else answer[{CHAT: "choices", RESPONSES: "output", MESSAGES: "content"}[route]]
    ):
        if route == CHAT:
            message = it["choices"][0]["delta"] if is_stream else it["message"]
            found += [("reasoning", message.get("reasoning_content")), ("text", message.get("content"))]
            found += [field for call in message.get("tool_calls", []) for field in call["function"].items()]
        elif route == MESSAGES:
            block = it.get("content_block") or it.get("delta") or it
            arguments = json.dumps(it["input"]) if "input" in it else block.get("partial_json")
            found += [("reasoning", block.get("thinking")), ("text", block.get("text"))]
            found += [("name", block.get("name")), ("arguments", arguments)]
        elif not is_stream:
            kind = "reasoning" if it["type"] == "reasoning" else "text"
            found += [(kind, part["text"]) for part in it.get("content", [])]
            found += [("name", it.get("name")), ("arguments", it.get("arguments"))]
        elif it["type"] == "response.output_item.added":
            found += [("name", it["item"].get("name"))]
        else:
            kinds = {
                "reasoning_text": "reasoning",
                "output_text": "text",
                "function_call_arguments": "arguments",
            }
            found += [
                (kind, it["delta"]) for name, kind in kinds.items() if it["type"] == f"response.{name}.delta"
            ]
    return [(kind, text) for kind, text in found if text]


def reply(server: Server, route: str, body: Any) -> dict[str, Any]:
    """Whichever it has of `reasoning`, `text` and `calls`, which are pairs of a name and its arguments."""
    texts, calls = {"reasoning": "", "text": ""}, []
    for kind, text in pieces(route, post(server, route, body)):
        if kind == "name":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            texts[kind] += text
    whole = {kind: text.strip() for kind, text in texts.items()}
    parsed = [[name, json.loads(arguments)] for name, arguments in calls]
    return {kind: value for kind, value in {**whole, "calls": parsed}.items() if value}
