"""Many clients, and long prompts, against the real SmolLM2."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from common import MODEL, openai_client, wait_until
from conftest import Server

PAGE = 64
# Steps of other shapes round differently, so a reply may part from its twin where the two likeliest tokens
# are this close in log probability.
NEAR_TIE = 0.25
THINGS = ["tin", "rain", "bread", "a violin", "the moon", "a ferry", "chess", "a fox"]
QUESTIONS = ["Describe {}.", "Write a poem about {}.", "Why do people like {}?", "Tell a story about {}."]


def test_32_clients_get_what_they_get_alone_while_others_leave(server: Server) -> None:
    client = openai_client(server)
    prompts = [question.format(thing) for question in QUESTIONS for thing in THINGS]

    def ask(prompt: str, **options: Any) -> Any:
        messages: Any = [{"role": "system", "content": "Help."}, {"role": "user", "content": prompt}]
        return client.chat.completions.create(model=MODEL, messages=messages, temperature=0, **options)

    alone = [ask(prompt, max_tokens=16, logprobs=True, top_logprobs=2).choices[0] for prompt in prompts]
    steps, cancelled = server.metric("pewter_steps_total"), server.metric("pewter_replies_cancelled_total")
    start = threading.Barrier(40)

    def stay(prompt: str) -> str:
        start.wait()
        return "".join(
            chunk.choices[0].delta.content or "" for chunk in ask(prompt, max_tokens=16, stream=True)
        )

    def leave(after: int) -> None:
        start.wait()
        with ask(prompts[after], stream=True, extra_body={"ignore_eos": True}) as stream:
            for _ in range(after + 2):
                next(stream)

    with ThreadPoolExecutor(40) as pool:
        leaving = pool.map(leave, range(8))
        together = list(pool.map(stay, prompts))
        list(leaving)

    parted = [
        (choice, text) for choice, text in zip(alone, together, strict=True) if text != choice.message.content
    ]
    for choice, text in parted:
        for token in choice.logprobs.content:
            if not text.startswith(token.token):
                best, second = token.top_logprobs
                assert best.logprob - second.logprob < NEAR_TIE, (choice.message.content, text)
                break
            text = text.removeprefix(token.token)
        else:
            raise AssertionError(f"{choice.message.content!r} went on with {text!r}")
    print(f"{len(parted)} of 32 replies parted at a near-tie")
    assert len(parted) <= 8

    wait_until(lambda: server.metric("pewter_replies_running") == 0)
    assert server.metric("pewter_kv_pages_in_use") == 0
    assert server.metric("pewter_replies_cancelled_total") == cancelled + 8
    # One at a time they would have taken about 500.
    assert server.metric("pewter_steps_total") - steps < 150


def test_a_repeated_prefix_is_not_computed_again(server: Server) -> None:
    client = openai_client(server)
    system = "".join(f"Shelf {number:03} holds tin.\n" for number in range(400))

    def ask(question: str) -> tuple[Any, float]:
        before = server.metric("pewter_prompt_tokens_total")
        messages: Any = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        usage = client.chat.completions.create(model=MODEL, messages=messages, max_tokens=1).usage
        return usage, server.metric("pewter_prompt_tokens_total") - before

    usage, computed = ask("Where is tin?")
    assert computed == usage.prompt_tokens >= 4000
    for question in ["Where is tin?", "Where is lead?"]:
        usage, computed = ask(question)
        print(f"{computed:.0f} of {usage.prompt_tokens} tokens were computed again")
        assert computed == usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens <= PAGE
