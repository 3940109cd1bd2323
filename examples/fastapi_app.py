"""A FastAPI app with the engine in its lifespan: python examples/fastapi_app.py [MODEL] [PORT]

POST /sentiment is the app's own route. The chat page and the HTTP API are under /llm/, on the same model.
"""

import asyncio
import sys
from contextlib import asynccontextmanager, suppress
from typing import Literal, get_args

import anycorn
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

from callboard import CallboardError, Engine, InvalidRequestError, create_app

Sentiment = Literal["positive", "negative"]
# Every request starts with these, so they are computed once.
EXAMPLES = [
    {"role": "system", "content": "Say whether each review is positive or negative."},
    {"role": "user", "content": "Dull, and far too long."},
    {"role": "assistant", "content": "negative"},
    {"role": "user", "content": "A great evening."},
    {"role": "assistant", "content": "positive"},
]


class Review(BaseModel):
    text: str


def build_app(engine: Engine) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI):
        async with engine:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/sentiment")
    async def sentiment(review: Review) -> Sentiment:
        messages = [*EXAMPLES, {"role": "user", "content": review.text}]
        try:
            # A lower priority runs first, so this goes ahead of whoever is chatting under /llm/.
            reply = await engine.chat(
                messages, choice=get_args(Sentiment), temperature=0, priority=-1, timeout=30
            )
        except CallboardError as error:
            raise HTTPException(400 if isinstance(error, InvalidRequestError) else 503, str(error)) from None
        return reply.text

    app.mount("/llm", create_app(engine))
    return app


async def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", port: str = "8000") -> None:
    # The first start downloads the model.
    config = anycorn.Config.from_mapping(bind=f"127.0.0.1:{port}", startup_timeout=3600)
    await anycorn.serve(build_app(Engine(model)), config)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:3]))
