"""A folder of models: load them by name, and follow changes to their files."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

import anyio
import msgspec

from opstage.actors.base.virtual_time import run_sync
from opstage.errors import LoadError, OpstageError
from opstage.loader.build.compilers import BuildError
from opstage.loader.files import stamp_at
from opstage.loader.graph.copy import ModelSource, external_files
from opstage.loader.hub import is_address
from opstage.loader.libraries.bundle import read_bundle
from opstage.loader.libraries.recipe import listed_paths
from opstage.loader.packages.package import is_package
from opstage.runtime import Runtime
from opstage.serving.config import Config, names_a_model, read_config
from opstage.serving.roster import Roster, Stamps
from opstage.text import readable

SUFFIXES = (".onnx", ".opstage")

log = logging.getLogger("opstage.serving")


class Folder:
    """Loads each `NAME.onnx` or `NAME.opstage` as `NAME`, with the options in `NAME.toml`.

    A `NAME.toml` with the key `model` needs neither beside it.
    """

    def __init__(
        self,
        runtime: Runtime,
        path: str | os.PathLike[str],
        *,
        trust: bool | Collection[str] = False,
        lazy: bool = False,
    ) -> None:
        """`lazy` is for each model whose TOML file does not say."""
        self.path = Path(path).absolute()
        self.problems: dict[str, str] = {}
        """Why each model's last load failed. An earlier version of it may still serve."""
        self.roster: Roster | None = None
        """With several workers, where they note what they load and unload."""
        self._runtime = runtime
        self._trust, self._lazy = trust, lazy
        self._tried: dict[str, Stamps] = {}
        """Each model's files, as they were just before its last load read them."""
        self._locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._loading = anyio.Semaphore(4)

    async def names(self) -> list[str]:
        """The models that are in the folder now."""
        return await run_sync(self._names)

    async def load_all(self) -> None:
        """Load every model. One that fails is logged and noted in `problems`."""
        names = await self.names()
        async with anyio.create_task_group() as group:
            for name in names:
                if (entry := self.roster.read(name) if self.roster else True) is True:
                    self._note(name, True)
                    group.start_soon(self._try_load, name)
                elif entry:
                    self._tried[name] = entry

    async def load(self, name: str, *, confined: bool = False) -> None:
        """Load a model, or swap it if it is loaded. If `confined`, read nothing from elsewhere."""
        in_turn = self.roster.loading(name) if self.roster else nullcontext()
        async with self._locks[name], self._loading, in_turn:
            reading = _Reading(self.path, name, confined)
            try:
                source, config = await run_sync(reading.read, self._lazy, abandon_on_cancel=True)
                options = msgspec.structs.asdict(config.options) | {"trust": self._trust}
                if name in self._runtime:
                    model = self._runtime[name]
                    await model.swap(source, allow_breaking=config.allow_breaking, **options)
                else:
                    model = await self._runtime.load(source, name=name, **options)
            except (OpstageError, OSError, TypeError, ValueError) as error:
                self.problems[name] = str(error)
                kept = "; its last version still serves" if name in self._runtime else ""
                log.error("model %r did not load%s: %s", name, kept, error)
                if isinstance(error, OpstageError):
                    raise
                raise LoadError(str(error)) from error
            finally:
                if not (reading.left_folder and name in self._tried):
                    self._tried[name] = dict(reading.stamps)
            self.problems.pop(name, None)
            self._note(name, True)
            log.info("model %r serves version %d", name, model.version)

    async def unload(self, name: str) -> None:
        """Unload a model. A watcher leaves it so until its files change."""
        async with self._locks[name]:
            self._note(name, self._tried.get(name, False))
            if name in self._runtime:
                await self._runtime[name].unload()
                log.info("model %r was unloaded", name)
            self.problems.pop(name, None)

    async def watch(self, interval: float = 0.5) -> None:
        """Until cancelled, act on each change once the files have been still for `interval`.

        Polling follows links, and works on network and container mounts, where inotify does not.
        """
        before: dict[str, Stamps] = {}
        async with anyio.create_task_group() as group:
            while True:
                await anyio.sleep(interval)
                tried = dict(self._tried)
                try:
                    present, now = await run_sync(self._look, tried)
                except LoadError:  # The folder itself is being replaced.
                    continue
                for name, stamps in now.items():
                    busy = self._locks[name].locked() or self._tried.get(name) != tried.get(name)
                    if not busy and before.get(name) == stamps != tried.get(name):
                        group.start_soon(self._try_load if name in present else self._forget, name)
                before = now

    def _note(self, name: str, entry: bool | Stamps) -> None:
        if self.roster:
            self.roster.write(name, entry)

    async def _try_load(self, name: str) -> None:
        with suppress(OpstageError):
            await self.load(name)

    async def _forget(self, name: str) -> None:
        self._tried.pop(name, None)
        await self.unload(name)

    def _names(self) -> list[str]:
        try:
            with os.scandir(self.path) as entries:
                files = [Path(entry.name) for entry in entries if not os.path.isdir(entry)]
        except OSError as error:
            raise LoadError(f"cannot read folder {str(self.path)!r}: {error.strerror}") from None
        names = {f.stem for f in files if f.suffix in SUFFIXES}
        alone = (f for f in files if f.suffix == ".toml" and f.stem not in names)
        names |= {f.stem for f in alone if names_a_model(self.path / f)}
        return sorted(name for name in names if name[0] != ".")

    def _look(self, tried: dict[str, Stamps]) -> tuple[set[str], dict[str, Stamps]]:
        """The models that are in the folder, and the stamps of those and of the ones that were."""
        present = {name: _own_files(self.path, name) for name in self._names()}
        stamps = {
            name: {p: stamp_at(p) for p in files} for name, files in (present | tried).items()
        }
        return {name for name in present if any(stamps[name].values())}, stamps


class _Reading:
    """Finds the files of one model, and stamps each before anything reads it."""

    def __init__(self, folder: Path, name: str, confined: bool) -> None:
        self.stamps: Stamps = {}
        self.left_folder = False
        self._folder = folder
        self._name = name
        self._confined = confined

    def read(self, lazy: bool) -> tuple[str, Config]:
        *sources, toml = own = _own_files(self._folder, self._name)
        self.stamps = {path: stamp_at(path) for path in own}
        for path in own:
            self._note(path)
        source, *others = [path for path in sources if os.path.lexists(path)] or sources[:1]
        if others:
            both = " and ".join(self._name + suffix for suffix in SUFFIXES)
            raise LoadError(f"the folder has both {both}; remove or rename one")
        if self._name != readable(self._name):
            raise LoadError("its file's name is not UTF-8; rename it")
        config = read_config(Path(toml), lazy)
        if config.model is not None:
            if os.path.lexists(source) and source != config.model:
                raise LoadError(
                    f"{self._name}.toml has the key 'model', and the folder has "
                    f"{os.path.basename(source)} too; remove one"
                )
            self._note(source := config.model)
        for library in config.options.libraries:
            for listed in listed_paths(library):
                self._note(listed)
        if not (is_address(source) or is_package(source)):
            external_files(ModelSource(source, source), self._note)
        for library in config.options.libraries:
            try:
                read_bundle(library, self._note, lambda build: self._watch(build.inputs))
            except BuildError as error:
                self._watch(error.inputs)
                raise
        return source, config

    def _watch(self, paths: Iterable[str]) -> None:
        """A source may include any header, so even a confined load reads them where they are."""
        for path in paths:
            self.stamps.setdefault(path, stamp_at(path))

    def _note(self, path: str) -> None:
        if is_address(path) and self._confined:
            self.left_folder = True
            raise LoadError(
                f"model {self._name!r} comes from the hub, and a load over HTTP reads only the "
                "served folder; use --watch, or copy the file in"
            )
        self._watch([path])
        if not (self._confined and os.path.lexists(path)):
            return
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self._folder)):
            self.left_folder = True
            raise LoadError(
                f"{os.path.relpath(path, self._folder)!r} leads outside the served folder, so "
                f"model {self._name!r} cannot be loaded over HTTP; copy the file in"
            )


def _own_files(folder: Path, name: str) -> list[str]:
    return [f"{folder / name}{suffix}" for suffix in (*SUFFIXES, ".toml")]
