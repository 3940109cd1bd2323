import pytest

from callboard.engine.chat import ChatFormatter
from callboard.protocols.errors import InvalidRequestError
from tests.support.chat_fixtures import TEMPLATES, USER, VOCABULARY, call, request, said

# Takes nothing but lists of parts, and writes no space before an image that comes first.
PARTS = (
    "{% for m in messages %}{{ m.role }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}</s>{% endfor %}"
)


def image(number):
    return {"type": "image_url", "image_url": {"url": str(number)}}


def shown(source, messages):
    """The prompt, with the rows of image n as {n}."""
    prompt = ChatFormatter(VOCABULARY, source).format(
        request(messages), lambda part: [-int(part["image_url"]["url"])]
    )
    return "".join(
        f"{{{-key}}}" if key < 0 else VOCABULARY.pieces[key].decode("latin-1") for key in prompt.tokens
    )


def test_a_template_that_wants_parts_lays_out_the_images():
    messages = [
        said("user", [image(1), "What?"]),
        said("assistant", "A cat"),
        said("user", ["And <image> <__media__> 7", image(2), image(3)]),
    ]
    assert shown(PARTS, messages) == (
        "user:{1}What?</s>assistant: A cat</s>user: And <image> <__media__> 7{2}{3}</s>"
    )


@pytest.mark.parametrize("source", [PARTS, None, TEMPLATES["Hermes"], TEMPLATES["gpt-oss"]])
def test_a_result_may_hold_an_image(source):
    calls = said("assistant", None, tool_calls=[call("a", "look", "{}")])
    text = shown(source, [said("user", [image(1)]), calls, said("tool", ["a", image(2), "b"])])
    assert text.index("{1}") < text.index("a{2}b")
    assert "<image>" not in text


def test_an_image_that_the_template_leaves_out_does_not_take_anothers_place():
    last_only = PARTS.replace("in messages", "in messages[-1:]")
    assert "{2}" in shown(
        last_only, [said("user", [image(1)]), said("assistant", "x"), said("user", [image(2)])]
    )


def test_an_image_needs_eyes_and_a_place():
    with pytest.raises(InvalidRequestError, match="cannot see"):
        ChatFormatter(VOCABULARY, PARTS).format(request([said("user", [image(1)])]))
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[0\]` is an image"):
        shown(PARTS, [said("system", [image(1)]), USER])


def test_a_tools_image_that_cannot_be_read_is_named():
    def refuse(part):
        raise InvalidRequestError("only a data URL is taken", "unsupported")

    prompt = ChatFormatter(VOCABULARY, None).format(request([USER, said("tool", [image(1)])]), refuse)
    assert "[image left out]" in prompt.text
