import random
from itertools import takewhile
from types import SimpleNamespace

import pytest

from callboard.engine.prepare.checks import PromptChecks
from callboard.engine.prepare.conversation import Conversations
from callboard.protocols.errors import ContextOverflowError
from tests.support.chat_fixtures import TEMPLATES, USER, SmallVocabulary, call, request, said

LENGTH = 2000
SYSTEM = said("system", "Be brief")


def conversations(vocabulary=None, max_tokens=None):
    vocabulary = vocabulary or SmallVocabulary()
    info = SimpleNamespace(max_length=LENGTH, chat_template=TEMPLATES["Hermes"], tasks=["generate"])
    return Conversations(info, vocabulary, PromptChecks(info, vocabulary), max_tokens)


def shared(first, second):
    return sum(takewhile(bool, map(int.__eq__, first, second)))


def turns(count):
    return [said(role, f"{role} says {n:05}") for n in range(count) for role in ("user", "assistant")]


@pytest.mark.parametrize("max_tokens", [None, 50, 900, 10**6])
def test_a_long_chat_keeps_its_ends_and_its_cache(max_tokens):
    chat, lengths = conversations(), random.Random(1)
    messages, before, cached, total = [SYSTEM], [], 0, 0
    for number in range(50):
        messages.append(said("user", f"Question {number}" + "?" * lengths.randrange(40)))
        prompt = chat.prompt(request(messages, truncate=True, max_tokens=max_tokens))
        kept = [SYSTEM, *messages[1 + prompt.dropped_messages :]]
        assert kept[1]["role"] == "user"
        assert prompt.tokens == chat.prompt(request(kept)).tokens
        assert len(prompt.tokens) <= LENGTH - (max_tokens if max_tokens in (50, 900) else LENGTH // 4)
        cached, total = cached + shared(before, prompt.tokens), total + len(prompt.tokens)
        before = prompt.tokens
        messages.append(said("assistant", "a" * lengths.randrange(1, 40)))
    assert prompt.dropped_messages > 40
    assert cached / total > 0.75


def test_what_fits_is_left_alone():
    prompt = conversations().prompt(request([said("assistant", "Hello"), *turns(10), USER], truncate=True))
    assert prompt.dropped_messages == 0


def test_a_call_stays_with_its_result():
    chat, messages = conversations(), []
    for number in range(30):
        calls = said("assistant", "", tool_calls=[call("same", "f", "{}")])
        messages += [USER, calls, said("user", "Hurry"), said("tool", "x" * 7 * number, tool_call_id="same")]
        prompt = chat.render(request(messages, truncate=True))
        assert prompt.dropped_messages % 4 == 0
    assert prompt.dropped_messages


def test_the_newest_turn_is_never_dropped():
    chat = conversations()
    tight = chat.prompt(request([*turns(3), said("user", "x" * 1900)], truncate=True))
    assert tight.dropped_messages == 6
    with pytest.raises(ContextOverflowError):
        chat.prompt(request([*turns(3), said("user", "x" * 10**6)], truncate=True))


def test_the_work_is_linear():
    class Counting(SmallVocabulary):
        characters = 0

        def tokenize(self, text, **options):
            self.characters += len(text)
            return super().tokenize(text, **options)

    vocabulary, messages = Counting(), [*turns(2000), said("user", "x" * 10**6), USER]
    prompt = conversations(vocabulary).prompt(request(messages, truncate=True))
    assert prompt.dropped_messages == len(messages) - 1
    assert vocabulary.characters < 2 * sum(len(each["content"]) for each in turns(2000))


def test_each_image_is_seen_once_and_old_ones_not_at_all():
    seen = []
    messages = [said("user", [{"type": "image_url", "image_url": {"url": str(n)}}]) for n in range(100)]

    def see(part):
        seen.append(int(part["image_url"]["url"]))
        return [-1] * 600

    prompt = conversations().prompt(request(messages, truncate=True), see)
    assert prompt.tokens.count(-1) == 600 * (100 - prompt.dropped_messages) < LENGTH
    assert len(set(seen)) == len(seen) < 25


@pytest.mark.parametrize(("max_tokens", "cap"), [(900, None), (980, None), (1900, 64)])
def test_a_cut_leaves_the_turn_before_the_newest(max_tokens, cap):
    chat = conversations(max_tokens=cap)
    for count in range(1, 50):
        prompt = chat.prompt(request([SYSTEM, *turns(count), USER], truncate=True, max_tokens=max_tokens))
        assert prompt.dropped_messages < 2 * count
    assert prompt.dropped_messages


@pytest.mark.parametrize("system", [SYSTEM, said("system", "x" * 1000)])
def test_a_huge_max_tokens_leaves_room_for_the_history(system):
    chat, messages = conversations(), [system, *turns(40), USER]

    def dropped(max_tokens):
        return chat.prompt(request(messages, truncate=True, max_tokens=max_tokens)).dropped_messages

    cuts = {dropped(max_tokens) for max_tokens in (*range(1000, LENGTH + 1, 50), 10**6)}
    assert cuts == {dropped(1000)}
    assert dropped(None) <= dropped(1000) <= 76
