import pytest

import opstage
from opstage import Batching, State
from tests.sequences.models import CACHE, MERGED, PLAIN_SUM, RECURRENT, SUM, concat_decoder

DECODER = concat_decoder()
GRU = State({"stateN": "state"})


@pytest.mark.parametrize(
    ("graph", "state", "batching", "message"),
    [
        (RECURRENT, State({"state": "stateN"}), None, "no output.*would fit: 'stateN': 'state'$"),
        (RECURRENT, State({"stateN": "h"}), None, "feed 'h', which is not an input.*'state'"),
        (RECURRENT, State({"y": "x"}), None, r"'y' \(float32\[n, 8\]\) cannot feed input 'x'"),
        (DECODER, State({"present.*": "cache.*"}), None, r"fit: 'present.\*': 'past.\*'"),
        (PLAIN_SUM, State({"y": "total", "after": "total"}), None, "'total' twice"),
        (DECODER, State(CACHE, 9, mask="attention_mask"), None, "it has ids.*mask.*positions"),
        (DECODER, State(CACHE, 9, positions="past.0"), None, "positions='past.0' is not"),
        (MERGED, State(CACHE), None, "needs capacity="),
        (RECURRENT, GRU, Batching(), r"pass axes=\{'state': 1\}"),
        (RECURRENT, GRU, Batching(axes={"state": 1, "stateN": 0}), "same for both"),
        (PLAIN_SUM, SUM, Batching(shared=["total"]), "take it out of shared"),
        (RECURRENT, None, Batching(axes={"h": 1}), "axes names 'h'"),
        (RECURRENT, None, Batching(axes={"state": 2}), "no dynamic axis 2"),
        (RECURRENT, None, Batching(axes={"state": 1}), "'stateN'"),
    ],
    ids=lambda value: "" if not isinstance(value, str) else value,
)
async def test_what_does_not_fit_the_model_is_refused_at_load(graph, state, batching, message):
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match=message):
            await runtime.load(graph, state=state, batching=batching)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: State({}), "carry is empty"),
        (lambda: State(["a", "b"]), "carry maps"),
        (lambda: State({"a.*": "b"}), "each have one"),
        (lambda: State(CACHE, 0), "capacity must be at least 1"),
        (lambda: State(CACHE, mask="m"), "mask needs capacity"),
        (lambda: State(CACHE, 9, "m", "m"), "its own input"),
        (lambda: Batching(axes={"x": -1}), "at least 0"),
        (lambda: Batching(axes={"x": 1}, shared=["x"]), "no batch axis"),
    ],
)
def test_a_bad_argument_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


async def test_padding_cannot_go_with_state():
    async with opstage.open_runtime() as runtime:
        with pytest.raises(ValueError, match="give State a mask"):
            await runtime.load(DECODER, state=State(CACHE), batching=Batching(pad="length"))
