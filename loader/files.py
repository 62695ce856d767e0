"""Read users' files, which may change meanwhile, and write files that appear whole or never."""

import atexit
import ctypes
import errno
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

from opstage.errors import LoadError

_libc = ctypes.CDLL(None, use_errno=True)
# Some builds of Python lack these names, and `os.memfd_create` too.
_MFD_CLOEXEC_AND_SEALING = 3
F_ADD_SEALS, F_GET_SEALS = 1033, 1034
_SEAL_SIZE = 6

StrPath = str | os.PathLike[str]
Stamp = tuple[int, int, int, int] | None

_BLOCK = 1 << 20
_EXPORT = "export the model to ONNX first"
_OTHER_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    rb"PK\x03\x04.*data\.pkl": f"a PyTorch checkpoint (zip); {_EXPORT}, with torch.onnx.export",
    rb"PK\x03\x04": "a zip archive; unpack it, or if it is a PyTorch checkpoint, export it to ONNX",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a PyTorch checkpoint; {_EXPORT}",
    rb".{4}\0{4}\{": f"a safetensors file, which has weights but no graph; {_EXPORT}",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": (
        "an HTML or XML page; download the raw file, not the page about it"
    ),
    rb'(\xef\xbb\xbf)?\s*\{\s*"': "JSON text, not a binary ONNX model",
    rb"GGUF": f"a GGUF file; {_EXPORT}",
    rb".{4}TFL3": f"a TensorFlow Lite model; {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model; {_EXPORT}",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"\x7fELF": "a native library or program; list op libraries in ops=",
}

_scratch: set[Path] = set()
_spent: set[Path] = set()
"""Those to remove. That takes descriptors, so one may have to wait for the next to end."""
os.register_at_fork(after_in_child=_scratch.clear)  # They are the parent's to remove.


class Region(NamedTuple):
    """Some of a file, for as long as that is as it was."""

    path: str
    start: int
    size: int
    stamp: tuple[int, ...]


Content = str | bytes | Region
"""A path, the bytes themselves, or a part of a file."""


class Reader:
    """Random access to an open file or to bytes. `name` is how errors speak of it."""

    def __init__(self, name: str, content: int | bytes, size: int, start: int = 0) -> None:
        self.name = name
        self.size = size
        self.descriptor = content if isinstance(content, int) else None
        self._content = content
        self._start = start

    def read(self, start: int, end: int) -> bytes:
        """Exactly these bytes, which must lie within `size`."""
        if isinstance(self._content, bytes):
            return self._content[start:end]
        try:
            data = os.pread(self._content, end - start, self._start + start)
        except OSError as error:
            raise LoadError(f"{self.name} cannot be read: {error.strerror}") from error
        if len(data) != end - start:
            raise _changed(self.name)
        return data

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        """The same bytes, in pieces small enough to copy while holding the GIL."""
        for at in range(start, end, _BLOCK):
            yield self.read(at, min(at + _BLOCK, end))

    def version(self) -> str:
        """Changes when the file does, as far as the system can tell. Empty for bytes."""
        if self.descriptor is None:
            return ""
        changed = os.fstat(self.descriptor).st_ctime_ns
        return ":".join(map(str, (*stamp_of(self.descriptor), changed, self._start, self.size)))

    def sha256(self, copy_to: IO[bytes] | None = None) -> str:
        digest = hashlib.sha256()
        for block in self.blocks(0, self.size):
            digest.update(block)
            if copy_to:
                copy_to.write(block)
        return digest.hexdigest()

    def head(self) -> bytes:
        """Enough of the start to tell the format."""
        return self.read(0, min(self.size, 512))

    def other_format(self) -> str | None:
        """What this is and what to do about it, if it is often mistaken for a model."""
        head = self.head()
        found = (what for magic, what in _OTHER_FORMATS.items() if re.match(magic, head, re.DOTALL))
        return next(found, None)


@contextmanager
def open_reader(name: str, content: Content) -> Iterator[Reader]:
    """Open a path or bytes. Leaving the block fails if the file was written to meanwhile."""
    if isinstance(content, bytes):
        yield Reader(name, content, len(content))
        return
    if isinstance(content, Region):
        with open_reader(name, content.path) as whole:
            assert whole.descriptor is not None
            if stamp_of(whole.descriptor) != content.stamp:
                raise _changed(name)
            yield Reader(name, whole.descriptor, content.size, content.start)
        return
    try:
        fd = os.open(content, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would block for a writer.
    except FileNotFoundError:
        raise LoadError(f"{name} is missing: there is no file {content!r}") from None
    except (OSError, ValueError) as error:
        raise LoadError(f"{name} cannot be opened: {error}") from error
    try:
        before = os.fstat(fd)
        if stat.S_ISDIR(before.st_mode):
            raise LoadError(f"{name} is a directory; give the path of a file")
        if not stat.S_ISREG(before.st_mode):
            raise LoadError(f"{name} is not a regular file; save it to one first")
        yield Reader(name, fd, before.st_size)
        after = os.fstat(fd)
        if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise _changed(name)
    finally:
        os.close(fd)


def stamp_of(descriptor: int) -> tuple[int, ...]:
    """Which file this is, and which version of it as far as the system can tell."""
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def stamp_at(path: str) -> Stamp:
    """Changes with the file that a path leads to. None if there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _changed(name: str) -> LoadError:
    return LoadError(f"{name} changed while it was being read; try again once it is fully written")


@contextmanager
def scratch_folder(parent: StrPath | None = None) -> Iterator[Path]:
    """A private folder, by default in TMPDIR, that ends with the block or else with the process."""
    name = f"{'.' if parent else ''}opstage-{secrets.token_hex(8)}"
    folder = Path(parent or tempfile.gettempdir(), name).absolute()
    _scratch.add(folder)  # Before it exists, since a signal may come between any two lines.
    try:
        folder.mkdir(0o700)
        yield folder
    finally:
        _spent.add(folder)
        for each in _scratch & _spent:
            shutil.rmtree(each, ignore_errors=True)
            with suppress(OSError):
                each.rmdir()  # For an empty one, this needs none.
            if not os.path.lexists(each):
                _scratch.discard(each)
                _spent.discard(each)


@atexit.register
def remove_scratch() -> None:
    """As the process ends, remove the folders that its threads are still working in."""
    while folders := list(_scratch):
        for folder in folders * 2:  # A thread may add a file during the first pass.
            shutil.rmtree(folder, ignore_errors=True)
        _scratch.difference_update(folders)


@contextmanager
def atomically(output: StrPath, check: Callable[[], None] = lambda: None) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `output` if the block and then `check` succeed."""
    target = Path(os.path.realpath(output))
    try:
        if target.exists() and not target.is_file():
            code = errno.EISDIR if target.is_dir() else errno.EEXIST
            raise OSError(code, "it exists, and is not a regular file")
        with scratch_folder(target.parent) as folder, open(folder / "new", "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            check()
            os.replace(file.name, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(output)) from None


def memory_file(name: str, size: int | None = None) -> int:
    """A new file in memory. With `size`, it can never be made larger."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC_AND_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if size is not None:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, F_ADD_SEALS, _SEAL_SIZE)
    return descriptor
