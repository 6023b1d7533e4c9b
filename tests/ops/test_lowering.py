import itertools

import pytest
import torch
from onnxscript import opset19 as onnx_op
from torch import Tensor
from torch.export import Dim

from tests.support import Call, assert_same
from turbine_te import TurbineError, aot
from turbine_te.ops import register_lowering

NUMBERS = itertools.count()
ROWS = (({0: Dim("rows")},),)


def define(function, mutates=()):
    return torch.library.custom_op(f"lowering_tests::op{next(NUMBERS)}", function, mutates_args=mutates)


def through_numpy(x: Tensor, factor: float = 2.0, *, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.from_numpy(x.numpy() * factor + 1).to(dtype)


def test_a_body_stands_in_for_an_opaque_op_and_gives_its_shapes(deploy):
    op = define(through_numpy)
    register_lowering(op, lambda tensor, scale, *, dtype: (tensor * scale + 1).to(dtype))
    model = Call(lambda x: (op(x), op(x, 3.0, dtype=torch.float32)))
    run = deploy(model, torch.ones(2, 3), dynamic_shapes=(({0: Dim("rows")},),))
    for rows in (1, 5):
        assert_same(run, model, torch.randn(rows, 3))


def test_a_library_op_with_a_decorated_body_that_holds_a_tensor(deploy):
    table = torch.randn(7)
    with torch.library._scoped_library(name := f"lowering_tests{next(NUMBERS)}", "DEF") as library:
        library.define("look_up(Tensor ids) -> (Tensor, Tensor[])")
        op = getattr(torch.ops, name).look_up

        @register_lowering(op)
        def body(ids):
            return table[ids], [ids + 1, ids * 2]

        library.impl("look_up", body, "CPU")
        run = deploy(Call(op), torch.tensor([0, 1]))
        assert_same(run, op, torch.tensor([6, 2]))
    with pytest.raises(TurbineError, match="out of range"):
        run(torch.tensor([7, 0]))


def accumulate(totals: list[Tensor], last: Tensor | None, xs: list[Tensor]) -> Tensor:
    for total, x in zip(totals, xs, strict=True):
        total[1:] += x[1:]
    if last is not None:
        last.copy_(xs[0])
    return totals[0] * 2


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("functional", [False, True])
def test_writes_to_lists_views_and_optional_arguments(deploy, version, functional):
    op = define(accumulate, ("totals", "last"))
    register_lowering(op)

    def forward(self, x, y):
        first = op([self.a, self.b[1]], y, [x, x * 3])
        return first + op([self.b[0]], None, [y]) + self.a + self.b.sum(0)

    model, inputs = Call(forward, a=torch.zeros(4), b=torch.ones(2, 4)), (torch.randn(4), torch.randn(4))
    with torch._export.config.patch(enable_auto_functionalized_v2_for_export=version == 2):
        if functional:
            run = deploy(torch.export.export(model, inputs).run_decompositions({}))
        else:
            run = deploy(model, *inputs)
    for _ in range(3):
        assert_same(run, model, torch.randn(4), torch.randn(4))


def test_bodies_may_call_other_custom_ops(deploy):
    def bump(x: Tensor) -> None:
        x.add_(1)

    def outer(x: Tensor) -> Tensor:
        y = scaled(x, dtype=torch.float32)
        bumped(y[0])
        return y

    scaled, bumped, op = define(through_numpy), define(bump, ("x",)), define(outer)
    register_lowering(scaled, lambda x, factor, *, dtype: (x * factor + 1).to(dtype))
    register_lowering(bumped)
    register_lowering(op)
    assert_same(deploy(Call(op), torch.ones(2, 3)), op, torch.randn(2, 3))


def test_a_body_that_branches_on_size_one(deploy):
    def body(x: Tensor) -> Tensor:
        return x * 2 if x.shape[0] == 1 else x + 100

    register_lowering(op := define(body))
    run = deploy(Call(op), torch.ones(3), dynamic_shapes=ROWS)
    for rows in (1, 4):
        assert_same(run, op, torch.randn(rows))


def add_into(total: Tensor, x: Tensor, factor: float) -> Tensor:
    total += x * factor
    return -x


def add_into_in_mlir(total, x, factor):
    element = x.element_type
    return f"""
    func.func private @scaled(%x: {element}) -> {element} {{
      %factor = arith.constant {factor} : {element}
      %product = arith.mulf %x, %factor : {element}
      return %product : {element}
    }}
    func.func @add_into(%total: tensor<?x{element}>, %x: {x}) -> ({x}, {total}) {{
      %negated = arith.negf %x : {x}
      %sized = tensor.cast %total : tensor<?x{element}> to {total}
      %sum = linalg.map ins(%sized, %x : {total}, {x}) outs(%sized : {total})
        (%left: {element}, %right: {element}, %unused: {element}) {{
          %scaled = func.call @scaled(%right) : ({element}) -> {element}
          %value = arith.addf %left, %scaled : {element}
          linalg.yield %value : {element}
        }}
      return %negated, %sum : {x}, {total}
    }}"""


def add_into_in_onnx(total, x, factor):
    return onnx_op.Neg(x), onnx_op.Add(total, onnx_op.Mul(x, factor))


@pytest.mark.parametrize("overrides", ["mlir", "onnx"])
def test_an_override_serves_its_back_end_and_the_body_the_other(build, build_onnx, overrides):
    def doubling(total, x, factor):
        return add_into(total, x, 2 * factor)

    op = define(add_into, ("total",))
    register_lowering(op, doubling, **{overrides: {"mlir": add_into_in_mlir, "onnx": add_into_in_onnx}[overrides]})
    for name, deploy in (("mlir", build), ("onnx", build_onnx)):
        run = deploy(Call(lambda total, x: op(total, x, 0.5) + op(total, x, 3.0)), torch.ones(3), torch.ones(3))
        meant = add_into if name == overrides else doubling
        expected = Call(lambda total, x, meant=meant: meant(total, x, 0.5) + meant(total, x, 3.0))
        assert_same(run, expected, torch.randn(3), torch.randn(3))


def test_an_override_alone_leaves_the_other_back_end_a_clear_refusal(build, build_onnx):
    op = define(add_into, ("total",))
    op.register_fake(lambda total, x, factor: torch.empty_like(x))
    register_lowering(op, onnx=add_into_in_onnx)
    model, inputs = Call(lambda total, x: op(total, x, 0.5)), (torch.ones(3), torch.ones(3))
    assert_same(build_onnx(model, *inputs), model, torch.randn(3), torch.randn(3))
    with pytest.raises(TurbineError, match=r"(?s)lowering_tests\.op.*register_lowering"):
        build(model, *inputs)


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        ({"body": lambda x, factor, *, dtype: x[1:]}, r"gave shape \[2\], where the op gives shape \[3\]"),
        ({"body": lambda x, factor, *, dtype: (x, x)}, "gave 2 values"),
        ({"body": lambda x: x}, "body of this op failed"),
        ({"mlir": lambda *_, **__: "func.func @"}, "is not valid"),
        ({"mlir": lambda *_, **__: "func.func @f() { return }"}, "the call needs"),
    ],
)
def test_a_wrong_lowering_is_named(lowering, message):
    op = define(through_numpy)
    op.register_fake(lambda x, factor=2.0, *, dtype=torch.float64: x.to(dtype))
    register_lowering(op, **lowering)
    with pytest.raises(TurbineError, match=message) as caught:
        aot.export(Call(op), torch.ones(3)).verify()
    assert "lowering_tests" in caught.value.op


@pytest.mark.parametrize(("op", "message"), [(torch.relu, "torch.library op"), (torch.ops.aten.add, "overloads")])
def test_only_one_op_can_be_registered(op, message):
    with pytest.raises(TypeError, match=message):
        register_lowering(op, torch.relu)


def test_schemas_that_torch_cannot_wrap(deploy):
    def split(x: Tensor, mode: str) -> list[Tensor]:
        x.add_(len(mode))
        return [x * 2, x * 3]

    def length(x: Tensor) -> int:
        return x.shape[0] + 1

    writing, counting = define(split, ("x",)), define(length)
    register_lowering(writing)
    register_lowering(counting)
    model = Call(lambda x: (writing(x, "abc"), x * counting(x)))
    assert_same(deploy(model, torch.ones(3)), model, torch.randn(3))


def test_a_run_time_scalar_for_a_float(deploy):
    op = define(through_numpy)

    def module():
        class Scaler(aot.CompiledModule):
            def run(self, x=aot.AbstractTensor(3), factor=aot.AbstractF32):
                return op(x, factor), op(x, factor=factor * 2, dtype=torch.float32)

        return Scaler

    with pytest.raises(TurbineError, match="'factor' is a float, which must be a constant"):
        aot.export(module())
    register_lowering(op, lambda tensor, scale, *, dtype: (tensor * scale + 1).to(dtype))
    assert_same(deploy(module()), lambda x, f: (op(x, f), op(x, 2 * f, dtype=torch.float32)), torch.randn(3), 0.75)
