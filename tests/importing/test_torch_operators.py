"""Each of PyTorch's operators is put between two parameters, to compare both outputs and gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.importing.zoo import assert_like_module, awake
from veles_lite import import_model
from veles_lite.error import BadFormatError

SHAPE = (4, 6, 5)


class Around(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.gain, self.table = nn.Parameter(torch.ones(4, 1, 1)), nn.Parameter(torch.randn(SHAPE))
        self.parts = nn.ModuleList(each for each in functions if isinstance(each, nn.Module))
        self.functions = [None if isinstance(each, nn.Module) else each for each in functions]

    def forward(self, x):
        parts = iter(self.parts)
        return [f(x * self.gain, self.table) if f else next(parts)(x * self.gain) for f in self.functions]


def written(x, write):
    write(x)
    return x


def read_after_a_write(x, _):
    view = x.transpose(1, 2)[:, 1:3]
    x.relu_()
    return view


def attend(x, *arguments, **settings):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), *arguments, **settings)


def without_gradient(x, _):
    with torch.no_grad():
        scale = x.double().exp()
    return x * scale


class Tokens(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x.flatten(2).transpose(1, 2))


UNARY = (
    "abs atan asinh ceil cos cosh erf erfc exp expm1 floor neg round sigmoid sign sin sinh square tanh trunc"
)
ACTIVATIONS = "celu elu gelu hardshrink hardswish hardtanh leaky_relu logsigmoid mish relu relu6 rrelu selu"
ACTIVATIONS += " silu softplus softshrink softsign tanhshrink"
FRACTIONS = "acos asin atanh log log10 log1p log2 logit reciprocal rsqrt sqrt tan"
CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()

GROUPS = {
    "functions": [
        *(lambda x, _, name=name: getattr(torch, name)(x) for name in UNARY.split()),
        *(lambda x, _, name=name: getattr(F, name)(4 * x) for name in ACTIVATIONS.split()),
        *(lambda x, _, name=name: getattr(torch, name)(x.sigmoid()) for name in FRACTIONS.split()),
        lambda x, _: F.gelu(x, approximate="tanh") + F.elu(x, 0.3) + F.softplus(x, 2, 1) + F.celu(x, 2),
        lambda x, _: F.threshold(x, 0.2, 3) + x.clamp(-0.5, 0.5) + x.clamp_min(0) + x.clamp(max=0.1),
        lambda x, _: F.glu(x, 1),
        nn.PReLU(4),
        nn.PReLU(),
    ],
    "arithmetic": [
        lambda x, t: torch.add(x, t, alpha=2) - torch.sub(t, x, alpha=3) * (1 - x) / (2 + t * t),
        lambda x, t: x**2 + 2**x + x.abs() ** t + x.abs() ** 0.5,
        lambda x, t: (
            x % 0.7 + torch.fmod(x, 0.3) + torch.div(x, 0.3, rounding_mode="trunc") + (x // 0.4).detach()
        ),
        lambda x, t: torch.maximum(x, t) + torch.min(x, -t) + torch.lerp(x, t, 0.3),
        lambda x, t: torch.addcmul(t, x, x, value=2) + torch.addcdiv(x, t, x.exp()),
        lambda x, t: torch.where((x > 0) & ~(t <= 0) | (x == 1) ^ (x < -1), x, 0.5),
        lambda x, t: x.masked_fill(x >= t, -2) + (x != t).double() + (3 * x).long() / 2,
        lambda x, t: x * x.detach() + torch.ones_like(x) + x.new_full((6, 1), 2) + torch.arange(5),
        lambda x, t: x * torch.tensor([1.0, 2, 3, 4, 5]),
        without_gradient,
    ],
    "reductions": [
        lambda x, _: (x.sum(1), x.mean((2, 3), keepdim=True), x.amax((1, 3)), x.amin(-1), x.prod(2)),
        lambda x, _: (*x.relu().max(1), *x.min(-1, keepdim=True), x.argmax(2), x.logsumexp((1, 2))),
        lambda x, _: (x.var(1), x.std((2, 3), unbiased=False, keepdim=True), *torch.var_mean(x, -1)),
        lambda x, _: (*torch.std_mean(x, 2, correction=2), (x > 1).any(1), (x > -1).all(-1), (x > 0).sum(2)),
        lambda x, _: (F.normalize(x), F.normalize(x, 1, -1), x.norm(3, 2), x.norm(torch.inf, (1, 2))),
        lambda x, t: (x.softmax(1), x.log_softmax(-1), F.softmin(x, 2), x.cumsum(2), x * t.mean() / t.max()),
        lambda x, t: F.cosine_similarity(x, t[None]),
    ],
    "moves": [
        lambda x, _: (x.permute(0, 2, 3, 1).reshape(len(x), -1), x.flatten(2).mT, x.movedim(1, -1)),
        lambda x, _: (x[:, 1], x[..., -2:], x[:, ::2, 1:-1], x[:, None, :, -1], x.narrow(2, 1, 2)),
        lambda x, _: (
            *x.chunk(3, 1),
            *x.split(4, 2),
            *x.split([1, 4], -1),
            *x.unbind(1),
            *x.tensor_split(2, 3),
        ),
        lambda x, _: (x.roll((1, -2), (2, 3)), x.flip(1, 3), x.unfold(2, 3, 2), x.rot90(1, (2, 3))),
        lambda x, _: (torch.stack([x, -x], 2), torch.stack([x, x], -1), torch.cat([x, x[:, :1]], 1)),
        lambda x, _: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., :4], 2), F.channel_shuffle(x, 2)),
        lambda x, _: (x.repeat(1, 2, 1, 3), x.repeat_interleave(2, 2), x[:, :1].expand(-1, 3, -1, -1)),
        lambda x, _: (x[:, [3, 0, 0]], x[:, :, [[0], [-1]], [1, 2]], x.index_select(3, torch.tensor([4, 1]))),
        lambda x, _: (x.triu(1), x.tril(), F.unfold(x, (2, 3), padding=1, stride=2, dilation=(2, 1))),
        lambda x, _: [F.pad(x, (1, 2, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
        lambda x, _: F.pad(x, (-1, 2, 0, 0, 1, 0), value=3),
        lambda x, t: torch.cat([t[None, :1].expand(len(x), -1, -1, -1), x, t.repeat(len(x), 1, 1, 1)], 1),
        lambda x, t: torch.cat([x, x.new_zeros(len(x), 1, 6, 5)], 1),
        lambda x, t: x + t.view(-1, 5)[torch.arange(6) ** 2 % 7] + F.embedding(torch.arange(6) // 2, t[0]),
        lambda x, t: x.flatten(0, 1).add(t[0] + torch.eye(24, 5).view(SHAPE).repeat(len(x), 1, 1)).view_as(x),
        lambda x, t: x.gather(1, torch.tensor([2, 0]).view(1, 2, 1, 1).expand(len(x), 2, 6, 5)),
    ],
    "writes": [
        lambda x, t: x.add_(t).mul_(2).clamp_(min=-1),
        lambda x, t: written(x, lambda x: x[:, 1:3].mul_(t[:2])),
        lambda x, t: written(x, lambda x: x.__setitem__((..., 0), t[..., 1])),
        lambda x, t: written(x, lambda x: x.__setitem__((..., slice(1, None, 2)), 3)),
        lambda x, t: written(x, lambda x: x.__setitem__(x < 0, 0.5)),
        lambda x, t: written(x, lambda x: x.__setitem__((slice(None), [3, 1]), t[:2])),
        lambda x, t: written(x, lambda x: x.permute(0, 2, 3, 1)[:, 0].zero_()),
        lambda x, t: written(x.new_zeros(len(x), 7, 6, 5), lambda y: y[:, 2:6].copy_(x)),
        read_after_a_write,
        nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(), nn.GroupNorm(2, 4), nn.LayerNorm(5)),
        nn.InstanceNorm2d(4, affine=True),
    ],
    "interpolation": [
        lambda x, _: [F.interpolate(x, (9, 4), mode=mode) for mode in ("nearest", "nearest-exact", "area")],
        lambda x, _: [F.interpolate(x, None, 1.7, mode) for mode in ("nearest", "bilinear", "bicubic")],
        lambda x, _: [F.interpolate(x, None, 1.7, mode, True) for mode in ("bilinear", "bicubic")],
        lambda x, _: [
            F.interpolate(x, (3, 7), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")
        ],
        lambda x, _: F.interpolate(x[:, :, 0], 8, mode="linear"),
        lambda x, t: x + F.interpolate(t[None, :, :3, :3], (6, 5), mode="bicubic"),
    ],
    "products": [
        lambda x, t: (x @ t.mT, x @ t[0, 0], torch.einsum("nchw,cvw->nhv", x, t), x.mT @ x),
        lambda x, t: torch.baddbmm(t[0, :, :1], x[:, 0], x[:, 1].mT, alpha=2, beta=0.5),
        lambda x, t: torch.addmm(t[0, 0], x[:, 0, :, 0], t[1]),
        lambda x, t: F.linear(x, t[0], torch.cat([t[1, :3, 0], torch.zeros(3)])),
        lambda x, t: F.conv2d(x, t.view(6, 2, 2, 5).tanh(), t[0, :, 0], (2, 1), (1, 2), (2, 1), 2),
        nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2), groups=2),
        nn.Conv2d(4, 2, 3, 2, 1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        nn.Sequential(
            nn.Flatten(2), nn.Conv1d(4, 3, 3, 2), nn.BatchNorm1d(3), nn.MaxPool1d(2), nn.AvgPool1d(2)
        ),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 3)),
        nn.Linear(5, 2),
    ],
    "pooling and norms": [
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.AdaptiveAvgPool2d((4, None)),
        nn.AdaptiveMaxPool2d(2),
        nn.Sequential(nn.Flatten(2), nn.AdaptiveAvgPool1d(1)),
        nn.Sequential(nn.Flatten(1), nn.MaxPool1d(7)),
        nn.LPPool2d(2, 2),
        nn.LocalResponseNorm(3),
        nn.BatchNorm2d(4, affine=False),
        nn.InstanceNorm2d(4, affine=True),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.GroupNorm(2, 4),
        nn.LayerNorm((6, 5), bias=False),
        nn.RMSNorm(5),
    ],
    "attention": [
        lambda x, t: (attend(x), attend(x, is_causal=True, scale=0.3), attend(x, t[..., :1] * t[0, :, 0])),
        lambda x, t: (attend(x, CAUSAL), attend(x, CAUSAL.tril(-1)), attend(x, x[:, :1, None, :, 0] > 1)),
        lambda x, t: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
        Tokens(nn.MultiheadAttention(4, 2, batch_first=True), lambda layer, x: layer(x, x, x)),
        Tokens(nn.MultiheadAttention(4, 2, batch_first=True), lambda f, x: f(x[:, :3], x, x, x[..., 0] > 1)),
        Tokens(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=True)),
        Tokens(nn.TransformerEncoderLayer(4, 2, 8), lambda f, x: f(x.transpose(0, 1)).transpose(0, 1)),
    ],
}


def check(functions):
    torch.manual_seed(0)
    module, x = awake(Around(functions).double()), torch.randn(3, *SHAPE, dtype=torch.float64)
    assert_like_module(import_model(module, x[:1]), module, [x])


@pytest.mark.parametrize("group", GROUPS)
def test_operators(group):
    check(GROUPS[group])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: x - x.mean(0), "mean where it mixes the samples of a batch, at 'mean'"),
        (lambda x, _: x.roll(1, 0), "mixes the samples"),
        (lambda x, _: x.flatten(1) @ x.flatten(1).T, "mixes the samples"),
        (lambda x, _: x / len(x), "'div' depends on the size of the batch"),
        (lambda x, _: x + torch.arange(len(x)).view(-1, 1, 1, 1), "a sample's place in the batch"),
        (lambda x, _: x.flatten(0, 1), "the batch has no axis of its own"),
        (lambda x, _: x + torch.randn_like(x), "randn_like in evaluation"),
        (lambda x, _: x.half().float(), "float16"),
        (lambda x, _: x.sort(1)[0].median(2)[0], r"(?s)sort, at 'sort'.*median, at 'median'"),
        (lambda x, _: x[x > 0], "depends on the values"),
        (lambda x, _: F.max_pool2d(x, 2, return_indices=True), "indices"),
        (
            lambda x, _: x if x.sum() > 0 else -x,
            r"depends on the values in a tensor, in line \d+ of test_torch",
        ),
        (lambda x, _: x.view(1, 120), r"fails on \(29, 4, 6, 5\)\. RuntimeError: shape"),
        (nn.BatchNorm2d(4, track_running_stats=False), "the batch's statistics .*, at 'parts.0'"),
    ],
)
def test_refusals(function, message, capfd):
    with pytest.raises(BadFormatError, match=message) as caught:
        import_model(Around([function]), torch.zeros(1, *SHAPE))
    assert len(str(caught.value)) < 400 and capfd.readouterr() == ("", "")
