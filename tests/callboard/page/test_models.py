"""The page and the board with every kind of model."""

import json
import re
import shlex

import httpx

from callboard import Engine
from callboard.testing import ScriptedEngine
from tests.support.browsing import ask, browser, expect, frames, press, visit  # noqa: F401
from tests.support.tiny_adapters import write_adapted
from tests.support.tiny_projectors import drawing, saved, write_tiny_projector

# ruff: noqa: F811

SPY = "WebSocket = class extends WebSocket { constructor(url) { super(url); window.socket = this; } }"


def test_pictures_and_the_picker_on_real_models(visit, tiny, tmp_path):
    base, adapter, _ = write_adapted(tmp_path)
    projector = write_tiny_projector(tmp_path / "projector.gguf", "gemma3")
    engines = [
        Engine(base, adapters={"pirate": adapter}, threads=1),
        Engine(tiny(), projector=projector, threads=1),
    ]
    settings = """localStorage['callboard.settings'] = '{"version": 1, "max_tokens": 8, "temperature": 0}'"""
    page = visit(engines, prepare=lambda page: page.add_init_script(settings))
    sent, received = frames(page, "framesent"), frames(page, "framereceived")

    def first_content():
        return [frame for frame in sent if frame["type"] == "chat"][-1]["messages"][0]["content"]

    expect(page.locator("#attach")).to_be_visible()
    files = [("notes.png", b"no picture"), ("red.png", saved(drawing()))]
    page.locator("#chooser").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files]
    )
    expect(page.locator("#notice")).to_contain_text("“notes.png” is not a picture")
    paste = """bytes => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "blue.png"));
        message.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    page.evaluate(paste, list(saved(drawing("blue"))))
    expect(page.locator("#attachments img")).to_have_count(2)
    page.reload()
    expect(ask(page, "What is this?").locator(".error")).to_be_hidden()
    pictured = first_content()
    assert [part["type"] for part in pictured] == ["image_url", "image_url", "text"]
    assert "encode" in {part["kind"] for frame in received for part in frame.get("parts", [])}
    page.reload()
    ask(page, "And now?")
    assert first_content() == pictured
    expect(page.locator(".exchange img[src^='data:']")).to_have_count(2)

    page.get_by_label("Model", exact=True).select_option(index=1)
    expect(page.locator("#attach")).to_be_hidden()
    expect(page.locator(".note").first).to_contain_text("cannot see pictures")
    expect(ask(page, "Ahoy").locator(".figures")).to_contain_text(re.compile(r"tokens? .*pirate"))
    request = [frame for frame in sent if frame["type"] == "chat"][-1]
    assert (request["adapter"], first_content()) == ("pirate", "What is this?")
    expect(page.locator("#step")).to_contain_text(re.compile("wrote|read .* ahead"))
    expect(page.locator("#threads")).to_have_text("1 thread")


def test_a_model_that_cannot_chat_gives_a_request_that_works(visit):
    page = visit([ScriptedEngine(task="rerank"), ScriptedEngine(task="embed", slots=128)])
    for index, does, field in ((0, "scores documents", "results"), (1, "into vectors", "data")):
        page.get_by_label("Model", exact=True).select_option(index=index)
        expect(page.locator("#guide")).to_contain_text(does)
        expect(page.locator("#phase")).to_have_text("idle")
        expect(page.locator("#step")).to_contain_text("No steps yet")
        command = shlex.split(page.locator("#guide code").inner_text())
        assert httpx.post(command[1], json=json.loads(command[-1])).json()[field]
        expect(page.locator("#step")).to_contain_text("read")
    expect(page.locator("#occupancy")).to_have_text("0 of 128 busy")
    for absent in ("#composer", "#welcome", "#figure-generated", "#slots li"):
        expect(page.locator(absent)).to_be_hidden()


def test_the_board_names_each_state_dims_offline_and_starts_afresh(visit):
    page = visit(engine := ScriptedEngine(), prepare=lambda page: page.add_init_script(SPY))
    expect(page.locator("#phase")).to_have_text("idle")
    status = engine.status()
    slots = [
        status.slots[job].to_dict() | {"job": job, "state": state}
        for job, state in enumerate(("restoring", "encoding"))
    ]
    cache = status.cache.to_dict() | {"disk_bytes": 3 * 2**20}
    part = {"slot": 0, "job": 0, "kind": "generate", "tokens": 1, "drafted": 0, "accepted": 0}
    step = {"number": 1, "started": 0, "seconds": 0.1, "parts": [part], "cached_tokens": 9, "pauses": 0}
    for event in (
        {"type": "status", "phase": "decoding", "slots": slots, "queue": 0, "paused": 0, "cache": cache},
        {"type": "step", "outcome": "aborted", **step},
    ):
        page.evaluate("data => socket.onmessage({ data })", json.dumps(event | {"model": "scripted"}))
    expect(page.locator("#slots span")).to_have_text(["restoring from disk", "encoding a picture"])
    expect(page.locator("#pool")).to_contain_text("3 MiB on disk")
    expect(page.locator("#step")).to_contain_text(
        "lost its work on 1 token. 9 tokens came from the cache on disk"
    )

    # It stays offline until the test lets it try again.
    page.evaluate("() => { setTimeout = (retry) => (window.retry = retry); socket.close(); }")
    expect(page.locator("#stale")).to_be_visible()
    expect(page.locator("#figures")).to_have_css("opacity", "0.35")
    expect(page.locator("#figure-aborts")).to_have_text("1")
    page.evaluate("retry()")
    expect(page.locator("#step")).to_contain_text("No steps yet")
    expect(page.locator("#figure-aborts")).to_have_text("0")
    expect(page.locator("#figures")).to_have_css("opacity", "1")
