"""Find the nodes that made-up inputs could cause to hang, crash or exhaust the process."""

from opstage.loader.proof.facts import FLOATS, Fact
from opstage.loader.proof.marks import Source
from opstage.loader.proof.step import Step

# The inputs whose *values* decide an output's size.
_SIZE_OPERANDS = {
    op: operands
    for ops, operands in {
        "NonZero Unique ConstantOfShape StringSplit StringNormalizer ImageDecoder": (0,),
        "HannWindow HammingWindow BlackmanWindow Tokenizer": (0,),
        "Reshape Expand Tile Compress TopK OneHot Split SplitToSequence Upsample": (1,),
        "Squeeze Unsqueeze ExpandDims CenterCropPad AffineGrid DFT": (1,),
        "Pad STFT": (1, 3),
        "MaxUnpool": (2,),
        "Range Col2Im MelWeightMatrix NonMaxSuppression": (0, 1, 2, 3, 4),
        "Slice Resize": (1, 2, 3, 4),
    }.items()
    for op in ops.split()
}
# Inputs that some versions of ONNX Runtime use as offsets or counts without a full check.
_UNCHECKED = {
    "GroupQueryAttention": (5, 6, 9),
    "RotaryEmbedding": (1, 3),
    "MaxUnpool": (1,),
    "RoiAlign": (1,),
    "MaxRoiPool": (1,),
}


def size_operands(step: Step) -> list[Fact]:
    return [step[index] for index in _SIZE_OPERANDS.get(step.op, ())]


def is_risky(step: Step) -> bool:
    """For a node that has a rule and no subgraph."""
    operands = size_operands(step) + [step[index] for index in _UNCHECKED.get(step.op, ())]
    if step.op in ("Div", "Mod") and not {step[0].dtype, step[1].dtype} & FLOATS:
        operands.append(step[1])
    return any(fact.marks.source != Source.FIXED for fact in operands)
