"""opstage's own app under Granian and uvicorn, for `bench.http`. `FOLDER` and `THREADS` set it up.

Granian gets RSGI, its quickest interface, where clients that leave go unseen.
"""

import asyncio
import os

import opstage
from opstage.serving.budget import SMALL, Claim
from opstage.serving.folder import Folder
from opstage.serving.server import tune_process
from opstage.serving.transport import Exchange

app = opstage.asgi_app()
holders = []


async def start():
    async def hold():
        async with opstage.open_runtime(threads=int(os.environ["THREADS"])) as app.runtime:
            await Folder(app.runtime, os.environ["FOLDER"]).load_all()
            loaded.set()
            await asyncio.Future()

    loaded = asyncio.Event()
    holders.append(asyncio.create_task(hold()))
    await loaded.wait()
    tune_process()
    print("Serving", flush=True)


class Asgi:
    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            await start()
        await app(scope, receive, send)


class Rsgi:
    def __rsgi_init__(self, loop):
        loop.run_until_complete(start())

    async def __rsgi__(self, scope, protocol):
        async def messages():
            async for chunk in protocol:
                yield {"type": "http.request", "body": chunk, "more_body": True}
            yield {"type": "http.request"}

        headers = {name.encode(): value.encode() for name, value in scope.headers.items()}
        size = int(headers.get(b"content-length", SMALL + 1))
        body = await protocol() if size <= SMALL and b"content-encoding" not in headers else None
        receive = messages().__anext__ if body is None else None
        claim = Claim(app.budget)
        try:
            exchange = Exchange(scope.method, scope.path, headers, receive, claim, body, True)
            answer = await app.answer(exchange)
            pairs = [(name.decode(), value.decode()) for name, value in answer.headers]
            if answer.size() <= SMALL:
                return protocol.response_bytes(answer.status, pairs, b"".join(answer.pieces()))
            stream = protocol.response_stream(answer.status, pairs)
            for piece in answer.pieces():
                await stream.send_bytes(piece)
        finally:
            claim.close()


asgi, rsgi = Asgi(), Rsgi()
