"""ONNX Runtime's environment, and a model's pair of sessions. Everything here blocks."""

import importlib.util
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onnx import helper

from opstage import _core
from opstage.device.values.gpu_tensors import GpuStream
from opstage.errors import LoadError
from opstage.options import CPU_PROVIDER, DENORMAL_KEY, OPTIMIZATION_LEVELS, SessionOptions
from opstage.values import TYPE_CODES, ValueInfo

SHARE_WEIGHTS_FROM = 8 << 20
"""Below this many bytes of weights, a second copy costs less than sharing them does."""

CUDA_PROVIDER = "CUDAExecutionProvider"
_TENSORRT_PROVIDER = "TensorrtExecutionProvider"
_POOL_KEYS = (DENORMAL_KEY, "session.dynamic_block_base", "session.force_spinning_stop")
"""ONNX Runtime applies these to a session's own threads, and never to those that it shares."""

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

    def make(
        self,
        model: bytes | Path,
        share_in: Callable[[], Path] | None,
        sessions: list[_core.Session],
    ) -> None:
        """Add a wide session, for a lone run, and then a narrow one, for runs side by side.

        With one thread, or on a GPU, one session is both. With `share_in`, a private folder, the
        optimised model is saved there, and the two share its weights by mapping that file.
        """
        own_pool = any(self.options.config.get(key, "0") != "0" for key in _POOL_KEYS)
        wide = self.threads if own_pool or self.environment.threads != self.threads else 0
        widths = [wide, 1] if self.threads > 1 else [1]
        if self.gpu:
            del widths[1:]
        if share_in and len(widths) > 1 and not self._providers():
            try:
                saved = self._save_optimised(model, share_in() / "optimised.onnx")
                sessions.extend(self._session(saved, width, optimised=True) for width in widths)
                return
            except _core.Error as error:
                _log.debug("the sessions cannot share their weights: %s", error)
                while sessions:
                    sessions.pop().close()
        sessions.extend(self._session(model, width) for width in widths)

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

    def _save_optimised(self, model: bytes | Path, path: Path) -> Path:
        config = {
            "session.optimized_model_external_initializers_file_name": "optimised.bin",
            "session.optimized_model_external_initializers_min_size_in_bytes": "1024",
            "session.save_external_prepacked_constant_initializers": "1",
        }
        self._session(model, 1, save_to=str(path), config=config).close()
        return path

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
        model: bytes | Path,
        threads: int,
        *,
        optimised: bool = False,
        save_to: str | None = None,
        config: dict[str, str] | None = None,
    ) -> _core.Session:
        providers = self._providers()
        for name, _ in providers:
            if name not in (available := self.environment.providers()):
                raise LoadError(f"ONNX Runtime has no {name!r} here; it has {', '.join(available)}")
        return _core.Session(
            self.environment,
            model if isinstance(model, bytes) else str(model),
            threads=threads,
            optimization=0 if optimised else OPTIMIZATION_LEVELS[self.options.optimization],
            config={**self.options.config, **(config or {})},
            providers=providers,
            plan_memory=self.plan_memory,
            save_to=save_to,
            nodes=self.nodes,
            libraries=self.libraries,
            gpu_stream=self.gpu.handle if self.gpu else 0,
        )
