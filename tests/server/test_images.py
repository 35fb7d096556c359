"""Small image models with random weights through OpenAI's client, against `pewter image`."""

import base64
import struct
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openai
import pytest
from common import FRANCE, openai_client, wait_until
from conftest import FIXTURES, PEWTER, Server, image_model

INIT, REFERENCE, MASK = (FIXTURES / "images" / name for name in ["init.png", "input-0.png", "mask.png"])
PROMPT = "Mossy rocks, à l'aube"
ASK: Any = {"prompt": PROMPT, "size": "112x80", "extra_body": {"seed": 7, "steps": 2}}


@pytest.fixture(scope="module")
def painters() -> Iterator[Server]:
    models = [f"{name}={image_model(name)}" for name in ["flux2-klein", "z-image"]]
    with Server("-m", models[0], "-m", models[1], "-m", FIXTURES / "llama") as running:
        yield running


def chunks(png: bytes, *kinds: bytes) -> bytes:
    """The contents of a PNG file's chunks of these kinds."""
    assert png.startswith(b"\x89PNG")
    found, at = b"", 8
    while at < len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        found += png[at + 8 : at + 8 + length] if kind in kinds else b""
        at += length + 12
    return found


def pixels(image: Any) -> bytes:
    return chunks(base64.b64decode(image.b64_json), b"IHDR", b"IDAT")


@pytest.fixture
def command(tmp_path: Path) -> Callable[..., bytes]:
    """The pixels that the command line makes of ASK."""

    def run(model: str, *options: str | Path, seed: int = 7) -> bytes:
        output = tmp_path / "out.png"
        output.unlink(missing_ok=True)
        settings = f"--device cpu --size 112x80 --steps 2 --seed {seed}".split()
        arguments = ["image", "-m", image_model(model), PROMPT, "-o", output, *settings, *options]
        subprocess.run([PEWTER, *arguments], stdin=subprocess.DEVNULL, check=True)
        return chunks(output.read_bytes(), b"IHDR", b"IDAT")

    return run


def test_generations_whole_and_streamed(painters: Server, command: Callable[..., bytes]) -> None:
    images = openai_client(painters).images
    expected = [(seed, command("flux2-klein", seed=seed)) for seed in [7, 8]]
    whole: Any = images.generate(model="flux2-klein", n=2, quality="auto", user="me", **ASK)
    assert (whole.size, whole.output_format) == ("112x80", "png")
    assert [(image.seed, pixels(image)) for image in whole.data] == expected
    assert PROMPT.encode() in chunks(base64.b64decode(whole.data[0].b64_json), b"iTXt")

    events: Any = list(images.generate(model="flux2-klein", n=2, stream=True, partial_images=1, **ASK))
    assert {event.type for event in events} == {"image_generation.completed"}
    assert [(event.seed, pixels(event)) for event in events] == expected

    linked: Any = images.generate(model="z-image", response_format="url", output_format="jpeg", **ASK)
    assert linked.data[0].url.startswith("data:image/jpeg;base64,/9j/")


def test_edits_as_forms_and_as_json(painters: Server, command: Callable[..., bytes]) -> None:
    def edit(model: str, **fields: Any) -> Any:
        return openai_client(painters).images.edit(model=model, **(ASK | fields))

    from_both = command("flux2-klein", "--image", INIT, "--image", REFERENCE)
    assert pixels(edit("flux2-klein", image=[INIT, REFERENCE], n=1).data[0]) == from_both
    urls = [
        f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}" for file in [INIT, REFERENCE]
    ]
    assert pixels(edit("flux2-klein", images=[{"image_url": url} for url in urls]).data[0]) == from_both

    weak = edit("flux2-klein", image=INIT, extra_body=ASK["extra_body"] | {"strength": 0.5})
    assert pixels(weak.data[0]) == command("flux2-klein", "--init", INIT, "--strength", "0.5")
    [event] = edit("z-image", image=INIT, mask=MASK, stream=True)
    assert event.type == "image_edit.completed"
    assert pixels(event) == command("z-image", "--init", INIT, "--mask", MASK)


def test_refusals_name_their_field(painters: Server) -> None:
    client = openai_client(painters)
    calls: dict[str, Callable[[], object]] = {
        "quality": lambda: client.images.generate(model="z-image", quality="high", **ASK),
        "markup": lambda: client.images.edit(model="z-image", image=INIT, markup=MASK, **ASK),
        "image": lambda: client.images.edit(model="z-image", image=b"text", stream=True, **ASK),
        "model": lambda: client.chat.completions.create(model="z-image", messages=FRANCE),
    }
    for name, call in calls.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            call()
        assert refusal.value.param == name


def test_closing_a_stream_ends_the_work(painters: Server) -> None:
    images = openai_client(painters).images
    with images.generate(model="z-image", prompt=PROMPT, stream=True, extra_body={"steps": 1000}):
        wait_until(lambda: painters.metric("pewter_replies_running") == 1)
    wait_until(lambda: painters.metric("pewter_replies_cancelled_total") == 1)
    assert painters.metric("pewter_replies_running") == 0


def test_the_parts_of_a_model_are_options(serve: Callable[..., Server]) -> None:
    folder, llama = image_model("flux2-klein-files"), FIXTURES / "llama"
    parts = ["--text-encoder", folder / "Qwen3-Q8_0.gguf", "--vae", folder / "vae.safetensors"]
    server = serve("-m", folder / "flux-2-klein-Q8_0.gguf", *parts, "--tokenizer", folder / "tokenizer.json")
    assert openai_client(server).images.generate(**ASK).model == "flux-2-klein-Q8_0"
    with pytest.raises(RuntimeError, match="exited with 2.*belong to one image model"):
        serve("-m", llama, *parts)
    with pytest.raises(RuntimeError, match="exited with 1.*cannot load big: it is an upscaler"):
        serve("-m", f"big={image_model('esrgan-x4')}")
