import pytest

from callboard.engine.chat import ChatFormatter
from callboard.protocols.errors import InvalidRequestError
from tests.support.chat_fixtures import TEMPLATES, USER, VOCABULARY, call, request, said

# Takes nothing but lists of parts, and writes no space before a picture that comes first.
PARTS = (
    "{% for m in messages %}{{ m.role }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}</s>{% endfor %}"
)


def picture(number):
    return {"type": "image_url", "image_url": {"url": str(number)}}


def shown(source, messages):
    """The prompt, with the rows of picture n as {n}."""
    prompt = ChatFormatter(VOCABULARY, source).format(
        request(messages), lambda part: [-int(part["image_url"]["url"])]
    )
    return "".join(
        f"{{{-key}}}" if key < 0 else VOCABULARY.pieces[key].decode("latin-1") for key in prompt.tokens
    )


def test_a_template_that_wants_parts_lays_out_the_pictures():
    messages = [
        said("user", [picture(1), "What?"]),
        said("assistant", "A cat"),
        said("user", ["And <image> <__media__> 7", picture(2), picture(3)]),
    ]
    assert shown(PARTS, messages) == (
        "user:{1}What?</s>assistant: A cat</s>user: And <image> <__media__> 7{2}{3}</s>"
    )


@pytest.mark.parametrize("source", [PARTS, None, TEMPLATES["Hermes"], TEMPLATES["gpt-oss"]])
def test_a_result_may_hold_a_picture(source):
    calls = said("assistant", None, tool_calls=[call("a", "look", "{}")])
    text = shown(source, [said("user", [picture(1)]), calls, said("tool", ["a", picture(2), "b"])])
    assert text.index("{1}") < text.index("a{2}b")
    assert "<image>" not in text


def test_a_picture_that_the_template_leaves_out_does_not_take_anothers_place():
    last_only = PARTS.replace("in messages", "in messages[-1:]")
    assert "{2}" in shown(
        last_only, [said("user", [picture(1)]), said("assistant", "x"), said("user", [picture(2)])]
    )


def test_a_picture_needs_eyes_and_a_place():
    with pytest.raises(InvalidRequestError, match="cannot see"):
        ChatFormatter(VOCABULARY, PARTS).format(request([said("user", [picture(1)])]))
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[0\]` is a picture"):
        shown(PARTS, [said("system", [picture(1)]), USER])


def test_a_tools_picture_that_cannot_be_read_is_named():
    def refuse(part):
        raise InvalidRequestError("only a data URL is taken", "unsupported")

    prompt = ChatFormatter(VOCABULARY, None).format(request([USER, said("tool", [picture(1)])]), refuse)
    assert "[image left out]" in prompt.text
