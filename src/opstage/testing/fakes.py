"""A model that is a Python function. Its requests go through the runtime as any model's do."""

import inspect
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import anyio
import numpy as np
from onnx import helper

from opstage.actors.base.actor import Reply
from opstage.actors.base.supervisor import Supervisor
from opstage.loader.ops.python_ops import Array, Context, op
from opstage.loader.ops.signature import OP_TYPES
from opstage.model import Model
from opstage.options import seconds
from opstage.runtime import Runtime
from opstage.values import DTYPES, ValueInfo

_DOMAIN, _NAME = "opstage.testing", "Fake"
_TYPE = re.compile(r"\s*(\w+)\s*(?:\[(.*)\])?\s*")
_LOOK_EVERY = 0.002
"""Seconds between a slow run's looks at whether it has been cancelled."""


class FakeModel:
    """`function` takes the inputs, in order, and returns an array, or a tuple or dict of them.

    `inputs` and `outputs` map names to types, such as "float32[batch, 384]". Setting `delay` or
    `error` changes the runs that begin afterwards.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        delay: float = 0.0,
        error: Exception | None = None,
        row_wise: bool = False,
    ) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"a fake model is made from a plain function, not {function!r}")
        self.delay = seconds("delay", delay)
        """Seconds that each run takes, on the event loop's clock."""
        self.error = error
        """What each run raises after its delay. The caller gets a `RunError` with this cause."""
        self.calls: list[dict[str, Array]] = []
        """The inputs of each run that has begun."""
        self._function, self._row_wise = function, row_wise
        self._inputs = _values("inputs", {"x": "float32"} if inputs is None else inputs)
        self._outputs = _values("outputs", {"y": "float32"} if outputs is None else outputs)
        for name in {i.name for i in self._inputs} & {o.name for o in self._outputs}:
            raise ValueError(f"{name!r} is both an input and an output; rename one")

    async def load(self, runtime: Runtime, **options: Any) -> Model:
        """Load it, with any options of `Runtime.load` but `ops` and `isolate`."""
        graph, cls = self._make(runtime._services.supervisor, options)
        return await runtime.load(graph, ops=[cls], **options)

    async def swap(self, model: Model, **options: Any) -> None:
        """Make it the next version of a model, real or fake."""
        graph, cls = self._make(model._actor.supervisor, options)
        await model.swap(graph, ops=[cls], **options | {"isolate": False})

    def _make(self, supervisor: Supervisor, options: Mapping[str, Any]) -> tuple[bytes, type]:
        if options.get("isolate"):
            raise ValueError("a fake model runs in the test's own process; leave out isolate=True")
        sides = self._inputs, self._outputs
        names = [[value.name for value in side] for side in sides]
        types = [
            [helper.make_tensor_value_info(v.name, OP_TYPES[v.element], v.shape) for v in side]
            for side in sides
        ]
        node = helper.make_node(_NAME, names[0], names[1], "fake", domain=_DOMAIN)
        model = helper.make_model(
            helper.make_graph([node], "fake", types[0], types[1]),
            ir_version=10,
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)],
        )
        signature = " -> ".join(", ".join(value.element for value in side) for side in sides)
        declare = op(_DOMAIN, _NAME, signature, thread_safe=True, row_wise=self._row_wise)
        execute = staticmethod(partial(self._execute, supervisor))
        return model.SerializeToString(), declare(type(_NAME, (), {"execute": execute}))

    def _execute(self, supervisor: Supervisor, ctx: Context) -> None:
        delay, error = seconds("delay", self.delay), self.error
        arrays: list[Any] = [ctx.input(index) for index in range(len(self._inputs))]
        self.calls.append({v.name: a.copy() for v, a in zip(self._inputs, arrays, strict=True)})
        if delay:
            _wait(supervisor, delay, ctx)
        if error is not None:
            raise error
        for index, array in enumerate(self._results(self._function(*arrays))):
            ctx.output(index, array.shape)[...] = array

    def _results(self, result: Any) -> list[Array]:
        names = [output.name for output in self._outputs]
        if not isinstance(result, Mapping):
            values = result if isinstance(result, tuple) else (result,)
            result = dict(zip(names, values, strict=True)) if len(values) == len(names) else {}
        if set(result) != set(names) or any(value is None for value in result.values()):
            raise TypeError(
                f"the function must return a value for each of {names}, and no other; put "
                "several in a tuple or a dict"
            )
        arrays = [np.asarray(result[o.name], DTYPES[o.element]) for o in self._outputs]
        for output, array in zip(self._outputs, arrays, strict=True):
            if (shape := output.shape) is not None and (
                len(shape) != array.ndim
                or any(type(a) is int and a != b for a, b in zip(shape, array.shape, strict=True))
            ):
                raise ValueError(
                    f"output {output.name!r} is {output.type}, but the function returned the shape "
                    f"{list(array.shape)}"
                )
        return arrays


def _values(side: str, types: Mapping[str, str]) -> list[ValueInfo]:
    if not isinstance(types, Mapping) or not types:
        raise TypeError(f"{side} maps names to types, as in {{'x': 'float32[n, 3]'}}: {types!r}")
    values = []
    for name, text in types.items():
        found = _TYPE.fullmatch(text) if isinstance(text, str) else None
        if not found or found[1] not in OP_TYPES:
            raise ValueError(
                f"{side}[{name!r}] is {text!r}; write a type such as 'int64' or 'float32[n, 3]'"
            )
        sizes = re.findall(r"[^,\s]+", found[2] or "")
        shape = tuple(int(n) if n.isdecimal() else None if n in ("?", "-1") else n for n in sizes)
        values.append(ValueInfo(name, element=found[1], shape=None if found[2] is None else shape))
    return values


def _wait(supervisor: Supervisor, delay: float, ctx: Context) -> None:
    """Keep this run's thread for as long as a task of the loop sleeps."""

    async def sleep() -> None:
        supervisor.dozing += 1
        try:
            await anyio.sleep(delay)
        finally:
            supervisor.dozing -= 1

    over, timer = threading.Event(), Reply[None]()
    timer.wake = over.set
    supervisor.wakeup.post(partial(supervisor.answer_later, timer, sleep))
    while not over.wait(_LOOK_EVERY):
        if ctx.cancelled():
            supervisor.wakeup.post(timer.abandon)
            raise RuntimeError("the run was cancelled")
