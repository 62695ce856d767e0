"""Find the static variables that a kernel would not share with its library."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from opstage.errors import LoadError
from opstage.loader.files import StrPath
from opstage.loader.libraries.recipe import Library
from opstage.text import readable

_VARIABLE = re.compile(r"^(.*?) *(?:\|[^|]*){5}\|\.t?(?:bss|data)$", re.M)
_THE_TOOLS_OWN = re.compile(
    r"_[_Z]|completed\.|DW\.ref\.|opstage_|std::|guard variable|_e(nd|data)$"
)


def check_no_variables(recipe: Library, built: Path) -> None:
    """A kernel is another library, so what `prepare` stores in one would never reach it."""
    for name, path in (recipe.sources[0], built), *((dep, dep) for dep in recipe.deps):
        if found := list(_variables(path)):
            raise LoadError(
                f"{name} has static variables ({', '.join(found[:5])}), and a kernel would have "
                "its own copies, without what a constructor or prepare stores in them; make them "
                "constexpr (const in C) or members of the op, or if execute depends on no such "
                "value, pass allow_statics=True (--allow-statics in a command)"
            )


def _variables(path: StrPath) -> Iterator[str]:
    command = "nm", "--demangle", "--format=sysv", Path(path).absolute()
    table = readable(subprocess.run(command, capture_output=True).stdout)
    if "|" not in table:
        yield "perhaps; it is stripped of their names"
    yield from (name for name in _VARIABLE.findall(table) if not _THE_TOOLS_OWN.match(name))
