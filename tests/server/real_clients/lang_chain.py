"""Follows the set-up in docs/serving.md, which defines the arguments of `main`."""

import sys
from typing import Any

import openai
import pytest
import tiktoken
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI, OpenAIEmbeddings


def read(name: str) -> str:
    """Reads a note."""
    return sys.argv[1] if name == "note" else "There is no such note."


def main(pewter: dict[str, Any], model: ChatOpenAI, embeddings: OpenAIEmbeddings) -> None:
    responses = ChatOpenAI(**pewter, use_previous_response_id=True)
    anthropic = ChatAnthropic(**{**pewter, "base_url": "http://localhost:8080"})
    question = {"messages": [("user", "What does the note say?")]}
    for each in [model, responses, anthropic]:
        agent = create_agent(each, [read])
        print(agent.invoke(question)["messages"][-1].text)
        print(
            "".join(it.text for it, _ in agent.stream(question, stream_mode="messages") if it.type != "tool")
        )

    assert len(embeddings.embed_documents(["Tin is soft.", "Lead is softer."])) == 2
    # OpenAI's vocabulary is a download, so bytes stand in for it.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("cl100k_base", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    tiktoken.registry.ENCODINGS[encoding.name] = encoding
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**pewter).embed_query("Tin is soft.")
