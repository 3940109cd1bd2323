"""Servers in a background thread, for tests that drive a browser or a terminal from the main one."""

from contextlib import ExitStack, contextmanager

from anyio.from_thread import start_blocking_portal

from callboard.testing import ScriptedEngine
from tests.support.serving import serving


@contextmanager
def site(engine, **options):
    """Starts the engine, or each of a list, serves it, and gives the URL."""
    with start_blocking_portal() as portal, ExitStack() as started:
        for each in engine if isinstance(engine, list) else [engine]:
            started.enter_context(portal.wrap_async_context_manager(each))
        yield started.enter_context(portal.wrap_async_context_manager(serving(engine, **options))).url


def recording(*replies, **options):
    """An engine that gives the replies and then the last one again, and the list of its prompts."""
    prompts = []

    def reply(prompt):
        prompts.append(prompt)
        return replies[min(len(prompts), len(replies)) - 1]

    return ScriptedEngine(reply, **options), prompts
