"""The executor: one version of one model. Its subclasses run requests, here or in a worker."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar, cast

import anyio

from opstage.actors.base.actor import Actor, Message, Reply, handles
from opstage.actors.device import Services
from opstage.actors.executor.admission import Admission, Runner
from opstage.actors.executor.messages import Drain, Run
from opstage.actors.spec import ModelSpec
from opstage.device.sequences.names import step_signature
from opstage.device.values.requests import Checked, check_request
from opstage.errors import InvalidInputError
from opstage.loader.store.store import WeightLease
from opstage.values import Outputs, Signature

R = TypeVar("R")


class Progress(Message[None], frozen=True):
    """One of its requests has started or ended, so there may be room."""


class Executor(Actor):
    """A subclass is the `Runner` behind its admission.

    `spec` and `signature` do not change once it has started, so anyone may read them.
    """

    signature: Signature

    def __init__(self, services: Services, spec: ModelSpec) -> None:
        super().__init__(services.supervisor, f"model {spec.name!r}")
        self.spec = spec
        self._peeks = bool(spec.options.state or spec.options.batching)
        self.weights: WeightLease | None = None
        self._services, self._observers = services, services.records.readers
        self._admission = Admission(self.supervisor, cast(Runner[Any], self), spec.options)

    @property
    def front(self) -> "Executor":
        """Where this version's requests should go now."""
        return self

    @property
    def resident(self) -> bool:
        return not self.stopped.is_set()

    @property
    def idle(self) -> bool:
        return not self.refusal and self._admission.idle

    @property
    def last_used(self) -> float:
        """When its latest request came, by `time.monotonic`."""
        raise NotImplementedError

    def take_over(self, message: Message[R], reply: Reply[R]) -> None:
        """Answer an ask that was made of another actor, as if it had been made here."""
        if reply.pending is not None:
            reply.pending.discard(reply)
        if not reply.done:
            reply.pending, reply.on_abandon = self._pending, None
            self._pending.add(reply)
            self.deliver(message, reply)

    def why_not_ready(self) -> str | None:
        return self.refusal

    def try_start(self, inputs: object, reply: Reply[Outputs], priority: int | None) -> bool:
        """A short cut past admission, when nothing needs converting and nobody waits for room."""
        return False

    def try_step(self, run: Run, reply: Reply[Outputs]) -> bool:
        return False

    @cached_property
    def step_signature(self) -> Signature:
        assert self.spec.options.state
        return step_signature(self.spec.options.state, self.signature)

    def check_step(self, run: Run) -> Checked:
        signature, strict = self.step_signature, self.spec.options.batching is not None
        taken = {info.name for info in signature.inputs}
        for info in self.signature.inputs if isinstance(run.inputs, Mapping) else ():
            if info.name in run.inputs and info.name not in taken:
                raise InvalidInputError(
                    f"input {info.name!r} is supplied by the sequence; leave it out of the step"
                )
        return check_request(signature, run.inputs, run.outputs, None, strict_dimensions=strict)

    async def _finish_admitted(self, deadline: float) -> bool:
        """Refuse those that wait for room, and at the deadline the rest. True if none was left."""
        self._admission.refuse_waiting(self.refusal)
        self._admission.drain(idle := Reply[None]())
        with anyio.CancelScope(deadline=deadline):
            await self.supervisor.wait(idle)
            return True
        self.fail_pending(f"{self.refusal}, and shutdown_timeout passed before this request ended")
        return False

    @handles(Run)
    def _run(self, message: Run, reply: Reply[Outputs]) -> None:
        if self._observers:
            self._services.records.follow(reply, self.spec.name, self.spec.version)
        if message.step is not None:
            if self.try_step(message, reply):
                return
        elif (
            message.outputs is None
            and message.into is None
            and self.try_start(message.inputs, reply, message.priority)
        ):
            return
        self._admission.admit(message, reply)

    @handles(Drain)
    def _drain(self, _: Drain, reply: Reply[None]) -> None:
        self._admission.drain(reply)

    @handles(Progress)
    def _progress(self, _: Progress, __: Reply[None]) -> None:
        self._admission.advance()
