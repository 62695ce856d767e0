"""Which static kernels a runtime uses, and how all its models change to others together."""

import errno
import os
import stat
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import anyio
import msgspec

from opstage.actors.base.actor import Actor, log
from opstage.actors.device import Services, WhenIdle
from opstage.actors.static.messages import (
    ApplyKernels,
    GetProfile,
    Prepared,
    PrepareKernels,
    SettleKernels,
)
from opstage.errors import LoadTimeoutError
from opstage.loader.documents import write_document
from opstage.loader.static.kernels import Kernel, Rejected, scan
from opstage.loader.static.profile import OpCall
from opstage.options import seconds


class Selected(msgspec.Struct, frozen=True):
    """A kernel, and the models that use it."""

    path: str
    signature: OpCall
    models: list[str]


class KernelReport(msgspec.Struct, frozen=True):
    """What `reselect_static_kernels` did. Each kernel of the directory is in one list."""

    directory: str
    selected: list[Selected]
    rejected: list[Rejected]
    unused: list[Selected]
    """Those for an op, or for attributes, that no loaded model has."""


class _MissingError(FileNotFoundError, ValueError):
    """A bad argument, which is also what `os.listdir` would raise."""


class _NotDirectoryError(NotADirectoryError, ValueError):
    """Likewise."""


class Selection:
    def __init__(self, services: Services) -> None:
        self._supervisor, self._device = services.supervisor, services.device
        self._directory: str | None = None
        self._kernels: tuple[Kernel, ...] = ()
        self._executors: WeakKeyDictionary[Actor, str] = WeakKeyDictionary()
        """Each with its model's name."""
        self._turn = anyio.Lock()

    async def adopt(self, executor: Actor, name: str) -> None:
        """Give the current kernels to an executor that has not run yet, and later ones too."""
        if self._kernels or self._turn.locked():
            async with self._turn:
                prepared = await executor.ask(PrepareKernels(self._kernels))
                await executor.ask(ApplyKernels(None))
            for each in prepared.rejected:
                log.info("%s does not use kernel %s: %s", executor.label, each.path, each.reason)
        self._executors[executor] = name

    async def reselect(self, path: object, timeout: object) -> KernelReport:
        given, limit = None if path is None else _check_path(path), seconds("timeout", timeout)
        self._supervisor.check()
        with anyio.move_on_after(limit):
            async with self._turn:
                if (directory := given or self._directory) is None:
                    raise ValueError("no kernel directory has been selected yet; give its path")
                return await self._change_to(directory, limit)
        raise LoadTimeoutError(
            f"the static kernels were not reselected within {limit:g} s; look for a run that does "
            "not end or a kernel that hangs as it loads, or raise timeout="
        )

    async def _change_to(self, directory: str, timeout: float) -> KernelReport:
        found, broken = await self._supervisor.offload(partial(_scan, directory))
        kernels, executors = tuple(found), dict(self._executors)

        def commit() -> None:
            self._directory, self._kernels = directory, kernels

        try:
            prepared = await self._supervisor.ask_all(executors, PrepareKernels(kernels))
            self._supervisor.check()
            committed = self._device.send(WhenIdle(commit, timeout))
            try:
                await self._supervisor.ask_all(prepared, ApplyKernels(timeout))
                await self._supervisor.wait(committed)
            finally:
                committed.abandon()
            await self._supervisor.ask_all(executors, SettleKernels())
        except BaseException:
            for executor in executors:
                executor.send(SettleKernels())
            raise
        return _report(directory, kernels, broken, [(executors[e], prepared[e]) for e in prepared])


async def save_profile(executor: Actor, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or path-like, got {type(path).__name__}")
    target = Path(path).absolute()
    profile = await executor.ask(GetProfile())
    await executor.supervisor.offload(partial(write_document, target, profile))


def _check_path(path: object) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"the kernel path must be a string or path-like, got {type(text).__name__}")
    if not text:
        raise ValueError("the kernel path is empty; give the directory of `opstage specialize`")
    if "\0" in text:
        raise ValueError(f"the kernel path {text!r} contains a NUL byte")
    return str(Path(text).absolute())


def _scan(directory: str) -> tuple[list[Kernel], list[Rejected]]:
    try:
        mode = os.stat(directory).st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise _MissingError(errno.ENOENT, "the kernel path does not exist", directory) from None
    if not stat.S_ISDIR(mode):
        raise _NotDirectoryError(errno.ENOTDIR, "the kernel path is not a directory", directory)
    return scan(directory)


def _report(
    directory: str,
    kernels: Iterable[Kernel],
    broken: list[Rejected],
    prepared: list[tuple[str, Prepared]],
) -> KernelReport:
    report = KernelReport(directory, [], list(broken), [])
    faults = {each.path: each for _, answer in prepared for each in answer.rejected}
    users: dict[str, set[str]] = {}
    for name, answer in prepared:
        for path in answer.selected:
            users.setdefault(path, set()).add(name)
    for kernel in kernels:
        entry = Selected(kernel.path, kernel.call, sorted(users.get(kernel.path, ())))
        if entry.models:
            report.selected.append(entry)
        elif kernel.path in faults:
            report.rejected.append(faults[kernel.path])
        else:
            report.unused.append(entry)
    return report
