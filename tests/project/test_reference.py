"""The manual's reference pages agree with the code."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import opstage
from opstage.actors.options import LoadOptions

ROOT = Path(__file__).parents[2]
UNITS = {"": 1, "s": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
UNSEEN = {
    "actors.isolation.wire.link.MAX_FRAME",
    "loader.proof.facts.MAX_ITEMS",
    "loader.proof.flow.MAX_FORKS",
}
"""Bounds that no user can meet, or count in terms of what they wrote."""
DESCRIBED_IN = {
    "BlockingSession": ["migrating"],
    "Context": ["ops", "streams"],
    "Latency": ["api", "monitoring"],
    "MemoryStats": ["memory"],
    "ModelStats": ["monitoring"],
    "RequestReader": ["monitoring"],
    "RequestRecord": ["monitoring"],
    "events": ["events"],
}


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def words_in_code(*pages):
    prose = re.sub(r"```.*?```", "", "\n".join(map(page, pages)), flags=re.S)
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))


def parts(value):
    """The names of a function's arguments, a class's members or a module's events."""
    if inspect.ismodule(value):
        events = [
            c for c in vars(value).values() if inspect.isclass(c) and issubclass(c, value.Event)
        ]
        return {event.__name__ for event in events if not event.__subclasses__()}
    if inspect.isclass(value):
        own = {*vars(value), *vars(value).get("__annotations__", ())}
        return {name for name in own if not name.startswith("_")}
    arguments = inspect.signature(value).parameters.values()
    return {argument.name for argument in arguments if argument.kind != argument.VAR_KEYWORD}


@pytest.mark.parametrize("name", opstage.__all__)
def test_every_public_name_is_described(name):
    assert name in words_in_code("api")
    described = words_in_code(*DESCRIBED_IN.get(name, ["api"]))
    assert parts(getattr(opstage, name)) - described == set()


def test_every_option_of_load_is_described():
    assert {*LoadOptions.__struct_fields__} - words_in_code("api") == set()


def default(function, argument):
    return inspect.signature(function).parameters[argument].default


LIMITS = {
    "A runtime's `threads`": "runtime.MAX_THREADS",
    "A model's queue, for each priority": LoadOptions().max_queue,
    "A load": LoadOptions().timeout,
    "An allocator library's load": opstage.PluggableAllocator("", "", "").timeout,
    "The wait for running work at a shutdown": default(opstage.open_runtime, "shutdown_timeout"),
    "An input's dimensions": "device.values.arrays._MAX_RANK",
    "A reader's unread events, or records of requests": "actors.events.MAX_UNREAD",
    "Restarts of one of the runtime's actors in a minute": "actors.base.actor.MAX_RESTARTS",
    "Spans in a trace": "device.traces.MAX_SPANS",
    "A library with its private dependencies": "loader.libraries.bundle.MAX_BYTES",
    "A library's private dependencies": "loader.libraries.bundle.MAX_DEPENDENCIES",
    "The depth of a library's private dependencies": "loader.libraries.bundle.MAX_DEPTH",
    "Type combinations of a generic op's node": "loader.ops.signature.MAX_OVERLOADS",
    "Nodes from inlining functions with custom ops": "loader.graph.inline.MAX_INLINED_NODES",
    "The nesting of functions with custom ops": "loader.graph.inline._MAX_DEPTH",
    "Nodes that the proof of batching visits": "loader.proof.flow.MAX_STEPS",
    "The nesting of a model's protobuf messages": "loader.graph.wire._MAX_DEPTH",
    "The [cache](cache.md)": "loader.store.cache.DEFAULT_LIMIT",
    "Mappings of stored tensors in a process": "_core.MOST_MAPPED",
    "A waking's wait for room that pins hold": "actors.sleep.room.PIN_PATIENCE",
    "Packing": default(opstage.pack, "timeout"),
    "A package's entries": "loader.packages.manifest.MAX_ENTRIES",
    "A package's manifest; its zip directory": "loader.packages.manifest.MAX_INDEX_BYTES",
    "A package's graph": "loader.packages.manifest.MAX_GRAPH_BYTES",
    "A package's external data": "loader.packages.manifest.MAX_DATA_BYTES",
    "A package's libraries": "loader.packages.manifest.MAX_LIBRARY_BYTES",
    "A package's ops' state": "loader.packages.manifest.MAX_STATE_BYTES",
    "A package's unpacked size over its own": "loader.packages.archive.MAX_EXPANSION",
    "A shape profile": "loader.static.profile.MAX_BYTES",
    "An attribute's values in a profile": "loader.static.profile.MAX_VALUES",
    "An attribute's text in a profile": "loader.static.profile.MAX_TEXT",
    "Static kernels in a directory": "loader.static.kernels.MAX_KERNELS",
    "The libraries of a directory's static kernels": "loader.static.kernels.MAX_BYTES",
    "A kernel's manifest": "loader.static.kernels.MAX_MANIFEST_BYTES",
    "A worker's crashes in a row": "actors.isolation.host.budget.MAX_CRASHES",
    "A worker's kills from outside in a row": "actors.isolation.host.budget.MAX_KILLS",
    "A worker's failed restarts in a row": "actors.isolation.host.budget.MAX_FAILED_LOADS",
    "A worker's restart": "actors.isolation.host.remote.RESTART_TIMEOUT",
    "A worker's work after a cancellation": "actors.isolation.host.connection.GRACE",
    "Reruns of a request after such kills": "actors.isolation.host.connection.MAX_RERUNS",
    "An HTTP body, as sent and as inflated": "serving.app.MAX_BODY_SIZE",
    "Large HTTP bodies and answers, together": "serving.app.MAX_BODY_MEMORY",
    "The time to send each 64 KiB of a request": "serving.transport.SEND_TIMEOUT",
    "A request's JSON, without its tensors' data": "serving.protocol.MAX_OUTLINE",
    "The characters of a tensor's name in a request": "serving.protocol.MAX_NAME",
    "Open sequences over HTTP": "serving.sequences.MAX_SEQUENCES",
    "The idle time of a sequence over HTTP": "serving.sequences.SEQUENCE_TIMEOUT",
    "Unfinished headers, in `opstage serve`": "serving.incoming.MAX_HEAD",
    "A client's silence, in `opstage serve`": "serving.connection.IDLE_TIMEOUT",
    "The body of a request to the repository": "serving.repository._MAX_CONTROL_SIZE",
    "An HTTP request's inputs; its outputs": "serving.protocol.MAX_TENSORS",
    "Strings in an HTTP input": "serving.tensors.MAX_STRINGS",
    "The product of an empty HTTP input's other dimensions": "serving.tensors.MAX_EMPTY_EXTENT",
    "A served model's TOML file": "serving.config.MAX_SIZE",
}
"""For each row of docs/limits.md, its value, or the constant below `opstage` that has it."""


def test_the_limits_are_those_of_the_code():
    rows = re.findall(r"^\| (?!What \|)(.*?) \| (.*?) \|", page("limits"), re.M)
    amounts = [(what, *limit.replace(",", "").partition(" ")) for what, limit in rows]
    stated = [(what, int(number) * UNITS[unit]) for what, number, _, unit in amounts]
    real = {
        what: pkgutil.resolve_name(f"opstage.{limit}") if isinstance(limit, str) else limit
        for what, limit in LIMITS.items()
    }
    assert sorted(stated) == sorted(real.items())


def test_the_limits_name_only_what_the_rest_of_the_manual_does():
    assert words_in_code("limits") - words_in_code("api", "serving") == set()


def test_every_maximum_in_the_code_is_in_the_table_of_limits():
    package, found = ROOT / "src" / "opstage", set()
    for folder in package, package / "actors", package / "device", package / "loader":
        for path in folder.rglob("*.py"):
            module = ".".join(path.relative_to(package).with_suffix("").parts)
            targets = " ".join(re.findall(r"^(MAX_[\w, ]+)(?::.*)? = ", path.read_text(), re.M))
            found |= {f"{module}.{name}" for name in re.findall(r"\w+", targets)}
    assert found - set(LIMITS.values()) == UNSEEN


@pytest.mark.parametrize("index", ["README.md", "docs/index.md"])
def test_an_index_leads_to_every_page(index):
    linked = re.findall(r"\((?:docs/)?([\w-]+)\.md", (ROOT / index).read_text(encoding="utf-8"))
    assert {path.stem for path in (ROOT / "docs").glob("*.md")} - {"index", *linked} == set()
