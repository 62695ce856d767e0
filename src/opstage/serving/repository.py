"""The routes of Triton's repository extension: list, load and unload models."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio
import msgspec
from starlette.exceptions import HTTPException

from opstage.actors.base.virtual_time import run_sync
from opstage.errors import ClosedError
from opstage.serving import protocol
from opstage.serving.peers import Peers
from opstage.serving.transport import Answer, Exchange, json_answer, read_body
from opstage.text import readable

if TYPE_CHECKING:
    from opstage.serving.app import App

_MAX_CONTROL_SIZE = 1 << 20
_FIRST_KEY = re.compile(rb'{"([^"]{0,200})')


class _Control(msgspec.Struct):
    """The body of any request to the repository."""

    ready: bool = False
    parameters: msgspec.Raw = msgspec.Raw()


_CONTROL = msgspec.json.Decoder(_Control)


class Repository:
    def __init__(self, app: "App", max_body_size: int, allow_load: bool) -> None:
        self._app, self._max_body_size, self._allow_load = app, max_body_size, allow_load

    async def index(self, exchange: Exchange, _: str) -> Answer:
        only_ready = (await self._control(exchange)).ready
        runtime, entries = self._app.open_runtime(), []
        on_disk = await self._app.folder.names() if self._app.folder else []
        for name in sorted({*runtime, *on_disk}):
            entry = {"name": readable(name), "state": "UNAVAILABLE"}
            reason = self._app.folder.problems.get(name, "") if self._app.folder else ""
            if name in runtime:
                entry["version"] = str(runtime[name].version)
                stopped = runtime[name].why_not_ready
                entry["state"], reason = "UNAVAILABLE" if stopped else "READY", stopped or reason
            elif self._app.loading and not reason:
                entry["state"] = "LOADING"
            else:
                reason = reason or "unloaded"
            if entry["state"] == "READY" or not only_ready:
                entries.append(entry | {"reason": readable(reason)})
        return json_answer(entries)

    async def load(self, exchange: Exchange, name: str) -> Answer:
        self._check_allowed()
        if key := _FIRST_KEY.match((await self._control(exchange)).parameters):
            raise HTTPException(
                400,
                f"a load takes no parameters, but has {readable(key[1])!r}; a model's files and "
                "config come only from the server's folder",
            )
        if self._app.folder is None:
            raise HTTPException(400, "this server has no folder to load models from")
        if name not in await self._app.folder.names():
            raise HTTPException(404, f"the server's folder has no model named {name!r:.200}")
        load = partial(self._app.folder.load, name, confined=True)
        return await self._everywhere(exchange, name, "load", load)

    async def unload(self, exchange: Exchange, name: str) -> Answer:
        self._check_allowed()
        await self._control(exchange)
        if (folder := self._app.folder) is None:
            await self._app.model(name).unload()
            return json_answer({})
        if not (exchange.from_peer or name in await folder.names()):
            name = self._app.model(name).name
        return await self._everywhere(exchange, name, "unload", partial(folder.unload, name))

    async def _everywhere(
        self, exchange: Exchange, name: str, verb: str, change: Callable[[], Awaitable[None]]
    ) -> Answer:
        """This worker goes first, so a model that cannot load is tried by no other.

        A worker that cannot be reached has stopped, and its replacement will read the roster.
        """

        async def tell(peers: Peers, index: int) -> None:
            with suppress(ClosedError):
                path = f"/v2/repository/models/{name}/{verb}"
                answers.append(await peers.ask(index, path, b"", None, exchange.claim))

        answers, peers = [json_answer({})], self._app.peers
        if self._app.loading:
            await self._app.loading.wait()
        if peers is None or exchange.from_peer:
            await change()
        else:
            async with peers.roster.turn(name):
                await change()
                async with anyio.create_task_group() as tasks:
                    for index in {*range(peers.count)} - {peers.index}:
                        tasks.start_soon(tell, peers, index)
        return max(answers, key=lambda answer: answer.status)

    async def _control(self, exchange: Exchange) -> _Control:
        body = await read_body(exchange, self._max_body_size) or b"{}"
        if len(body) > _MAX_CONTROL_SIZE:
            raise HTTPException(400, "a request to the repository cannot carry files or a config")
        return await run_sync(protocol.parse, body, len(body), _CONTROL)

    def _check_allowed(self) -> None:
        if not self._allow_load:
            raise HTTPException(
                403, "loading and unloading over HTTP are off; start the server with --allow-load"
            )
