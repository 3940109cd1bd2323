"""The page and the board with every kind of model."""

import json
import re
import shlex
import threading

import httpx
from PIL import Image

from callboard import Engine
from callboard.protocols.limits import Limits
from callboard.testing import ScriptedEngine
from tests.support.browsing import ask, browser, expect, press, say, spy, titles, visit  # noqa: F401
from tests.support.tiny_adapters import write_adapted
from tests.support.tiny_projectors import drawing, saved, write_tiny_projector

# ruff: noqa: F811


def attach(page, files):
    page.locator("#chooser").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )


def test_pictures_and_the_picker_on_real_models(visit, tiny, tmp_path):
    base, adapter, _ = write_adapted(tmp_path)
    projector = write_tiny_projector(tmp_path / "projector.gguf", "gemma3")
    engines = [
        Engine(base, adapters={"pirate": adapter}, threads=1),
        Engine(tiny(), projector=projector, threads=1, limits=Limits(max_images=2)),
    ]
    settings = """localStorage['callboard.settings'] = '{"version": 1, "max_tokens": 8, "temperature": 0}'"""
    page = visit(engines, prepare=lambda page: page.add_init_script(settings))
    sent, received = page.sent, page.received

    def first_content():
        return [frame for frame in sent if frame["type"] == "chat"][-1]["messages"][0]["content"]

    expect(page.locator("#attach")).to_be_visible()
    attach(page, {"notes.png": b"no picture", "red.tif": saved(drawing(), "TIFF")})
    expect(page.locator("#notice")).to_contain_text("“notes.png” is not a picture")
    expect(page.locator("#notice")).to_contain_text("cannot show “red.tif” (TIFF)")
    paste = """bytes => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "blue.png"));
        message.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    page.evaluate(paste, list(saved(drawing("blue"))))
    expect(page.locator("#attachments :is(img, small)")).to_have_text(["TIFF picture, no preview", ""])
    expect(ask(page, "What is this?").locator(".error")).to_be_hidden()
    pictured = first_content()
    assert [part["type"] for part in pictured] == ["image_url", "image_url", "text"]
    assert "encode" in {part["kind"] for frame in received for part in frame.get("parts", [])}
    page.reload()
    ask(page, "And now?")
    assert first_content() == pictured
    expect(page.locator(".exchange img[src^='data:']")).to_have_count(1)

    picker = page.get_by_label("Model", exact=True)
    picker.select_option(index=1)
    expect(page.locator("#attach")).to_be_hidden()
    expect(page.locator(".note").first).to_contain_text("cannot see pictures")
    expect(ask(page, "Ahoy").locator(".figures")).to_contain_text(re.compile(r"tokens? .*pirate"))
    request = [frame for frame in sent if frame["type"] == "chat"][-1]
    assert (request["adapter"], first_content()) == ("pirate", "What is this?")
    expect(page.locator("#step")).to_contain_text(re.compile("wrote|read .* ahead"))
    expect(page.locator("#threads")).to_have_text("1 thread")

    # A draft keeps its text, its model and more pictures than localStorage would hold.
    page.locator("#message").fill("Arr")
    press(page, "New conversation")
    expect(page.locator("#message")).to_be_empty()
    picker.select_option(index=2)
    noise = saved(Image.effect_noise((1100, 1100), 99), "JPEG")
    attach(page, {f"{number}.jpg": noise for number in range(7)})
    expect(page.locator("#send")).to_be_enabled()
    titles(page).last.click()
    page.reload()
    expect(page.locator("#message")).to_have_value("Arr")
    expect(picker.locator(":checked")).to_contain_text("pirate")
    expect(page.locator("#attachments")).to_be_empty()
    press(page, "Draft: a picture")
    pictures = page.locator("#attachments img[src]")
    expect(pictures).to_have_count(7)
    assert pictures.evaluate_all("images => images.reduce((sum, { src }) => sum + src.length, 0)") > 5 * 2**20
    expect(page.locator("#send")).to_be_enabled()

    picker.select_option(index=0)
    expect(page.locator("#objection")).to_contain_text("cannot see pictures")
    expect(page.locator("#send")).to_be_disabled()
    picker.select_option(index=2)
    page.set_viewport_size({"width": 500, "height": 500})
    say(page, "Too many")
    expect(page.locator(".exchange .error")).to_contain_text("images")
    expect(page.locator(".exchange .error")).to_be_in_viewport(ratio=1)
    press(page, "Edit message")
    for _ in range(6):
        page.get_by_role("button", name="Remove picture").first.press("Enter")
    press(page, "Send edit")
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    assert [part["type"] for part in first_content()] == ["image_url", "text"]


def test_an_unsaved_picture_asks_before_a_reload_and_is_no_message_once_lost(visit, tiny, tmp_path):
    projector = write_tiny_projector(tmp_path / "projector.gguf", "gemma3")
    page, dialogs = visit(Engine(tiny(), projector=projector, threads=1)), []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
    expect(page.locator("#attach")).to_be_visible()
    page.evaluate("() => { IDBObjectStore.prototype.put = null; }")
    page.locator("#message").click()
    attach(page, {"red.png": saved(drawing())})
    expect(page.locator("#notice")).to_contain_text("will not survive a reload")
    page.reload()
    assert dialogs == ["beforeunload"]
    page.locator("#send").click()
    expect(page.locator(".exchange .error")).to_contain_text("its pictures are lost")
    assert not [frame for frame in page.sent if frame["type"] == "chat"]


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


def test_an_unloaded_model_is_seen_to_load(visit):
    may_load = threading.Semaphore(1)

    class Gated(ScriptedEngine):
        def _loader(self):
            load = super()._loader()
            return lambda *arguments: may_load.acquire(timeout=60) and load(*arguments)

    page = visit(Gated("Back", idle_unload=0.05))
    expect(page.locator("#phase")).to_have_text("unloaded")
    say(page, "Hi")
    expect(page.locator("#phase")).to_have_text("loading")
    press(page, "Board")
    expect(page.locator("#phase")).to_have_text("offline")
    expect(page.locator(".figures")).to_have_text("Loading the model")
    may_load.release()
    expect(page.locator(".text")).to_have_text("Back")


def test_the_board_names_each_state_dims_offline_and_starts_afresh(visit):
    page = visit(engine := ScriptedEngine(), prepare=spy)
    expect(page.locator("#phase")).to_have_text("idle")
    status = engine.status()

    def tell(event):
        page.evaluate("data => socket.onmessage({ data })", json.dumps(event | {"model": "scripted"}))

    slots = [
        status.slots[job].to_dict() | {"job": job, "state": state}
        for job, state in enumerate(("restoring", "encoding", "waiting", "prefill"))
    ]
    slots[3] |= {"ahead": True, "prompt_tokens": 7}
    cache = status.cache.to_dict() | {"disk_bytes": 3 * 2**20}
    part = {"slot": 0, "job": 0, "kind": "generate", "tokens": 1, "drafted": 0, "accepted": 0}
    step = {
        "number": 1,
        "started": 0,
        "seconds": 0.1,
        "parts": [part],
        "cached_tokens": 9,
        "ahead_tokens_used": 0,
        "pauses": 0,
    }
    tell(
        {
            "type": "status",
            "phase": "decoding",
            "model_state": "loaded",
            "slots": slots,
            "queue": 0,
            "paused": 0,
            "cache": cache,
        }
    )
    tell({"type": "step", "outcome": "aborted", **step})
    expect(page.locator("#slots span")).to_have_text(
        ["restoring from disk", "encoding a picture", "starting on 0 tokens", "7 tokens to read"]
    )
    expect(page.locator("#slots b").last).to_have_text("Slot 3 · work ahead")
    expect(page.locator("#pool")).to_contain_text("3 MiB on disk")
    expect(page.locator("#step")).to_contain_text(
        "lost its work on 1 token. 9 tokens came from the cache on disk"
    )

    tell({"type": "step", "outcome": "ok", **step})
    expect(page.locator("#slots span").nth(2)).to_have_text("waiting")

    # It stays offline until the test lets it try again.
    page.evaluate("() => { setTimeout = (retry) => (window.retry = retry); socket.close(); }")
    expect(page.locator("#stale")).to_be_visible()
    expect(page.locator("#figures")).to_have_css("opacity", "0.35")
    expect(page.locator("#figure-aborts")).to_have_text("1")
    page.evaluate("retry()")
    expect(page.locator("#step")).to_contain_text("No steps yet")
    expect(page.locator("#figure-aborts")).to_have_text("0")
    expect(page.locator("#figures")).to_have_css("opacity", "1")
