"""Decide from evidence whether sequences' steps may be joined and padded, and keep checking.

A step that is checked runs again alone, from the same state, and its caller gets that answer.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from opstage import _core
from opstage.actors.base.actor import Reply
from opstage.actors.events import BatchingStopped
from opstage.actors.executor.executor import Executor, Progress
from opstage.device.batching.compare import COARSE, EXACT, INEXACT, difference
from opstage.device.stats import BatchingStatus
from opstage.device.values.arrays import Array
from opstage.loader.proof.verdict import Verdict
from opstage.values import Outputs

ANSWERS = 32
"""How many answers must agree before a trial passes. Those among identical steps do not count."""
_NONE, _SOME, _ALL = range(3)
"""Which answers the core holds back to be checked."""


class StepTrial:
    """Part of an executor's state."""

    def __init__(
        self, executor: Executor, core: _core.Executor, verdict: Verdict, pads: bool
    ) -> None:
        self.busy = 0
        """How many answers are being compared."""
        self.cancelled = 0
        self._executor, self._core, self._verdict = executor, core, verdict
        self._tolerance = INEXACT if verdict.inexact else COARSE if verdict.coarse else EXACT
        self._joined = self._padded = 0
        state = "proved" if verdict.kind == "proved" else "trial"
        padding = "trial" if pads else "off"
        first = BatchingStatus(executor.spec.name, state, padding, verdict.output, verdict.cause)  # type: ignore[arg-type]
        self._become(executor.spec.batching or first)
        if verdict.kind == "single" and not executor.spec.batching:
            self._announce(verdict.output, verdict.cause, False)

    def review(
        self,
        sequence: _core.Carried,
        joined: Outputs | _core.Misfit,
        reply: Reply[Outputs],
        run_alone: Callable[[Reply[Outputs]], None],
    ) -> None:
        """The core has an answer from a batch, which the caller must not see unchecked."""

        def answered() -> None:
            if alone.error:
                return reply.reject(alone.error)
            outputs = alone.result()
            if isinstance(joined, _core.Misfit):
                return reply.resolve(outputs)
            self.busy += 1
            own = {**outputs, **self._core.written(sequence)}
            self._executor.supervisor.spawn(compare, outputs, own)

        async def compare(outputs: Outputs, own: dict[str, Array]) -> None:
            try:
                work = partial(difference, own, {**own, **shared}, self._tolerance)
                if found := await self._executor.supervisor.offload(work):
                    self._stop(*found, padded)
                elif varied:
                    self._count(padded)
            except Exception:
                pass  # The system is short of something. The answer is the step's own all the same.
            finally:
                self.busy -= 1
                reply.resolve(outputs)
                self._executor.tell(Progress())

        if isinstance(joined, _core.Misfit):
            self._stop(*joined.args)
        if reply.done:
            self.cancelled += 1
            return
        if not isinstance(joined, _core.Misfit):
            (padded, varied), shared = sequence.company, {**joined, **self._core.written(sequence)}
        alone: Reply[Outputs] = self._executor.own_reply()
        alone.wake, reply.on_abandon = answered, alone.abandon
        run_alone(alone)

    def adopt(self, finding: BatchingStopped) -> None:
        status = replace(self.status, output=finding.output, cause=finding.cause)
        status = replace(status, padding="off" if status.padding == "off" else "stopped")
        self._become(status if finding.padding_only else replace(status, state="single"))

    def _become(self, status: BatchingStatus) -> None:
        self.status = status
        self._core.trust_steps(
            status.state != "single",
            status.padding in ("trial", "passed"),
            {"proved": _NONE, "passed": _SOME}.get(status.state, _ALL),
            _SOME if status.padding == "passed" else _ALL,
        )

    def _count(self, padded: bool) -> None:
        self._joined += 1
        self._padded += padded
        status = self.status
        if status.state == "trial" and self._joined >= ANSWERS:
            status = replace(status, state="passed")
            status = status if status.padding == "stopped" else replace(status, output="", cause="")
        if status.padding == "trial" and self._padded >= ANSWERS:
            status = replace(status, padding="passed")
        self._become(status)

    def _stop(self, output: str, how: str, padding: bool) -> None:
        """Padding is blamed first. If joining is at fault, a batch without any will show it."""
        if self.status.state == "single" or (padding and self.status.padding == "stopped"):
            return
        suspect = f"; {self._verdict.cause}" if self._verdict.cause else ""
        when = " at different positions were joined" if padding else f" were joined{suspect}"
        self._announce(output, f"output {output!r} {how} when steps{when}", padding)

    def _announce(self, output: str, cause: str, padding_only: bool) -> None:
        spec = self._executor.spec
        self.adopt(finding := BatchingStopped(spec.name, spec.version, output, cause, padding_only))
        self._executor.supervisor.events.emit(finding)
