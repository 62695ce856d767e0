"""What programs and scripts may rely on in later releases. These lists only ever grow."""

import inspect
import pkgutil
import re

import pytest

import opstage
from opstage import cli
from opstage.actors.options import LoadOptions

# Each call's arguments: in order before the star, and by keyword after it.
CALLS = """
    Batching max_size pad pad_values shared allow_inexact
    Library path deps keep_loaded in_place flags cwd
    Model.as_session
    Model.memory_stats
    Model.pin
    Model.run inputs * outputs into wait
    Model.save_shape_profile path
    Model.stats
    Model.swap source * allow_breaking
    Model.unload
    PluggableAllocator path alloc free stats reset_peak empty_cache
    Runtime.empty_cache
    Runtime.events
    Runtime.libraries
    Runtime.load source * name
    Runtime.memory_stats
    Runtime.reselect_static_kernels path * timeout
    Runtime.reset_peak_memory_stats
    Runtime.trace path
    SessionOptions optimization config providers
    asgi_app runtime
    build_ops sources flags
    get_include
    join_models first second connect * output
    op domain name signature * thread_safe
    op_model domain name signature attrs * inputs outputs initializers
    open_runtime * threads allocator device shutdown_timeout
    pack model * ops output timeout
    specialize library * profile output top allow_statics
"""
OPTIONS = "ops batching session warmup max_queue memory_limit static_shapes isolate trust timeout"
ERRORS = {
    "OpstageError": "LoadError InvalidInputError RunError OverloadedError ClosedError",
    "LoadError": "LoadTimeoutError UntrustedCodeError",
    "RunError": "OutOfMemoryError WorkerDiedError",
}
COMMANDS = {
    "run": "--ops --trust --output -o --only",
    "build": "--output -o --flags",
    "include-dir": "--help",
    "pack": "--ops --deps --output -o",
    "inspect": "--json",
    "specialize": "--profile --output -o --flags",
    "serve": "--host --port --watch --trust --allow-load --threads",
}


@pytest.mark.parametrize("call", CALLS.strip().splitlines(), ids=lambda call: call.split()[0])
def test_a_call_takes_its_arguments(call):
    (name, *ordered), keywords = (part.split() for part in call.partition("*")[::2])
    signature = inspect.signature(pkgutil.resolve_name(f"opstage:{name}"))
    ordered = ["self"] * ("." in name) + ordered
    words = [*ordered, *keywords]
    assert signature.bind(*ordered, **{w: w for w in keywords}).arguments == {w: w for w in words}


def test_load_takes_its_options():
    assert set(OPTIONS.split()) <= {*LoadOptions.__struct_fields__}


@pytest.mark.parametrize("base", ERRORS)
def test_an_error_is_caught_by_its_base(base):
    for name in ERRORS[base].split():
        assert issubclass(getattr(opstage, name), getattr(opstage, base)), name


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_its_options(command, capsys):
    assert cli.invoke([command, "--help"]) == 0
    offered = re.findall(r"--?[\w-]+", capsys.readouterr().out.partition("Options:")[2])
    assert set(COMMANDS[command].split()) <= set(offered)
