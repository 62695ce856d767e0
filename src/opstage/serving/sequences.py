"""Sequences that last across HTTP requests, under the ids that clients choose."""

import asyncio
import math
from collections.abc import Awaitable, Callable

import anyio

from opstage.errors import ClosedError, InvalidInputError, OverloadedError
from opstage.model import Model
from opstage.sequence import Sequence
from opstage.serving.protocol import Parameters
from opstage.values import Outputs

MAX_SEQUENCES = 1024
SEQUENCE_TIMEOUT = 60.0

_Key = tuple[str, int | str]


class _Held:
    """An open sequence. A task of its own stays in its block, until `scope` is cancelled."""

    steps: Sequence
    task: object

    def __init__(self) -> None:
        self.opened, self.scope = anyio.Event(), anyio.CancelScope()
        self.error: Exception | None = None
        self.requests = 0
        self.ended = False
        """No request finds it any more, and it closes after those under way."""


class Sequences:
    def __init__(self, limit: int, timeout: float) -> None:
        self.limit, self.timeout = limit, timeout
        self._held: dict[_Key, _Held] = {}

    async def step(
        self, model: Model, given: Parameters, run: Callable[[Sequence], Awaitable[Outputs]]
    ) -> Outputs:
        """A step that fails changes nothing, so it can be sent again."""
        if not given.sequence_id:
            raise InvalidInputError(
                "sequence_start and sequence_end need a sequence_id, not 0 or ''"
            )
        key = model.name, given.sequence_id
        held = self._start(key, model) if given.sequence_start else self._held.get(key)
        if held is None or held.scope.cancel_called:
            raise InvalidInputError(
                f"model {model.name!r} has no open sequence {given.sequence_id!r}: it has ended, "
                f"was idle for {self.timeout:g} s or was never begun; begin it with sequence_start"
            )
        held.requests, held.scope.deadline = held.requests + 1, math.inf
        ends = given.sequence_start
        try:
            await held.opened.wait()
            if held.error:
                raise held.error
            outputs = await run(held.steps)
            ends = given.sequence_end
            return outputs
        except ClosedError:
            ends = True
            raise
        finally:
            held.requests -= 1
            if ends or held.ended:
                self._end(key, held)
            elif not held.requests:
                held.scope.deadline = anyio.current_time() + self.timeout

    def _start(self, key: _Key, model: Model) -> _Held:
        """As in Triton, an id that is in use starts afresh."""
        if old := self._held.get(key):
            self._end(key, old)
        if len(self._held) >= self.limit:
            raise OverloadedError(
                f"the server has {self.limit} open sequences, which is its max_sequences; end one, "
                "or try again later"
            )
        self._held[key] = held = _Held()
        if loop := asyncio._get_running_loop():  # ASGI has no task that outlives a request.
            held.task = loop.create_task(self._hold(key, held, model))
        else:
            import trio

            trio.lowlevel.spawn_system_task(self._hold, key, held, model)
        return held

    async def _hold(self, key: _Key, held: _Held, model: Model) -> None:
        try:
            with held.scope:
                async with model.sequence(wait=False) as held.steps:
                    held.opened.set()
                    await anyio.sleep_forever()
        except Exception as error:
            held.error = error
        finally:
            self._end(key, held)
            held.opened.set()

    def _end(self, key: _Key, held: _Held) -> None:
        held.ended = True
        if self._held.get(key) is held:
            del self._held[key]
        if not held.requests:
            held.scope.cancel()
