"""The manual's reference pages agree with the code."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import opstage
from opstage.model import Options
from opstage.serving.app import asgi_app
from opstage.sources import LoadOptions

ROOT = Path(__file__).parents[2]
UNITS = {"": 1, "s": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
DEFAULTS = {
    "max_queue=": LoadOptions.max_queue,
    "timeout=": LoadOptions.timeout,
    "shutdown_timeout=": inspect.signature(opstage.open_runtime)
    .parameters["shutdown_timeout"]
    .default,
    "max_body_size=": inspect.signature(asgi_app).parameters["max_body_size"].default,
}
UNSEEN = {"actors.isolation.wire.link.MAX_FRAME"}
"""Bounds that no user can meet."""
DESCRIBED_IN = {
    "BlockingSession": ["migrating"],
    "Context": ["ops", "streams"],
    "Latency": ["api", "monitoring"],
    "MemoryStats": ["memory"],
    "ModelStats": ["monitoring"],
    "events": ["monitoring", "shutdown"],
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
    assert Options.__annotations__.keys() - words_in_code("api") == set()


def limits():
    rows = re.findall(r"^\|.*\| ([\d,]+) ?(\w*) \|.*\| `(.*)` \|$", page("limits"), re.M)
    assert len(rows) == page("limits").count("\n| ") - 1
    return {name: int(number.replace(",", "")) * UNITS[unit] for number, unit, name in rows}


def test_the_limits_are_those_of_the_code():
    stated = limits()
    real = {name: DEFAULTS.get(name) or pkgutil.resolve_name(f"opstage.{name}") for name in stated}
    assert stated == real


def test_every_maximum_in_the_code_is_in_the_table_of_limits():
    package, found = ROOT / "src" / "opstage", set()
    for folder in package, package / "actors", package / "device", package / "loader":
        for path in folder.rglob("*.py"):
            module = ".".join(path.relative_to(package).with_suffix("").parts)
            targets = " ".join(re.findall(r"^(MAX_[\w, ]+)(?::.*)? = ", path.read_text(), re.M))
            found |= {f"{module}.{name}" for name in re.findall(r"\w+", targets)}
    assert found - limits().keys() == {"serving.app.MAX_BODY_SIZE", *UNSEEN}


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\(docs/([\w-]+)\.md", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert {path.stem for path in (ROOT / "docs").glob("*.md")} - set(linked) == set()
