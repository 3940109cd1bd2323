import json
import tracemalloc
from unittest.mock import patch

import jsonschema
import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from callboard import InvalidRequestError, Limits
from callboard.cli import main
from callboard.protocols import Chat, Complete, Failed, Message, Tokenize, packing
from callboard.protocols.framing import Oversized, Splitter, decode_message, encode, framed

ENCODERS = {"json": msgspec.json.encode, "msgpack": msgspec.msgpack.encode}
encodings = st.sampled_from(list(ENCODERS))
either_encoding = pytest.mark.parametrize("encoding", ENCODERS)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
KINDS = {kind.__name__.lower(): kind for kind in Message.__args__}


def decode(fields, encoding="json", **limits):
    return decode_message(ENCODERS[encoding](fields), encoding, Limits(**limits))


@given(
    encodings, st.lists(st.binary(max_size=40)), st.integers(1, 30), st.lists(st.integers(1, 50), min_size=1)
)
def test_frames_do_not_depend_on_how_the_bytes_arrive(encoding, payloads, limit, sizes):
    payloads = [b"x" + each.replace(b"\n", b"") for each in payloads] if encoding == "json" else payloads
    data, splitter, frames = (
        b"".join(framed(each, encoding) for each in payloads),
        Splitter(encoding, limit),
        [],
    )
    while data:
        sizes.append(size := sizes.pop(0))
        frames += splitter.feed(data[:size])
        data = data[size:]
    assert len(frames) == len(payloads)
    for frame, payload in zip(frames, payloads, strict=True):
        assert frame == payload if len(payload) <= limit else frame.head and payload.startswith(frame.head)


@either_encoding
def test_an_endless_frame_is_refused_once_and_not_kept(encoding):
    splitter, chunk = Splitter(encoding, 100_000), b"\xff" * 65536
    tracemalloc.start()
    frames = [frame for _ in range(200) for frame in splitter.feed(chunk)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [type(frame) for frame in frames] == [Oversized]
    assert peak < 1_000_000


def test_blank_lines_and_carriage_returns_are_allowed():
    (frame,) = Splitter("json", 100).feed(b'\n \r\n{"type": "hello"}\r\n')
    assert decode_message(frame, "json", Limits()).version == 1


@given(encodings, st.binary(max_size=60), st.integers(0, 80), st.integers(0, 80))
def test_damage_never_raises(encoding, noise, start, length):
    sound = encode(Chat(id="a", messages=[{"role": "user", "content": "é"}]), encoding)
    for frame in (noise, sound[:start] + noise + sound[start + length :], Oversized(noise)):
        outcome = decode_message(frame, encoding, Limits())
        assert isinstance(outcome, Message | Failed)
        assert encode(outcome, encoding)


@given(encodings, st.sampled_from(list(KINDS)), st.data())
def test_any_fields_give_that_message_or_a_refusal(encoding, kind, data):
    names = st.sampled_from([name for name in KINDS[kind].__struct_fields__ if name != "id"] or ["other"])
    required = {
        "prompt": "a",
        "messages": [],
        "prefix": "",
        "suffix": "",
        "inputs": [],
        "input": "",
        "tokens": [],
    }
    fields = {**required, **data.draw(st.dictionaries(names, values, max_size=3)), "type": kind, "id": "a"}
    outcome = decode(fields, encoding)
    assert isinstance(outcome, KINDS[kind]) or (outcome.id, outcome.code) == ("a", "invalid_request")


@given(encodings, st.text(min_size=1, max_size=128), st.dictionaries(st.integers(0, 999), st.floats(-9, 9)))
def test_a_message_survives_the_wire_and_its_id_survives_truncation(encoding, request_id, bias):
    message = Complete(id=request_id, prompt=[1, "a"], logit_bias=bias)
    frame = encode(message, encoding)
    assert decode_message(frame, encoding, Limits()) == message
    assert decode_message(frame[:-1], encoding, Limits()).id == request_id
    assert decode_message(Oversized(frame), encoding, Limits()).id == request_id


@either_encoding
def test_null_means_absent_and_unknown_fields_are_ignored(encoding):
    chat = {"type": "chat", "id": "c", "messages": [{"content": None}], "tools": None, "new": 1}
    message = decode(
        {"type": "tokenize", "id": "a", "input": chat, "add_special": None, "new": [1]}, encoding
    )
    assert message == Tokenize(id="a", input=Chat(id="c", messages=[{"content": None}]))


@pytest.mark.parametrize(
    ("fields", "request_id", "cause"),
    [
        ({"type": "dance", "id": "a"}, "a", "dance"),
        ({"id": "a"}, "a", "type"),
        ({"type": "complete", "id": "a", "prompt": None}, "a", "prompt"),
        ({"type": "complete", "id": "a", "prompt": "", "top_p": 2}, "a", "top_p"),
        ({"type": "complete", "id": 7, "prompt": ""}, None, "id"),
        ({"type": "x" * 100_000, "id": "y" * 129}, None, "`type` is invalid"),
        ([1], None, "object"),
    ],
)
def test_a_refusal_names_its_cause(fields, request_id, cause):
    failure = decode(fields)
    assert (failure.id, failure.code) == (request_id, "invalid_request")
    assert cause in failure.message and len(failure.message) < 500


@pytest.mark.parametrize(("depth", "refused"), [(64, False), (65, True), (100_000, True)])
def test_depth_is_limited(depth, refused):
    frames = {
        "json": b'{"type":"cancel","id":"a","x":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}",
        "msgpack": b"\x83\xa4type\xa6cancel\xa2id\xa1a\xa1x" + b"\x91" * (depth - 2) + b"\x90",
    }
    for encoding, frame in frames.items():
        outcome = decode_message(frame, encoding, Limits())
        assert outcome.id == "a"
        assert ("64 levels" in getattr(outcome, "message", "")) == refused


@pytest.mark.parametrize(
    ("encoding", "frame"),
    [
        ("msgpack", b"\xdd\xff\xff\xff\xff"),
        ("msgpack", b"\x81\x80\x00"),
        ("msgpack", b"\x81\x01\x02"),
        ("msgpack", b"\x81\xa1x\xc7\x0c\xff\x00\x00\x00\x00\x7f\xff\xff\xff\xff\xff\xff\xff"),
        ("json", b'{"type":"hello","api_key":"\xff"}'),
        ("json", b'{"type":"hello","version":' + b"9" * 10_000 + b"}"),
        ("json", b'{"type":"tokenize","id":"a","input":' + b'{"input":' * 60 + b"1" + b"}" * 61),
    ],
    ids=range(7),
)
def test_awkward_frames_are_refused(encoding, frame):
    assert isinstance(decode_message(frame, encoding, Limits()), Failed)


@either_encoding
@pytest.mark.parametrize("flood", [[[]] * 200_001, [0] * 2_300_000], ids=["containers", "values"])
def test_a_flood_is_refused_undecoded(encoding, flood):
    failure = decode({"type": "cancel", "id": "a", "x": flood}, encoding)
    assert (failure.id, failure.code) == ("a", "too_large")


@given(values, st.sampled_from([0, 31, 32, 255, 256, 65_535, 65_536]))
def test_counting_keeps_its_place_in_messagepack(value, size):
    noise = [value, "\x90" * size, "a" * size, b"\x90" * size, msgspec.msgpack.Ext(1, b"\x90" * size)]
    noise += [msgspec.msgpack.Ext(1, b"\x90" * 2**power) for power in range(5)]
    with patch.object(packing, "MAX_CONTAINERS", 100):
        packing.check_counts(msgspec.msgpack.encode([noise, dict.fromkeys(range(20), ())]))
        with pytest.raises(InvalidRequestError, match="arrays and objects"):
            packing.check_counts(msgspec.msgpack.encode([noise, [[]] * 100]))


def test_the_schema_describes_the_messages():
    schema = json.loads(CliRunner().invoke(main, ["schema"]).output)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator({"$ref": "#/$defs/Message", "$defs": schema["$defs"]})
    assert validator.is_valid(json.loads(encode(Complete(id="a", prompt="b", logit_bias={1: 2}), "json")))
    assert not validator.is_valid({"type": "complete", "id": "a"})
    assert not validator.is_valid({"type": "done", "id": "a"})
