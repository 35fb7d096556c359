"""Two replicas behind HAProxy, which runs examples/haproxy.cfg as it stands."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
import pytest
from conftest import ROOT, SMOLLM2, Server

CHAT = "/v1/chat/completions"
# The name by which users reach the proxy. It is only ever sent in headers.
PUBLIC = "llm.example.com"
# More than one page of the prefix cache.
SYSTEM = {"role": "system", "content": "You are a careful assistant who answers in a few plain words. " * 6}
PAGE = 64


def user(content: object) -> dict[str, object]:
    return {"role": "user", "content": content}


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def start_replica(stack: ExitStack, *arguments: str) -> Server:
    return stack.enter_context(Server("-m", SMOLLM2, "--allow-host", PUBLIC, "-t", "1", *arguments))


@dataclass
class Proxy:
    port: int
    replicas: dict[str, Server]
    log: Path

    @contextmanager
    def post(self, body: object, path: str = CHAT, **headers: str) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(
                "POST", path, json.dumps(body), {"Content-Type": "application/json", **headers}
            )
            with connection.getresponse() as response:
                yield response

    def replica_for(self, body: dict[str, Any], path: str = CHAT, **headers: str) -> str:
        """Where a request goes. The replica refuses its temperature, and so computes nothing."""
        with self.post(body | {"model": "any", "temperature": -1}, path, **headers) as response:
            assert response.status == 400
            return response.headers["X-Replica"]

    def opening_for(self, name: str) -> dict[str, Any]:
        """A short conversation that belongs to the named replica."""
        openings = ({"model": "any", "messages": [user(f"Tell me story {n}.")]} for n in range(64))
        return next(body for body in openings if self.replica_for(body) == name)

    def answered_by(self, body: dict[str, Any]) -> str:
        with self.post(body | {"max_tokens": 1}) as response:
            assert response.status == 200 and json.load(response)["usage"]["prompt_tokens"] > 0
            return response.headers["X-Replica"]


@contextmanager
def running_proxy(folder: Path) -> Iterator[Proxy]:
    haproxy = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
    if not haproxy:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("haproxy is not on PATH")
    assert haproxy
    with ExitStack() as stack:
        replicas = {name: start_replica(stack) for name in "ab"}
        # HAProxy takes over this socket, so no other program can get its port first.
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        addresses = {
            f"PEWTER_REPLICA_{name.upper()}": f"127.0.0.1:{replicas[name].port}" for name in replicas
        }
        log = folder / "haproxy.log"
        process = subprocess.Popen(
            [haproxy, "-f", ROOT / "examples" / "haproxy.cfg"],
            env=os.environ | addresses | {"PEWTER_PROXY": f"fd@{listener.fileno()}"},
            pass_fds=[listener.fileno()],
            stdout=stack.enter_context(log.open("w")),
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        port = listener.getsockname()[1]
        listener.close()
        yield Proxy(port, replicas, log)


@pytest.fixture(scope="module")
def proxy(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Proxy]:
    with running_proxy(tmp_path_factory.mktemp("proxy")) as running:
        yield running


def test_an_ordinary_clients_turns_stay_on_one_replica_and_use_its_cache(proxy: Proxy) -> None:
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{proxy.port}/v1", api_key="none", max_retries=0)

    def counts(metric: str) -> dict[str, float]:
        return {name: replica.metric(metric) for name, replica in proxy.replicas.items()}

    for home, other in [("a", "b"), ("b", "a")]:
        messages: list[Any] = [SYSTEM, *proxy.opening_for(home)["messages"]]
        computed, cached = counts("pewter_prompt_tokens_total"), counts("pewter_cached_tokens_total")
        earlier = reused = 0
        for _ in range(3):
            reply = client.chat.completions.create(model="any", messages=messages, max_tokens=2)
            assert reply.usage and reply.usage.prompt_tokens_details
            hit = reply.usage.prompt_tokens_details.cached_tokens or 0
            assert hit >= earlier // PAGE * PAGE
            earlier, reused = reply.usage.prompt_tokens, reused + hit
            messages += [{"role": "assistant", "content": reply.choices[0].message.content}, user("Go on.")]
        assert reused >= 2 * PAGE
        assert counts("pewter_cached_tokens_total")[home] == cached[home] + reused
        assert counts("pewter_prompt_tokens_total")[other] == computed[other]


def parts(text: str, kind: str = "text") -> list[dict[str, str]]:
    return [{"type": kind, "text": text}]


LONG = {"role": "system", "content": "Many instructions. " * 5000}
DEVELOPER = {"role": "developer", "content": "Be brief."}
# A path, and the body of a conversation that opens with a text and goes on with more messages.
SHAPES: dict[str, tuple[str, Callable[[str, list[Any]], dict[str, Any]]]] = {
    "plain": (CHAT, lambda text, more: {"messages": [user(text), *more]}),
    "shared system prompt": (CHAT, lambda text, more: {"messages": [SYSTEM, user(text), *more]}),
    "long system prompt": (CHAT, lambda text, more: {"messages": [LONG, user(text), *more]}),
    "parts": (CHAT, lambda text, more: {"messages": [SYSTEM, DEVELOPER, user(parts(text)), *more]}),
    "escapes": (CHAT, lambda text, more: {"messages": [user(f'你好 🎉 C:\\users\\ "{text}"'), *more]}),
    "cache key": (CHAT, lambda text, more: {"messages": [user(str(more))], "prompt_cache_key": text}),
    "anthropic": (
        "/v1/messages",
        lambda text, more: {"max_tokens": 1, "messages": [user(text if more else parts(text)), *more]},
    ),
    "responses": ("/v1/responses", lambda text, more: {"input": [user(text), *more] if more else text}),
    "responses in parts": (
        "/v1/responses",
        lambda text, more: {"input": [DEVELOPER, user(parts(text, "input_text")), *more]},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_conversations_spread_and_each_stays(proxy: Proxy, shape: str) -> None:
    path, body = SHAPES[shape]
    later = [{"role": "assistant", "content": "Yes."}, user("And then?")]
    homes = [proxy.replica_for(body(f"Topic {n}", []), path) for n in range(24)]
    assert min(homes.count("a"), homes.count("b")) >= 5
    for turns in [1, 2]:
        assert [proxy.replica_for(body(f"Topic {n}", later * turns), path) for n in range(24)] == homes


def test_a_conversation_stays_when_it_outgrows_the_proxys_buffer(proxy: Proxy) -> None:
    later = [{"role": "assistant", "content": "Yes. " * 150_000}, user("And then?")]
    for name in "ab":
        assert proxy.replica_for({"messages": proxy.opening_for(name)["messages"] + later}) == name


def test_a_session_header_outranks_the_body(proxy: Proxy) -> None:
    a, b = proxy.opening_for("a"), proxy.opening_for("b")
    homes = [proxy.replica_for(a, X_Session_Id=f"session-{n}") for n in range(24)]
    assert set(homes) == {"a", "b"}
    assert [proxy.replica_for(b, X_Session_Id=f"session-{n}") for n in range(24)] == homes


def test_the_replicas_still_guard_host_and_origin(proxy: Proxy) -> None:
    body = proxy.opening_for("a") | {"max_tokens": 1}
    for headers, status in [
        ({"Host": f"{PUBLIC}:8000", "Origin": f"http://{PUBLIC}:8000"}, 200),
        ({"Host": PUBLIC, "Origin": f"https://{PUBLIC}"}, 200),
        ({"Host": PUBLIC, "Origin": "http://other.example.com"}, 403),
        ({"Host": "other.example.com"}, 403),
    ]:
        with proxy.post(body, CHAT, **headers) as response:
            assert response.status == status, headers


def test_killing_a_replica_fails_only_the_requests_in_flight_on_it(tmp_path: Path) -> None:
    with running_proxy(tmp_path) as proxy, ExitStack() as stack:
        openings = {name: proxy.opening_for(name) for name in "ab"}
        streaming = {"stream": True, "ignore_eos": True}
        doomed = stack.enter_context(proxy.post(openings["a"] | streaming | {"max_tokens": 4000}))
        spared = stack.enter_context(proxy.post(openings["b"] | streaming | {"max_tokens": 96}))
        # Events come through while the replies are being written: nothing buffers them.
        assert doomed.readline().startswith(b"data:") and spared.readline().startswith(b"data:")
        assert [replica.metric("pewter_replies_running") for replica in proxy.replicas.values()] == [1, 1]

        victim = proxy.replicas["a"]
        victim.process.kill()
        victim.process.wait()
        assert [proxy.answered_by(openings[name]) for name in "aab"] == ["b"] * 3
        # "+1" is a request that was tried on a, which the checks still took for healthy.
        wait_until(lambda: "/+1 " in proxy.log.read_text())
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            doomed.read()
        assert spared.read().endswith(b"data: [DONE]\n\n")

        wait_until(lambda: "replicas/a is DOWN" in proxy.log.read_text())
        assert proxy.answered_by(openings["a"]) == "b"
        start_replica(stack, "--port", str(victim.port))
        wait_until(lambda: "replicas/a is UP" in proxy.log.read_text())
        assert [proxy.answered_by(openings[name]) for name in "ab"] == ["a", "b"]


def test_a_client_that_leaves_cancels_its_reply(proxy: Proxy) -> None:
    endless = proxy.opening_for("a") | {"ignore_eos": True, "max_tokens": 8000}
    for stream in [True, False]:
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.port)) as connection:
            body = json.dumps(endless | {"stream": stream})
            connection.request("POST", CHAT, body, {"Content-Type": "application/json"})
            wait_until(lambda: proxy.replicas["a"].metric("pewter_replies_running") == 1)
        wait_until(lambda: proxy.replicas["a"].metric("pewter_replies_running") == 0)
