"""Workloads with a picture. Each draws a new one, so no server has seen it."""

import asyncio
import base64
import io
from dataclasses import replace
from random import Random

from PIL import Image, ImageDraw

from . import texts
from .client import Trace
from .prompts import Prompts, words
from .session import Metrics, Session
from .synthetic import abandoned, beside_a_stream

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# That model cuts a strip into four slices and an overview. A photo would have up to seventeen.
_SIZE = (1024, 256)


def with_text_prompts(session: Session, seed: int) -> Session:
    """With a projector, llama-server takes no token ids."""
    return replace(session, prompts=Prompts(words(texts.PROSE), seed), tokenizes=False, resident_mb=None)


def _data_url(seed: str) -> str:
    random, image, file = Random(seed), Image.new("RGB", _SIZE, "white"), io.BytesIO()
    for left in range(0, _SIZE[0], _SIZE[1]):
        colour = (random.randrange(256), random.randrange(256), random.randrange(256))
        ImageDraw.Draw(image).circle((left + 128, 128), random.randrange(40, 120), colour)
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


async def _ask(session: Session) -> Trace:
    content = [
        {"type": "image_url", "image_url": {"url": _data_url(str(session.prompts.take(16)))}},
        {"type": "text", "text": "What is in this picture?"},
    ]
    messages = [{"role": "user", "content": content}]
    body = {"model": session.model, "messages": messages, "max_tokens": 1, "temperature": 0}
    return await session.client.stream("/v1/chat/completions", body, Trace())


async def picture(session: Session) -> Metrics:
    """The prompt's length is reported too, since times compare only for the same image tokens."""
    trace = await _ask(session)
    return {"picture": trace.ttft, "picture.tokens": trace.usage.prompt_tokens if trace.usage else 0}


async def picture_stall(session: Session) -> Metrics:
    async with beside_a_stream(session, "the picture was answered") as running:
        trace = await _ask(session)
    return {"picture-stall.gap": max(running.gaps), "picture-stall.picture": trace.ttft}


async def picture_cancel(session: Session) -> Metrics:
    async with abandoned(_ask(session)):
        await asyncio.sleep(1)
    return {"picture-cancel": (await session.complete(8, 4)).ttft}
