"""A runtime that says what its block left behind."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio.lowlevel

from opstage.actors.events import ModelQuarantined
from opstage.runtime import Runtime, open_runtime


@asynccontextmanager
async def checked_runtime(**options: Any) -> AsyncIterator[Runtime]:
    """Like `open_runtime`, but a block that leaks ends in an `AssertionError`.

    A leak is a request, load or swap that is still awaited, an open sequence, pin or trace, or
    work that will not stop.
    """
    async with AsyncExitStack() as readers, open_runtime(**options) as runtime:
        events = await readers.enter_async_context(runtime.events())
        await readers.enter_async_context(runtime.requests())  # Only now are they counted.
        yield runtime
        for _ in range(2):  # A task that has just been cancelled has not yet let go.
            await anyio.lowlevel.cancel_shielded_checkpoint()
        leaks = list(_left_open(runtime))
        for reply in list(runtime._services.records.under_way):
            reply.abandon()  # Closing would wait for them.
    leaks += [
        f"work of model {event.model!r} that did not stop within shutdown_timeout; have its op "
        "check ctx.cancelled()"
        async for event in events
        if isinstance(event, ModelQuarantined)
    ]
    if leaks:
        raise AssertionError("the test leaked:" + "".join(f"\n- {leak}" for leak in leaks))


def _left_open(runtime: Runtime) -> Iterator[str]:
    requests = Counter(
        name
        for name, version in runtime._services.records.under_way.values()
        if name in runtime and version <= runtime[name].version  # The others are warm-ups.
    )
    for name, count in requests.items():
        yield f"{count} of its requests to model {name!r}; await or cancel the tasks that made them"
    for name in sorted(runtime._loading):
        yield f"the load of model {name!r}; await or cancel the task that began it"
    for name in runtime:
        if runtime[name]._swaps:
            yield f"a swap of model {name!r}; await or cancel the task that began it"
        if count := runtime[name]._actor.pins:
            yield f"{count} of its sequences or pins of model {name!r}; leave their blocks"
    if runtime._services.device.tracing:
        yield "a trace, which is not written until its block ends; leave that block"
