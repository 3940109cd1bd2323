"""What the engine computes unasked, on each kind of memory, and what it must leave alone."""

import logging
from types import SimpleNamespace

import pytest

from callboard import Engine, Hooks, Policy
from callboard.engine.machine import available_cores
from callboard.engine.step.chunks import chunk_size_ahead
from callboard.testing import ScriptedEngine
from tests.conftest import CHAT_MODEL
from tests.support.probes import Stop, admission_of, exact_engine, letters, record_decodes, stepper_of, until
from tests.support.tiny_adapters import write_adapted

pytestmark = pytest.mark.anyio
# As Qwen3's does, it opens an answer with a thought that the history leaves out.
REWRITING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant](no thought){% endif %}"
)
KINDS = {"attention": {}, "recurrent": {"architecture": "mamba"}, "hybrid": {"architecture": "lfm2"},
         "sliding_window": {"architecture": "olmo3"}}  # fmt: skip
PRINTABLE = {"logit_bias": dict.fromkeys(range(97, 123), 30.0), "temperature": 0}


def said(length, seed=0):
    return {"role": "user", "content": "".join(map(chr, letters(length, seed)))}


async def at_rest(engine):
    ahead = engine._system.actors.ingress._ahead
    await until(lambda: not (ahead._conversations or admission_of(engine).requests))


async def converse(engine, turns, length=20, tokens=100, **options):
    messages, replies = [], []
    for turn in range(turns):
        messages.append(said(length, turn))
        replies.append(await engine.chat(messages, max_tokens=tokens, **PRINTABLE, **options))
        messages.append(replies[-1].message)
        await at_rest(engine)
    return messages, replies


def computed(reply):
    return reply.usage.prompt_tokens - reply.usage.cached_tokens


def metric(engine, name):
    return engine._system.metrics.registry.get_sample_value(f"callboard_{name}_total")


@pytest.mark.parametrize("memory", KINDS)
async def test_a_rewritten_answer_is_ready_for_the_next_turn_and_changes_no_output(tiny, memory):
    runs = []
    for work_ahead in (True, False):
        async with exact_engine(
            tiny(**KINDS[memory]), chat_template=REWRITING, work_ahead=work_ahead
        ) as engine:
            assert engine.model.memory == memory
            _, replies = await converse(engine, 3)
            runs.append((replies, metric(engine, "ahead_tokens"), metric(engine, "ahead_used_tokens")))
    (ahead, total, used), (plain, nothing, _) = runs
    assert [reply.text for reply in ahead] == [reply.text for reply in plain]
    assert max(map(computed, ahead[1:])) < 50 < 140 < min(map(computed, plain[1:]))
    assert nothing == 0 and 200 < used < total - 100


@pytest.mark.parametrize("memory", ["attention", "hybrid"])
async def test_the_window_after_a_cut_is_ready_although_both_do_not_fit_the_pool(tiny, memory):
    async with exact_engine(tiny(**KINDS[memory]), ctx_size=1024, chat_template=REWRITING) as engine:
        _, replies = await converse(engine, 26, tokens=30, truncate=True)
    assert len({reply.dropped_messages for reply in replies}) > 2
    assert max(map(computed, replies)) < 60


async def test_nothing_is_done_where_the_template_leaves_an_answer_as_it_is():
    async with ScriptedEngine(["First, " * 20, "Second"]) as engine:
        reply = await engine.chat([said(10)])
        await at_rest(engine)
        assert (await engine.chat([said(10), reply.message, said(5)])).text == "Second"
        assert metric(engine, "ahead_tokens") == 0


async def test_hooks_usage_the_policy_and_the_log_do_not_see_it(tiny, caplog):
    seen = []

    class Watching(Hooks, Policy):
        def on_request(self, request):
            seen.append(request.id)

        def on_end(self, request, outcome):
            seen.append(request.id)

        def rank(self, job):
            seen.append(job.request_id)
            return ()

    watching = Watching()
    with caplog.at_level(logging.INFO, "callboard"):
        async with exact_engine(tiny(), chat_template=REWRITING, hooks=watching, policy=watching) as engine:
            _, (reply,) = await converse(engine, 1)
            assert metric(engine, "ahead_tokens") > 100
            assert metric(engine, "prompt_tokens") == reply.usage.prompt_tokens
    assert set(seen) == {reply.id} and caplog.text.count("request ended") == 1


@pytest.mark.parametrize("own", [{"tenant": "a"}, {"cache_salt": "a"}, {"adapter": "a"}])
async def test_it_is_only_for_those_who_share_the_conversations_cache(tmp_path, own):
    base, adapter, _ = write_adapted(tmp_path)
    async with exact_engine(base, chat_template=REWRITING, adapters={"a": adapter}) as engine:
        messages, _ = await converse(engine, 1, **own)
        other, same = [await engine.chat([*messages, said(5)], max_tokens=1, **each) for each in ({}, own)]
    assert other.usage.cached_tokens == 0 and computed(same) < 40


async def test_a_request_that_opts_out_of_the_cache_leaves_nothing(tiny):
    async with exact_engine(tiny(), chat_template=REWRITING) as engine:
        await converse(engine, 1, cache_prompt=False)
        assert (metric(engine, "ahead_tokens"), engine.status().cache.cached) == (0, 0)


async def test_without_host_memory_it_displaces_no_recent_prompt(tiny):
    async with exact_engine(tiny(), chat_template=REWRITING, ctx_size=512, cache_ram=0) as engine:
        await engine.complete(letters(330, 9), max_tokens=1)
        await converse(engine, 1)
        assert metric(engine, "ahead_tokens") == 0
        assert (await engine.complete(letters(330, 9), max_tokens=1)).usage.cached_tokens == 329


async def test_it_takes_the_cells_of_an_old_prompt_and_not_of_a_recent_one(tiny):
    async with exact_engine(tiny(), chat_template=REWRITING, ctx_size=1024, cache_ram=0) as engine:
        await engine.complete(letters(720, 8), max_tokens=1)
        (old,) = stepper_of(engine).runner.memory.idle.values()
        old.claim = old.claim._replace(time=old.claim.time - 400)
        await engine.complete(letters(100, 9), max_tokens=1)
        await converse(engine, 1)
        assert metric(engine, "ahead_tokens") > 100
        assert (await engine.complete(letters(100, 9), max_tokens=1)).usage.cached_tokens == 99


async def test_memory_that_cannot_go_back_gets_an_answer_of_which_only_the_end_differs(tiny):
    async with exact_engine(tiny("mamba")) as engine:
        text = (await engine.chat([said(20)], max_tokens=100, cache_prompt=False, **PRINTABLE)).text
        stop = next(text[at:][:length] for length in range(4, 90) for at in range(90 - length, 0, -1)
                    if text.find(text[at:][:length]) == at)  # fmt: skip
        reply = await engine.chat([said(20)], max_tokens=100, stop=stop, **PRINTABLE)
        await at_rest(engine)
        assert reply.finish_reason == "stop" and metric(engine, "ahead_tokens") >= len(reply.text) > 16


async def test_work_that_fails_is_not_tried_again(tiny, monkeypatch):
    async with exact_engine(tiny(), chat_template=REWRITING) as engine:
        stepper = stepper_of(engine)

        def decode(rows, decode=stepper.backend.decode):
            return (
                ("failed", 0.0)
                if any(each.task.ahead for each in stepper.roster.tasks.values())
                else decode(rows)
            )

        monkeypatch.setattr(stepper.backend, "decode", decode)
        await converse(engine, 1)
        assert metric(engine, "decode_failures") == 2


async def test_it_neither_takes_the_cores_from_another_engine_nor_waits_for_them(tiny):
    threads = available_cores()
    async with (
        exact_engine(tiny(), chat_template=REWRITING, threads=threads) as engine,
        exact_engine(tiny(), threads=threads) as other,
    ):
        ahead, stepper = engine._system.actors.ingress._ahead, stepper_of(engine)
        ahead.update, update = lambda: None, ahead.update
        await engine.chat([said(20)], max_tokens=100, **PRINTABLE)
        stop = Stop(stepper_of(other).backend, "decode")
        async with other.stream(prompt="a", max_tokens=1, priority=10):
            await stop.reached()
            ahead.update = update
            await engine.tokenize("a")
            await until(lambda: stepper._lacks_cores)
            await engine._system.drain()
            stop.resume()
        assert metric(engine, "ahead_tokens") == 0


@pytest.mark.parametrize(("abortable", "size"), [(True, 64), (False, 4)])
def test_its_steps_are_short_where_they_cannot_be_aborted(abortable, size):
    traits = SimpleNamespace(abortable=abortable, efficient_batch=64, max_batch=512)
    assert (
        chunk_size_ahead(0, 0.05, traits, SimpleNamespace(seconds=lambda tokens, depth: tokens / 100)) == size
    )


async def test_a_request_aborts_it_and_it_goes_on_afterwards(tiny):
    async with exact_engine(tiny(), chat_template=REWRITING, slots=1) as engine:
        stepper, decodes = stepper_of(engine), record_decodes(engine)
        stop = Stop(stepper.backend, "decode", lambda rows: stepper.roster.in_slots[0].parent.task.ahead)
        reply = await engine.chat([said(20)], max_tokens=100, **PRINTABLE)
        await stop.reached()
        assert engine.status().slots[0].ahead
        async with engine.stream(prompt=letters(5, 7), max_tokens=1, priority=2**31 - 1) as stream:
            await until(lambda: engine.status().phase == "aborting")
            stop.resume()
            await stream.reply()
        await at_rest(engine)
        assert [each.outcome for each in decodes].count("aborted") == 1
        assert computed(await engine.chat([said(20), reply.message, said(5)], max_tokens=1)) < 40


async def test_it_keeps_no_model_loaded(tiny):
    async with exact_engine(tiny(), chat_template=REWRITING, idle_unload=1) as engine:
        await engine.chat([said(1)], max_tokens=0)
        stepper = stepper_of(engine)
        stop = Stop(
            stepper.backend,
            "decode",
            lambda rows: any(each.task.ahead for each in stepper.roster.tasks.values()),
        )
        await engine.chat([said(20)], max_tokens=100, **PRINTABLE)
        await stop.reached()
        await until(lambda: engine.status().phase == "aborting")
        stop.resume()
        await until(lambda: engine.status().model_state == "unloaded")
        assert metric(engine, "ahead_tokens") == 0


@pytest.mark.slow
async def test_a_real_conversation_goes_on_from_work_ahead():
    from callboard.bench.conversations import REWRITING_TEMPLATE

    async with Engine(CHAT_MODEL, chat_template=REWRITING_TEMPLATE, threads=1, ctx_size=1024) as engine:
        messages = [{"role": "user", "content": "Tell me a long story."}]
        reply = await engine.chat(messages, max_tokens=40, min_tokens=40, temperature=0)
        await at_rest(engine)
        assert computed(await engine.chat([*messages, reply.message, messages[0]], max_tokens=1)) < 25
