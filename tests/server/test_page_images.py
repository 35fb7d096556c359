"""The page's tab for images in headless Chromium."""

import base64
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from canned import Canned, event
from common import wait_until
from conftest import FIXTURES, Server, image_model
from playwright.sync_api import Locator, Page, expect

PICTURE = FIXTURES / "attachments" / "rings.png"
ENCODED = base64.b64encode(PICTURE.read_bytes()).decode()


@pytest.fixture
def canned(server: Server, page: Page) -> Iterator[Canned]:
    """With a model for each tab, and that for images in view."""
    with Canned(server.url) as canned:
        canned.models["painter"] = {"chat": False, "image_generation": True, "image_references": True}
        threading.Thread(target=canned.serve_forever, args=[0.05], daemon=True).start()
        page.goto(canned.url)
        tab(page, "Images").click()
        yield canned
        canned.shutdown()


def tab(page: Page, name: str) -> Locator:
    return page.get_by_role("tab", name=name)


def field(page: Page, name: str) -> Locator:
    return page.get_by_label(name, exact=True)


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name, exact=True)


def results(page: Page) -> Locator:
    return field(page, "Results").get_by_role("listitem")


def generate(page: Page, prompt: str, **settings: str) -> None:
    for name, value in {"prompt": prompt, **settings}.items():
        field(page, name.title()).fill(value)
    button(page, "Generate").click()


def progress(done: float, stage: str, index: int = 0) -> bytes:
    return event({"type": "pewter.progress", "index": index, "stage": stage, "done": done})


def made(seed: int) -> bytes:
    return event({"type": "image_generation.completed", "b64_json": ENCODED, "seed": seed, "size": "96x64"})


def test_a_real_model_makes_edits_and_is_cancelled(serve: Callable[..., Server], page: Page) -> None:
    server = serve("-m", image_model("flux2-klein"))
    page.goto(server.url)
    expect(field(page, "Prompt")).to_be_focused()
    expect(page.get_by_role("tab")).to_have_text(["Images"])
    generate(page, "Rocks", size="112x80", steps="2", seed="7")
    expect(results(page).get_by_role("img")).to_have_js_property("naturalWidth", 112)
    button(page, "Edit the image with seed 7").click()
    generate(page, "Moss", size="", seed="9")
    expect(results(page)).to_contain_text(["Seed 9 · 112x80", "Seed 7 · 112x80"])

    generate(page, "Moss", size="100x80")
    expect(page.get_by_role("alert")).to_contain_text("16")
    generate(page, "Moss", size="1024x1024", steps="1000")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile("."))
    button(page, "Cancel").click()
    wait_until(lambda: server.metric("pewter_replies_cancelled_total") == 1)


def test_the_settings_are_sent_and_the_images_come_with_progress(canned: Canned, page: Page) -> None:
    gates = [threading.Event() for _ in range(3)]
    halfway = [made(7), progress(0.5, "step 2 of 4", 1)]
    canned.replies = [[gates[0], progress(0, "reading the prompt"), gates[1], *halfway, gates[2], made(8)]]
    html = '<img src="x.png" onerror="alert(1)"><b>&lt;</b>'
    generate(page, html, size="96 × 64", steps="4", seed="0", count="2")
    stage = page.locator("#stage")
    expect(stage).to_have_text("Waiting for the model")
    started = time.monotonic()
    gates[0].set()
    expect(stage).to_have_text("Image 1 of 2 · reading the prompt")
    time.sleep(1.5)
    gates[1].set()
    expect(stage).to_have_text(re.compile(r"^Image 2 of 2 · step 2 of 4 · about \d+ s left$"))
    assert 2 <= int(stage.inner_text().split()[-3]) <= time.monotonic() - started + 1
    expect(page.get_by_role("progressbar")).to_have_js_property("value", 0.5)
    expect(page.get_by_role("status")).to_have_text("Image 1 of 2 is ready")
    gates[2].set()

    expect(results(page)).to_contain_text(["Seed 7", "Seed 8"])
    expect(page.get_by_role("progressbar")).to_be_hidden()
    expect(page.get_by_role("img", name=html)).to_have_count(2)
    expect(results(page).locator("p")).to_have_text([html, html])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the image with seed 8").click()
    assert download.value.suggested_filename == "pewter-8.png"
    assert Path(download.value.path()).read_bytes() == PICTURE.read_bytes()
    settings = {"size": "96x64", "steps": 4, "seed": 0, "n": 2}
    assert canned.requests == [
        {"model": "painter", "prompt": html, "stream": True, "progress": True} | settings
    ]
    assert canned.routes == ["v1/images/generations"]


def test_pictures_make_it_an_edit_and_stay_for_the_next(canned: Canned, page: Page) -> None:
    canned.replies = [[made(1)], [made(2)]]
    with page.expect_file_chooser() as chooser:
        button(page, "Add pictures").click()
    chooser.value.set_files([PICTURE, PICTURE.with_name("stripes.png"), PICTURE.with_name("chirp.wav")])
    expect(page.get_by_role("alert")).to_contain_text("chirp.wav was not attached")
    button(page, "Remove stripes.png").click()
    generate(page, "Warmer")
    button(page, "Edit the image with seed 1").click()
    generate(page, "Both")
    expect(results(page)).to_contain_text(["Seed 2", "Seed 1"])
    sent = {"image_url": f"data:image/png;base64,{ENCODED}"}
    assert [request["images"] for request in canned.requests] == [[sent], [sent, sent]]
    assert canned.routes == ["v1/images/edits"] * 2
    assert not {"size", "steps", "seed"} & canned.requests[0].keys()


def test_the_keyboard_is_enough(canned: Canned, page: Page) -> None:
    canned.replies = [[progress(0.1, "step 1 of 4"), threading.Event()] for _ in range(2)]
    page.keyboard.press("ArrowRight")
    expect(tab(page, "Chat")).to_be_focused()
    expect(page.get_by_role("tabpanel", name="Chat").get_by_label("Message")).to_be_visible()
    for key in ["ArrowLeft", "Tab", "Tab", "a", "Shift+Enter", "b", "Enter"]:
        page.keyboard.press(key)
    expect(tab(page, "Images")).to_have_attribute("aria-selected", "true")
    expect(page.locator("#stage")).to_have_text("Step 1 of 4")
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Cancelled")
    assert canned.requests[0]["prompt"] == "a\nb"

    button(page, "Generate").press("Enter")
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    expect(button(page, "Generate")).to_be_focused()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_errors_are_shown_and_lose_nothing(canned: Canned, page: Page) -> None:
    canned.replies = [
        (400, json.dumps({"error": {"message": "<b>Too large</b>"}})),
        [made(1), event({"error": {"message": "Device lost"}})],
        [made(2)],
    ]
    for count, shown in enumerate(["<b>Too large</b>", "Device lost", "closed before"]):
        generate(page, "Precious words", count="2")
        expect(page.get_by_role("alert")).to_contain_text(shown)
        expect(results(page)).to_have_count(count)
        expect(field(page, "Prompt")).to_have_value("Precious words")


def test_a_phone_fits_both_tabs(canned: Canned, page: Page) -> None:
    page.set_viewport_size({"width": 320, "height": 560})
    canned.replies = [[made(999_999_999_999_999)]]
    generate(page, "wide" * 60)
    expect(results(page)).to_have_count(1)
    for selector in ["html", "#images"]:
        assert page.locator(selector).evaluate("node => node.scrollWidth <= node.clientWidth")
    for control in [
        tab(page, "Chat"),
        field(page, "Image model"),
        field(page, "Count"),
        button(page, "Generate"),
    ]:
        expect(control).to_be_in_viewport(ratio=1)
    tab(page, "Chat").click()
    for name in ["System prompt", "New chat", "Send"]:
        expect(button(page, name)).to_be_in_viewport(ratio=1)
