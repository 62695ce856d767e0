"""ONNX Runtime's errors are told apart. CI runs this on its oldest and newest supported version."""

from contextlib import ExitStack, closing

import pytest

from opstage import _core
from opstage.device.ort.sessions import SessionMaker, open_environment
from opstage.loader.libraries.bundle import read_bundle
from opstage.loader.libraries.library import open_library
from opstage.loader.libraries.recipe import Library
from opstage.options import SessionOptions
from tests.ops.compiled import ort_library
from tests.support import NEG, model_of


def refusal(model, *paths):
    with ExitStack() as stack, pytest.raises(_core.Error) as caught:
        environment = stack.enter_context(closing(open_environment(1)))
        opened = (open_library(read_bundle(Library(path))) for path in paths)
        handles = [stack.enter_context(closing(library)).handle for library in opened]
        SessionMaker(environment, 1, SessionOptions(), False, (), handles).make(model, [])
    return caught.value.fault, caught.value.op


@pytest.mark.parametrize(
    ("element", "node", "expected"),
    [
        ("float", "demo.Nowhere(x)", ("unknown op", "demo::Nowhere")),
        ("float", "Nowhere(x)", ("unknown op", "Nowhere")),
        ("bfloat16", "Erf(x)", ("not implemented", "")),
        ("float", "Neg(x, x)", ("", "")),
    ],
)
def test_a_node_that_cannot_run(element, node, expected):
    assert refusal(model_of(f"g ({element}[1] x) => ({element}[1] y) {{ y = {node} }}")) == expected


def test_a_damaged_ort_file():
    assert refusal(b"\x14\0\0\0ORTM" + bytes(range(100))) == ("damaged", "")


def test_two_libraries_for_one_domain():
    assert refusal(NEG, ort_library("-DBIAS=1"), ort_library("-DBIAS=2")) == ("domain taken", "")
