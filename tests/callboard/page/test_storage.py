"""What earlier releases stored opens whole, and a storage that fails loses nothing and is owned up to."""

import json
from pathlib import Path

from callboard.testing import ScriptedEngine
from tests.support.browsing import another_tab, ask, browser, expect, front, press, questions, titles, visit  # noqa: F401
from tests.support.sites import recording

# ruff: noqa: F811

STORED = json.loads(Path(__file__).with_name("stored_v1.json").read_text())
# As the page of format 2 left its three storages.
STORED_2 = json.loads(Path(__file__).with_name("stored_v2.json").read_text())
FILL = """() => {
    for (let size = 2 ** 20; size >= 1; size /= 2) {
        try { for (;;) localStorage[localStorage.length] = "x".repeat(size); } catch {}
    }
}"""
PUT = """async ({ local, session, pictures }) => {
    Object.assign(localStorage, local);
    Object.assign(sessionStorage, session);
    const opening = indexedDB.open("callboard", 1);
    opening.onupgradeneeded = () => {
        const kept = opening.result.createObjectStore("pictures");
        for (const [id, url] of Object.entries(pictures)) kept.put(url, id);
    };
    await new Promise((resolve) => (opening.onsuccess = resolve));
}"""
# The tab's name says which storage fails.
FAIL = """{
    const full = () => { throw new DOMException("full", "QuotaExceededError"); };
    const { setItem } = Storage.prototype;
    if (name === "local") Storage.prototype.setItem = function (...given) {
        (this === localStorage ? full : setItem).apply(this, given);
    };
    if (name === "indexed") IDBObjectStore.prototype.put = full;
}"""


def store(page, records):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in records.items()}
    page.evaluate("texts => Object.assign(localStorage, texts)", texts)
    page.reload()
    return texts


def test_data_of_format_1_is_read(visit):
    engine, prompts = recording("Yes")
    page = visit(engine)
    texts = store(page, STORED)
    page.get_by_role("button", name="Name a colour.", exact=True).click()
    expect(page.locator(".chosen .text").first).to_have_text("Blue.")
    expect(page.locator(".figures")).to_have_text(
        ["Stopped", "5 tokens · 8.0 tokens/s · prompt 50% cached", ""]
    )
    expect(page.locator(".error:visible")).to_have_text("The connection was lost.")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    ask(page, "Sure?")
    (request,) = (frame for frame in page.sent if frame["type"] == "chat")
    assert [each["content"] for each in request["messages"]] == [
        "Be brief.",
        "Name a colour.",
        "**Blue.**",
        "Sure?",
    ]
    assert (request["temperature"], "top_k" in request, len(prompts)) == (0.2, False, 2)
    page.reload()
    expect(page.locator(".question p")).to_have_text(["Name a colour.", "And another?", "Sure?"])
    assert texts.items() < page.evaluate("({...localStorage})").items()


def test_data_of_format_2_is_read_and_a_failed_migration_loses_nothing(visit):
    page = visit(ScriptedEngine())
    page.evaluate(PUT, STORED_2)
    page.add_init_script(FAIL)
    page.on("dialog", lambda dialog: dialog.accept())
    old_draft = {key: value for key, value in STORED_2["session"].items() if "draft" in key}

    def reload(failing=""):
        """Returns what is left of the old draft."""
        page.evaluate("failing => { name = failing; }", failing)
        page.reload()
        expect(page.locator("#message")).to_have_value("Half a thought")
        expect(page.locator("#attachments img[src]")).to_have_count(1)
        assert [page.locator("#attachments img").get_attribute("src")] == json.loads(
            old_draft["callboard.draft.pictures"]
        )
        return {key: value for key, value in page.evaluate("({...sessionStorage})").items() if "draft" in key}

    nothing_saved = old_draft | {
        "callboard.draft.conversation": STORED_2["session"]["callboard.conversation"]
    }
    text_saved = {key: value for key, value in nothing_saved.items() if key != "callboard.draft"}
    for failing, left in (("local", nothing_saved), ("indexed", text_saved)):
        assert reload(failing) == left
        expect(page.locator("#notice")).to_contain_text("storage is full")
    assert reload() == reload() == {}

    expect(questions(page)).to_have_text(["Name a colour.", "And a fruit?"])
    expect(page.locator(".chosen .text")).to_have_text(["Blue.", "Plum."])
    expect(page.locator(".exchange > .pictures img")).to_have_attribute("src", *STORED_2["pictures"].values())
    expect(page.get_by_role("textbox", name="Edited message")).to_have_value("And a tree?")
    expect(page.locator("#deleted .title")).to_have_text(["Forget this."])
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    assert STORED_2["local"].items() < page.evaluate("({...localStorage})").items()
    press(page, "Earlier version")
    expect(questions(page)).to_have_text(["Name a colour.", "And another?"])


def test_a_draft_of_format_2_moves_once_and_to_its_own_conversation(visit):
    page = visit(ScriptedEngine())
    page.on("dialog", lambda dialog: dialog.accept())
    page.evaluate(PUT, STORED_2)
    page.evaluate(FILL)
    page.reload()
    field = page.locator("#message")
    expect(field).to_have_value("Half a thought")
    press(page, "New conversation")
    page.reload()
    expect(page.locator("#notice")).to_contain_text("storage is full")
    expect(field).to_be_empty()
    titles(page).first.click()
    expect(field).to_have_value("Half a thought")
    page.get_by_text("Deleted (1)").click()
    press(page, "Erase for good")
    field.fill("Half an idea")
    assert not [key for key in page.evaluate("Object.keys(sessionStorage)") if "draft" in key]
    page.reload()
    expect(field).to_have_value("Half an idea")
    expect(page.locator("#attachments img[src]")).to_have_count(1)


def test_a_draft_of_format_2_keeps_the_model_that_its_tab_had(visit):
    page = visit(ScriptedEngine())
    migrate = """async () => {
        const base = document.querySelector("script[type=module]").src;
        const [{ migrateDraft }, { Library }] = await Promise.all(
            ["migration.js", "library.js"].map((name) => import(new URL(name, base))),
        );
        Object.assign(sessionStorage, { "callboard.draft": "Look", "callboard.model": "then" });
        const library = new Library();
        const moving = migrateDraft(library, library.get("c"));
        sessionStorage["callboard.model"] = "meanwhile";
        await moving;
        return library.get("c").draft.model;
    }"""
    assert page.evaluate(migrate) == "then"


def test_another_tab_leaves_an_unsaved_draft_alone(visit):
    page = visit(ScriptedEngine("Fine"))
    page.on("dialog", lambda dialog: dialog.accept())
    ask(page, "One")
    other = another_tab(page)
    titles(front(other)).click()
    page.evaluate(FILL)
    front(page).locator("#message").fill(draft := "This does not fit. " * 20)
    page.evaluate("addEventListener('storage', ({ key }) => (window.heard ||= key.includes('draft')))")
    front(other).locator(".regenerate").click()
    front(page).wait_for_function("() => window.heard")
    expect(page.locator("#message")).to_have_value(draft)


def test_newer_and_damaged_data_is_left_alone(visit):
    page = visit(ScriptedEngine("Fine"))
    foreign = {key: record | {"version": 2} for key, record in STORED.items()}
    foreign["callboard.conversation.cut"] = '{"version": 1, "id"'
    foreign["callboard.conversation.odd"] = {"version": 1, "id": "odd", "exchanges": [None]}
    texts = store(page, foreign)
    expect(page.locator("#kept")).to_contain_text("3 conversations cannot be read")
    page.get_by_label("Number of answers").select_option("2")
    expect(page.locator("#notice")).to_contain_text("newer Callboard")
    expect(ask(page, "Hi").locator(".text")).to_have_text(["Fine", "Fine"])
    assert texts.items() < page.evaluate("({...localStorage})").items()


def test_a_full_storage_ends_no_chat_and_can_be_emptied(visit):
    page = visit(ScriptedEngine("Fine", ctx_size=256))
    expect(ask(page, "long " * 100)).to_contain_text("maximum context length is 256")
    page.evaluate(FILL)
    exchange = ask(page, "Hi")
    expect(exchange.locator(".text")).to_have_text("Fine")
    expect(exchange.locator(".note")).to_contain_text("This is not saved")
    page.get_by_role("button", name="Delete").press("Enter")
    expect(page.locator("#notice")).to_contain_text("Not deleted")
    expect(questions(page)).to_have_count(2)
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Erase it for good")
    expect(titles(page)).to_have_count(0)
    assert "long" not in page.evaluate("Object.values(localStorage).filter(text => text[0] != 'x').join()")
