"""A multi-user chat server: python examples/chat_server/server.py [MODEL] [PORT]

Each visitor has a WebSocket, a conversation and a channel to the one engine. The page sends {"say": "..."} or
{"stop": true}. It gets {"text": "..."} for each piece of the answer, then {"end": reason} or {"error": "..."}.
When old turns have to make room, the answer is preceded by {"forgot": turns}.
"""

import secrets
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import HTMLResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from callboard import Channel, Engine
from callboard.protocols import Accepted, Chat, Delta, Done, Failed, Finished

SYSTEM = {"role": "system", "content": "You are a friendly assistant. Keep your answers short."}
MAX_TOKENS = 512
PAGE = Path(__file__).with_name("index.html").read_bytes()
HOSTS = ["127.0.0.1", "localhost"]


class Command(msgspec.Struct):
    say: str = ""
    stop: bool = False


class Visitor:
    def __init__(self, socket: WebSocket, channel: Channel) -> None:
        self.socket = socket
        self.channel = channel
        # The engine shares its time fairly between tenants, and keeps their cached prompts apart.
        # With accounts, use the account's id.
        self.name = secrets.token_hex(8)
        self.history: list[dict[str, str]] = []
        self.question: dict[str, str] | None = None

    async def listen(self) -> None:
        """From the page to the engine, until the visitor leaves."""
        while (frame := await self.socket.receive())["type"] != "websocket.disconnect":
            try:
                command = msgspec.json.decode(frame.get("text") or "", type=Command)
            except msgspec.DecodeError as error:
                await self.socket.send_json({"error": f"That is not a command: {error}"})
                continue
            if command.stop:
                self.channel.cancel("answer")
            elif self.question:
                await self.socket.send_json({"error": "Wait for the answer, or stop it."})
            else:
                self.question = {"role": "user", "content": command.say}
                await self.ask()

    async def ask(self) -> None:
        # The engine finds the earlier turns in its cache, and computes only what is new. With `truncate` it
        # keeps room for the whole answer, and drops old turns many at a time, so that the cache stays warm.
        messages = [SYSTEM, *self.history, self.question]
        await self.channel.send(
            Chat(
                id="answer",
                messages=messages,
                max_tokens=MAX_TOKENS,
                truncate=True,
                tenant=self.name,
            )
        )

    async def relay(self) -> None:
        """From the engine to the page, until the engine closes."""
        pieces, reason = [], None
        async for event in self.channel:
            match event:
                case Accepted(dropped_messages=dropped) if dropped:
                    del self.history[:dropped]
                    await self.socket.send_json({"forgot": dropped // 2})
                case Delta(text=text):
                    pieces.append(text)
                    await self.socket.send_json({"text": text})
                case Finished():
                    reason = event.finish_reason
                case Done():
                    # A model that is shown an empty answer goes on giving them.
                    if (answer := "".join(pieces)).strip():
                        self.history += [self.question, {"role": "assistant", "content": answer}]
                    self.question, pieces = None, []
                    await self.socket.send_json({"end": reason})
                case Failed():
                    self.question, pieces = None, []
                    await self.socket.send_json({"error": event.message})
        await self.socket.close()


def create_app(engine: Engine) -> Starlette:
    async def talk(socket: WebSocket) -> None:
        # A browser lets a page from any site open a WebSocket, so the server has to check.
        origin = socket.headers.get("origin")
        if origin and origin.partition("://")[2] != socket.headers["host"]:
            await socket.close()
            return
        await socket.accept()
        # Leaving this block closes the channel, which cancels the visitor's request, even in mid-decode.
        async with engine.connect() as channel, anyio.create_task_group() as tasks:

            async def run(direction) -> None:
                with suppress(WebSocketDisconnect):
                    await direction()
                tasks.cancel_scope.cancel()

            visitor = Visitor(socket, channel)
            tasks.start_soon(run, visitor.listen)
            tasks.start_soon(run, visitor.relay)

    page = Route("/", lambda request: HTMLResponse(PAGE))
    return Starlette(
        routes=[page, WebSocketRoute("/talk", talk)], middleware=[Middleware(TrustedHostMiddleware, HOSTS)]
    )


async def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", port: str = "8000") -> None:
    async with Engine(model, progress=True) as engine:
        await uvicorn.Server(uvicorn.Config(create_app(engine), port=int(port))).serve()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        anyio.run(main, *sys.argv[1:3])
