"""A Ray Serve deployment. Each replica has a runtime of its own; Ray routes and scales."""

import asyncio
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

try:
    import ray
    from ray import serve
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"opstage.ray needs {error.name}; install it with: pip install 'opstage[ray]'",
        name=error.name,
    ) from None

from opstage.actors.options import Inputs
from opstage.actors.spec import Source
from opstage.errors import ClosedError, InvalidInputError
from opstage.options import Priority
from opstage.runtime import Runtime, open_runtime
from opstage.serving.app import MAX_BODY_MEMORY, MAX_BODY_SIZE, App, asgi_app
from opstage.values import Outputs

__all__ = ["Deployment"]


class Replica:
    """Serves the Open Inference Protocol over HTTP, and `run` to deployment handles."""

    def __init__(
        self,
        packages: Mapping[str, Source],
        *,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        trust: bool | Collection[str] = False,
        threads: int | None = None,
        device: str = "cpu",
        weight_limit: int | None = None,
        max_body_size: int = MAX_BODY_SIZE,
        max_body_memory: int = MAX_BODY_MEMORY,
    ) -> None:
        """Bytes travel with the deployment; a path must exist on every node.

        `options` has the options of `load` for any of the names. `threads` is by default the
        replica's `num_cpus`.
        """
        if not isinstance(packages, Mapping):
            raise TypeError("packages maps each model's name to its package's bytes or path")
        self._packages, self._options = packages, options or {}
        for name in self._options.keys() - packages.keys():
            raise ValueError(f"options has {name!r}, but the packages are {list(packages)}")
        context: Any = ray.get_runtime_context()
        cpus = context.get_assigned_resources().get("CPU")
        self._threads = math.ceil(cpus) if threads is None and cpus else threads
        self._trust, self._device, self._weight_limit = trust, device, weight_limit
        self._app = asgi_app(max_body_size=max_body_size, max_body_memory=max_body_memory)
        self._holder: asyncio.Task[None] | None = None

    async def __serve_build_asgi_app__(self) -> App:
        """Ray calls this before it sends the replica any request."""
        loaded: asyncio.Future[Runtime] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold_runtime(loaded))
        either: list[asyncio.Future[Any]] = [loaded, self._holder]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._holder.done():
            self._holder.result()
        self._app.runtime = self._runtime = loaded.result()
        return self._app

    async def run(
        self,
        name: str,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        priority: Priority | None = None,
        timeout: float | None = None,
    ) -> Outputs:
        try:
            model = self._runtime[name]
        except KeyError as error:
            raise InvalidInputError(*error.args) from None
        return await model.run(inputs, outputs=outputs, priority=priority, timeout=timeout)

    async def check_health(self) -> None:
        """Ray replaces a replica in which a model has stopped for good."""
        if why := self._runtime.why_not_ready:
            raise ClosedError(why)

    async def __del__(self) -> None:
        """Ray awaits this once the replica has been drained."""
        if holder := getattr(self, "_holder", None):
            holder.cancel()
            await asyncio.wait([holder])

    async def _hold_runtime(self, loaded: asyncio.Future[Runtime]) -> None:
        """A runtime must be closed by the task that opened it, and Ray gives each call its own."""
        async with open_runtime(
            threads=self._threads, device=self._device, weight_limit=self._weight_limit
        ) as runtime:
            for name, package in self._packages.items():
                options = {"trust": self._trust, **self._options.get(name, {})}
                await runtime.load(package, name=name, **options)
            loaded.set_result(runtime)
            await asyncio.Future()


# Ray's default of 5 requests at a time would leave a batcher nothing to join.
Deployment: Any = serve.deployment(name="opstage", max_ongoing_requests=256)(
    serve.ingress()(Replica)
)
"""Use it as any deployment: `Deployment.options(num_replicas=2).bind({"embed": package})`."""
