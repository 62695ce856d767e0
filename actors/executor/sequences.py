"""The open sequences of one version of a model, whose state the core holds."""

from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple

import anyio
import numpy as np

from opstage import _core
from opstage.actors.base.actor import Reply
from opstage.actors.executor.executor import Executor
from opstage.actors.executor.messages import OpenSequence, Run
from opstage.actors.executor.plan import Plan
from opstage.actors.executor.step_trial import StepTrial
from opstage.device.batching.layout import Layout
from opstage.device.sequences import room
from opstage.device.sequences.carrying import first_position, install
from opstage.device.sequences.names import step_batching
from opstage.device.stats import ModelStats
from opstage.errors import (
    ClosedError,
    DeviceLostError,
    InvalidInputError,
    OpstageError,
    OverloadedError,
    WorkerDiedError,
    as_answer,
)
from opstage.loader.proof.verdict import Verdict
from opstage.values import DTYPES, Outputs


class Step(NamedTuple):
    request: _core.Request
    sequence: int
    answered: int


class Sequences:
    """Part of an executor's state. The core has one step of a sequence at a time, so a step that
    follows a cancelled one waits here until that has really ended."""

    def __init__(
        self, executor: Executor, core: _core.Executor, plan: Plan, verdict: Verdict | None
    ) -> None:
        options, signature = executor.spec.options, plan.signature
        assert options.state and plan.carrying
        self._executor, self._core = executor, core
        self._state, self._carrying = options.state, plan.carrying
        batching = options.batching and step_batching(options.state, options.batching, signature)
        if batching:
            Layout(signature, batching).install(core, False)
        install(core, plan.carrying, options.state, batching, signature, options.memory_limit)
        self.trial = StepTrial(executor, core, verdict, plan.carrying.pads) if verdict else None
        self._results = [
            info.name
            for info in signature.outputs
            if all(info.name != each.output for each in self._carrying.carried)
        ]
        self._open: dict[int, _core.Carried] = {}
        self._opening: OrderedDict[Reply[None], OpenSequence] = OrderedDict()
        """Those for which there is no memory yet, oldest first."""
        self._held: dict[int, tuple[Step, Reply[Outputs], int]] = {}
        self._rejected = self._withdrawn = 0
        self._retrying = False
        self._mappings = sum(each.in_place for each in self._carrying.carried)
        core.on_doubt = self._doubt

    def open(self, message: OpenSequence, reply: Reply[None]) -> None:
        if not self._opening and self._try_open(message):
            return reply.resolve(None)
        if not message.wait:
            raise OverloadedError(
                f"the {len(self._open)} open sequences of {self._executor.label} leave no "
                "memory for another; try again later, or lower its capacity"
            )
        self._opening[reply] = message
        reply.on_abandon = self._let_in
        if not self._retrying:
            self._retrying = True
            self._executor.supervisor.spawn(self._retry)

    def keep(self, number: int, answered: int) -> None:
        if (sequence := self._open.get(number)) and not sequence.busy:
            sequence.keep(answered)

    def close(self, number: int) -> None:
        if sequence := self._open.pop(number, None):
            self._when_idle(number, sequence)

    def refuse_waiting(self, reason: str | None) -> None:
        while self._opening:
            self._opening.popitem()[0].reject(ClosedError(reason))

    def close_all(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def try_step(self, run: Run, reply: Reply[Outputs]) -> bool:
        number, answered = run.step  # type: ignore[misc]
        sequence = self._open.get(number)
        return sequence is not None and self._core.try_step(
            sequence, answered, run.inputs, run.outputs, reply, run.priority
        )

    def check(self, run: Run) -> Step:
        """Any thread may call this."""
        assert run.step
        inputs, outputs, _ = self._executor.check_step(run)
        return Step(self._core.prepare(inputs, outputs or self._results, None), *run.step)

    def start(self, step: Step, reply: Reply[Outputs], priority: int) -> None:
        if (sequence := self._open.get(step.sequence)) is None:
            return reply.reject(self._why_gone())
        self._held[step.sequence] = step, reply, priority
        reply.will_poll &= not sequence.busy
        reply.on_abandon = partial(self._withdraw, step.sequence)
        self._when_idle(step.sequence, sequence)

    def stats(self) -> ModelStats:
        return ModelStats(
            rejected=self._rejected,
            cancelled=self._withdrawn + (self.trial.cancelled if self.trial else 0),
            queue_depth=len(self._held),
            sequences=len(self._open),
        )

    def _try_open(self, message: OpenSequence) -> bool:
        initial = {
            name: np.frombuffer(data, DTYPES[element]).reshape(shape)
            for name, (element, shape, data) in message.initial.items()
        }
        position = first_position(self._carrying, self._state, initial, self.trial is not None)
        values = [initial.get(each.input) for each in self._carrying.carried]
        if len(self._open) * self._mappings > room.most_mappings() // 2:
            return False
        try:
            sequence = self._core.open_sequence(values, position, room.free_memory())
        except _core.Error as error:  # Only a GPU's driver fails here.
            raise DeviceLostError(f"{self._executor.label}: {error}") from None
        if sequence:
            self._open[message.number] = sequence
        return sequence is not None

    async def _retry(self) -> None:
        """Nothing says when another model, or another process, has given memory back."""
        try:
            while self._opening:
                await anyio.sleep(room.FRESH_FOR)
                self._let_in()
        finally:
            self._retrying = False

    def _let_in(self) -> None:
        while self._opening:
            reply, message = next(iter(self._opening.items()))
            try:
                if not (reply.done or self._try_open(message)):
                    return
            except (OpstageError, MemoryError) as error:
                reply.reject(as_answer(error))
            self._opening.pop(reply, None)
            reply.resolve(None)

    def _when_idle(self, number: int, sequence: _core.Carried) -> None:
        """Start the step that waits for this sequence, or free it if it has been closed."""
        if sequence.busy:
            sequence.on_idle = partial(self._when_idle, number, sequence)
            return
        held = self._held.pop(number, None)
        if number not in self._open:
            sequence.close()
            if held:
                self._withdrawn += 1
                held[1].reject(ClosedError("the sequence has ended"))
            return self._let_in()
        if held:
            step, reply, priority = held
            try:
                self._core.submit_step(
                    step.request, sequence, step.answered, reply, priority, False
                )
            except OpstageError as error:
                self._rejected += isinstance(error, InvalidInputError)
                reply.reject(error)

    def _withdraw(self, number: int) -> None:
        self._withdrawn += self._held.pop(number, None) is not None

    def _why_gone(self) -> OpstageError:
        if not self._executor.spec.options.isolate:
            return ClosedError("the sequence has ended")
        return WorkerDiedError(
            f"the sequence has ended: its state was lost with the worker of "
            f"{self._executor.label}; open a new one"
        )

    def _doubt(
        self, reply: Reply[Outputs], source: Any, priority: int, joined: Any, _: int
    ) -> None:
        inputs, outputs, sequence, answered = source

        def run_alone(alone: Reply[Outputs]) -> None:
            try:
                request = self._core.prepare(inputs, outputs or self._results, None)
                self._core.submit_step(request, sequence, answered, alone, priority, True)
            except Exception as error:
                alone.reject(as_answer(error))

        assert self.trial
        self.trial.review(sequence, joined, reply, run_alone)
