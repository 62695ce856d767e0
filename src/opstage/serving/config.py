"""The TOML file beside a model, as the options of `load`."""

import difflib
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import msgspec

from opstage.errors import LoadError
from opstage.loader.libraries.bundle import Library
from opstage.model import Options
from opstage.options import Batching, SessionOptions
from opstage.sources import LoadOptions

S = TypeVar("S", bound=msgspec.Struct)

MAX_SIZE = 1 << 20


class _Library(msgspec.Struct):
    path: str
    deps: list[str] = []
    keep_loaded: bool = False
    in_place: bool = False


class _Session(msgspec.Struct):
    optimization: Literal["none", "basic", "extended", "all"] = "all"
    config: dict[str, Any] = {}
    providers: list[str | tuple[str, dict[str, Any]]] = []


class _File(msgspec.Struct):
    ops: list[str | dict[str, Any]] = []
    batching: dict[str, Any] | None = None
    session: dict[str, Any] | None = None
    warmup: dict[str, Any] | list[dict[str, Any]] | None = None
    static_shapes: dict[str, list[int]] | None = None
    max_queue: int = LoadOptions.max_queue
    memory_limit: int | None = None
    timeout: float | None = LoadOptions.timeout
    isolate: bool = False
    allow_breaking: bool = False


class Config(msgspec.Struct, frozen=True):
    options: Options
    """Every option but `trust`, so that a swap keeps none that the file no longer has."""
    libraries: list[Library]
    allow_breaking: bool


def read_config(path: Path) -> Config:
    """The defaults, if there is no such file. Paths in it are relative to its folder. Blocks."""
    try:
        file = _convert(_read(path), _File, "")
        given = msgspec.structs.asdict(file)
        given["ops"] = libraries = [_library(entry, path.parent) for entry in file.ops]
        if file.batching is not None:
            given["batching"] = _convert(file.batching, Batching, "batching")
        if file.session is not None:
            session = _convert(file.session, _Session, "session")
            given["session"] = SessionOptions(
                session.optimization, _dotted(session.config), session.providers
            )
        options = {f.name: given[f.name] for f in fields(LoadOptions) if f.name in given}
        LoadOptions(**options)
    except OSError as error:
        raise LoadError(f"cannot read {path.name}: {error.strerror}") from None
    except UnicodeError:
        raise LoadError(f"{path.name} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise LoadError(f"{path.name}: {error}") from None
    return Config(cast(Options, options), libraries, file.allow_breaking)


def _read(path: Path) -> dict[str, Any]:
    if not path.exists() and not path.is_symlink():
        return {}
    if path.stat().st_size > MAX_SIZE or not path.is_file():
        raise ValueError(f"it must be a regular file of at most {MAX_SIZE} bytes")
    return tomllib.loads(path.read_text("utf-8-sig"))


def _convert(table: dict[str, Any], kind: type[S], where: str) -> S:
    known, place = kind.__struct_fields__, f" in {where}" if where else ""
    for key in table:
        if key in known:
            continue
        if where and key in _File.__struct_fields__:
            raise ValueError(f"{key!r} does not belong{place}; move it above the first [table]")
        nearest = difflib.get_close_matches(key[:100].lower(), known, n=1)
        guess = f" (did you mean {nearest[0]!r}?)" if nearest else ""
        raise ValueError(f"unknown key {key!r:.100}{place}{guess}; the keys are {', '.join(known)}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        message = str(error).replace(" | null", "").replace("$.", f"{where}." if where else "")
        raise ValueError(
            message.replace("object", "table") + ("" if " - at " in message else place)
        ) from None


def _library(entry: str | dict[str, Any], folder: Path) -> Library:
    given = _Library(entry) if isinstance(entry, str) else _convert(entry, _Library, "ops")
    if "\0" in "".join([given.path, *given.deps]):
        raise ValueError("a path in ops has a NUL character")
    deps = [str(folder / dep) for dep in given.deps]
    return Library(str(folder / given.path), deps, given.keep_loaded, given.in_place)


def _dotted(table: dict[str, Any]) -> dict[str, Any]:
    """ONNX Runtime's keys have dots in them, which TOML reads as tables unless they are quoted."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in _dotted(value).items()}
        else:
            flat[key] = value
    return flat
