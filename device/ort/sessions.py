"""ONNX Runtime's environment, and a model's pair of sessions. Everything here blocks."""

import importlib.util
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from onnx import helper

from opstage import _core
from opstage.device.values.gpu_tensors import GpuStream
from opstage.errors import LoadError
from opstage.options import CPU_PROVIDER, DENORMAL_KEY, OPTIMIZATION_LEVELS, SessionOptions
from opstage.values import TYPE_CODES, ValueInfo

if TYPE_CHECKING:
    from opstage._core import _Weight

CUDA_PROVIDER = "CUDAExecutionProvider"
_TENSORRT_PROVIDER = "TensorrtExecutionProvider"
_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_POOL_KEYS = (DENORMAL_KEY, "session.dynamic_block_base", "session.force_spinning_stop")
"""ONNX Runtime applies these to a session's own threads, and never to those that it shares."""

_SHARES_PACKS_FROM = {"MatMulNBits": (1, 32), "QMoE": (sys.maxsize,), "QLinearConv": (sys.maxsize,)}
"""The first version in which each is known to. Some go on writing to a pack, or keep it back."""

_log = logging.getLogger("opstage")


def engine_library() -> Path:
    """The wheel's C library is found without importing `onnxruntime`, and can coexist with it."""
    package = importlib.util.find_spec("onnxruntime")
    folders = (package and package.submodule_search_locations) or ()
    found = [path for folder in folders for path in Path(folder).glob("capi/libonnxruntime.so*")]
    if not found:
        raise LoadError("ONNX Runtime's library is missing; run: pip install 'onnxruntime>=1.24'")
    return max(found)


def open_environment(threads: int) -> _core.Environment:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return _core.Environment(str(engine_library()), threads)
    except _core.Error as error:
        raise LoadError(f"cannot open ONNX Runtime: {error}") from None


def can_share_packs(environment: _core.Environment, packers: Collection[str]) -> bool:
    """Whether the kernels of these ops can share what they pack with other sessions."""
    version = tuple(map(int, re.findall(r"\d+", environment.build())[:2]))
    return all(version >= _SHARES_PACKS_FROM.get(op, ()) for op in packers)


class Optimised(NamedTuple):
    """What goes with a graph that `SessionMaker.save_optimised` wrote."""

    weights: Sequence["_Weight"]
    packs: _core.Packs | None
    folder: Path
    """Where its external tensors say that they are."""


@dataclass(frozen=True)
class SessionMaker:
    """Makes the sessions of one model, which all use the same op instances."""

    environment: _core.Environment
    threads: int
    options: SessionOptions
    plan_memory: bool
    nodes: Sequence[_core.Node]
    libraries: Sequence[_core.Library]
    gpu: GpuStream | None = None

    @property
    def can_save(self) -> bool:
        """Other providers compile parts of a graph, and those cannot be saved."""
        return not self._providers()

    def make(
        self,
        model: bytes | Path | _core.Blob,
        sessions: list[_core.Session],
        optimised: Optimised | None = None,
    ) -> None:
        """Add a wide session, for a lone run, and then a narrow one, for runs side by side.

        With one thread, or on a GPU, one session is both. The narrow one of an optimised graph is
        made when runs first want it, unless making it would call an op's code while they run.
        """
        own_pool = any(self.options.config.get(key, "0") != "0" for key in _POOL_KEYS)
        wide = self.threads if own_pool or self.environment.threads != self.threads else 0
        sessions.append(self._session(model, wide if self.threads > 1 else 1, optimised))
        if self.threads > 1 and not self.gpu:
            calls_ops = self.libraries or any(node.infers_shapes for node in self.nodes)
            later = optimised is not None and not calls_ops
            sessions.append(self._session(model, 1, optimised, on_demand=later))

    @contextmanager
    def probe(self, model: Path | _core.Blob, optimised: Optimised) -> Iterator[_core.Session]:
        """A session for a few runs on this thread, of a graph that has no custom op."""
        config = {**self.options.config, "session.disable_prepacking": "1"}
        options = msgspec.structs.replace(self.options, config=config)
        session = replace(self, options=options, nodes=(), libraries=())._session(
            model, 1, optimised
        )
        try:
            yield session
        finally:
            session.close()

    def save_optimised(self, model: Path, output: str) -> bool:
        """Tensors that stay as they were keep their locations. False if it cannot be done."""
        try:
            self._session(model, 1, save_to=output).close()
        except _core.Error as error:
            _log.debug("the optimised graph cannot be saved: %s", error)
            return False
        return True

    def empty_sequence_value(
        self, info: ValueInfo, sessions: list[_core.Session]
    ) -> _core.Session | None:
        """For a sequence value of tensors, add a session that makes an empty one."""
        if info.kind != "sequence" or not info.item or info.item.kind != "tensor":
            return None
        code = TYPE_CODES[info.element]
        node = helper.make_node("SequenceEmpty", [], ["empty"], dtype=code)
        output = helper.make_tensor_sequence_value_info("empty", code, None)
        model = helper.make_model(
            helper.make_graph([node], "empty", [], [output]),
            ir_version=8,
            opset_imports=[helper.make_opsetid("", 16)],
        )
        plain = SessionMaker(self.environment, 1, SessionOptions(), False, (), ())
        with suppress(_core.Error):  # The op takes only the older types.
            sessions.append(plain._session(model.SerializeToString(), 1))
            return sessions[-1]
        return None

    def _providers(self) -> list[tuple[str, dict[str, str]]]:
        providers = {n: dict(o) for n, o in self.options.providers if n != CPU_PROVIDER}
        if _TENSORRT_PROVIDER in providers:
            raise LoadError(
                f"opstage does not support {_TENSORRT_PROVIDER}; take it out of providers, and a "
                "runtime opened with device='cuda:0' runs the model on the CUDA provider"
            )
        if self.gpu:
            named = (n for n, _ in self.options.providers if n in (CPU_PROVIDER, CUDA_PROVIDER))
            if next(named, None) == CPU_PROVIDER:
                raise LoadError(
                    f"{CPU_PROVIDER} cannot come first on a GPU; take it out of providers, or "
                    "load the model in a runtime opened with device='cpu'"
                )
            providers.setdefault(CUDA_PROVIDER, {})["device_id"] = str(self.gpu.ordinal)
        elif CUDA_PROVIDER in providers:
            raise LoadError(f"{CUDA_PROVIDER} needs a runtime opened with device='cuda:0'")
        return list(providers.items())

    def _session(
        self,
        model: bytes | Path | _core.Blob,
        threads: int,
        optimised: Optimised | None = None,
        *,
        on_demand: bool = False,
        save_to: str | None = None,
    ) -> _core.Session:
        providers = self._providers()
        for name, _ in providers:
            if name not in (available := self.environment.providers()):
                raise LoadError(f"ONNX Runtime has no {name!r} here; it has {', '.join(available)}")
        # Or a pool of its own would spin on for some 50 ms after each run. A short spin_duration_us
        # would let its threads sleep within a run, which lengthens the slowest runs.
        config = {"session.force_spinning_stop": "1", **self.options.config}
        if save_to:
            config = {key: value for key, value in config.items() if "optimized_model" not in key}
            config["session.disable_prepacking"] = "1"
        if not isinstance(model, bytes):
            config.pop(_FOLDER_KEY, None)
        if optimised and isinstance(model, _core.Blob):
            config[_FOLDER_KEY] = str(optimised.folder)
        return _core.Session(
            self.environment,
            str(model) if isinstance(model, Path) else model,
            threads=threads,
            optimization=0 if optimised else OPTIMIZATION_LEVELS[self.options.optimization],
            config=config,
            providers=providers,
            plan_memory=self.plan_memory,
            save_to=save_to,
            nodes=self.nodes,
            libraries=self.libraries,
            gpu_stream=self.gpu.handle if self.gpu else 0,
            weights=optimised.weights if optimised else (),
            packs=optimised.packs if optimised else None,
            on_demand=on_demand,
        )
