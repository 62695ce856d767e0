"""Architectures written with `torch.nn`: sound ones, ones that count padding, and ones that mix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.survey.cases import VOCABULARY, Traffic, floats, ids, mask
from bench.survey.export import Architecture, Net

ARCHITECTURES: list[Architecture] = []

VECTORS = Traffic(inputs={"x": floats(16)})
SERIES = Traffic(inputs={"x": floats("length", 16)})
FIXED_SERIES = Traffic(inputs={"x": floats(6, 16)})
PADDED_SERIES = Traffic(inputs=SERIES.inputs, options={"pad": "length"})
TOKENS = Traffic(inputs={"ids": ids("length"), "mask": mask()}, options={"pad": "length"})
BARE_TOKENS = Traffic(inputs={"ids": ids("length")}, options={"pad": "length"})
IMAGES = Traffic(inputs={"x": floats(3, 16, 16)})
ANY_IMAGES = Traffic(
    inputs={"x": floats(3, "height", "width")}, sizes={"height": (16, 24), "width": (20, 28)}
)

Builder = Callable[[], nn.Module]


def takes(traffic: Traffic) -> Callable[[Builder], Builder]:
    """Add the architecture that a function builds, under that function's name."""

    def add(build: Builder) -> Builder:
        ARCHITECTURES.append(Architecture(build.__name__, build, traffic))
        return build

    return add


def conv(inputs: int, outputs: int, **options: Any) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


def embedding() -> nn.Module:
    return nn.Embedding(VOCABULARY, 16)


def attention() -> nn.Module:
    """Unlike `nn.MultiheadAttention`, this keeps a dynamic length in TorchScript's export."""

    def forward(net: Net, x: Tensor, mask: Tensor | None = None) -> Tensor:
        rows, length, _ = x.shape
        query, key, value = net.project(x).view(rows, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        seen = None if mask is None else mask[:, None, None] != 0
        heads = functional.scaled_dot_product_attention(query, key, value, seen)
        return net.norm(x + heads.transpose(1, 2).flatten(2))

    return Net(forward, project=nn.Linear(16, 48), norm=nn.LayerNorm(16))


# These keep rows apart, and ignore any padding.


@takes(VECTORS)
def mlp() -> nn.Module:
    hidden = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.LayerNorm(32)
    return nn.Sequential(*hidden, nn.Linear(32, 5), nn.Softmax(-1))


@takes(SERIES)
def bidirectional_lstm() -> nn.Module:
    def forward(net: Net, x: Tensor) -> tuple[Tensor, Tensor]:
        steps, (last, _) = net.lstm(x)
        return steps, torch.cat([last[-2], last[-1]], 1)

    return Net(forward, lstm=nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True))


@takes(BARE_TOKENS)
def gru_tagger() -> nn.Module:
    return Net(
        lambda net, ids: net.head(net.gru(net.embed(ids))[0]),
        embed=embedding(),
        gru=nn.GRU(16, 8, batch_first=True),
        head=nn.Linear(8, 5),
    )


@takes(ANY_IMAGES)
def unet() -> nn.Module:
    def forward(net: Net, x: Tensor) -> Tensor:
        top = net.top(x)
        middle = net.middle(functional.max_pool2d(top, 2))
        bottom = net.bottom(functional.avg_pool2d(middle, 2))
        middle = net.up(torch.cat([middle, functional.interpolate(bottom, scale_factor=2.0)], 1))
        wide = functional.interpolate(middle, size=top.shape[2:], mode="bilinear")
        return net.head(torch.cat([top, wide], 1))

    parts = {"top": conv(3, 4), "middle": conv(4, 8), "bottom": conv(8, 8), "up": conv(16, 4)}
    return Net(forward, head=nn.Conv2d(8, 2, 1), **parts)


@takes(ANY_IMAGES)
def squeeze_excitation() -> nn.Module:
    def forward(net: Net, x: Tensor) -> Tensor:
        x = net.stem(x)
        gate = net.gate(functional.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))
        return (x * gate.sigmoid().view(x.size(0), -1, 1, 1)).amax((2, 3))

    return Net(forward, stem=conv(3, 8), gate=nn.Linear(8, 8))


@takes(IMAGES)
def shufflenet() -> nn.Module:
    def forward(net: Net, x: Tensor) -> Tensor:
        left, right = net.stem(x).chunk(2, 1)
        x = torch.cat([left, net.branch(right)], 1)
        rows, channels, height, width = x.shape
        x = x.view(rows, 2, channels // 2, height, width).transpose(1, 2)
        return x.reshape(rows, -1, height, width).mean((2, 3))

    return Net(forward, stem=conv(3, 8), branch=conv(4, 4, groups=4))


@takes(ANY_IMAGES)
def super_resolution() -> nn.Module:
    stem = nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, affine=True), nn.PReLU()
    return nn.Sequential(*stem, nn.Conv2d(8, 12, 1), nn.PixelShuffle(2))


@takes(VECTORS)
def generator() -> nn.Module:
    stem = nn.Linear(16, 128), nn.Unflatten(1, (8, 4, 4)), nn.GroupNorm(2, 8), nn.SiLU()
    return nn.Sequential(*stem, nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh())


@takes(IMAGES)
def spatial_transformer() -> nn.Module:
    def forward(net: Net, x: Tensor) -> Tensor:
        flow = net.flow(x).tanh().permute(0, 2, 3, 1)
        return functional.grid_sample(x, flow, align_corners=False)

    return Net(forward, flow=nn.Conv2d(3, 2, 3, padding=1))


@takes(FIXED_SERIES)
def transformer_encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


@takes(TOKENS)
def masked_mean_encoder() -> nn.Module:
    def forward(net: Net, ids: Tensor, mask: Tensor) -> Tensor:
        x = net.encoder(net.embed(ids), mask)
        return functional.normalize((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    return Net(forward, embed=embedding(), encoder=attention())


@takes(PADDED_SERIES)
def causal_convolution() -> nn.Module:
    def forward(net: Net, x: Tensor) -> Tensor:
        x = functional.pad(x.transpose(1, 2), (4, 0))
        return functional.glu(net.conv(x), 1).transpose(1, 2)

    return Net(forward, conv=nn.Conv1d(16, 8, 3, dilation=2))


@takes(Traffic(inputs={"dense": floats(16), "sparse": ids(4)}))
def recommender() -> nn.Module:
    def forward(net: Net, dense: Tensor, sparse: Tensor) -> Tensor:
        features = torch.cat([net.bottom(dense)[:, None], net.embed(sparse)], 1)
        left, right = torch.tensor([[1, 2, 2, 3, 3, 4], [0, 0, 1, 1, 2, 3]])
        pairs = torch.bmm(features, features.transpose(1, 2))[:, left, right]
        return net.top(torch.cat([dense, pairs], 1))

    return Net(forward, embed=embedding(), bottom=nn.Linear(16, 16), top=nn.Linear(22, 1))


@takes(VECTORS)
def mixture_of_experts() -> nn.Module:
    def forward(net: Net, x: Tensor) -> Tensor:
        weights, chosen = net.router(x).topk(2)
        answers = torch.einsum("bi,eio->beo", x, net.experts)
        answers = answers.gather(1, chosen[..., None].expand(-1, -1, 8))
        return (answers * weights.softmax(1)[..., None]).sum(1)

    return Net(forward, router=nn.Linear(16, 4), experts=nn.Parameter(torch.randn(4, 16, 8)))


@takes(Traffic(inputs={"clips": floats(4, 3, 8, 8)}))
def video_frames() -> nn.Module:
    def forward(net: Net, clips: Tensor) -> Tensor:
        frames = net.stem(clips.flatten(0, 1)).mean((2, 3))
        return frames.view(clips.size(0), 4, -1).mean(1)

    return Net(forward, stem=conv(3, 8))


# These keep rows apart, but their answers change with padding.


@takes(TOKENS)
def unmasked_mean() -> nn.Module:
    def forward(net: Net, ids: Tensor, mask: Tensor) -> Tensor:
        return net.encoder(net.embed(ids), mask).mean(1)

    return Net(forward, embed=embedding(), encoder=attention())


@takes(PADDED_SERIES)
def last_step() -> nn.Module:
    return Net(lambda net, x: net.lstm(x)[0][:, -1], lstm=nn.LSTM(16, 8, batch_first=True))


@takes(BARE_TOKENS)
def same_convolution() -> nn.Module:
    """Only a request's last position sees the padding."""
    return Net(
        lambda net, ids: net.conv(net.embed(ids).transpose(1, 2)).transpose(1, 2),
        embed=embedding(),
        conv=nn.Conv1d(16, 8, 3, padding=1),
    )


@takes(BARE_TOKENS)
def unmasked_maximum() -> nn.Module:
    """Padding shows only where it exceeds every real token."""
    return Net(lambda net, ids: net.embed(ids).amax(1), embed=embedding())


# These mix rows.


def mixes(name: str, function: Callable[[Tensor], Tensor]) -> None:
    """Add a linear layer that is followed by the function."""

    def build() -> nn.Module:
        return Net(lambda net, x: function(net.linear(x)), linear=nn.Linear(16, 16))

    ARCHITECTURES.append(Architecture(name, build, VECTORS))


mixes("softmax_over_rows", lambda x: x.softmax(0))
mixes("global_scale", lambda x: x / x.abs().max())
mixes("divided_by_rows", lambda x: x / x.shape[0])
mixes("row_number", lambda x: x + torch.arange(x.shape[0])[:, None])
mixes("contrastive", lambda x: (x @ x.T).softmax(1) @ x)
mixes("reshape_for_transpose", lambda x: x.reshape(16, -1).T)
mixes("running_total", lambda x: x.cumsum(0))
mixes("faint_leak", lambda x: x + 0.01 * x.flip(0))
mixes("rare_rescale", lambda x: torch.where(x.max() > 2.3, x / 2, x))  # 1 request in 100.


@takes(IMAGES)
def batch_statistics() -> nn.Module:
    def forward(net: Net, x: Tensor) -> Tensor:
        x = net.stem(x)
        x = x - x.mean((0, 2, 3), keepdim=True)
        return x * (x.square().mean((0, 2, 3), keepdim=True) + 1e-5).rsqrt()

    return Net(forward, stem=conv(3, 4))


@takes(IMAGES)
def centred_after_resize() -> nn.Module:
    def forward(net: Net, x: Tensor) -> Tensor:
        x = functional.interpolate(net.stem(x), scale_factor=2.0).view(x.size(0), -1)
        return x - x.mean(0)

    return Net(forward, stem=conv(3, 2))


@takes(FIXED_SERIES)
def time_major_attention() -> nn.Module:
    """The rows are taken for a sequence, as when `batch_first=True` is forgotten."""
    return Net(lambda net, x: net.attend(x.transpose(0, 1)).transpose(0, 1), attend=attention())


@takes(Traffic(inputs={"x": floats(16), "row": ids(high=1, low=0)}))
def rows_that_callers_pick() -> nn.Module:
    return Net(lambda net, x, row: net.linear(x)[row], linear=nn.Linear(16, 16))
