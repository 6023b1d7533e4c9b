import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tests.support import TARGETS, Call, assert_same

WIDE_AND_NARROW = [each for each in TARGETS if each.values[0] in ("x86-64-v4-bf16", "x86-64-v3", "aarch64")]


def each_layer(layers):
    return Call(
        lambda self, x: [layer(x[:, : layer.in_channels]) for layer in self.layers], layers=nn.ModuleList(layers)
    )


def assert_convolutions(run, model, x):
    """Within float32's rounding of the sum, and the result type's rounding of the exact value."""
    exact, magnitudes = copy.deepcopy(model).double(), copy.deepcopy(model).double()
    for parameter in magnitudes.parameters():
        parameter.abs_()
    for actual, expected, magnitude in zip(run(x), exact(x.double()), magnitudes(x.double().abs()), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, x.dtype)
        assert ((actual - expected).abs() <= magnitude * 1e-6 + expected.abs() * torch.finfo(x.dtype).eps / 2).all()


@pytest.mark.parametrize("target", WIDE_AND_NARROW)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_convolutions_at_any_size(build, target, dtype):
    layers = [
        nn.Conv2d(3, 20, (5, 3), 2, (2, 1)),
        nn.Conv2d(150, 70, 3, (1, 2), 2, dilation=(2, 1)),
        nn.Conv2d(12, 66, 2, padding=1, groups=3, bias=False),
        nn.Conv2d(150, 150, (3, 5), (2, 1), (1, 2), groups=150),
    ]
    model, shape = each_layer(layers).to(dtype), dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
    run = build(model, torch.ones(2, 150, 8, 9, dtype=dtype), dynamic_shapes=((shape,),), target=target)
    assert run.manifest.kernels.keys() == {"convolution", "sliding"}
    for sizes in [(2, 150, 4, 5), (3, 150, 19, 22)]:
        assert_convolutions(run, model, torch.randn(sizes).to(dtype))


@settings(max_examples=4)
@given(st.data(), st.integers(1, 3), st.booleans())
def test_random_convolutions(build, data, rank, external):
    def per_axis(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * rank))

    def layer():
        groups, inputs, outputs = (data.draw(st.sampled_from(each)) for each in ((1, 1, 2), (1, 3, 17), (1, 5, 40)))
        settings = per_axis(1, 3), per_axis(1, 3), per_axis(0, 3), per_axis(1, 2)
        return getattr(nn, f"Conv{rank}d")(groups * inputs, groups * outputs, *settings, groups)

    model, x = each_layer([layer(), layer()]), torch.randn(data.draw(st.integers(1, 2)), 34, *per_axis(5, 9))
    assert_convolutions(build(model, x, external_params=external), model, x)


def test_pooling(build):
    def pools(x):
        return [
            functional.max_pool2d(x, 3, 2, 1),
            functional.max_pool2d(x, (2, 3), (3, 2), (1, 0), (2, 1), ceil_mode=True),
            functional.max_pool1d(x.flatten(2), 4),
            functional.avg_pool2d(x, 3, 2, 1),
            functional.avg_pool2d(x, 4, 3, 1, ceil_mode=True, count_include_pad=False),
            functional.avg_pool2d(x, 2, ceil_mode=True),
            functional.avg_pool3d(x[:, None], 2, divisor_override=3),
        ]

    x = torch.randn(2, 19, 9, 11)
    x[0, 3, 4, 4], x[1, 2, :3], x[1, 7, 0, 0] = torch.nan, -torch.inf, torch.inf
    run = build(Call(pools), x)
    assert run.manifest.kernels == {"sliding": 7}
    assert_same(run, Call(pools), x)


def test_the_ops_between_convolutions_follow_their_layout(build):
    def block(self, x, gate):
        first = functional.relu6(self.norm(self.stem(x)))
        second = functional.hardswish(self.depthwise(functional.pad(first, (0, 1, 1, 1), value=0.5)))
        excited = second * second.mean((2, 3), keepdim=True).sigmoid() * gate
        joined = torch.cat([first + self.pointwise(excited), first.amax(1, keepdim=True)], 1)
        return joined, joined.flatten(2).transpose(1, 2), first > first[0], first.reshape(2, 5, -1), first.sum(-1)

    norm = nn.BatchNorm2d(20).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    convolutions = {
        "stem": nn.Conv2d(3, 20, 3),
        "depthwise": nn.Conv2d(20, 20, (3, 2), groups=20),
        "pointwise": nn.Conv2d(20, 20, 1),
    }
    model, x, gate = Call(block, norm=norm, **convolutions), torch.randn(2, 3, 9, 22) * 4, torch.randn(20)
    assert_same(build(model, x, gate), model, x, gate)


def test_transposed_convolutions(build):
    layers = [
        nn.ConvTranspose2d(3, 20, (4, 3), 2, (1, 2), (0, 1)),
        nn.ConvTranspose2d(20, 6, (2, 3), (1, 3), (1, 0), groups=2, bias=False),
        nn.ConvTranspose2d(20, 20, (2, 1), (2, 1), groups=20),
    ]
    model, shape = each_layer(layers), dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
    run = build(model, torch.ones(2, 20, 8, 9), dynamic_shapes=((shape,),))
    assert run.manifest.tuned_ops["convolution"] == len(layers)
    for sizes in [(2, 20, 4, 5), (3, 20, 11, 6)]:
        assert_convolutions(run, model, torch.randn(sizes))
