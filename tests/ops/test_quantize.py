import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.export import Dim

from tests.support import (
    NUMPY_FORMATS,
    Call,
    assert_same_bits,
    awkward_values,
    reference_codes,
    reference_scale,
    reference_values,
)
from turbine_te import TurbineError, ops

FORMATS = list(NUMPY_FORMATS)
matrices = arrays.arrays(np.float32, st.tuples(st.integers(1, 5), st.integers(1, 40)), elements=st.floats(width=32))


def round_trip(x, dtype):
    scale = ops.dynamic_scale(x, (0,), dtype)
    codes = ops.quantize(x, scale, dtype=dtype)
    return scale, codes, ops.dequantize(codes, torch.ones(()))


@pytest.fixture(scope="module", params=FORMATS, ids=str)
def implementations(request, deploy):
    dtype = request.param
    model = Call(lambda x: round_trip(x, dtype))
    return dtype, (
        model,
        deploy(model, torch.ones(2, 3), dynamic_shapes=(({0: Dim("m", min=1), 1: Dim("n", min=1)},),)),
    )


@given(x=matrices)
def test_dynamic_codes_match_numpy_bit_for_bit(implementations, x):
    dtype, runs = implementations
    for run in runs:
        scale, codes, values = run(torch.from_numpy(x))
        assert_same_bits(scale, reference_scale(x, dtype))
        assert_same_bits(codes, reference_codes(x, reference_scale(x, dtype), dtype))
        assert_same_bits(values, codes)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_ties_subnormals_overflow_and_nan(deploy, dtype):
    x = torch.from_numpy(awkward_values(dtype))
    model = Call(lambda x, scale: ops.quantize(x, scale, dtype=dtype))
    for run in (model, deploy(model, x, torch.ones(()))):
        for scale in (1.0, 0.3):
            codes = run(x, torch.tensor(scale))
            assert codes.dtype == dtype
            assert_same_bits(codes, reference_codes(x.numpy(), np.float32(scale), dtype))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_code_dequantizes_exactly(deploy, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    run = deploy(Call(lambda codes: ops.dequantize(codes, torch.tensor(2.0))), codes)
    assert_same_bits(run(codes), np.arange(256, dtype=np.uint8).view(NUMPY_FORMATS[dtype]).astype(np.float32) * 2)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("block", [(4,), (3, 4), (0, 0), (0, 1)])
def test_ragged_blocks(deploy, block, power_of_two):
    x = torch.randn(7, 10) * torch.logspace(-3, 3, 10)
    x[0, :4], x[1, :4] = torch.tensor([448, 1, 17, 2**-10]) * 8, 0  # a scale that is already a power of two, and none

    def blocked(x):
        scale = ops.dynamic_scale(x, block, power_of_two=power_of_two)
        return ops.dequantize(ops.quantize(x, scale, block), scale, block)

    expected = reference_values(x, block, power_of_two=power_of_two)
    assert_same_bits(blocked(x), expected)
    assert_same_bits(deploy(Call(blocked), x)(x), expected)


def test_ops_follow_the_rules_of_torch_library():
    x, library = torch.randn(3, 8), torch.ops.turbine_te
    scale = ops.dynamic_scale(x, (0,))
    checks = ("test_faketensor", "test_aot_dispatch_dynamic")
    for op, args in [
        (library.dynamic_scale, (x, (0,))),
        (library.scaled_matmul, (x, x, scale, scale)),
        (library.update_delayed_scale, (x, torch.zeros(4), torch.ones(()))),
    ]:
        assert set(torch.library.opcheck(op, args, test_utils=("test_schema", *checks)).values()) == {"SUCCESS"}


def test_autocast_does_not_change_the_product():
    x, weight = torch.randn(3, 64), torch.randn(5, 64)
    with torch.autocast("cpu", torch.bfloat16):
        inside = ops.scaled_matmul(x, weight)
    assert torch.equal(inside, ops.scaled_matmul(x, weight))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.quantize(torch.ones(2, 4), torch.ones(3, 1)), "must broadcast to"),
        (lambda: ops.quantize(torch.ones(2, 4), torch.ones(()), dtype=torch.int8), "float8_e4m3fn"),
        (lambda: ops.dynamic_scale(torch.ones(4), (2, 2)), "rank 1"),
        (lambda: ops.scaled_matmul(torch.ones(2, 4), torch.ones(3, 5)), "cannot multiply"),
        (lambda: ops.update_delayed_scale(torch.ones(2), torch.ones(2, 2), torch.ones(())), "must be a vector"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(TurbineError, match=message):
        call()
