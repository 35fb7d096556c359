"""The chat page in headless Chromium."""

import base64
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from canned import DONE, Canned, delta, event, saying
from conftest import FIXTURES, SMOLLM2, Server
from playwright.sync_api import Locator, Page, expect


@pytest.fixture
def canned(server: Server, page: Page) -> Iterator[Canned]:
    with Canned(server.url) as canned:
        threading.Thread(target=canned.serve_forever, args=[0.05], daemon=True).start()
        page.goto(canned.url)
        expect(page.get_by_label("Model", exact=True)).to_have_value("first")
        yield canned
        canned.shutdown()


def box(page: Page) -> Locator:
    return page.get_by_label("Message")


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name, exact=True)


def send(page: Page, text: str) -> None:
    box(page).fill(text)
    box(page).press("Enter")


def ask(page: Page, text: str) -> Locator:
    """Sends a message and waits for the end of its reply."""
    count = page.locator(".reply").count()
    send(page, text)
    expect(page.locator(".reply:not([aria-busy])")).to_have_count(count + 1)
    return page.locator(".reply").last


def said(request: Any) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in request["messages"]]


def steer(page: Page, **fields: object) -> None:
    """Adds fields to the page's requests, to make a real model's reply repeatable."""
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def test_a_real_model_answers_and_its_speed_is_shown(server: Server, page: Page) -> None:
    fetched: list[str] = []
    page.on("request", lambda request: fetched.append(request.url))
    steer(page, temperature=0, max_tokens=24)
    response = page.goto(server.url)
    assert response and response.headers["content-security-policy"].startswith("default-src 'none';")
    assert "unsafe" not in response.headers["content-security-policy"]

    reply = ask(page, "What is the capital of France?")
    expect(reply.locator(".answer")).to_contain_text("Paris")
    expect(reply.locator(".figures")).to_have_text(re.compile(r"^smollm2 · \d+ tokens"))
    assert [url for url in fetched if not url.startswith(f"{server.url}/")] == []


def test_stop_keeps_the_text_so_far_and_ends_the_work(server: Server, page: Page) -> None:
    steer(page, temperature=0, ignore_eos=True)
    page.goto(server.url)
    before = server.metric("pewter_generated_tokens_total")
    send(page, "Tell me a long story.")
    expect(page.locator(".reply[aria-busy] .figures")).to_contain_text("tokens/s")
    button(page, "Stop").click()

    expect(page.locator(".note")).to_have_text("Stopped")
    expect(page.locator(".answer")).not_to_be_empty()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(box(page)).to_be_focused()
    deadline = time.monotonic() + 20
    while server.metric("pewter_replies_running") > 0:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert server.metric("pewter_generated_tokens_total") - before < 1000


def test_a_key_is_asked_for_until_it_is_right(serve: Callable[..., Server], page: Page) -> None:
    server = serve("-m", f"locked={SMOLLM2}", "--api-key", "sesame")
    steer(page, max_tokens=2)
    page.goto(server.url)
    dialog = page.get_by_role("dialog")
    button(page, "Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")

    send(page, "Hello")
    dialog.locator("input").fill("wrong")
    page.keyboard.press("Enter")
    expect(dialog).to_contain_text("refused that key")
    dialog.locator("input").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.locator(".question")).to_have_text("Hello")
    expect(page.locator(".note")).to_have_text("Cut off at the length limit")

    page.reload()
    expect(page.get_by_label("Model", exact=True)).to_have_value("locked")
    assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def test_a_request_has_the_model_the_system_prompt_and_the_turns(canned: Canned, page: Page) -> None:
    canned.replies = [[delta(reasoning_content="Hm."), *saying("One.")], saying("Two."), saying("Three.")]
    models = page.get_by_label("Model", exact=True)
    expect(models.locator("option")).to_have_text(["first", "second"])
    models.select_option("second")
    button(page, "System prompt").click()
    page.keyboard.type("Be brief.")
    # Users' browsers hold these names already.
    kept = page.evaluate("({...localStorage})")
    assert (kept["pewter.v1.system"], kept["pewter.v1.model"]) == ("Be brief.", "second")
    page.reload()
    expect(models).to_have_value("second")

    ask(page, "A")
    ask(page, "B")
    button(page, "New chat").click()
    ask(page, "C")
    system = ("system", "Be brief.")
    assert [request["model"] for request in canned.requests] == ["second"] * 3
    assert said(canned.requests[1]) == [system, ("user", "A"), ("assistant", "One."), ("user", "B")]
    assert said(canned.requests[2]) == [system, ("user", "C")]


def test_reasoning_streams_apart_and_the_rate_is_of_counted_tokens(canned: Canned, page: Page) -> None:
    go_on = threading.Event()
    answer = delta(content="Voilà 🎉")
    cut = answer.index("🎉".encode()) + 2
    usage = event({"choices": [], "usage": {"completion_tokens": 41}})
    canned.replies = [
        [delta(reasoning_content="Let me *see*."), answer[:cut], go_on, answer[cut:], usage, DONE]
    ]
    started = time.monotonic()
    send(page, "Think.")
    expect(page.locator("summary")).to_have_text("Reasoning…")
    expect(page.locator(".thoughts")).to_be_hidden()
    page.locator("summary").press("Enter")
    expect(page.locator(".thoughts em")).to_be_visible()
    time.sleep(0.5)
    go_on.set()

    expect(page.locator(".answer")).to_have_text("Voilà 🎉")
    expect(page.locator(".figures")).to_contain_text("first · 41 tokens")
    rate = float(page.locator(".figures").inner_text().split()[-2])
    assert 40 / (time.monotonic() - started) - 0.1 < rate <= 40 / 0.5


def test_the_keyboard_is_enough(canned: Canned, page: Page) -> None:
    canned.replies = [[delta(content="Partly"), threading.Event()], saying("Wholly.")]
    expect(box(page)).to_be_focused()
    for key in ["Enter", "a", "Shift+Enter", "b", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".answer")).to_have_text("Partly")
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped")
    page.keyboard.press("Shift+Tab")
    expect(button(page, "Retry")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).to_have_text("Wholly.")
    assert [said(request) for request in canned.requests] == [[("user", "a\nb")]] * 2


def test_a_new_chat_drops_the_reply_being_written(canned: Canned, page: Page) -> None:
    canned.replies = [[delta(content="Old"), threading.Event()], saying("New")]
    send(page, "A")
    expect(page.locator(".answer")).to_have_text("Old")
    button(page, "New chat").click()
    expect(ask(page, "B").locator(".answer")).to_have_text("New")
    assert said(canned.requests[1]) == [("user", "B")]


def test_errors_are_shown_and_lose_no_text(canned: Canned, page: Page) -> None:
    alert = page.get_by_role("alert")
    for status, body, shown in [
        (400, json.dumps({"error": {"message": "<b>Too long</b>"}}), "<b>Too long</b>"),
        (502, "<html>No replica</html>", "The server answered 502 Bad Gateway."),
    ]:
        canned.replies = [(status, body)]
        send(page, "Precious words")
        expect(alert).to_have_text(shown)
        expect(box(page)).to_have_value("Precious words")
        expect(page.locator(".turn")).to_have_count(0)

    for ending, shown in [
        (event({"error": {"message": "Device lost"}}), "Device lost"),
        (b"", "closed before"),
    ]:
        canned.replies = [[delta(content="Half"), ending]]
        reply = ask(page, "Go on")
        expect(alert).to_contain_text(shown)
        expect(reply.locator(".answer")).to_have_text("Half")
        expect(reply.locator(".note")).to_have_text("Incomplete")

    page.context.set_offline(True)
    button(page, "Retry").click()
    expect(alert).to_contain_text("cannot be reached")
    expect(page.locator(".answer")).to_have_text(["Half", "Half"])


def test_html_stays_text_and_nothing_is_fetched(canned: Canned, page: Page) -> None:
    html = '<img src="x.png" onerror="alert(1)"><script>alert(2)</script><b>&lt;</b>'
    links = [
        "[a](javascript:alert(3))",
        "[b](JaVaScRiPt:alert(4))",
        "[c](data:text/html,x)",
        "[d](/metrics)",
        "<javascript:alert(5)>",
    ]
    blocks = [html, f"# {html}", f"- **{html}** x", f"`{html}`", f"```{html}\n{html}\n```", f"|{html}|\n|-|"]
    text = "\n\n".join([*blocks, *links, f"![picture]({canned.url}y.png)"])
    canned.replies = [[delta(reasoning_content=html), *saying(text)]]
    fetched: list[str] = []
    page.on("request", lambda request: fetched.append(request.url))

    reply = ask(page, html)
    assert page.locator(".question").text_content() == html
    assert reply.locator(".thoughts").text_content() == html
    shown = reply.locator(".answer").text_content() or ""
    assert shown.count(html) == len(blocks)
    assert all(link in shown for link in links)
    expect(page.locator("main :is(img, script, b)")).to_have_count(0)
    expect(reply.locator("a")).to_have_text(["picture"])
    assert [url for url in fetched if not url.endswith("icon.svg")] == [f"{canned.url}v1/chat/completions"]


def test_code_is_copied_exactly(canned: Canned, page: Page) -> None:
    code = "if a < b:\n\n\tprint('**é**')"
    text = f"So:\n\n```python\n{code}\n```"
    canned.replies = [saying(text)]
    reply = ask(page, "Code, please.")
    for title, expected in [("Copy the code", code), ("Copy the reply", text)]:
        reply.get_by_title(title).click()
        expect(reply.get_by_title(title)).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == expected
        # The second copy is made as over plain HTTP from another machine, without this function.
        page.evaluate("navigator.clipboard.writeText = undefined")


@pytest.mark.parametrize(("scheme", "is_light"), [("light", True), ("dark", False)])
def test_a_phone_fits_the_page_in_its_colours(
    canned: Canned, page: Page, scheme: Any, is_light: bool
) -> None:
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 320, "height": 560})
    word = "wide" * 60
    canned.replies = [saying(f"{word}\n```\n{word}\n```\n|{word}|\n|-|\n\n" + "Long.\n\n" * 40 + "End.")]
    ask(page, word)
    for name in ["System prompt", "New chat", "Send", "Retry"]:
        expect(button(page, name)).to_be_in_viewport(ratio=1)
    for selector in ["html", "main"]:
        assert page.locator(selector).evaluate("node => node.scrollWidth <= node.clientWidth")
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) > 128) == is_light


def test_the_view_stays_where_the_reader_scrolled(canned: Canned, page: Page) -> None:
    go_on = threading.Event()
    canned.replies = [[delta(content="Top\n\n" + "Line\n\n" * 60 + "Middle"), go_on, *saying("\n\nBottom")]]
    send(page, "Lines, please.")
    expect(page.get_by_text("Middle")).to_be_in_viewport()
    page.get_by_text("Middle").hover()
    page.mouse.wheel(0, -10_000)
    expect(page.get_by_text("Top", exact=True)).to_be_in_viewport()
    go_on.set()
    expect(page.get_by_text("Bottom")).to_be_attached()
    expect(page.get_by_text("Top", exact=True)).to_be_in_viewport()


# Draws text that arrives `step` characters at a time. Returns the result, without the elements and
# attributes that only serve the layout, and how many characters were drawn on the way.
DRAW = """async ([text, step]) => {
  const { Markdown } = await import("./page/markdown.js");
  const root = document.createElement("div");
  const markdown = new Markdown(root);
  const observer = new MutationObserver(() => {});
  observer.observe(root, { childList: true, subtree: true });
  let drawn = 0;
  for (let at = 0; at < text.length; at += step) {
    markdown.write(text.slice(at, at + step));
    for (const { addedNodes } of observer.takeRecords()) {
      for (const node of addedNodes) drawn += node.textContent.length;
    }
  }
  markdown.end();
  const tags = /<figcaption.*?figcaption>|<.?(span|div|figure|thead|tbody)\\b[^>]*>/g;
  const attributes = / (title|target|rel|tabindex)="[^"]*"/g;
  return [root.innerHTML.replace(tags, "").replace(attributes, ""), drawn];
}"""

MARKDOWN = {
    "# A\n### B *c* ##\n#no": "<h2>A</h2><h4>B <em>c</em></h4><p>#no</p>",
    "a\r\nb\r\n\r\n---\nc": "<p>a<br>b</p><hr><p>c</p>",
    "**a** *b* __c__ ~~d~~": "<p><strong>a</strong> <em>b</em> <strong>c</strong> <del>d</del></p>",
    "***a*** *b**c**d*": "<p><em><strong>a</strong></em> <em>b<strong>c</strong>d</em></p>",
    "2 * 3 * 4, a_b_c, **open, \\*e\\*": "<p>2 * 3 * 4, a_b_c, **open, *e*</p>",
    "**注意：**这是": "<p><strong>注意：</strong>这是</p>",
    "`*a*` `` ` `` `b": "<p><code>*a*</code> <code>`</code> `b</p>",
    "- a\n  - b\n- c\n\nd": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul><p>d</p>",
    "3. a\n\n4. b\n  * c": '<ol start="3"><li><p>a</p></li><li><p>b</p><ul><li><p>c</p></li></ul></li></ol>',
    "- a\n  ```\n  b\n\n   c\n  ```": "<ul><li><p>a</p><pre><code>b\n\n c</code></pre></li></ul>",
    "> a\n> > b\n\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "````md\n```\n# a\n```\n````\nb": "<pre><code>```\n# a\n```</code></pre><p>b</p>",
    "~~~\nunclosed": "<pre><code>unclosed</code></pre>",
    "x\n| a | b |\n|---|--:|\n| *c* | d\\|e |\n| f |\ny": (
        '<p>x</p><table><tr><th>a</th><th class="right">b</th></tr>'
        '<tr><td><em>c</em></td><td class="right">d|e</td></tr>'
        '<tr><td>f</td><td class="right"></td></tr></table><p>y</p>'
    ),
    "a | b\nc": "<p>a | b<br>c</p>",
    "[*a*](https://example.com/b_(c)) <mailto:d@example.com>": (
        '<p><a href="https://example.com/b_(c)"><em>a</em></a> '
        '<a href="mailto:d@example.com">mailto:d@example.com</a></p>'
    ),
    "(http://example.com/a_b_).": '<p>(<a href="http://example.com/a_b_">http://example.com/a_b_</a>).</p>',
}


def test_markdown_is_the_same_however_it_is_cut(canned: Canned, page: Page) -> None:
    for text, html in MARKDOWN.items():
        for step in [1, 3, 1000]:
            assert page.evaluate(DRAW, [text, step])[0] == html, (text, step)


def test_drawing_is_linear_in_the_length_of_a_reply(canned: Canned, page: Page) -> None:
    shapes = [
        ("", "Some *words*. "),
        ("", "A line\n"),
        ("", "- item\n"),
        ("```\n", "code\n"),
        ("a|b\n-|-\n", "c|d\n"),
    ]
    for start, unit in shapes:
        short, long = (page.evaluate(DRAW, [start + unit * count, 16])[1] for count in [1000, 4000])
        assert long < 6 * short, unit


def test_unbalanced_markdown_does_not_hang_the_page(canned: Canned, page: Page) -> None:
    for unit in ["*a ", "a* _b ", "[", "[a](", "> ", "- ", "`a``", "|", " ", "http://a(", "<http:"]:
        started = time.monotonic()
        page.evaluate(DRAW, [unit * (100_000 // len(unit)) + "end", 1000])
        assert time.monotonic() - started < 10, unit


def give(page: Page, how: str, name: str) -> None:
    """Pastes or drops a fixture, with a name but no type."""
    script = """([how, name, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], name));
        const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
        const kind = how === "paste" ? ClipboardEvent : DragEvent;
        document.activeElement.dispatchEvent(new kind(how, options));
    }"""
    box(page).focus()
    page.evaluate(script, [how, name, list((FIXTURES / "attachments" / name).read_bytes())])


def test_attachments_are_chosen_pasted_dropped_and_sent(serve: Callable[..., Server], page: Page) -> None:
    server = serve("-m", FIXTURES / "llama", "-m", FIXTURES / "gemma4")
    files, sent = FIXTURES / "attachments", []
    steer(page, max_tokens=3, ignore_eos=True, temperature=0)
    page.on(
        "request", lambda request: sent.extend([request.post_data_json] if request.method == "POST" else [])
    )
    page.goto(server.url)
    model, unsent = page.get_by_label("Model", exact=True), page.locator("#unsent li")
    expect(model).to_have_value("llama")
    expect(button(page, "Attach")).to_be_hidden()
    give(page, "drop", "rings.png")
    expect(page.get_by_role("alert")).to_contain_text("this model takes only text")

    model.select_option("gemma4")
    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    chooser.value.set_files([files / "stripes.png", files / "replies.json"])
    expect(page.get_by_role("alert")).to_contain_text("replies.json was not attached")
    give(page, "paste", "rings.png")
    give(page, "drop", "chirp.wav")
    button(page, "Remove stripes.png").click()
    expect(unsent.locator("img")).to_have_js_property("naturalWidth", 96)
    expect(unsent.locator("audio")).to_have_js_property("duration", 0.5)

    # A refused message comes back whole.
    model.select_option("llama")
    send(page, "What is this?")
    expect(page.get_by_role("alert")).to_contain_text("takes no pictures")
    expect(unsent).to_have_count(2)
    model.select_option("gemma4")
    ask(page, "What is this?")
    expect(unsent).to_have_count(0)
    expect(page.locator(".turn img")).to_have_js_property("naturalWidth", 96)
    give(page, "paste", "stripes.png")
    ask(page, "")

    def encoded(name: str) -> str:
        return base64.b64encode((files / name).read_bytes()).decode()

    first, _, second = (message["content"] for message in sent[-1]["messages"])
    assert first[0]["image_url"]["url"].endswith(f";base64,{encoded('rings.png')}")
    assert first[1]["input_audio"] == {"data": encoded("chirp.wav"), "format": "wav"}
    assert (first[2]["text"], [part["type"] for part in second]) == ("What is this?", ["image_url"])
    expect(page.get_by_role("alert")).to_be_hidden()
