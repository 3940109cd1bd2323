"""The page never loses or silently changes a conversation, and says what the model does not see."""

import pytest

from callboard.protocols.limits import Limits
from callboard.testing import ScriptedEngine
from tests.support.browsing import (  # noqa: F401
    ENDLESS,
    another_tab,
    ask,
    browser,
    expect,
    front,
    press,
    questions,
    say,
    titles,
    visit,
)
from tests.support.sites import recording

# ruff: noqa: F811


def test_two_tabs_lose_nothing_and_revive_nothing(visit):
    engine, _ = recording(ENDLESS, "Short", ENDLESS, token_delay=0.1)
    page = visit(engine)
    other = another_tab(page)
    say(page, "From A")
    titles(front(other)).click()
    expect(other.locator(".text")).to_contain_text("word")
    ask(other, "From B")
    expect(other.locator(".exchange .note").last).to_contain_text("before the answer above was finished")
    press(page, "Stop")
    expect(front(other).locator(".figures").first).to_contain_text("Stopped")
    page.reload()
    for tab in (page, other):
        expect(questions(front(tab))).to_have_text(["From A", "From B"])

    say(page, "Third")
    expect(front(other).locator(".text").nth(2)).to_contain_text("word")
    other.get_by_role("button", name="Delete “From A”").press("Enter")
    expect(front(page).locator("#notice")).to_contain_text("deleted in another tab")
    expect(page.locator("#phase")).to_have_text("idle")
    page.reload()
    page.get_by_text("Deleted (1)").click()
    assert titles(page).count() == titles(other).count() == 0
    press(page, "Restore “From A”")
    expect(questions(page)).to_have_text(["From A", "From B", "Third"])

    page.get_by_role("button", name="Delete “From A”").press("Enter")
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Erase for good")
    expect(front(other).locator("#bin")).to_be_hidden()
    assert "From" not in page.evaluate("JSON.stringify(localStorage)")


def test_a_double_click_is_one_action(visit):
    engine, _ = recording("One", "Two", ENDLESS, token_delay=0.01)
    page = visit(engine)
    for question in ("First", "Second"):
        ask(page, question)
        press(page, "New conversation")
        expect(questions(page)).to_have_count(0)
    titles(page).first.hover()
    page.get_by_role("button", name="Delete “Second”").dblclick(delay=80)
    expect(page.locator("#bin-title")).to_have_text("Deleted (1)")
    page.locator("#message").fill("Third")
    page.locator("#send").dblclick(delay=80)
    expect(page.locator(".text")).to_contain_text("word " * 10)
    press(page, "Undo")
    expect(titles(page)).to_have_text(["Third", "Second", "First"])
    expect(page.locator("#stop")).to_be_visible()


def test_edits_and_other_answers_are_branches(visit):
    engine, prompts = recording("Red", "Green", "Fine", ctx_size=512)
    page = visit(engine)
    page.get_by_label("Number of answers").select_option("2")
    ask(page, "Colour?")
    page.get_by_label("Number of answers").select_option("1")
    press(page, "Edit message")
    editor = page.get_by_role("textbox", name="Edited message")
    editor.fill("Fruit?")
    editor.press("Escape")
    press(page, "Undo")
    expect(editor).to_have_value("Fruit?")
    ask(page, "Why?")
    ask(page, "Sure?")
    page.reload()
    expect(page.locator(".editor:visible")).to_contain_text("without the 2 later questions")
    press(page, "Send edit")
    expect(questions(page)).to_have_text(["Fruit?"])
    expect(titles(page)).to_have_text(["Fruit?"])
    expect(page.locator(".regenerate")).to_be_visible()
    press(page, "Undo")
    expect(questions(page)).to_have_text(["Colour?", "Why?", "Sure?"])

    press(page, "Edit message")
    editor.fill("long " * 200)
    press(page, "Send edit")
    expect(page.locator("#notice")).to_contain_text("the earlier version is back")
    expect(questions(page)).to_have_text(["Colour?", "Why?", "Sure?"])

    press(page, "Use this")
    expect(page.locator(".answer header").first).to_contain_text("2 later questions")
    ask(page, "Really?")
    assert "Green" in prompts[-1] and "Why?" not in prompts[-1]
    press(page, "Later version")
    page.reload()
    expect(questions(page)).to_have_text(["Fruit?"])
    page.get_by_role("button", name="Later version").focus()
    for _ in range(2):
        page.keyboard.press("Enter")
        expect(page.locator(".versions span")).to_have_text("Version 3 of 3")
    expect(page.get_by_role("button", name="Later version")).to_be_focused()
    page.set_viewport_size({"width": 1440, "height": 400})
    for version in (2, 1):
        press(page, "Earlier version")
        expect(page.locator(".versions span").first).to_have_text(f"Version {version} of 3")
    expect(questions(page)).to_have_text(["Colour?", "Really?"])
    expect(page.locator(".versions").first).to_be_in_viewport()
    expect(page.locator(".regenerate").last).not_to_be_in_viewport()


def test_a_turn_without_an_answer_is_left_out_and_marked(visit):
    page = visit(ScriptedEngine("Never", token_delay=60))
    for done, question in enumerate(("Stopped early", "Again")):
        say(page, question)
        press(page, "Stop")
        expect(page.locator(".exchange .note").nth(done)).to_contain_text(
            "The model does not see this message"
        )
    request = [frame for frame in page.sent if frame["type"] == "chat"][-1]
    assert request["messages"] == [{"role": "user", "content": "Again"}]


@pytest.mark.parametrize("bound", [{"ctx_size": 1024}, {"limits": Limits(max_body_bytes=2000)}])
def test_old_turns_are_dropped_and_the_mark_is_where_the_prompt_starts(visit, bound):
    engine, prompts = recording("Fine", **bound)
    page = visit(engine)
    asked = [letter * 300 for letter in "abcd"]
    for question in asked:
        expect(ask(page, question).locator(".text")).to_have_text("Fine")
    seen = [question for question in asked if question in prompts[-1]]
    assert 0 < len(seen) < len(asked)
    assert page.locator(".exchange:not(.unseen) .question p").all_inner_texts() == seen
    expect(page.locator(".exchange:has(.cut:not(:empty)) .question p")).to_have_text(seen[0])


def test_an_answer_outgrows_the_context_or_says_which_limit_cut_it(visit):
    roomy = ScriptedEngine(["a" * 180, "b" * 320, "c" * 120, "d" * 350, ENDLESS], ctx_size=1024)
    page = visit([ScriptedEngine(ENDLESS, limits=Limits(max_tokens=80)), roomy])
    for length in (180, 320, 120, 350):
        assert ask(page, "Go on").locator(".figures").inner_text().startswith(f"{length + 1} tokens")
    expect(ask(page, "Go on")).to_contain_text("Cut off because the context is full")

    page.get_by_label("Model", exact=True).select_option(index=0)
    expect(ask(page, "Go on")).to_contain_text("Cut off at the server's token limit · 80 tokens")
    press(page, "Settings")
    expect(page.get_by_label("Max tokens")).to_have_attribute("placeholder", "80")
    page.get_by_label("Max tokens").fill("9")
    page.keyboard.press("Enter")
    expect(ask(page, "Go on")).to_contain_text("Cut off by Max tokens in Settings · 9 tokens")


def test_drafts_and_settings_are_kept(visit):
    page = visit(ScriptedEngine())
    other = another_tab(page)
    page.locator("#message").fill("Half a thought")
    expect(titles(front(other))).to_have_text(["Draft: Half a thought"])
    press(page, "Settings")
    page.get_by_label("System prompt").fill("Be brief.")
    for temperature in ("0.5", "11"):
        page.get_by_label("Temperature").fill(temperature)
        page.get_by_label("Temperature").blur()
    page.reload()
    expect(page.locator("#message")).to_have_value("Half a thought")
    for tab in (page, other):
        expect(tab.get_by_label("Temperature")).to_have_value("0.5")
    press(page, "Settings")
    press(page, "Reset")
    expect(other.get_by_label("System prompt")).to_have_value("")
    press(page, "Undo")
    expect(other.get_by_label("System prompt")).to_have_value("Be brief.")


def test_undo_in_the_field_brings_nothing_from_another_conversation(visit):
    page = visit(ScriptedEngine("Fine"))
    field = page.locator("#message")
    ask(page, "One")
    press(page, "New conversation")
    field.press_sequentially("secret")
    for key in ("Control+a", "Backspace", "Control+z"):
        field.press(key)
    expect(field).to_have_value("secret")
    for key in ("Control+a", "Backspace"):
        field.press(key)
    press(page, "One")
    field.press("Control+z")
    expect(field).to_be_empty()


def test_a_discarded_edit_comes_back_from_anywhere_and_is_erased_with_its_conversation(visit):
    page = visit(ScriptedEngine("Fine"))
    page.on("dialog", lambda dialog: dialog.accept())
    ask(page, "One")
    press(page, "Edit message")
    editor = page.get_by_role("textbox", name="Edited message")
    editor.fill("private words")
    editor.press("Escape")
    press(page, "New conversation")
    expect(questions(page)).to_have_count(0)
    press(page, "Undo")
    expect(editor).to_have_value("private words")
    expect(editor).to_be_focused()
    page.get_by_role("button", name="Delete “One”").press("Enter")
    page.get_by_text("Deleted (1)").click()
    press(page, "Erase for good")
    assert "private" not in page.evaluate("Object.values({ ...sessionStorage, ...localStorage }).join()")


def test_a_turn_that_is_left_out_marks_no_earlier_one_as_dropped(visit):
    engine, prompts = recording("Fine", "Fine", "<think>hm</think>", "Fine", ctx_size=1024)
    page = visit(engine)
    for question in ("First", "Second", "c" * 980):
        ask(page, question)
    expect(page.locator(".exchange > .note").last).to_contain_text("has no answer")
    expect(page.locator(".exchange:not(.unseen) .question p")).to_have_text(["First", "Second"])
    ask(page, "Third")
    assert ["First" in prompt for prompt in prompts[2:]] == [False, True]
