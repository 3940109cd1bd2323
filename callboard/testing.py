"""Test an application without weights: a scripted model behind the real actors."""

import json
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, get_args

from callboard.engine.hooks import Hooks
from callboard.engine.policy import Policy
from callboard.engine.scripted.loading import ScriptedTask, scripted_runtime
from callboard.engine.scripted.script import Replies, Script
from callboard.engine.step.runtime import Loader
from callboard.protocols.limits import Limits

from .local import Engine

__all__ = ["ScriptedEngine", "tool_call"]


class ScriptedEngine(Engine):
    """An `Engine` whose model recites replies, one byte a token. Everything around the model is real.

    A reply that starts with `<think>...</think>` has that as its reasoning. Under a constraint, spacing is adjusted
    to fit and any other mismatch fails the request, so write an object's required keys in the schema's order.
    Sampling settings have no effect, and with `ignore_eos` the reply repeats. The other arguments are `Engine`'s,
    by default with 8 slots and 32,768 tokens. For blocking code, wrap it as `SyncEngine(ScriptedEngine(...))`.

    Args:
        replies: One reply for every choice, a list that choices use up in the order that they start, or a
            function from the prompt to a reply, which is called on the decode thread. A chat's prompt is ChatML.
            Requests fail once the list runs out, or if the function raises.
        token_delay: Seconds before each token. A cancel cuts the wait short.
        task: "embed" gives 256 numbers of hashed word counts, and "rerank" the share of the query's words in a
            document.
    """

    def __init__(
        self,
        replies: Replies = "",
        *,
        token_delay: float = 0.0,
        task: ScriptedTask = "generate",
        slots: int | None = None,
        ctx_size: int | None = None,
        policy: Policy | None = None,
        idle_unload: float | None = None,
        hooks: Hooks | None = None,
        limits: Limits | None = None,
    ) -> None:
        if not 0 <= token_delay <= threading.TIMEOUT_MAX:
            raise ValueError(
                f"token_delay must be a finite number of seconds, 0 or more, not {token_delay!r}"
            )
        if task not in get_args(ScriptedTask):
            raise ValueError(f"task must be one of {get_args(ScriptedTask)}, not {task!r}")
        self._script = Script(replies)
        self._task: ScriptedTask = task
        self._token_delay = token_delay
        super().__init__(
            "scripted",
            slots=slots,
            ctx_size=ctx_size,
            policy=policy,
            idle_unload=idle_unload,
            hooks=hooks,
            limits=limits,
        )

    def _loader(self) -> Loader:
        # Through `self`, the decode thread would keep a dropped engine alive.
        parts = self._script, self._task, self._token_delay
        return lambda settings, progress: nullcontext(scripted_runtime(settings, *parts))


def tool_call(name: str, arguments: Mapping[str, Any] | None = None) -> str:
    """The reply with which a scripted model calls a tool. Join several with `+` for parallel calls."""
    call = json.dumps({"name": name, "arguments": dict(arguments or {})}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"
