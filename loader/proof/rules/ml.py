"""Classical models and text. Most of these ops take a tensor of rank 1 to be a single example."""

from onnx import TensorProto

from opstage.loader.proof.dims import Dim, product
from opstage.loader.proof.facts import Fact
from opstage.loader.proof.rules.elementwise import pointwise
from opstage.loader.proof.rules.reshaping import regroup
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Route, Step, Unproved, straight


def _examples(step: Step) -> tuple[Dim, dict[int, Route]]:
    """How many examples the input has, and their route to the first axis."""
    shape = step.shape()
    if len(shape) > 2:
        raise Unproved
    return (shape[0], {0: [0]}) if len(shape) == 2 else (1, {})


@rule(ml="LabelEncoder CategoryMapper")
def _lookup(step: Step) -> Fact:
    return pointwise(step, TensorProto.UNDEFINED)


@rule(ml="Scaler Imputer")
def _by_feature(step: Step) -> Fact:
    dtype = TensorProto.FLOAT if step.op == "Scaler" else None
    if all(max(len(a.floats), len(a.ints)) <= 1 for a in step.node.attribute):
        return pointwise(step, dtype)
    return step.carry(step.shape(), _examples(step)[1], dtype)


@rule(ml="Normalizer")
def _normalizer(step: Step) -> Fact:
    return step.carry(step.shape(), _examples(step)[1], TensorProto.FLOAT)


@rule(ml="OneHotEncoder")
def _one_hot(step: Step) -> Fact:
    shape = step.shape()
    count = len(step.attribute("cats_int64s") or step.attribute("cats_strings", ()))
    return step.carry((*shape, count), {0: straight(len(shape))}, TensorProto.FLOAT)


@rule(ml="LinearClassifier SVMClassifier TreeEnsembleClassifier")
def _classifier(step: Step) -> list[Fact]:
    count, routes = _examples(step)
    labels = step.carry((count,), routes, TensorProto.UNDEFINED)
    return [labels, step.carry((count, step.some_size()), routes, TensorProto.FLOAT)]


@rule(ml="LinearRegressor SVMRegressor TreeEnsembleRegressor TreeEnsemble")
def _regressor(step: Step) -> Fact:
    count, routes = _examples(step)
    targets = step.attribute("targets") or step.attribute("n_targets") or 1
    dtype = None if step.op == "TreeEnsemble" else TensorProto.FLOAT
    return step.carry((count, targets), routes, dtype)


@rule(ml="FeatureVectorizer")
def _features(step: Step) -> Fact:
    shapes = [step.shape(index) for index in range(len(step.inputs))]
    if any(len(shape) != 2 for shape in shapes):
        raise Unproved
    shape = (shapes[0][0], sum(step.attribute("inputdimensions")))
    return step.carry(shape, {index: [0] for index in range(len(shapes))}, TensorProto.FLOAT)


@rule(ml="ArrayFeatureExtractor")
def _extract(step: Step) -> Fact:
    rest = step.shape(0)[:-1]
    count = product(step.shape(1))
    flat = step.given({1: regroup(step, step[1], (count,))})
    return flat.carry((*(rest or (1,)), count), {0: range(len(rest)), 1: [max(len(rest), 1)]})


@rule("TfIdfVectorizer")
def _count_terms(step: Step) -> Fact:
    count, routes = _examples(step)
    width = max(step.attribute("ngram_indexes")) + 1
    return step.carry((count, width) if routes else (width,), routes, TensorProto.FLOAT)


@rule("StringNormalizer")
def _normalize_text(step: Step) -> Fact:
    if not step.attribute("stopwords"):
        return pointwise(step)
    return Fact(TensorProto.STRING, (*step.shape()[:-1], step.data_size()), step.lost().marks)


@rule("StringSplit", ms="Tokenizer")
def _tokenize(step: Step) -> list[Fact]:
    """Every text is padded to the longest in the batch."""
    shape = step.shape()
    tokens = step.carry((*shape, step.data_size()), {0: straight(len(shape))})
    return [tokens, pointwise(step, TensorProto.INT64)]
