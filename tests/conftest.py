import functools
import gc
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=20_000, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
# They bring weights or a browser.
SLOW_FIXTURES = {"engine", "tiny", "browser"}
# On a new machine, any slow test may be the one that downloads and converts a model.
SLOW_TIMEOUT = 900
TIMER = pytest.StashKey()


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="module")
async def engine(anyio_backend):
    """The real chat model, shared by one module's tests."""
    from callboard import Engine

    async with Engine(CHAT_MODEL, slots=4, ctx_size=2048, threads=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the path of a tiny float32 model, written once for each set of arguments."""
    from tests.support.small_shapes import SMALL_SHAPES, write_small_model
    from tests.support.tiny_models import write_tiny_model

    @functools.cache
    def path(architecture="llama", **options):
        write = write_small_model if architecture in SMALL_SHAPES else write_tiny_model
        return write(tmp_path_factory.mktemp("tiny") / "tiny.gguf", architecture, **options)

    return path


def pytest_collection_modifyitems(config, items):
    # The tests of installing are the longest, and at the end they would leave the other workers idle.
    items.sort(key=lambda item: item.path.parent != ROOT / "tests")
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow") and config.getoption("timeout") is None:
            item.add_marker(pytest.mark.timeout(SLOW_TIMEOUT))


def pytest_collection_finish():
    """The SDKs that tests import are millions of objects, which every full collection would walk."""
    gc.collect()
    gc.freeze()


def pytest_timeout_set_timer(item, settings):
    item.stash[TIMER] = settings


@pytest.hookimpl(trylast=True)
def pytest_exception_interact(node):
    """pytest-timeout stops its timer at a failure, just when the teardown is most likely to hang."""
    if settings := node.stash.get(TIMER, None):
        node.config.hook.pytest_timeout_set_timer(item=node, settings=settings)
