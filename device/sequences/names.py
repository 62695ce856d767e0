"""Match the names in a `State` to a model's inputs and outputs."""

import re

from msgspec.structs import replace

from opstage.errors import LoadError
from opstage.options import Batching, State
from opstage.values import LATER, Signature, ValueInfo, describe


def refusal(reason: str) -> LoadError:
    return LoadError(f"state= does not fit the model: {reason}")


def carried_pairs(state: State, signature: Signature) -> list[tuple[ValueInfo, ValueInfo]]:
    """Each carried input with the output that feeds it, in the order of the model's inputs."""
    inputs = {info.name: info for info in signature.inputs}
    feeds: dict[str, ValueInfo] = {}
    for source, target in state.carry.items():
        pattern = re.compile("(.+)".join(map(re.escape, source.split("*"))))
        matches = [(info, m) for info in signature.outputs if (m := pattern.fullmatch(info.name))]
        if not matches:
            raise refusal(f"no output is named {source!r}; {_advice(signature)}")
        for output, match in matches:
            name = target.replace("*", match[1]) if match.groups() else target
            if name not in inputs:
                raise refusal(
                    f"output {output.name!r} would feed {name!r}, which is not an input; "
                    f"{_advice(signature)}"
                )
            if name in feeds or output in feeds.values():
                raise refusal(f"carry has output {output.name!r} or input {name!r} twice")
            if not _can_feed(output, inputs[name]):
                raise refusal(
                    f"output {output.name!r} ({output.type}) cannot feed input {name!r} "
                    f"({inputs[name].type}); {_advice(signature)}"
                )
            feeds[name] = output
    return [(info, feeds[info.name]) for info in signature.inputs if info.name in feeds]


def later_flag(signature: Signature) -> str | None:
    found = any(i.name == LATER and i.element == "bool" for i in signature.inputs)
    return LATER if found else None


def step_signature(state: State, signature: Signature) -> Signature:
    """The model as a step sees it: without the inputs that the runtime supplies."""
    carried = (info.name for info, _ in carried_pairs(state, signature))
    supplied = {*carried, state.mask, state.positions, later_flag(signature)}
    return replace(signature, inputs=tuple(i for i in signature.inputs if i.name not in supplied))


def step_batching(state: State, batching: Batching, signature: Signature) -> Batching:
    """The user's batching, with what follows from the state."""
    axes = dict(batching.axes or {})
    for pair in carried_pairs(state, signature):
        names = [info.name for info in pair]
        if names[0] in batching.shared:
            raise refusal(f"input {names[0]!r} is each sequence's own; take it out of shared")
        if len(given := {axes[name] for name in names if name in axes}) > 1:
            raise refusal(f"{names[1]!r} feeds {names[0]!r}, so axes must be the same for both")
        axes |= dict.fromkeys(names, given.pop()) if given else {}
    for name in state.mask, state.positions:
        if name in batching.shared or axes.get(name or ""):
            raise refusal(f"input {name!r} must have its rows on axis 0")
    shared = dict.fromkeys(filter(None, (*batching.shared, later_flag(signature))))
    return replace(batching, axes=axes, shared=tuple(shared))


def _can_feed(output: ValueInfo, info: ValueInfo) -> bool:
    if not output.kind == info.kind == "tensor" or output.element != info.element:
        return False
    if output.shape is None or info.shape is None:
        return True
    sizes = zip(output.shape, info.shape, strict=False)
    agree = all(a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in sizes)
    return agree and len(output.shape) == len(info.shape)


def _advice(signature: Signature) -> str:
    """The outputs and inputs whose types agree, with each numbered family named once."""

    def family(info: ValueInfo) -> str:
        return re.sub(r"(?<=[._])\d.*", "*", info.name)

    fitting = {
        f"{family(output)!r}: {family(info)!r}": None
        for output in signature.outputs
        for info in signature.inputs
        if _can_feed(output, info) and family(output).count("*") == family(info).count("*")
    }
    if not fitting:
        return f"none of its outputs, {describe(signature.outputs)}, could feed an input"
    return f"these pairs would fit: {', '.join([*fitting][:12])}"
