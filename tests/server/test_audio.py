"""The real whisper-tiny through OpenAI's client, against transformers (tools/reference/oracle_sound.py)."""

import json
from collections.abc import Callable

import pytest
from common import openai_client
from conftest import DATA, FIXTURES, Server

SOUND = FIXTURES / "sound"
SHORT, _, _, GERMAN, TRANSLATED, *_ = json.loads((SOUND / "transcripts.json").read_text())


def test_transcriptions_and_translations(serve: Callable[..., Server]) -> None:
    audio = openai_client(serve("-m", DATA / "whisper")).audio
    assert audio.transcriptions.create(model="whisper-1", file=SOUND / "short.mp3").text == SHORT["text"]
    verbose = audio.transcriptions.create(
        model="whisper-1",
        file=SOUND / "german.ogg",
        response_format="verbose_json",
        timestamp_granularities=["segment"],
    )
    assert (verbose.language, verbose.text) == ("german", GERMAN["text"])
    assert [segment.end for segment in verbose.segments or []] == pytest.approx(
        [segment["end"] for segment in GERMAN["segments"]]
    )
    translated = audio.translations.create(
        model="whisper-1", file=SOUND / "spanish.ogg", response_format="text"
    )
    assert translated == TRANSLATED["text"] + "\n"
