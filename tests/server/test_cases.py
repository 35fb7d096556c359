"""What models really write, behind real templates. A file in cases/ has a script, requests and answers."""

import json
from collections.abc import Callable
from pathlib import Path

import pytest
import scripted
from conftest import TEMPLATES, Server
from wire import post, reply


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("cases/*.json")), ids=lambda path: path.stem
)
def test_case(path: Path, tmp_path: Path, serve: Callable[..., Server]) -> None:
    case = json.loads(path.read_text())
    template, requests = TEMPLATES / case.pop("template"), case.pop("requests")
    server = serve("-m", scripted.build(tmp_path, **case), "--chat-template", template)
    for request in requests:
        if request["gives"] is None:
            # Its grammar forbids the script, so all that can be known is that it is taken.
            assert post(server, request["route"], request["body"])["usage"]["completion_tokens"] > 0
            continue
        for stream in [False, True]:
            assert reply(server, request["route"], {**request["body"], "stream": stream}) == request["gives"]
