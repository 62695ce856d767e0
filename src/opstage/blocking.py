"""A model as ONNX Runtime's `InferenceSession`, for libraries that take one and run on a thread."""

import os
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

import msgspec
from onnx import TensorProto

from opstage.actors.base.actor import Reply
from opstage.actors.executor.executor import Executor
from opstage.actors.executor.messages import Run
from opstage.errors import OpstageError
from opstage.values import TYPE_CODES, Outputs, ValueInfo


class NodeArg(msgspec.Struct, frozen=True):
    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(msgspec.Struct, frozen=True):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class BlockingSession:
    """Its runs join the model's queue, so they are batched, and follow swaps, as others do."""

    def __init__(self, executor: Callable[[], Executor]) -> None:
        self._executor = executor

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Block until the outputs are ready. `run_options` is accepted, and has no effect."""
        supervisor = self._executor().supervisor
        if supervisor.wakeup.is_current():
            supervisor.check()
            raise OpstageError(
                "a blocking session would deadlock on the event loop's own thread; call it from "
                "another thread, or await model.run()"
            )
        answers: SimpleQueue[Reply[Outputs]] = SimpleQueue()
        sent: list[Reply[Outputs]] = []

        def send() -> None:
            sent.append(self._executor().send(Run(input_feed, output_names or None), answers.put))

        if os.getpid() != supervisor.pid or not supervisor.wakeup.post(send):
            raise supervisor.wrong_place()
        try:
            reply = answers.get()
        except BaseException:  # Ctrl-C, where the loop is not on the main thread.
            supervisor.wakeup.post(lambda: sent[0].abandon())
            raise
        outputs = reply.result()
        return [outputs[name] for name in output_names or outputs]

    def get_inputs(self) -> list[NodeArg]:
        return [
            _argument(info) for info in self._executor().signature.inputs if not info.has_default
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_argument(info) for info in self._executor().signature.inputs if info.has_default]

    def get_providers(self) -> list[str]:
        preferred = [name for name, _ in self._executor().spec.options.session.providers]
        return list(dict.fromkeys([*preferred, "CPUExecutionProvider"]))

    def get_outputs(self) -> list[NodeArg]:
        return [_argument(info) for info in self._executor().signature.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        of = self._executor().signature
        texts = of.producer_name, of.graph_name, of.graph_description, of.domain, of.description
        return ModelMetadata(*texts, of.model_version, dict(of.metadata))


def _argument(info: ValueInfo) -> NodeArg:
    return NodeArg(info.name, _type(info), list(info.shape or ()))


def _type(info: ValueInfo) -> str:
    return f"optional({_plain_type(info)})" if info.optional_type else _plain_type(info)


def _plain_type(info: ValueInfo) -> str:
    element = TensorProto.DataType.Name(TYPE_CODES.get(info.element, 0)).lower()
    if info.item is None:
        return f"tensor({element})"
    inner = _type(info.item)
    return f"map({element},{inner})" if info.kind == "map" else f"seq({inner})"
