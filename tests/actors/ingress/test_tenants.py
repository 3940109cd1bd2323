"""Tenants with keys of their own share no cache and cannot outrank each other."""

import hashlib
import time

import httpx
import pytest
from msgspec.structs import replace

from callboard import Client, Hooks, InvalidRequestError, Limits
from callboard.engine.cache.disk.folder import Folder
from callboard.engine.cache.disk.store import DiskStore
from callboard.engine.llama.projector import Projector
from callboard.engine.tasks import CacheKey
from callboard.testing import ScriptedEngine
from tests.support.probes import PATIENCE, exact_engine, letters, until
from tests.support.serving import serving
from tests.support.tiny_projectors import IDEFICS_TOKENS, drawing, image_part, write_tiny_projector

pytestmark = pytest.mark.anyio
KEYS = {"authenticate": {"red-key": "red", "blue-key": "blue"}.get, "api_key": "operator"}
SECRET = "My PIN is 4711. " + "".join(map(chr, letters(100)))


async def cached(address, key, **options):
    if address.startswith("post:"):
        async with httpx.AsyncClient(trust_env=False, timeout=PATIENCE, verify=False) as http:
            body = {"prompt": SECRET, "max_tokens": 1, **options}
            reply = await http.post(f"{address[5:]}/v1/completions", json=body, headers={"x-api-key": key})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    async with Client(address, api_key=key) as client:
        return (await client.complete(SECRET, max_tokens=1, **options)).usage.cached_tokens


async def test_no_door_salt_or_hook_lets_a_tenant_see_anothers_prompt(tiny):
    class Resalting(Hooks):
        def on_request(self, request):
            return replace(request, tenant="", cache_salt=request.cache_salt.lower())

    async with exact_engine(tiny(), hooks=Resalting()) as engine, serving(engine, **KEYS) as doors:
        for salt, address in zip(
            "abc ", (f"post:{doors.url}", doors.url, doors.tcp, doors.unix), strict=True
        ):
            options = {"cache_salt": salt.strip(), "tenant": "red"}
            first = [await cached(address, key, **options) for key in ("red-key", "blue-key", "operator")]
            assert first == [0, 0, 0]
            assert await cached(doors.unix, "red-key", **options) > 90


async def test_named_tenants_share_a_cache_only_under_one_salt(tiny):
    async with exact_engine(tiny()) as engine:
        found = [
            (await engine.complete(SECRET, max_tokens=1, tenant=tenant, cache_salt=salt)).usage.cached_tokens
            > 0
            for salt in ("", "common")
            for tenant in ("red", "blue", "red")
        ]
    assert found == [False, False, True, False, True, True]


async def test_tenants_stay_apart_on_disk_and_across_an_unload(tiny, tmp_path):
    found = []
    async with (
        exact_engine(tiny(), cache_dir=tmp_path, idle_unload=0.01) as engine,
        serving(engine, **KEYS) as doors,
    ):
        for key in ("red-key", "blue-key", "operator", "red-key"):
            found.append(await cached(doors.unix, key))
            await until(lambda: engine.status().model_state == "unloaded")
    assert found[:3] == [0, 0, 0] and found[3] > 90


def test_prompts_without_a_tenant_keep_their_names_on_disk(tmp_path):
    store = DiskStore(Folder(tmp_path / "prompts-v1"), "model", {}, "label", 2**20)
    store.close(time.monotonic() + PATIENCE)
    assert (
        store.root(CacheKey("s"))
        == hashlib.sha256(hashlib.sha256(b"model").digest() + b'[null, "s"]').digest()
    )


async def test_an_image_is_encoded_for_each_tenant(tiny, tmp_path, monkeypatch):
    encoded, encode = [], Projector.encode
    monkeypatch.setattr(Projector, "encode", lambda *arguments: (encoded.append(1), encode(*arguments))[1])
    projector = write_tiny_projector(tmp_path / "projector.gguf")
    engine = exact_engine(tiny(extra_controls=IDEFICS_TOKENS), projector=projector)
    async with engine, serving(engine, **KEYS) as doors:
        counts = []
        for key, words in (("red-key", "a"), ("red-key", "b"), ("blue-key", "a")):
            content = [{"type": "text", "text": words}, image_part(drawing(), detail="low")]
            async with Client(doors.unix, api_key=key) as client:
                await client.chat([{"role": "user", "content": content}], max_tokens=1)
            counts.append(len(encoded))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize(("limits", "lowest"), [(Limits(), 0), (Limits(min_priority=-5), -5)])
async def test_a_tenant_is_as_urgent_as_the_operator_allows(limits, lowest):
    async with ScriptedEngine("a", limits=limits) as engine, serving(engine, **KEYS) as doors:
        async with Client(doors.tcp, api_key="red-key") as client:
            with pytest.raises(InvalidRequestError, match=f"lower than {lowest}"):
                await client.complete("Hi", priority=lowest - 1)
            assert (await client.complete("Hi", priority=lowest)).text == "a"
        async with httpx.AsyncClient(base_url=doors.url, trust_env=False, verify=False) as http:
            for key, priority, status in (("red-key", -1000000, 400), ("operator", -5, 200)):
                body = {"prompt": "Hi", "priority": priority}
                assert (
                    await http.post("/completion", json=body, headers={"x-api-key": key})
                ).status_code == status
