"""Ops at which IREE's own lowering differs from eager."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tests.support import Call, assert_same, assert_same_bits, awkward_values

AUTO = Dim.AUTO(min=2)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_plain_casts_to_fp8(deploy, dtype):
    x = torch.from_numpy(awkward_values(dtype))
    assert_same_bits(deploy(Call(lambda x: x.to(dtype)), x)(x), x.to(dtype))


def test_trigonometry_of_large_angles(deploy):
    def forward(x):
        return x.sin(), x.cos(), x.tan()

    x = torch.cat([torch.randn(500) * 3, torch.rand(500) * 1e6, torch.tensor([0, 1e-20, 1.5707, torch.inf, torch.nan])])
    torch.testing.assert_close(deploy(Call(forward), x)(x), forward(x), rtol=1e-6, atol=1e-9, equal_nan=True)


@pytest.mark.parametrize("ceil", [False, True])
def test_pooling(deploy, ceil):
    def forward(x):
        return [
            functional.avg_pool2d(x, 3, 2, 1, ceil),
            functional.avg_pool2d(x, (2, 3), 2, 1, ceil, count_include_pad=False),
            functional.avg_pool1d(x[0], 4, 3, 2, ceil),
            functional.avg_pool3d(x, 2, ceil_mode=ceil, divisor_override=3),
            functional.max_pool2d(x, 3, 2, 1, (2, 1), ceil),
            functional.max_pool1d(x[0, :, :, :8], 2, ceil_mode=ceil),
        ]

    x = torch.randn(2, 3, 13, 14)
    run = deploy(Call(forward), x)
    x[0, 0, 4, 4], x[1, 0] = torch.nan, -torch.inf
    assert_same(run, forward, x)
    run = deploy(Call(forward), x, dynamic_shapes=(({0: AUTO, 2: AUTO, 3: AUTO},),))
    assert_same(run, forward, torch.randn(3, 3, 19, 20))


def test_half_precision_is_summed_in_float32(deploy):
    def forward(x):
        return x.sum(), x.mean(1), x.softmax(1), x.cumsum(1), torch.bmm(x[None], x.T[None]), x * 0.1, x + 1e-3

    x = torch.rand(3, 4000).bfloat16()
    assert_same(deploy(Call(forward), x), forward, x)


def test_reductions_over_several_dynamic_axes(deploy):
    def forward(x):
        return x.sum(), (x > 0).any(), (x > -9).all(), x.amax((0, 2), keepdim=True), x.var((1, 2)), x.mean(), x.min()

    run = deploy(Call(forward), torch.ones(2, 3, 4), dynamic_shapes=((dict.fromkeys(range(3), AUTO),),))
    assert_same(run, forward, torch.randn(5, 2, 9))


def test_sizes_computed_in_floating_point(deploy):
    def forward(x):
        return functional.interpolate(x, scale_factor=1.5), functional.pad(x, (2, 1), mode="reflect")

    run = deploy(Call(forward), torch.ones(1, 2, 8), dynamic_shapes=(({2: AUTO},),))
    assert_same(run, forward, torch.randn(1, 2, 13))


def test_zeros_infinities_and_nan(deploy):
    def forward(a, b):
        pair = torch.stack([a, b], -1)
        return [
            *(function(a, b) for function in (torch.maximum, torch.minimum, torch.pow, torch.atan2, torch.fmod)),
            *(function(a) for function in (torch.asinh, torch.acosh, torch.isfinite, functional.relu6, torch.log10)),
            *(
                a.clamp(-2, 2),
                a.clamp(min=b),
                a == a,
                pair.argmax(-1),
                pair.argmin(),
                *pair.max(-1),
                *pair.min(0, True),
            ),
        ]

    values = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.5, 3, -3, -100, 1e30, torch.inf, -torch.inf, torch.nan])
    inputs = [each.contiguous() for each in torch.meshgrid(values, values, indexing="ij")]
    torch.testing.assert_close(
        deploy(Call(forward), *inputs)(*inputs), forward(*inputs), rtol=1e-5, atol=1e-6, equal_nan=True
    )


def test_small_bfloat16_weights_outside_the_kernels(deploy):
    model = Call(
        lambda self, x: self.conv(x) * self.gain, conv=torch.nn.Conv2d(3, 8, 1), gain=torch.randn(4)
    ).bfloat16()
    x = torch.randn(1, 3, 4, 4).bfloat16()
    assert_same(deploy(model, x), model, x)


def test_roll(deploy):
    def forward(x):
        return x.roll(1, 0), x.roll((-2, 9), (0, 1)), x.roll(3)

    assert_same(deploy(Call(forward), torch.ones(3, 4), dynamic_shapes=(({0: AUTO},),)), forward, torch.randn(5, 4))


def test_axis_zero_of_a_tensor_with_no_axes(deploy):
    def forward(x):
        return x.sum(0), x.mean(-1, keepdim=True), x.any(0), x.cumsum(0), x.softmax(0), *x.topk(1)

    assert_same(deploy(Call(forward), torch.tensor(1.0)), forward, torch.tensor(-2.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_scattered_means(deploy, dtype):
    def forward(x, index, source):
        return [x.scatter_reduce(0, index, source, "mean", include_self=each) for each in (True, False)]

    inputs = torch.tensor([1, -4, 7], dtype=dtype), torch.tensor([0, 0, 1, 1]), torch.tensor([-5, 2, 3, 4], dtype=dtype)
    assert_same(deploy(Call(forward), *inputs), forward, *inputs)


def test_integer_powers_keep_every_bit(deploy):
    def forward(base, exponent):
        return base**exponent, base**21, 3 ** exponent.abs(), base.int() ** 2, base**0

    inputs = torch.tensor([3, -7, 0, 2, -1, 1, 5]), torch.tensor([39, 21, 0, -1, -3, -2, 1])
    assert_same(deploy(Call(forward), *inputs), forward, *inputs)


def test_simulated_integer_quantization(deploy):
    def forward(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, 0, 15),
        )

    inputs = torch.randn(3, 9), torch.tensor([0.3, 0.02, 1.0]), torch.tensor([5, 0, 9], dtype=torch.int32)
    assert_same(deploy(Call(forward), *inputs), forward, *inputs)


@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_of_a_convolution(deploy, transposed):
    settings = [2, 3], [1, 0], [1, 2], transposed, [0, 0], 2
    x, weight = torch.randn(2, 4, 8, 9), torch.randn(4, 2, 3, 2)

    def forward(gradient, x, weight):
        return torch.ops.aten.convolution_backward(gradient, x, weight, [4], *settings, [True] * 3)

    inputs = torch.randn_like(torch.convolution(x, weight, None, *settings)), x, weight
    torch.testing.assert_close(deploy(Call(forward), *inputs)(*inputs), forward(*inputs), rtol=1e-5, atol=1e-4)


def test_windows(deploy):
    def forward(x):
        windows = (
            torch.hann_window(7),
            torch.hamming_window(7, False, 0.6),
            torch.blackman_window(7),
            torch.hann_window(1),
        )
        return [x * window for window in windows]

    assert_same(deploy(Call(forward), torch.ones(7)), forward, torch.randn(7))


@pytest.mark.parametrize("kind", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [2, 4])
def test_a_grouped_convolution_of_one_image_of_any_size(deploy, kind, groups):
    model = kind(4, 4, 3, stride=2, padding=1, groups=groups)
    run = deploy(model, torch.ones(1, 4, 9, 8), dynamic_shapes=({2: AUTO, 3: AUTO},))
    assert_same(run, model, torch.randn(1, 4, 6, 13))


def test_long_computations_on_single_values(deploy):
    def forward(x, flag, count):
        y = x
        for _ in range(40):
            y = torch.where(y > 1, y / 2, y * y / 4 + 0.3)
        return y, 0.9**x, flag.exp2(), x.lgamma(), torch.gcd(count, count + 6)

    inputs = torch.tensor(3.0), torch.tensor(True), torch.tensor([21])
    assert_same(deploy(Call(forward), *inputs), forward, *inputs)


def test_searching_a_dynamic_axis_for_one_value(deploy):
    def forward(bounds, x):
        return torch.searchsorted(bounds, 0.5), torch.bucketize(x, bounds, right=True), torch.searchsorted(bounds, 9)

    run = deploy(Call(forward), torch.ones(3), torch.tensor(0.0), dynamic_shapes=(({0: AUTO}, None),))
    assert_same(run, forward, torch.tensor([-1, 0.5, 0.5, 2, 3]), torch.tensor(0.5))


def test_ranges_with_fractional_steps(deploy):
    def forward(x):
        return torch.arange(0, 0.3, 0.1), torch.arange(1, 1.3, 0.1), torch.arange(0, x.shape[0], 0.1)

    assert_same(deploy(Call(forward), torch.ones(5), dynamic_shapes=(({0: AUTO},),)), forward, torch.ones(900))


def test_long_sums_keep_their_digits(deploy):
    def forward(x):
        return x.sum(), x.mean(), x.cumsum(0)[-1], (x * torch.arange(x.shape[0]).remainder(2)).var()

    x, run = torch.full((1_000_000,), 0.1), deploy(Call(forward), torch.ones(5), dynamic_shapes=(({0: AUTO},),))
    torch.testing.assert_close(run(x), forward(x.double()), rtol=1e-6, atol=0, check_dtype=False)


def test_padding_whose_sign_is_known_only_at_run_time(deploy):
    def forward(x, amount):
        return functional.pad(x, (0, 8 - x.shape[1]), value=2.5), functional.pad(x, (amount.item(), 1, -1, 0))

    run = deploy(Call(forward), torch.ones(3, 5), torch.tensor(2), dynamic_shapes=(({1: AUTO}, None),))
    for length, amount in ((5, 2), (8, 0), (12, -4)):
        assert_same(run, forward, torch.randn(3, length), torch.tensor(amount))


def test_unusual_forms_of_attention(deploy):
    def forward(query, key, mask):
        attend = functional.scaled_dot_product_attention
        masked = [attend(query, key, key, each, is_causal=True) for each in (mask, mask > -0.5)]
        return masked, [attend(query, key, key, scale=each) for each in (0.0, -0.5)], attend(query[:, :1], key, key)

    inputs = torch.randn(2, 2, 4, 8), torch.randn(2, 2, 6, 8), torch.randn(4, 6)
    assert_same(deploy(Call(forward), *inputs), forward, *inputs)


def test_floats_that_are_known_only_at_run_time(deploy):
    def forward(x, number):
        slope = number.item()
        return functional.leaky_relu(x, slope), torch.full((2,), slope), x.copysign(slope)

    run = deploy(Call(forward), torch.ones(7), torch.tensor(0.3))
    assert_same(run, forward, torch.randn(7), torch.tensor(-2.5))


def test_antialiased_resizing_of_bytes(deploy):
    def forward(x):
        return [functional.interpolate(x, (20, 7), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]

    x = torch.randint(2, (1, 2, 13, 17), dtype=torch.uint8) * 255  # sharp edges make the cubic overshoot
    for got, wanted in zip(deploy(Call(forward), x)(x), forward(x), strict=True):
        assert (got.int() - wanted.int()).abs().max() <= 1
        assert (got != wanted).float().mean() < 0.05


def test_reductions_of_filled_tensors_of_any_size(deploy):
    def forward(x):
        square = x @ x.T
        return functional.cross_entropy(x, torch.full((x.shape[0],), 2)), square + square @ torch.zeros_like(square)

    assert_same(deploy(Call(forward), torch.ones(4, 5), dynamic_shapes=(({0: AUTO},),)), forward, torch.randn(7, 5))


def test_flipping_a_strided_slice(deploy):
    def forward(x):
        return x[:, :, ::2, 1::2].flip(2, 3).permute(1, 2, 3, 0)

    x = torch.randn(3, 3, 4, 4).bfloat16()
    assert_same(deploy(Call(forward), x), forward, x)
