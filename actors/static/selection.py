"""Which static kernels a runtime uses, and how all its models change to others together."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

import anyio
import msgspec

from opstage.actors.base.actor import Message, Reply, log
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.executor.local import Served
from opstage.actors.pause import Pauser
from opstage.actors.static.messages import (
    ApplyKernels,
    GetProfile,
    Prepared,
    PrepareKernels,
    SettleKernels,
)
from opstage.errors import ClosedError, LoadTimeoutError, WorkerDiedError
from opstage.loader.documents import write_document
from opstage.loader.static.kernels import Kernel, Rejected, scan
from opstage.loader.static.profile import OpCall
from opstage.options import seconds

R = TypeVar("R")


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
    def __init__(self, supervisor: Supervisor, pauser: Pauser) -> None:
        self._supervisor = supervisor
        self._pauser = pauser
        self._directory: str | None = None
        self._kernels: tuple[Kernel, ...] = ()
        self._executors: WeakSet[Served] = WeakSet()
        self._turn = anyio.Lock()

    async def adopt(self, executor: Served) -> None:
        """Give the current kernels to an executor that has not run yet, and later ones too."""
        if self._kernels or self._turn.locked():
            async with self._turn:
                staged = await executor.ask(PrepareKernels(self._kernels))
                await executor.ask(ApplyKernels(None))
            for each in staged.rejected:
                log.info("%s does not use kernel %s: %s", executor.label, each.path, each.reason)
        self._executors.add(executor)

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
        kernels, executors = tuple(found), list(self._executors)

        def commit() -> None:
            self._directory, self._kernels = directory, kernels

        try:
            staged = await self._ask_all(executors, PrepareKernels(kernels))
            self._supervisor.check()
            committed: Reply[None] = Reply()
            self._pauser.when_idle(commit, timeout, committed)
            try:
                await self._ask_all(staged, ApplyKernels(timeout))
                await self._supervisor.wait(committed)
            finally:
                committed.abandon()
            await self._ask_all(executors, SettleKernels())
        except BaseException:
            for executor in executors:
                executor.send(SettleKernels(), lambda _: None)
            raise
        return _report(directory, kernels, broken, staged)

    async def _ask_all(self, executors: Iterable[Served], message: Message[R]) -> dict[Served, R]:
        """All are asked before any is awaited. Those that have stopped give no answer."""
        replies = {executor: executor.send(message, lambda _: None) for executor in executors}
        answers = {}
        try:
            for executor, reply in replies.items():
                with suppress(ClosedError, WorkerDiedError):
                    answers[executor] = await self._supervisor.wait(reply)
        finally:
            for reply in replies.values():
                if not reply.done:
                    reply.abandon()
        return answers


async def save_profile(executor: Served, path: str | os.PathLike[str]) -> None:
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
    staged: dict[Served, Prepared],
) -> KernelReport:
    report = KernelReport(directory, [], list(broken), [])
    faults = {each.path: each for answer in staged.values() for each in answer.rejected}
    users: dict[str, set[str]] = {}
    for executor, answer in staged.items():
        for path in answer.selected:
            users.setdefault(path, set()).add(executor.spec.name)
    for kernel in kernels:
        entry = Selected(kernel.path, kernel.signature, sorted(users.get(kernel.path, ())))
        if entry.models:
            report.selected.append(entry)
        elif kernel.path in faults:
            report.rejected.append(faults[kernel.path])
        else:
            report.unused.append(entry)
    return report
