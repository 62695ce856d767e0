"""Keep the parts of a bundle bound to each other, where the process has symbols of the same names.

glibc looks among the process's global symbols first, so the `libz.so` that Python links would stand
in for a private one. RTLD_DEEPBIND would take `malloc` from the wrong place too. So such a symbol
gets a new name in every part.
"""

from collections import Counter
from collections.abc import Sequence, Set

import numpy as np

from opstage.loader.libraries import shared
from opstage.loader.libraries.bundle import RUNTIMES
from opstage.loader.libraries.elf import STB_LOCAL, Elf
from opstage.loader.libraries.elf_edit import allocators

_DIGITS = 7
"""33 ** 7 is over 2 ** 32, so this many characters can give a name any hash."""


def new_names(
    elves: Sequence[Elf], private: Sequence[Set[str]], imported: Set[bytes]
) -> list[dict[int, bytes]]:
    """For each part, the new names of its symbols, by their indices.

    `private` has the names by which each needs other parts. Variables in `imported` stay shared.
    """
    if len(elves) == 1:
        return [{}]
    linked = [_linked(elf, needs) for elf, needs in zip(elves, private, strict=True)]
    users = Counter(name for symbols in linked for name in set(symbols.values()))
    clashing = {
        name
        for elf in elves
        if not RUNTIMES.fullmatch(elf.soname or "")
        for name in elf.names(elf.exported & ~allocators(elf))
        if users[name] > 1 and name not in imported and shared.libc.dlsym(None, name)
    }
    return [
        {index: _with_the_same_hash(name) for index, name in symbols.items() if name in clashing}
        for symbols in linked
    ]


def _linked(elf: Elf, private: Set[str]) -> dict[int, bytes]:
    """Its symbols, less those whose version says that they come from a shared library."""
    among = elf.symbols["info"] >> 4 != STB_LOCAL
    if elf.versions is not None:
        for offset, name in elf.version_needs():
            if elf.text(name) not in private:
                among &= ~np.isin(elf.versions, elf.version_numbers(offset))
    return dict(zip(np.flatnonzero(among).tolist(), elf.names(among), strict=True))


def _with_the_same_hash(name: bytes) -> bytes:
    """The symbol then keeps its place in the GNU hash table."""
    stem = name + b".opstage."
    missing = (_hash(name) - _hash(stem + b"A" * _DIGITS)) % 2**32
    return stem + bytes(ord("A") + missing // 33**n % 33 for n in reversed(range(_DIGITS)))


def _hash(name: bytes) -> int:
    value = 5381
    for byte in name:
        value = (33 * value + byte) % 2**32
    return value
