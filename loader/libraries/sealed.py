"""The files that get loaded: private copies, under names that are never used twice."""

import fcntl
import itertools
import os
import re
import tempfile
from collections.abc import Sequence

from opstage.errors import LoadError
from opstage.loader.files import F_ADD_SEALS, memory_file
from opstage.loader.libraries import shared
from opstage.loader.libraries.bundle import Bundle, read_file
from opstage.loader.libraries.clashes import new_names
from opstage.loader.libraries.elf import Elf
from opstage.loader.libraries.elf_edit import Patch, edit_names, edit_symbols

_SEAL_ALL = 15

_serials = itertools.count(1)


class Layout:
    """How the parts of a bundle find each other and the libraries that they share."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.elves = [Elf(part.data, part.name) for part in bundle.parts]
        self.elves[0].name = bundle.name
        provided = {elf.soname: number for number, elf in enumerate(self.elves) if elf.soname}
        provided |= {part.name: number for number, part in enumerate(bundle.parts) if number}
        provided.setdefault(self.elves[0].soname or bundle.parts[0].name, 0)
        origin = os.path.dirname(bundle.in_place) if bundle.in_place else None

        self.private: list[dict[str, int]] = []
        """For each part, the parts that it needs, by the names it has for them."""
        self.shared: dict[str, str] = {}
        """What to open for each of the other needed names."""
        for own, elf in enumerate(self.elves):
            elf.check_machine()
            self.private.append({})
            for needed in elf.needed:
                if (number := provided.get(os.path.basename(needed), own)) != own:
                    self.private[own][needed] = number
                elif needed not in self.shared:
                    self.shared[needed] = shared.locate(elf, needed, origin)

        self.symbol_edits: list[list[Patch]] = []
        if bundle.in_place:
            return
        cxx = shared.cxx_variables() if shared.CXX_RUNTIME in self.shared else frozenset()
        self.renamed = new_names(self.elves, [needs.keys() for needs in self.private], cxx)
        earlier: set[bytes] = set()
        for elf, renamed in zip(self.elves, self.renamed, strict=True):
            imported = shared.cxx_variables() if shared.CXX_RUNTIME in elf.needed else frozenset()
            self.symbol_edits.append(edit_symbols(elf, imported, earlier, renamed))
            if elf is not self.elves[-1]:
                earlier.update(elf.names(elf.exported))


class Files:
    """A bundle's files, ready for `dlopen`. They stay open while loaded, for debuggers to read."""

    def __init__(self, layout: Layout, for_child: bool = False) -> None:
        self.descriptors: list[int] = []
        self.paths: list[str] = []
        """What to call each part; opening the first opens them all."""
        self._names = [elf.name for elf in layout.elves]
        self._marks: list[bytes] = []
        self.inode: int | None = None
        """That of a file loaded in place, whose path may come to mean another."""
        try:
            if layout.bundle.in_place:
                self._use(layout.bundle, layout.bundle.in_place)
            else:
                self._copy(layout, for_child)
        except BaseException:
            self.close()
            raise

    def mapped(self, maps: bytes) -> bool:
        """Whether any part shows in this text of the process's memory maps."""
        if self.inode is None:
            return any(mark in maps for mark in self._marks)
        return re.search(b" %d +%b" % (self.inode, re.escape(self._marks[0])), maps) is not None

    def translate(self, message: str) -> str:
        """Put the user's names for the parts into a message from the dynamic linker."""
        for path, name in sorted(zip(self.paths, self._names, strict=True), reverse=True):
            message = message.replace(path, name)
        return message

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _use(self, bundle: Bundle, path: str) -> None:
        if read_file(path, bundle.name) != bundle.parts[0].data:
            raise LoadError(
                f"library {bundle.name} has changed since it was read, and in_place=True keeps no "
                "copy; load it again"
            )
        self.paths.append(_spell(*os.path.split(path)))
        self._marks.append(os.fsencode(path))
        self.inode = os.stat(path).st_ino

    def _copy(self, layout: Layout, for_child: bool) -> None:
        debug = None if for_child else os.environ.get("OPSTAGE_DEBUG_LIBRARIES")
        # gdb would take /proc/self for its own. A child may not be allowed into its parent's.
        process = "self" if for_child else os.readlink("/proc/self")
        for part in layout.bundle.parts:
            name = f"opstage-{os.getpid()}-{next(_serials)}-"
            name += re.sub(r"[^\w.+-]", "_", part.name, flags=re.ASCII)[-100:]
            if debug:
                os.makedirs(debug, exist_ok=True)
                descriptor, path = tempfile.mkstemp(f"-{name}", "", debug)
            else:
                descriptor = memory_file(name)
                path = _spell(f"/proc/{process}/fd", str(descriptor))
            self.descriptors.append(descriptor)
            self.paths.append(path)
            self._marks.append(name.encode())
        for number, (descriptor, elf) in enumerate(
            zip(self.descriptors, layout.elves, strict=True)
        ):
            private, renamed = layout.private[number], layout.renamed[number]
            paths = {needed: os.fsencode(self.paths[part]) for needed, part in private.items()}
            edits = [*layout.symbol_edits[number], *edit_names(elf, paths, renamed)]
            _write(descriptor, [(0, elf.data), *edits])
            if not debug:
                fcntl.fcntl(descriptor, F_ADD_SEALS, _SEAL_ALL)


def _spell(folder: str, name: str) -> str:
    """A new spelling of a path. glibc answers a name it knows without looking at the file."""
    serial = f"{next(_serials):b}".replace("0", "/").replace("1", "./")
    return f"{folder}/{serial}{name}"


def _write(descriptor: int, patches: Sequence[Patch]) -> None:
    for offset, data in patches:
        view, done = memoryview(data), 0
        while done < len(view):
            done += os.pwrite(descriptor, view[done:], offset + done)
