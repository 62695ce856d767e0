"""Await a model from the hub."""

import threading
from functools import partial

from opstage.actors.base.supervisor import Supervisor
from opstage.errors import ClosedError
from opstage.loader.graph.copy import ModelSource
from opstage.loader.hub import fetch, is_address


async def download(supervisor: Supervisor, source: ModelSource) -> ModelSource:
    """The model in local files. Cancelling returns at once, and ends the transfer behind it."""
    if not is_address(source.graph):
        return source
    abandoned = threading.Event()

    def check() -> None:
        if abandoned.is_set():
            raise ClosedError("the download was abandoned")

    try:
        return await supervisor.offload(partial(fetch, source, check))
    finally:
        abandoned.set()
