"""What an op says about itself reaches the registry, whatever its language and age."""

from contextlib import contextmanager

import opstage
from opstage.loader.graph.copy import ModelSource, open_graph
from opstage.loader.libraries.bundle import read_bundle
from opstage.loader.libraries.library import open_library
from opstage.loader.ops.registry import DOMAIN, Registry
from opstage.loader.packages.package import inspect_package
from tests.loader.making import FROZEN_PACKAGE
from tests.support import build, model_of


@contextmanager
def registry_of(bundle):
    opened = open_library(bundle)
    try:
        yield Registry([(bundle, opened.handle)], [])
    finally:
        opened.close()


def row_wise(registry):
    return {offer.name: offer.row_wise for offer in registry.offers.values()}


def python_op(name, **flags):
    return opstage.op("demo", name, "float32 -> float32", **flags)(
        type(name, (), {"execute": lambda self, ctx: None})
    )


def test_an_op_in_cpp_is_row_wise_only_if_it_says_so():
    library = build("""
    struct Silent { static constexpr bool thread_safe = true; void execute(opstage::Context&) {} };
    struct Yes : Silent { static constexpr bool row_wise = true; };
    struct No : Silent { static constexpr bool row_wise = false; };
    OPSTAGE_OP(Silent, "demo", "Silent", "-> bool");
    OPSTAGE_OP(Yes, "demo", "Yes", "-> bool");
    OPSTAGE_OP(No, "demo", "No", "-> bool");""")
    with registry_of(read_bundle(opstage.Library(library))) as registry:
        assert row_wise(registry) == {"Silent": False, "Yes": True, "No": False}


def test_an_op_in_c_is_row_wise_only_if_it_says_so():
    text = """static opstage_status* run(void* self, opstage_context* ctx) { return NULL; }
    OPSTAGE_C_OP(a, "demo", "Yes", "-> bool", .execute = run, .flags = OPSTAGE_ROW_WISE);
    OPSTAGE_C_OP(b, "demo", "No", "-> bool", .execute = run, .flags = OPSTAGE_THREAD_SAFE);"""
    with registry_of(read_bundle(opstage.Library(build(text, suffix=".c")))) as registry:
        assert row_wise(registry) == {"Yes": True, "No": False}


def test_an_op_in_python_is_row_wise_only_if_it_says_so():
    classes = python_op("Yes", row_wise=True), python_op("No", thread_safe=True)
    assert row_wise(Registry([], classes)) == {"Yes": True, "No": False}


def test_each_bound_node_knows_its_own_op_type_in_the_graph():
    model = model_of("g (float[n] x) => (float[n] y) { a = demo.Op(x)  y = demo.Op(a) }")
    registry, made = Registry([], [python_op("Op")]), []
    with open_graph(ModelSource("two", model)) as graph:
        registry.bind(graph, {}, made)
        types = [(node.domain, node.op_type) for node in graph.proto.graph.node]
    assert types == [(DOMAIN, node.op_type) for node in registry.nodes]
    assert len(set(types)) == 2


def test_a_library_compiled_before_the_flag_existed_is_not_row_wise():
    with inspect_package(FROZEN_PACKAGE) as package, registry_of(*package.bundles) as registry:
        assert row_wise(registry) == {"Shift": False}
