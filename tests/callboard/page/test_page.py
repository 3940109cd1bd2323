"""The chat page and the board, in Chromium."""

import json
import re
import runpy

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from callboard import Engine, create_app
from callboard.testing import ScriptedEngine
from tests.conftest import CHAT_MODEL, ROOT
from tests.support.browsing import ENDLESS, PHONE, ask, browser, expect, press, say, spy, visit  # noqa: F401
from tests.support.sites import recording, site

# ruff: noqa: F811


def test_files_come_with_a_policy_and_nothing_else_is_served():
    with site(ScriptedEngine(), api_key="secret") as url, httpx.Client(base_url=url) as client:
        page, script = client.get("/"), client.get("/static/main.js")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert script.headers["content-type"].startswith("text/javascript")
        assert (
            client.get("/static/main.js", headers={"if-none-match": script.headers["etag"]}).status_code
            == 304
        )
        for name in ("missing.js", "..%2Fpage.py", "%00"):
            assert client.get(f"/static/{name}").status_code in (401, 404)


@pytest.mark.slow
def test_stop_aborts_a_real_decode_and_the_chat_goes_on(visit):
    page = visit(Engine(CHAT_MODEL, slots=2, ctx_size=8192, threads=1))
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("12")
    page.get_by_role("button", name="Done").click()
    # A stop that lands between two steps leaves nothing to abort.
    for attempt in range(4):
        say(page, f"{attempt} " + "The stage manager reads the calls. " * 1000)
        expect(page.locator(".figures")).to_contain_text(re.compile(r"Reading [1-9][\d,]* of 7,\d+ tokens"))
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".figures")).to_contain_text("Stopped")
        expect(page.locator("#phase")).to_have_text("idle")
        page.get_by_role("button", name="New conversation").click()
        expect(page.locator(".exchange")).to_have_count(0)
        if page.locator("#figure-aborts").inner_text() != "0":
            break
    expect(page.locator("#figure-aborts")).to_have_text("1")
    assert "aborted after" in page.locator("#step").inner_text()
    exchange = ask(page, "What is the capital of France?")
    expect(exchange).to_contain_text("Paris")
    expect(exchange.locator(".figures")).to_contain_text("tokens/s")


def test_several_answers_regenerate_and_edit(visit):
    engine, prompts = recording("Red", "Green", "Blue", "Why not", "Because", "Edited")
    page = visit(engine)
    page.get_by_label("Number of answers").select_option("3")
    answers = ask(page, "A colour?").locator(".answer")
    expect(answers.locator(".text")).to_have_text(["Red", "Green", "Blue"])
    assert len({answer.bounding_box()["y"] for answer in answers.all()}) == 1
    expect(answers.nth(2).locator(".figures")).to_contain_text(re.compile(r"prompt 9\d% cached"))

    answers.nth(1).get_by_role("button", name="Use this").click()
    page.get_by_label("Number of answers").select_option("1")
    ask(page, "Why?")
    assert "Green" in prompts[-1] and "Red" not in prompts[-1]
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator(".text").last).to_have_text("Because")
    assert prompts[-1] == prompts[-2]

    page.get_by_role("button", name="Edit message").first.click()
    expect(page.locator(".editor:visible")).to_contain_text("without the 1 later question")
    page.get_by_role("textbox", name="Edited message").fill("A fruit?")
    page.get_by_role("button", name="Send edit").click()
    expect(page.locator(".text")).to_have_text(["Edited"])
    assert "A fruit?" in prompts[-1] and "colour" not in prompts[-1]


def test_by_keyboard_alone(visit):
    engine, prompts = recording(ENDLESS, "Short", token_delay=0.01)
    page = visit(engine)
    keyboard = page.keyboard
    expect(page.locator("#connection")).to_have_text("scripted")
    keyboard.type("One")
    keyboard.press("Shift+Enter")
    keyboard.type("Two\n")
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    keyboard.press("Escape")
    expect(page.locator(".regenerate")).to_be_visible()
    expect(page.locator(".figures")).to_contain_text("Stopped")
    keyboard.press("ArrowUp")
    keyboard.type("!\n")
    expect(page.locator("#announcer")).to_have_text("Short")
    assert "One\nTwo!" in prompts[-1]
    expect(page.locator("#message")).to_be_focused()

    expect(page.locator(".regenerate")).to_be_visible()
    reached = set()
    for _ in range(18):
        keyboard.press("Tab")
        reached.add(page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText"))
    assert {"Settings", "Board", "New conversation", "Edit message", "Copy answer", "Regenerate"} <= reached
    latest = int(re.search(r"Step (\d+)", page.locator("#step").inner_text())[1])
    page.locator("#timeline").press("ArrowLeft")
    expect(page.locator("#step")).to_contain_text(f"Step {latest - 1} ")


def test_markdown(visit):
    page = visit(ScriptedEngine())
    cases = {
        "a **b *c*** `*d*` ~~e~~": "<p>a <strong>b <em>c</em></strong> <code>*d*</code> <s>e</s></p>",
        "snake_case_name, 2 * 3 * 4, \\*a\\* and **open": "<p>snake_case_name, 2 * 3 * 4, *a* and **open</p>",
        "# Title\ntext\nmore\n\n---": "<h3>Title</h3><p>text<br>more</p><hr>",
        "2. a\n   - b\n\n3. c": '<ol start="2"><li><p>a</p><ul><li>b</li></ul></li><li><p>c</p></li></ol>',
        "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
        "|a|b|\n|-|-:|\n|1|2|": '<td class="left">1</td><td class="right">2</td>',
        "```py\nif a < 1:  # **b**": '<code><span class="keyword">if</span> a &lt; <span class="number">1</span>:',
        "````\n```\n````\nafter": "<code>```</code></pre></figure><p>after</p>",
        "[a](https://a.example/b_(c))": '<a href="https://a.example/b_(c)"',
        "a\n\n    def __init__(self):": "<code>def __init__(self):</code></pre>",
        "|a|\n|-|\n|`b \\| c`|": "<code>b | c</code>",
        "- [x] a\n- [ ] b": 'checked="">a</li><li><input type="checkbox" disabled="">b',
        "&copy; &lt;b&gt; &#65; `&amp;`": "<p>© &lt;b&gt; A <code>&amp;amp;</code></p>",
        "Title\n==\n[a][b]\n\n[b]: https://a.example": '<h3>Title</h3><p><a href="https://a.example"',
        r"\[ a_1 * b_2 \] \(x\) \[1\]": r"<p><code>\[ a_1 * b_2 \]</code> <code>\(x\)</code> [1]</p>",
        "So\n\\[\na\n=\n\\{b\\}\n\\]\nc": "<code>\\[\na\n=\n\\{b\\}\n\\]</code></pre></figure><p>c</p>",
        "$$a =\nb\n$$\n\nc": "$$</code></p><p>c</p>",
        "See https://a.example/b.": ">https://a.example/b</a>.</p>",
    }
    render = """async (text) => {
        const { renderMarkdown } = await import("./static/markdown.js");
        const [whole, streamed] = [document.createElement("div"), document.createElement("div")];
        renderMarkdown(whole, text);
        for (let end = 0; end <= text.length; end++) renderMarkdown(streamed, text.slice(0, end));
        return [whole.innerHTML, streamed.innerHTML];
    }"""
    for text, html in cases.items():
        whole, streamed = page.evaluate(render, text)
        assert html in whole
        assert streamed == whole

    # Text of any shape stays shallow.
    depth = """async (piece) => {
        const { renderMarkdown } = await import("./static/markdown.js");
        const root = document.createElement("div");
        renderMarkdown(root, piece.repeat(2000) + "x");
        const depth = (node) => [...node.children].reduce((most, child) => Math.max(most, 1 + depth(child)), 0);
        return depth(root);
    }"""
    for piece in (">", "- ", "*a ", "**a _b ", "[", "[a](", "`", "a `` ", " ", "|-", "http://", "a\n", "\\("):
        assert 0 < page.evaluate(depth, piece) < 40


def test_hostile_text_stays_text(visit):
    hostile = """<script>window.hacked = 1</script><img src=x onerror="window.hacked = 1">
[a](javascript:window.hacked=1) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) [d](/v1/models) [e](vbscript:x)
![pixel](https://tracker.example/p.png) [**f**](https://a.example/"onmouseover="window.hacked=1)
```"><svg/onload=alert(1)>
</code><iframe src=x>
```"""
    page = visit(ScriptedEngine(hostile))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    exchange = ask(page, hostile)
    expect(exchange.locator(".text")).to_contain_text("<script>window.hacked = 1</script>")
    assert exchange.locator(".question p").text_content() == hostile
    assert page.locator("#panes :is(script, img, iframe, [onerror], [onload], [onmouseover])").count() == 0
    assert exchange.locator("a").evaluate_all("links => links.map(a => [a.origin, a.rel])") == [
        ["https://tracker.example", "noopener noreferrer"],
        ["https://a.example", "noopener noreferrer"],
    ]
    assert page.evaluate("window.hacked") is None
    assert [url for url in requests if not url.startswith(page.url)] == []


def test_it_asks_for_the_key_under_a_prefix(visit):
    engine = ScriptedEngine("Welcome")
    app = Starlette(routes=[Mount("/a/b", create_app(engine, api_key="secret"))])
    page = visit(engine, server={"app": app}, path="/a/b")
    for key in ("wrong", "secret"):
        expect(page.locator("#unlock")).to_be_visible()
        expect(page.locator("#key-error")).to_be_visible(visible=key == "secret")
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(ask(page, "Hi")).to_contain_text("Welcome")
    page.reload()
    expect(page.locator("#connection")).to_have_text("scripted")
    assert "secret" not in page.evaluate("JSON.stringify(localStorage)")


def test_it_reconnects_and_stops_without_the_server(visit):
    engine, _ = recording(ENDLESS, "Back", ENDLESS, token_delay=0.01)
    page = visit(engine, prepare=spy)
    say(page, "Hi")
    expect(page.locator(".text")).to_contain_text("word")
    page.evaluate("window.socket.close()")
    expect(page.locator(".exchange .error")).to_have_text("The connection was lost.")
    expect(page.locator("#phase")).to_have_text("idle")
    expect(page.locator(".text")).to_contain_text("word")
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator(".text")).to_have_text("Back")

    say(page, "More")
    expect(page.locator(".text").nth(1)).to_contain_text("word")
    page.evaluate("() => { window.held = []; socket.send = (frame) => held.push(JSON.parse(frame).type); }")
    press(page, "Stop")
    expect(page.locator(".figures").last).to_contain_text(re.compile(r"Stopped · \d+ tokens"))
    assert (page.evaluate("held"), engine.status().slots[0].state) == (["cancel"], "generating")


def test_the_board_shows_others_work_without_text_and_only_while_seen(visit):
    page = visit(engine := ScriptedEngine("secret"))
    sent, received = page.sent, page.received

    def complete():
        httpx.post(f"{page.url}v1/completions", json={"prompt": "secret " * 10}).raise_for_status()

    def set_hidden(hidden):
        define = f"Object.defineProperty(document, 'hidden', {{value: {hidden}, configurable: true}})"
        page.evaluate(f"{define}; document.dispatchEvent(new Event('visibilitychange'))")
        expect(page.locator("#phase")).to_have_text("offline" if hidden == "true" else "idle")

    expect(page.locator("#phase")).to_have_text("idle")
    complete()
    complete()
    expect(page.locator("#figure-cached")).to_have_text("69")
    expect(page.locator("#pool")).to_contain_text(f"0 in use · {engine.status().cache.cached} cached")
    colours = """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return new Set(new Uint32Array(data.buffer)).has(0xff34b1f2);
    }"""
    assert page.locator("#timeline").evaluate(colours), "no prefill was drawn"
    assert "secret" not in json.dumps(received)

    set_hidden("true")
    set_hidden("false")
    page.get_by_role("button", name="Board").click()
    expect(page.locator("#phase")).to_have_text("offline")
    received.clear()
    ask(page, "Hi")
    assert "step" not in {frame["type"] for frame in received}
    wishes = [(frame["status"], frame["steps"]) for frame in sent if frame["type"] == "subscribe"]
    # The last two are the chat's, which watches the status until its answer begins.
    assert wishes == [(True, True), (False, False)] * 2 + [(True, False), (False, False)]


def test_on_a_phone_and_in_a_middling_window(visit):
    wide = f"{'x' * 200}\n\n```\n{'code ' * 50}\n```\n\n{'|cell' * 20}\n{'|-' * 20}"
    thought = "<think>" + "Hmm.\n\n" * 40 + "</think>"
    page = visit(ScriptedEngine(thought + wide), color_scheme="dark", **PHONE)
    overflows = (
        "[...document.querySelectorAll('html, #scroller, #board')].some(e => e.scrollWidth > e.clientWidth)"
    )

    def looks():
        red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        return "light" if red > 128 else "dark"

    page.get_by_label("Number of answers").select_option("2")
    ask(page, "y" * 200)
    assert (page.evaluate(overflows), looks()) == (False, "dark")
    page.get_by_text("Reasoning").last.tap()
    page.locator("#message").fill("Next")
    page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
    expect(page.get_by_text("Reasoning").last).to_be_in_viewport()
    page.get_by_role("button", name="Board").tap()
    expect(page.locator("#phase")).to_have_text("idle")
    expect(page.locator("#chat")).to_be_hidden()
    assert not page.evaluate(overflows)
    page.get_by_role("button", name="Conversations").tap()
    page.get_by_role("button", name="Delete").tap()
    notice, pane = (page.locator(each).bounding_box() for each in ("#notice p", "#sidebar"))
    assert pane["y"] + pane["height"] <= notice["y"] <= 640 - notice["height"]
    press(page, "Undo")
    page.locator("#conversations .title").tap()
    expect(page.locator("#send")).to_be_in_viewport()
    page.get_by_role("button", name="Settings").tap()
    page.get_by_label("Theme").select_option("light")
    assert looks() == "light"

    press(page, "Done")
    page.set_viewport_size({"width": 1280, "height": 720})
    expect(page.locator("#sidebar")).to_be_visible()
    page.set_viewport_size({"width": 910, "height": 720})
    expect(page.locator("#saved-count")).to_be_visible()
    assert page.locator("#chat").bounding_box()["width"] > 450
    press(page, "Conversations")
    assert page.locator("#chat").bounding_box()["width"] > 450


def test_the_example_chat_servers_page(visit):
    example = runpy.run_path(str(ROOT / "examples/chat_server/server.py"))
    engine = ScriptedEngine("<b>" + ENDLESS, token_delay=0.02)
    page = visit(engine, server={"app": example["create_app"](engine)})
    page.get_by_label("Message").fill("Hi")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer")).to_contain_text("<b>word")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
