"""Name bytes by their content, and tell whether a file still has the bytes that its name says."""

from collections.abc import Iterable
from pathlib import Path

from blake3 import blake3
from xxhash import xxh3_64, xxh3_64_hexdigest

from opstage import _core


def name_of(blocks: Iterable[bytes]) -> str:
    """A digest, which no other bytes can be made to have, and then a checksum.

    The checksum is five times as quick to work out, and is enough to tell damage.
    """
    digest, checksum = blake3(), xxh3_64()
    for block in blocks:
        digest.update(block)
        checksum.update(block)
    return f"{digest.hexdigest()}-{checksum.hexdigest()}"


def open_checked(path: Path) -> _core.Blob | None:
    """The bytes of a file with its blob's name. None if it is absent, or damaged and removed."""
    try:
        blob = _core.Blob(str(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    if path.name.endswith(xxh3_64_hexdigest(blob.view())):
        blob.page_out()
        return blob
    blob.close()
    path.unlink(missing_ok=True)
    return None
