"""Exceptions as they cross from a worker. Nothing is unpickled, and nothing is imported."""

import sys
import traceback
from contextlib import suppress
from typing import Any

import msgspec

from opstage.text import readable

_MAX_CAUSES = 8

_Plain = str | int | float | bool | None


class Failure(msgspec.Struct, frozen=True):
    module: str
    name: str
    text: str
    arguments: list[_Plain]
    attributes: dict[str, _Plain]
    notes: list[str]
    cause: "Failure | None"


def describe(error: BaseException, depth: int = 0) -> Failure:
    """A cause takes its traceback along as a note, since frames cannot cross."""
    text, arguments = "", None
    with suppress(Exception):
        text = readable(str(error))
        arguments = list(error.__reduce__()[1])
    notes = [str(note) for note in getattr(error, "__notes__", ())]
    if depth and error.__traceback__:
        frames = "".join(traceback.format_tb(error.__traceback__))
        notes.append(f"Raised in the worker at:\n{frames.rstrip()}")
    cause = error.__cause__ if depth < _MAX_CAUSES else None
    return Failure(
        type(error).__module__,
        type(error).__qualname__,
        text,
        arguments if arguments is not None and all(map(_is_plain, arguments)) else [text],
        {name: value for name, value in vars(error).items() if _is_plain(value)},
        [readable(note) for note in notes],
        None if cause is None else describe(cause, depth + 1),
    )


def rebuild(failure: Failure, stand_in: type[Exception]) -> Exception:
    """The same class and message if this process has the class, and otherwise a `stand_in`."""
    error = _same(failure)
    if error is None:
        error = stand_in(f"{failure.name}: {failure.text}")
    for note in failure.notes:
        error.add_note(note)
    if failure.cause:
        error.__cause__ = rebuild(failure.cause, RuntimeError)
    return error


def _same(failure: Failure) -> Exception | None:
    found: Any = sys.modules.get(failure.module)
    for part in failure.name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and issubclass(found, Exception)):
        return None
    # Many an `__init__` takes other arguments than it passes on.
    for make in (lambda: found(*failure.arguments), lambda: found.__new__(found, failure.text)):
        with suppress(Exception):
            error: Exception = make()  # type: ignore[no-untyped-call]
            vars(error).update(failure.attributes)
            if str(error) == failure.text:
                return error
    return None


def _is_plain(value: object) -> bool:
    if type(value) is int:
        return value.bit_length() < 64
    if type(value) is str:
        return value == readable(value)
    return value is None or type(value) in (float, bool)
