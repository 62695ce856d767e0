"""Each verdict is held to what ONNX Runtime does with a batch."""

import pytest

from tests.loader.proof.cases import graph, keeps_rows_apart, outcome

FLAT = "float[n, 4] x"
TEXT = "float[n, t, 8] x, int64[n, t] k"
IMAGE = "float[n, 4, 6, 6] x"
WORDS = "string[n] x"

COUNT = "s = Shape(x) n = Gather(s, $0) "
NUMBER = COUNT + "r = Range($0, n, $1) "
SIZES = "n = Shape<end = 1>(x) t = Shape<start = 1, end = 2>(x) "
CENTRE = " m = ReduceMean(c) y = Sub(x, m)"
HEADS = (
    SIZES + "a = Concat<axis = 0>(n, t, $[2, 4]) h = Reshape(x, a) "
    "q = Transpose<perm = [0, 2, 1, 3]>(h) b = Concat<axis = 0>($[-1], t, $[4]) f = Reshape(q, b) "
)
TIME_MAJOR = (
    SIZES + "m = Transpose<perm = [1, 0, 2]>(x) a = Concat<axis = 0>(t, $[-1, 4]) "
    "h = Reshape(m, a) f = Transpose<perm = [1, 0, 2]>(h) "
)
UNMERGE = "c = Concat<axis = 0>(n, $[-1]) y = Reshape(o, c)"
LAST = NUMBER + "t = Gather(s, $1) f = Flatten<axis = 2>(x) b = Mul(r, t) "
PAIRS = NUMBER + "u = Unsqueeze(r, $[1]) j = ArgMax<axis = 1>(k) "
MASK = "m = Cast<to = 6>(k) "
QKV = "$(8, 24), $(24,)"
RNN = "$(1, 3, 8), $(1, 3, 3)"
GQA = (
    "m = ReduceSum<keepdims = 0>(k, $[1]) z = Mul(m, $0) s = Shape(k) t = Gather(s, $1) "
    "e = Add(z, t) d = Sub(e, $1) l = Cast<to = 6>(d) w = Cast<to = 6>(t) "
    "y, a, b = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>"
)
TREE = """ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0],
    nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0], nodes_values = [0.0, 0.0, 0.0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_truenodeids = [1, 0, 0],
    nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
    target_ids = [0, 0], target_weights = [1.0, 2.0]>"""
TOKENS = """w = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "#",
    separators = [" "]>(x) """
TERMS = """y = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 1,
    max_skip_count = 0, ngram_counts = [0], ngram_indexes = [0, 1], pool_strings = [%s]>(w)"""

PROVED = {
    FLAT: [
        "a = Mul(x, $(4,)) b = Greater(a, $0.0) y = Where(b, x, a)",
        "y = Dropout(x)",
        "y = Softmax(x)",
        "y = ReduceSum(x, $[-1])",
        "y = ReduceSum<noop_with_empty_axes = 1>(x)",
        "y, i = TopK(x, $[2])",
        "y = CumSum(x, $1)",
        "y = LayerNormalization(x, $(4,))",
        "t = Transpose(x) s = Softmax<axis = 0>(t) y = Transpose(s)",
        "s = Softmax<axis = 0>($(4, 4)) y = MatMul(x, s)",
        "t = Gemm<transB = 1>($(2, 4), x) y = Transpose(t)",
        "y = Gemm(x, $(4, 4), x)",
        'y = Einsum<equation = "bi,bj->bi">(x, x)',
        'y = Einsum<equation = "...i,ij">(x, $(4, 4))',
        "y = Pad(x, $[0, 1, 0, 2])",
        "c = Concat<axis = 1>(x, x) f = Flatten(c) y = Softmax(f)",
        "y = Slice(x, $[0], $[END], $[0])",
        "y = Slice(x, $[-1], $[START], $[1], $[-1])",
        "s = Shape(x) y = Slice(x, $[0, 0], s)",
        "a, y = Split<axis = 1>(x, $[1, 3])",
        "y = Tile(x, $[1, 2])",
        "f = Reshape(x, $[-1]) e = Exp(f) y = Reshape(e, $[-1, 4])",
        "t = Transpose(x) f = Reshape(t, $[-1]) u = Reshape(f, $[4, -1]) y = Transpose(u)",
        "c = Concat<axis = 0>(x, x) e = Exp(c) a, b = Split<num_outputs = 2>(e) y = Add(a, b)",
        "c = Tile(x, $[2, 1]) n = Shape<end = 1>(x) y = Slice(c, n, $[END], $[0])",
        "m = Softmax<axis = 0>(x) s = Shape(m) y = Expand(x, s)",
        "s = Shape(x) z = ConstantOfShape(s) m = ReduceMax(z) y = Add(x, m)",
        "s = Shape(x) e = Expand($(4,), s) f = Gather(e, $0) y = Add(x, f)",
        COUNT + "f = Cast<to = 1>(n) i = Cast<to = 7>(f) u = Unsqueeze(i, $[0]) "
        "t = Concat<axis = 0>(u, $[-1]) y = Reshape(x, t)",
        COUNT + "e = Size(x) w = Div(e, n) f = Cast<to = 1>(w) y = Div(x, f)",
        NUMBER + "y = Gather(x, r)",
        NUMBER + "l = Less(r, $0) a = Add(r, n) i = Where(l, a, r) y = Gather(x, i)",
        NUMBER + "u = Unsqueeze(r, $[1]) e = Exp(x) y = ScatterND(x, u, e)",
        "i = ArgMax<axis = 1>(x) y = GatherElements<axis = 1>(x, i)",
        "i = ArgMax<axis = 1>(x) m = ReduceMin(x, $[1]) y = ScatterElements<axis = 1>(x, i, m)",
        "i = ArgMax<axis = 1>(x) y = GatherND<batch_dims = 1>(x, i)",
        "i = ArgMax<axis = 1>(x) y = Gather($(4, 3), i)",
        "i = ArgMax<axis = 1>(x) y = OneHot(i, $4, $[0.0, 1.0])",
        "q, s, z = DynamicQuantizeLinear($(4, 4)) y = Mul(x, s)",
        "q = QuantizeLinear(x, $0.1, $0:int8) y = DequantizeLinear(q, $(4,), $(4,):int8)",
        "q = QuantizeLinear(x, $0.1) m = MatMulInteger(q, $(4, 2):uint8) y = Cast<to = 1>(m)",
        "l = SplitToSequence<axis = 1>(x, $2) a = SequenceAt(l, $-1) m = SequenceInsert(l, a) "
        "y = ConcatFromSequence<axis = 1, new_axis = 1>(m)",
        "a = ai.onnx.ml.Scaler<offset = [0.0], scale = [2.0]>(x) y = ai.onnx.ml.Normalizer(a)",
        f"y = {TREE}(x)",
        "y = ai.onnx.ml.ArrayFeatureExtractor(x, $[2, 0])",
        "i = ArgMax<axis = 1>(x) c = ai.onnx.ml.ArrayFeatureExtractor($(4,), i) "
        "y = Reshape(c, $[-1])",
        "l, y = ai.onnx.ml.LinearClassifier<coefficients = [1.0, 2.0, 3.0, 4.0], "
        "intercepts = [0.0], classlabels_ints = [0, 1]>(x)",
    ],
    TEXT: [
        HEADS + "w = Transpose<perm = [0, 2, 1]>(f) s = MatMul(f, w) p = Softmax(s) "
        "o = MatMul(p, f) " + UNMERGE,
        TIME_MAJOR + "o = Softmax<axis = 1>(f) " + UNMERGE,
        "f = Reshape(x, $[-1, 8]) g = Gemm(f, $(8, 8)) s = Shape(x) y = Reshape(g, s)",
        SIZES + "p = Slice($(64, 8), $[0], t) a = Add(x, p) c = Concat<axis = 0>($[-1], t, $[8]) "
        "y = Reshape(a, c)",
        SIZES + "s = Concat<axis = 0>(n, $[-1, -1]) e = Equal(s, $-1) w = Where(e, $1, s) "
        "c = Expand($(1, 1, 8), w) y = Concat<axis = 1>(c, x)",
        "y = Trilu(x)",
        LAST + "j = ArgMax<axis = 1, keepdims = 0>(k) i = Add(b, j) y = Gather(f, i)",
        LAST + "u = Unsqueeze(b, $[1]) a = Range($0, t, $1) i = Add(u, a) y = Gather(f, i)",
        PAIRS + "i = Concat<axis = 1>(u, j) y = GatherND(x, i)",
        PAIRS + "i = Concat<axis = 1>(u, j) m = ReduceMax<keepdims = 0>(x, $[1]) "
        "y = ScatterND(x, i, m)",
        "m = Transpose<perm = [1, 0, 2]>(x) e = Gather(m, $[0]) u = Unsqueeze($[1], $[1]) "
        "w = ScatterND(m, u, e) y = Transpose<perm = [1, 0, 2]>(w)",
        f"m = Transpose<perm = [1, 0, 2]>(x) a, h = RNN<hidden_size = 3>(m, {RNN}) "
        "y = Squeeze(h, $[0])",
        MASK + f"y = com.microsoft.Attention<num_heads = 2>(x, {QKV}, m)",
        MASK + "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, , m)",
        GQA + "(x, x, x, , , l, w)",
        "a, , , y = com.microsoft.SkipLayerNormalization(x, x, $(8,))",
        "y = com.microsoft.RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 4>"
        "(x, k, $(9, 2), $(9, 2))",
        MASK
        + "y, l = com.microsoft.EmbedLayerNormalization(m, , $(2, 4), $(9, 4), , $(4,), $(4,))",
        "c = Concat<axis = 2>(x, x) y = com.microsoft.MatMulNBits<K = 16, N = 2, bits = 4, "
        "block_size = 16>(c, $(2, 1, 8):uint8, $(2,))",
        "y = com.microsoft.FusedMatMul<transB = 1>(x, x)",
        "f = Unsqueeze(x, $[3]) y = DFT(f)",
    ],
    IMAGE: [
        "c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, $(2, 4, 3, 3)) "
        "y = Reshape(c, $[-1, 18])",
        "c = ConvTranspose<strides = [2, 2]>(x, $(4, 1, 2, 2)) y = Reshape(c, $[-1, 144])",
        "p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x) "
        "y = Reshape(p, $[-1, 36])",
        "p = GlobalAveragePool(x) y = Mul(x, p)",
        "r = Resize(x, , $[1.0, 1.0, 1.5, 0.5]) y = Reshape(r, $[-1, 108])",
        "a = Shape<end = 2>(x) s = Concat<axis = 0>(a, $[9, 9]) "
        'y = Resize<mode = "linear">(x, , , s)',
        "g = Reshape(x, $[0, 2, -1]) i = InstanceNormalization(g, $(2,), $(2,)) s = Shape(x) "
        "y = Reshape(i, s)",
        "y = BatchNormalization(x, $(4,), $(4,), $(4,), $[1.0, 2.0, 1.0, 2.0])",
        "d = DepthToSpace<blocksize = 2>(x) y = Reshape(d, $[-1, 144])",
        "g = Reshape(x, $[0, 8, 9, 2]) y = GridSample(x, g)",
        NUMBER
        + "s2 = Shape<end = 2>(x) b = Expand($[0.0, 0.0, 3.0, 3.0], s2) y = RoiAlign(x, b, r)",
    ],
    WORDS: ["l, c = StringSplit(x) y = Cast<to = 1>(c)"],
}

REFUSED = {
    FLAT: [
        COUNT + "f = Cast<to = 1>(n) y = Div(x, f)",
        "n = Size(x) f = Cast<to = 1>(n) r = Sqrt(f) y = Div(x, r)",
        "s = Shape(x) o = Expand($1.0, s) m = ReduceSum(o, $[0]) y = Div(x, m)",
        NUMBER + "y = Cast<to = 1>(r)",
        NUMBER + "y = Gather($(9, 4), r)",
        'g = Einsum<equation = "bi,bj->ij">(x, x) y = MatMul(x, g)',
        'g = Einsum<equation = "...bi, ...bj">(x, x) y = MatMul(x, g)',
        "t = Transpose(x) m = MatMul(t, x) y = MatMul(x, m)",
        "p = Gemm<transB = 1>(x, x) y = ReduceMax(p, $[1])",
        "y = Gemm<transB = 1>(x, x)",
        "y = Transpose(x)",
        "y = Trilu(x)",
        "y = Pad(x, $[1, 0, -1, 0])",
        "c = Flatten<axis = 0>(x)" + CENTRE,
        "c = Concat<axis = 0>(x, x)" + CENTRE,
        "c = Concat<axis = 0>(x, $(1, 4))" + CENTRE,
        "c = Tile(x, $[2, 1])" + CENTRE,
        "c = Squeeze(x)" + CENTRE,
        "c = ai.onnx.ml.Scaler<offset = [0.0], scale = [2.0]>(x)" + CENTRE,
        "c = com.microsoft.MurmurHash3(x) f = Cast<to = 1>(c) m = ReduceMax(f) y = Div(f, m)",
        "u = Unsqueeze(x, $[0, 1]) v = InstanceNormalization(u, $[1.0], $[1.0]) "
        "y = Squeeze(v, $[0, 1])",
        "t = Transpose(x) u = Unsqueeze(t, $[0]) p = GlobalMaxPool(u) s = Squeeze(p) y = Sub(x, s)",
        "m = Slice(x, $[-1], $[END]) y = Sub(x, m)",
        "y = Slice(x, $[-1], $[-1000], $[0], $[-1])",
        "y = Softmax<axis = 0>(x)",
        "y = LogSoftmax<axis = -2>(x)",
        "t = Transpose(x) s = Softmax(t) y = Transpose(s)",
        "f = Reshape(x, $[-1]) m = Softmax(f) s = Shape(x) y = Reshape(m, s)",
        "y = LayerNormalization<axis = 0>(x, $[1.0])",
        "y = CumSum(x, $0)",
        "m = ReduceMax(x, $[0]) y = Div(x, m)",
        "m, i = TopK<axis = 0>(x, $[1]) y = Sub(x, m)",
        "m = Gather(x, $0) y = Sub(x, m)",
        "i = Cast<to = 7>(x) z = Sub(i, i) y = GatherElements(x, z)",
        "i = Cast<to = 7>(x) z = Sub(i, i) e = Exp(x) y = ScatterElements(x, z, e)",
        "i = ArgMax<axis = 1>(x) z = Sub(i, i) y = GatherND(x, z)",
        "i = ArgMax<axis = 1>(x) z = Sub(i, i) e = Exp(x) y = ScatterND(x, z, e)",
        "z = NonZero(x) t = Transpose(z) y = Cast<to = 1>(t)",
        "m = ReduceMax<keepdims = 0>(x, $[1]) y = ai.onnx.ml.Normalizer(m)",
        "y, a, b = BatchNormalization<training_mode = 1>(x, $(4,), $(4,), $(4,), $(4,))",
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
        "y = com.microsoft.DynamicQuantizeMatMul(x, $(4, 4):uint8, $0.1)",
    ],
    TEXT: [
        HEADS + "o = Softmax<axis = 0>(f) " + UNMERGE,
        TIME_MAJOR + "o = Softmax<axis = 0>(f) " + UNMERGE,
        "f = Reshape(x, $[-1, 8]) g = CumSum(f, $0) s = Shape(x) y = Reshape(g, s)",
        LAST + "j = ArgMax<axis = 1, keepdims = 0>(k) y = Gather(f, j)",
        PAIRS + "z = Sub(j, j) i = Concat<axis = 1>(z, u) y = GatherND(x, i)",
        f"a, h = RNN<hidden_size = 3>(x, {RNN}) y = Squeeze(a, $[1])",
        "m = Transpose<perm = [1, 0, 2]>(x) "
        f"a = com.microsoft.Attention<num_heads = 2>(m, {QKV}) y = Transpose<perm = [1, 0, 2]>(a)",
        "l = ReduceSum(k, $[1]) m = ReduceMax<keepdims = 0>(l, $[0]) c = Slice(x, $[0], m, $[1]) "
        "y = ReduceSum(c, $[1])",
    ],
    IMAGE: [
        "c = Resize(x, , $[1.0, 1.0, 2.0, 2.0]) m = ReduceMax(c) y = Div(c, m)",
        "y = Resize(x, , , $[1, 4, 6, 6])",
        "t = Transpose<perm = [2, 1, 0, 3]>(x) c = Conv<pads = [1, 1, 1, 1]>(t, $(4, 4, 3, 3)) "
        "y = Transpose<perm = [2, 1, 0, 3]>(c)",
        "p, i = MaxPool<kernel_shape = [2, 2]>(x) y = Cast<to = 1>(i)",
        "m = ReduceMax<keepdims = 0>(x, $[2, 3]) i = ArgMax<axis = 1, keepdims = 0>(m) "
        "z = Sub(i, i) s = Shape(m) b = Expand($[0.0, 0.0, 3.0, 3.0], s) y = RoiAlign(x, b, z)",
    ],
    WORDS: [
        TOKENS + 'e = Equal(w, $["a"]:object) y = Cast<to = 1>(e)',
        'w, c = StringSplit(x) e = Equal(w, $["a"]:object) y = Cast<to = 1>(e)',
    ],
}

# The proof can tell neither these from the next, so both are left to the trial.
SOUND_BUT_UNPROVED = {
    FLAT: [
        "r = Relu(x) z = NonZero(r) i = Transpose(z) g = GatherND(x, i) y = ScatterND(r, i, g)",
        "h = com.microsoft.MurmurHash3(x) y = Cast<to = 1>(h)",
    ],
    WORDS: [TOKENS + TERMS % '"a", "b"'],
}
UNSOUND_AND_UNPROVED = {
    FLAT: [
        "t = Transpose(x) y = Reshape(t, $[-1, 4])",
        "y = Reshape(x, $[1, 4])",
        "y = Reshape(x, $[-1, 2])",
        "y = Add(x, $(3, 4))",
        "y = Concat<axis = 1>(x, $(1, 4))",
        "c = Concat<axis = 0>(x, x) y = Reshape(c, $[-1, 8])",
        "c = Tile(x, $[2, 1]) w = Concat<axis = 1>(x, x) d = Reshape(w, $[-1, 4]) a = Mul(c, d) "
        "y = Reshape(a, $[-1, 8])",
        "n = Shape<end = 1>(x) p = Slice($(9, 4), $[0], n) y = Add(x, p)",
        "i = ArgMax<axis = 1>(x) y = GatherElements<axis = 1>($(9, 4), i)",
        "s = Shape(x) z = ConstantOfShape(s) e = EyeLike(z) y = Add(x, e)",
        NUMBER + "i = Mod(r, $2) y = Gather(x, i)",
        NUMBER + "i = Sub(r, $1) y = Gather(x, i)",
        NUMBER + "i = Unsqueeze(r, $[0]) g = GatherElements(x, i) y = Transpose(g)",
        "m = ReduceMax(x, $[1]) y = Squeeze(m)",
        "r = RandomNormalLike(x) y = Add(x, r)",
        "r = RandomUniform<shape = [4]>() y = Add(x, r)",
        "y = Dropout(x, $0.5, $True)",
    ],
    TEXT: [
        # An empty mask makes the index -1, which is in the row before.
        LAST + "m = ReduceMin<keepdims = 0>(k, $[1]) j = Sub(m, $1) i = Add(b, j) y = Gather(f, i)",
        SIZES + "m = Transpose<perm = [1, 0, 2]>(x) s = Shape(x) y = Reshape(m, s)",
    ],
    WORDS: [TOKENS + TERMS % '"a", "#"'],
}


def each(table):
    cases = [(inputs, body) for inputs, bodies in table.items() for body in bodies]
    return pytest.mark.parametrize(("inputs", "body"), cases, ids=[b[-70:] for _, b in cases])


@each(PROVED)
def test_a_graph_that_keeps_rows_apart_is_proved(inputs, body):
    model = graph(body, inputs)
    assert (outcome(model), keeps_rows_apart(model)) == ("proved", True)


@each(REFUSED)
def test_a_graph_that_mixes_rows_is_refused(inputs, body):
    model = graph(body, inputs)
    assert (outcome(model), keeps_rows_apart(model)) == ("refused", False)


@each(SOUND_BUT_UNPROVED)
def test_a_sound_graph_that_cannot_be_followed_is_not_refused(inputs, body):
    model = graph(body, inputs)
    assert (outcome(model), keeps_rows_apart(model)) == ("trial", True)


@each(UNSOUND_AND_UNPROVED)
def test_an_unsound_graph_that_cannot_be_followed_is_not_proved(inputs, body):
    model = graph(body, inputs)
    assert (outcome(model), keeps_rows_apart(model)) == ("trial", False)


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (11, "t = Transpose<perm = [1, 0, 2]>(x) s = Softmax<axis = 0>(t) BACK", "refused"),
        (13, "t = Transpose<perm = [1, 0, 2]>(x) s = Softmax<axis = 0>(t) BACK", "proved"),
        (9, "y = Slice<starts = [1], ends = [3], axes = [1]>(x)", "proved"),
        (9, "s = Slice<starts = [0], ends = [1]>(x) y = Sub(x, s)", "refused"),
        (9, "y = Upsample(x, $[1.0, 2.0, 2.0])", "proved"),
        (11, "y = ReduceSum<axes = [1]>(x)", "proved"),
        (23, "y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x)", "proved"),
        (23, "y = RotaryEmbedding<num_heads = 2>(x, $(9, 2), $(9, 2), k)", "proved"),
        (23, "y = RMSNormalization(x, $(8,))", "proved"),
    ],
)
def test_an_op_means_what_its_opset_says(opset, body, expected):
    model = graph(body.replace("BACK", "y = Transpose<perm = [1, 0, 2]>(s)"), TEXT, opset=opset)
    assert (outcome(model), keeps_rows_apart(model)) == (expected, expected == "proved")
