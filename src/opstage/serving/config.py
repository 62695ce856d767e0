"""The TOML file beside a model, as the options of `load`."""

import difflib
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from opstage.actors.options import LoadOptions
from opstage.errors import LoadError
from opstage.loader.files import open_reader
from opstage.loader.hub import is_address
from opstage.loader.libraries.recipe import Library

MAX_SIZE = 1 << 20


class _Library(msgspec.Struct):
    path: str | list[str]
    flags: list[str] = []
    deps: list[str] = []
    keep_loaded: bool = False
    in_place: bool = False


class Config(msgspec.Struct, frozen=True):
    options: LoadOptions
    """A swap is given all of them, so that it keeps none that the file no longer has."""
    allow_breaking: bool
    model: str | None
    """Where the model is, if it is not beside this file: a path, or an address on the hub."""


_OPTIONS = [key for key in LoadOptions.__struct_fields__ if key != "trust"]
_KEYS = ["model", *_OPTIONS, "allow_breaking"]
_MODEL_KEY = re.compile(rb"""^(\xef\xbb\xbf)?[ \t]*["']?model["']?[ \t]*=""", re.MULTILINE)


def names_a_model(path: Path) -> bool:
    """Whether the file has the key `model`, even if it has mistakes too. Blocks."""
    with suppress(LoadError), open_reader(path.name, str(path)) as reader:
        return bool(_MODEL_KEY.search(reader.read(0, min(reader.size, MAX_SIZE))))
    return False


def read_config(path: Path, lazy: bool = False) -> Config:
    """The defaults, if there is no such file. Paths in it are relative to its folder. Blocks."""
    try:
        given = _check_keys({"lazy": lazy, **_read(path)}, _KEYS, "")
        allow_breaking = _convert(given.pop("allow_breaking", False), bool, "allow_breaking")
        model = _convert(given.pop("model", None), str | None, "model")
        if model is not None and not is_address(model):
            model = str(path.parent / model)
        ops = _convert(given.get("ops", []), list[str | dict[str, Any]], "ops")
        given["ops"] = [_library(entry, path.parent) for entry in ops]
        with suppress(TypeError, KeyError, AttributeError):
            given["session"]["config"] = _dotted(given["session"]["config"])
        for field in msgspec.structs.fields(LoadOptions):
            if field.name in given.keys() - {"ops", "warmup"}:
                given[field.name] = _convert(given[field.name], field.type, field.name)
        return Config(LoadOptions(**given), allow_breaking, model)
    except OSError as error:
        raise LoadError(f"cannot read {path.name}: {error.strerror}") from None
    except UnicodeError:
        raise LoadError(f"{path.name} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise LoadError(f"{path.name}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    if not path.exists() and not path.is_symlink():
        return {}
    if path.stat().st_size > MAX_SIZE or not path.is_file():
        raise ValueError(f"it must be a regular file of at most {MAX_SIZE} bytes")
    text = path.read_text("utf-8-sig")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:  # Its cause may be invisible, as a no-break space is.
        at = re.search(r"at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
        raise ValueError(f"{error}: {line!r:.200}") from None


def _check_keys(table: dict[str, Any], known: Sequence[str], where: str) -> dict[str, Any]:
    place = f" in {where}" if where else ""
    for key in (key for key in table if key not in known):
        if where and key in _KEYS:
            raise ValueError(f"{key!r} does not belong{place}; move it above the first [table]")
        nearest = difflib.get_close_matches(key[:100].lower(), known, n=1)
        guess = f" (did you mean {nearest[0]!r}?)" if nearest else ""
        raise ValueError(f"unknown key {key!r:.100}{place}{guess}; the keys are {', '.join(known)}")
    return table


def _convert(value: Any, kind: Any, where: str) -> Any:
    for struct in kind, *get_args(kind):
        if isinstance(value, dict) and hasattr(struct, "__struct_fields__"):
            _check_keys(value, struct.__struct_fields__, where)
            for field in msgspec.structs.fields(struct):
                if field.name in value and get_origin(field.type) is Literal:
                    _convert(value[field.name], field.type, f"{where}.{field.name}")
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = str(error).replace(" | null", "").replace("`$", f"`{where}")
        place = "" if " - at " in message else f" - at `{where}`"
        if get_origin(kind) is Literal:
            place += f"; use one of {', '.join(map(repr, get_args(kind)))}"
        raise ValueError(message.replace("object", "table") + place) from None


def _library(entry: str | dict[str, Any], folder: Path) -> Library:
    given = _Library(entry) if isinstance(entry, str) else _convert(entry, _Library, "ops")
    names = [given.path] if isinstance(given.path, str) else given.path
    if "\0" in "".join([*names, *given.deps, *given.flags]):
        raise ValueError("a path in ops has a NUL character")
    paths, deps = ([str(folder / name) for name in each] for each in (names, given.deps))
    path, cwd = paths[0] if len(paths) == 1 else paths, str(folder) if given.flags else None
    return Library(path, deps, given.keep_loaded, given.in_place, given.flags, cwd)


def _dotted(table: dict[str, Any]) -> dict[str, Any]:
    """ONNX Runtime's keys have dots in them, which TOML reads as tables unless they are quoted."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in _dotted(value).items()}
        else:
            flat[key] = value
    return flat
