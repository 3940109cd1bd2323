"""HTTP on bare sockets, so that a client can read slowly, or not at all."""

import asyncio
from contextlib import asynccontextmanager


@asynccontextmanager
async def connection(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def send_http(writer, path, body=None):
    method = "GET" if body is None else "POST"
    head = f"{method} {path} HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: {len(body or '')}\r\n\r\n"
    writer.write(head.encode() + (body or b""))


async def http(port, path, body=None, pause=0):
    async with connection(port) as (reader, writer):
        send_http(writer, path, body)
        response = b""
        while chunk := await reader.read(256 if pause else 65536):
            response += chunk
            await asyncio.sleep(pause)
    head, _, content = response.partition(b"\r\n\r\n")
    return int(head.split()[1]), content
