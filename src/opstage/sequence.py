"""A sequence: one caller's series of runs, whose state the runtime carries between them."""

from collections import abc, deque
from contextlib import asynccontextmanager

import anyio
from msgspec.structs import replace

from opstage.actors.executor.executor import Executor
from opstage.actors.executor.messages import (
    CloseSequence,
    KeepStep,
    OpenSequence,
    Run,
    sequence_numbers,
)
from opstage.actors.options import Inputs
from opstage.device.sequences.names import carried_pairs
from opstage.device.values.inputs import convert_inputs
from opstage.device.values.requests import blaming_inputs, snapshot
from opstage.errors import ClosedError, InvalidInputError
from opstage.options import Priority, rank, seconds
from opstage.values import Outputs, ValueInfo, describe


class Sequence:
    """Made by `model.sequence()`."""

    def __init__(self, executor: Executor, number: int) -> None:
        state = executor.spec.options.state
        self._executor, self._number = executor, number
        self._grows = bool(state and state.capacity)
        self._steps, self._open = 0, True
        self._line: deque[anyio.Event | None] = deque()
        """The calls of `run` under way. The first has its turn, and the others wait."""

    @property
    def version(self) -> int:
        """The version of the model that answers all its steps."""
        return self._executor.spec.version

    @property
    def inputs(self) -> list[ValueInfo]:
        """What a step takes: the model's inputs, without those that the runtime supplies."""
        return list(self._executor.step_signature.inputs)

    @property
    def steps(self) -> int:
        """How many steps have been answered."""
        return self._steps

    async def run(
        self,
        inputs: Inputs,
        *,
        outputs: abc.Sequence[str] | None = None,
        wait: bool = True,
        priority: Priority | None = None,
        timeout: float | None = None,
    ) -> Outputs:
        """Run one step, after any that were begun before it. The options are those of `Model.run`.

        The state moves on only if this returns. Carried outputs are left out, unless `outputs`
        names them.
        """
        if timeout is not None:
            with anyio.move_on_after(limit := seconds("timeout", timeout)):
                return await self.run(inputs, outputs=outputs, wait=wait, priority=priority)
            raise TimeoutError(
                f"{self._executor.label} gave no answer within its timeout of {limit:g} s"
            )
        place, line = None if priority is None else rank(priority), self._line
        line.append(turn := anyio.Event() if line else None)
        try:
            if turn is not None:
                inputs = snapshot(inputs)
                await turn.wait()
            if not self._open:
                raise ClosedError("the sequence has ended; run its steps inside its block")
            step = self._number, self._steps
            answer = await self._executor.ask(Run(inputs, outputs, None, wait, place, step))
            self._steps += 1
            if self._grows:
                self._executor.tell(KeepStep(self._number, self._steps))
            return answer
        finally:
            had_turn = line[0] is turn
            line.remove(turn)
            if had_turn and line and line[0] is not None:
                line[0].set()

    def __repr__(self) -> str:
        return f"<opstage sequence of {self._executor.label}, after {self._steps} steps>"


@asynccontextmanager
async def open_sequence(
    executor: Executor, initial: Inputs | None, wait: bool
) -> abc.AsyncIterator[Sequence]:
    if (state := executor.spec.options.state) is None:
        raise ValueError(
            f"{executor.label} has no state to carry; load it with state=opstage.State(carry=...)"
        )
    values = {}
    if initial is not None:
        if not isinstance(initial, abc.Mapping):
            raise TypeError(f"initial maps carried inputs to arrays, not {type(initial).__name__}")
        infos = {
            i.name: replace(i, optional=True) for i, _ in carried_pairs(state, executor.signature)
        }
        for name in initial.keys() - infos.keys():
            raise InvalidInputError(
                f"initial has {name!r:.200}, which is not a carried input; those are "
                f"{describe(infos.values())}"
            )
        with blaming_inputs:
            arrays = convert_inputs(initial, [*infos.values()])
        values = {name: (infos[name].element, a.shape, a.tobytes()) for name, a in arrays.items()}
    sequence = Sequence(executor, number := next(sequence_numbers))
    try:
        await executor.ask(OpenSequence(number, values, wait))
        del values
        yield sequence
    finally:
        sequence._open = False
        executor.tell(CloseSequence(number))
