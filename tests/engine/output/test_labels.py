"""Labels, scored as the choices of one chat request."""

import math

import pytest

from callboard.protocols import Chat, Delta, Failed
from callboard.testing import ScriptedEngine
from tests.support.probes import computed_tokens, events_until_ended, exact_engine, record_decodes

pytestmark = pytest.mark.anyio
MESSAGES = [{"role": "user", "content": "Is it spam? " * 10}]


async def events_for(engine, labels, **options):
    async with engine.connect() as channel:
        await channel.send(
            Chat(**{"id": "a", "messages": MESSAGES, "labels": labels, "n": len(labels), **options})
        )
        return (await events_until_ended(channel, "a"))["a"]


async def scores(engine, labels):
    deltas = [event for event in await events_for(engine, labels) if isinstance(event, Delta)]
    return {delta.text: math.exp(sum(entry.logprob for entry in delta.logprobs)) for delta in deltas}


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
async def test_labels_have_the_probability_of_all_their_tokens_from_one_prefill(tiny, architecture):
    async with exact_engine(tiny(architecture), slots=2) as engine:
        prompt = await engine.tokenize(await engine.apply_template(MESSAGES))
        decodes = record_decodes(engine)
        found = await scores(engine, ["no", "not", "now", "yes"])
        assert computed_tokens(decodes) < len(prompt) + 16
        begins = {}
        for label in found:
            echoed = await engine.complete(prompt + list(label.encode()), echo=True, logprobs=0, max_tokens=0)
            begins[label] = math.exp(sum(each.logprob for each in echoed.choices[0].logprobs[len(prompt) :]))
    begins["no"] -= begins["not"] + begins["now"]
    assert found == pytest.approx(begins, rel=0.01, abs=0)


@pytest.mark.parametrize("reply", ["spam", "spam bot", "ham"])
async def test_one_scripted_reply_decides_between_labels_that_begin_each_other(reply):
    async with ScriptedEngine([reply + "."]) as engine:
        found = await scores(engine, ["spam", "spam bot", "ham"])
    assert found == pytest.approx({label: float(label == reply) for label in found}, abs=0.001)


@pytest.mark.parametrize(
    ("labels", "options", "problem"),
    [
        (["a", "a"], {}, "the same"),
        (["a", ""], {}, "empty"),
        (["a", "b"], {"n": 1}, "number of `labels`"),
        (["a", "b" * 400], {}, "maximum context length"),
    ],
)
async def test_labels_that_cannot_be_scored_are_refused(labels, options, problem):
    async with ScriptedEngine(ctx_size=512) as engine:
        [failed] = await events_for(engine, labels, **options)
    assert isinstance(failed, Failed) and problem in failed.message
