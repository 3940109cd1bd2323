"""A FastAPI app with the engine in its lifespan: python examples/fastapi_app.py [MODEL] [PORT]

POST /sentiment is the app's own route. The chat page and the HTTP API are under /llm/, on the same model.
"""

import sys
from contextlib import asynccontextmanager
from typing import Literal, get_args

import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import HTMLResponse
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
HOME = """<!doctype html><title>Sentiment</title>
<p>Post <code>{"text": "A great evening."}</code> to <code>/sentiment</code>,
or <a href="llm/">open the chat page</a>."""


class Review(BaseModel):
    text: str


def build_app(engine: Engine) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI):
        async with engine:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/", response_class=HTMLResponse)
    async def home() -> str:
        return HOME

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


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", port: str = "8000") -> None:
    uvicorn.run(build_app(Engine(model, progress=True)), port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:3])
