"""Fetch a model whose path is `hf://owner/repo[@revision]/path`, with its external data. Blocks."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from opstage.errors import LoadError
from opstage.loader.build.builder import is_source
from opstage.loader.graph.copy import ModelSource, data_locations, is_safe_location
from opstage.loader.packages.package import is_package

_SCHEME = "hf:/"
"""With one slash, which is all that `pathlib` leaves of the two."""
_ADDRESS = re.compile(r"hf://?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/(.+)")
_CODE = re.compile(r"\.(so(\.\d+)*|py|opstage)$", re.IGNORECASE)
_NO_CODE = (
    "opstage fetches no code, op library or package from the hub; if you trust it, download it "
    "yourself and give its path"
)


class _Address(NamedTuple):
    repository: str
    revision: str | None
    file: str


def is_address(path: object) -> bool:
    return isinstance(path, str) and path.startswith(_SCHEME)


def local_path(path: str) -> str:
    """The path of the model in the hub's cache. Any other path is returned as it is."""
    return str(fetch(ModelSource(path, path)).graph)


def fetch(source: ModelSource, check: Callable[[], None] = lambda: None) -> ModelSource:
    """The same model in local files. `check` is called as the bytes arrive, and may raise."""
    if not is_address(source.graph):
        return source
    name = f"model {source.label!r}"
    address = _parse(name, str(source.graph))
    graph = _download(name, address, check)
    if is_package(graph):
        raise LoadError(f"{name} is a package, whatever its name says; {_NO_CODE}")
    local, file = ModelSource(source.label, graph), PurePosixPath(address.file)
    # The cache keeps each file under its commit, and the branch may have moved on by now.
    commit = Path(graph).parents[len(file.parts) - 1].name
    for location in data_locations(local):
        part = f"external data {location!r} of {name}"
        if _is_code(location):
            raise LoadError(f"{part} is named like code; {_NO_CODE}")
        _download(part, _Address(address.repository, commit, str(file.parent / location)), check)
    return local


def _parse(name: str, text: str) -> _Address:
    found = _ADDRESS.fullmatch(text)
    revision = unquote(found[2]) if found and found[2] else None
    # The revision is a path too, both in the hub's cache and in the URL.
    if not (found and is_safe_location(found[3]) and is_safe_location(revision or "main")):
        raise LoadError(
            f"{name} does not name a file of the hub; write hf://owner/repo/path/model.onnx, or "
            "hf://owner/repo@revision/path/model.onnx"
        )
    file = PurePosixPath(found[3])
    if _is_code(file.name):
        raise LoadError(f"{name} is not fetched: {_NO_CODE}")
    if file.suffix.lower() not in (".onnx", ".ort"):
        raise LoadError(f"{name} is not fetched; name an .onnx or .ort file in the repository")
    return _Address(found[1], revision, str(file))


def _is_code(file: str) -> bool:
    return is_source(file) or bool(_CODE.search(file))


def _download(name: str, address: _Address, check: Callable[[], None]) -> str:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import tqdm
    except ModuleNotFoundError as error:
        raise LoadError(
            f"{name} needs {error.name}; install it with: pip install 'opstage[hub]'"
        ) from None

    class Bar(tqdm):
        """The one place where the library calls back during a download."""

        def update(self, n: float | None = 1) -> Any:
            check()
            return super().update(n)

    check()
    try:
        return hf_hub_download(
            address.repository,
            address.file,
            revision=address.revision,
            library_name="opstage",
            tqdm_class=Bar,
        )
    except Exception as error:  # Its HTTP client's errors have no common base with its own.
        check()
        raise LoadError(f"cannot fetch {name}: {_explain(error, address)}") from error


def _explain(error: BaseException, address: _Address) -> str:
    from huggingface_hub import errors

    repository, sign_in = repr(address.repository), "set HF_TOKEN, or run `hf auth login`"
    match error:
        case errors.GatedRepoError():
            return f"repository {repository} is gated; ask for access on its page, then {sign_in}"
        case errors.RepositoryNotFoundError():
            return f"the hub shows no repository {repository}; if it is private, {sign_in}"
        case errors.RevisionNotFoundError():
            hint = "; write a slash in a revision as %2F" if "/" in address.file else ""
            revision = address.revision or "main"
            return f"repository {repository} has no branch, tag or commit {revision!r}{hint}"
        case errors.RemoteEntryNotFoundError():
            at = f" at {address.revision!r}" if address.revision else ""
            return f"repository {repository} has no file {address.file!r}{at}"
        case errors.LocalEntryNotFoundError(__cause__=errors.OfflineModeIsEnabled()):
            return "it is not in the hub's cache, and HF_HUB_OFFLINE is set; fetch it once online"
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return f"it is not in the hub's cache, and asking the hub failed: {cause}"
    return str(error) or repr(error)
