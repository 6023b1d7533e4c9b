import copy

import iree.runtime as rt
import numpy as np
import pytest
import torch
from iree.compiler import ir
from torch import nn
from torch.export import Dim

import turbine_te as tte
from tests.support import Call, assert_same, mlp
from turbine_te import TurbineError, aot
from turbine_te.aot import (
    IREE,
    AbstractBool,
    AbstractF32,
    AbstractF64,
    AbstractI32,
    AbstractIndex,
    AbstractTensor,
    CompiledModule,
    abstractify,
    export_buffers,
    export_global,
    export_global_tree,
    export_parameters,
    jittable,
)


def in_iree(cls):
    """As iree-turbine's users run a module."""
    config = rt.Config("local-task")
    binary = aot.export(cls).compile(None)
    return rt.load_vm_module(rt.VmModule.copy_buffer(config.vm_instance, binary.map_memory()), config)


class Counter(CompiledModule):
    count = export_global(AbstractI32, mutable=True)

    def add(self, step=AbstractI32):
        self.count += step
        return self.count

    def get(self):
        return self.count

    def reset(self):
        self.count.set(10)


def test_a_counter(deploy):
    run = deploy(Counter)
    assert [run.add(1), run.add(step=-5), run.get(), run.reset(), run.add(2)] == [1, -4, -4, None, 12]
    type(run).reset(run)
    assert run["get"]() == 0
    with pytest.raises(TurbineError, match="32-bit integer"):
        run.add(2**31)


class Numbers(CompiledModule):
    def mix(self, i=AbstractI32, n=AbstractIndex, f=AbstractF32, d=AbstractF64, b=AbstractBool):
        return i + (-3), n * 2 - i, i + 0.5, f / 4, d + 1e-12, ~b, n > 3, n // -2

    def bits(self, i=AbstractI32, n=AbstractIndex):
        return i ^ 5, n ^ i, i & n, -n.tensor

    def scale(self, x=AbstractTensor(None), f=AbstractF32, n=AbstractIndex):
        return x * f + n, IREE.tensor_dim(x, 0), x.shape[0] + 1


def test_scalars_are_numbers_on_both_sides(deploy):
    run = deploy(Numbers)
    results = run.mix(2, 2**40 + 1, 3.0, 1.0, True)
    expected = (-1, 2**41, 2.5, 0.75, 1 + 1e-12, False, True, (2**40 + 1) // -2)
    assert [(type(each), each) for each in results] == [(type(each), each) for each in expected]
    assert run.bits(3, 2**40 + 1) == (6, 2**40 + 2, 1, -(2**40) - 1)
    for size in (0, 1, 6):
        assert_same(run.scale, lambda x, f, n: (x * f + n, len(x), len(x) + 1), torch.randn(size), 1.5, 3)


def test_iree_s_own_runtime_takes_the_same_calls():
    counter, numbers = in_iree(Counter), in_iree(Numbers)
    assert (counter.name, counter.add(3), counter.add(4), counter.get()) == ("counter", 3, 7, 7)
    assert tuple(numbers.mix(2, 5, 3.0, 1.0, 1)) == (-1, 8, 2.5, 0.75, 1 + 1e-12, 0, 1, -3)


def test_iree_s_own_runtime_reaches_the_paths_for_size_one():
    def expected(x):
        return x * 2 if x.shape[0] == 1 else x - 1 if x.shape[1] == 1 else x + 100

    class Branching(CompiledModule):
        def run(self, x=AbstractTensor(None, None)):
            return expected(x)

    module = in_iree(Branching)
    for shape in [(1, 1), (1, 3), (3, 1), (2, 2)]:
        np.testing.assert_array_equal(module.run(x := np.ones(shape, np.float32)).to_host(), expected(x))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("total", torch.zeros(64))

    def forward(self, x, record=False):
        if record:
            self.total += x.sum(0)
        return self.layer(x) + self.total


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_programs_share_weights_and_state(deploy, external, declared):
    model, rows = Tied(), {0: Dim("rows", max=32)}

    class Shared(CompiledModule):
        if declared:
            params, buffers = export_parameters(model), export_buffers(model, mutable=True)
        predict = torch.export.export(model, (torch.ones(3, 64),), dynamic_shapes=(rows,))
        record = torch.export.export(model, (torch.ones(2, 64), True))
        _hidden = torch.export.export(model, (torch.ones(3, 64), True), dynamic_shapes=(rows, None)).run_decompositions(
            {}
        )

        def both(self, x=AbstractTensor(None, 64)):
            return self.predict(self._hidden(x, True).tanh())

    run = deploy(Shared, external_params=external)
    assert [entry.name for entry in run.manifest.entry_points] == ["predict", "record", "both"]
    assert len(run.manifest.tensors) == (3 if external else 1)
    for size in (5, 1):
        assert_same(run.record, model, torch.randn(2, 64), True)
        assert_same(run.both, lambda x: model(model(x, True).tanh()), torch.randn(size, 64))
        assert_same(run.predict, model, torch.randn(size, 64))
    with pytest.raises(TurbineError, match="32"):
        run.both(torch.ones(33, 64))


def test_programs_of_two_models_keep_their_weights_apart(deploy):
    models, x = [nn.Linear(4, 4) for _ in range(2)], torch.randn(2, 4)

    class Two(CompiledModule):
        first, second = (torch.export.export(model, (x,)) for model in models)

    run = deploy(Two, external_params=True)
    assert_same(run.first, models[0], x)
    assert_same(run.second, models[1], x)
    assert [each.names[0] for each in run.manifest.tensors] == ["weight", "bias", "second.weight", "second.bias"]


def test_trees_of_globals_and_of_arguments(deploy):
    start = {"a": [torch.ones(2), torch.zeros(2)], "b": (torch.full((3,), 7, dtype=torch.bfloat16),)}

    class Trees(CompiledModule):
        state = export_global_tree(start, mutable=True)

        def read(self):
            return self.state

        def write(self, state=abstractify(state)):
            self.state = state

        def shuffle(self, x=AbstractTensor(2)):
            first = self.state["a"][0]
            self.state["a"] = (self.state["a"][1], self.state["a"][0])
            self.state["a"][0] = self.state["a"][0] + x
            return first, len(self.state["a"])

    run = deploy(Trees)
    before = run.read()
    assert_same(run.shuffle, lambda x: (x, 2), x := torch.randn(2))
    torch.testing.assert_close(run.read(), {"a": [x, torch.ones(2)], "b": start["b"]})
    run.write(new := {"a": [torch.randn(2), torch.randn(2)], "b": (torch.randn(3).bfloat16(),)})
    expected = copy.deepcopy(new)
    new["a"][0].zero_()
    assert_same(run.read, lambda: expected)
    torch.testing.assert_close(before, start)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.uint8, torch.float64])
def test_abstract_globals_start_at_zero(deploy, dtype):
    class Swap(CompiledModule):
        held = export_global(AbstractTensor(40, 40, dtype=dtype), mutable=True)

        def swap(self, x=AbstractTensor(40, 40, dtype=dtype)):
            old = self.held.clone()
            self.held = x
            return old

    run, x = deploy(Swap), (torch.rand(40, 40) * 200).to(dtype)
    assert not run.swap(x).float().any()
    assert torch.equal(run.swap(torch.zeros_like(x)).float(), x.float())


def test_a_jittable_reads_the_global_that_it_closes_over(deploy):
    model, offset = mlp(), torch.randn(4)

    class Settable(CompiledModule):
        params = export_parameters(model, mutable=True)

        def run(self, x=AbstractTensor(None, 8)):
            return self.shifted(jittable(model.forward)(x), by=2)

        def set_and_run(self, params=abstractify(params), x=AbstractTensor(None, 8)):
            self.params = params
            return self.run(x)

        @jittable
        def shifted(y, by):
            return y.add_(offset, alpha=by)

    run, other = deploy(Settable), mlp()
    assert_same(run.run, lambda x: model(x) + 2 * offset, x := torch.randn(3, 8))
    torch.testing.assert_close(run.set_and_run(dict(other.named_parameters()), x), other(x) + 2 * offset)
    assert_same(run.run, lambda x: other(x) + 2 * offset, torch.randn(1, 8))


def test_a_jittable_s_writes_to_its_arguments_stay_inside(deploy):
    class Pure(CompiledModule):
        ones = export_global(torch.ones(3))

        def run(self, x=AbstractTensor(3)):
            return jittable(lambda a, b: a.add_(b.mul_(2)))(x, self.ones) + x * self.ones

    assert_same(deploy(Pure).run, lambda x: 2 * x + 2, torch.randn(3))


def test_a_model_that_is_reached_indirectly_keeps_its_state_and_is_left_alone(deploy):
    def forward(self, x):
        self.total = self.total + self.layer(x)
        return self.total * 2

    holder = {"model": Call(forward, layer=nn.Linear(3, 3), total=torch.ones(3))}

    class Indirect(CompiledModule):
        def run(self, x=AbstractTensor(3)):
            return holder["model"](x) + holder["model"].forward(x) + torch.from_numpy(np.ones(3, np.float32))

    run, model = deploy(Indirect), holder["model"]
    assert model.total.tolist() == [1, 1, 1]
    for _ in range(3):
        assert_same(run.run, lambda x: model(x) + model(x) + 1, torch.randn(3))


def test_an_fp8_model_in_a_procedure_gets_the_tuned_kernels(build):
    model = tte.quantize(mlp(64, 128, 32))

    class Quantized(CompiledModule):
        def run(self, x=AbstractTensor(None, 64)):
            return jittable(model)(x)

    run = build(Quantized, external_params=True)
    assert run.manifest.kernels["matmul"] == 2
    assert {each.names[0] for each in run.manifest.tensors} == set(model.state_dict())
    assert_same(run.run, model, torch.randn(5, 64))


@pytest.mark.parametrize(
    ("model", "kind", "shapes"),
    [
        (
            nn.Sequential(nn.Conv1d(2, 2, 20, stride=4), nn.Tanh()),
            AbstractTensor(None, 2, None),
            [(1, 2, 90), (3, 2, 400)],
        ),
        (
            Call(lambda self, x: x + self.table[: x.shape[0]], table=torch.randn(8)),
            AbstractTensor(None),
            [(1,), (5,), (8,)],
        ),
    ],
)
def test_dynamic_sizes_that_the_ops_bound(deploy, model, kind, shapes):
    class Bounded(CompiledModule):
        def run(self, x=kind):
            return model(x)

    run = deploy(Bounded)
    for shape in shapes:
        assert_same(run.run, model, torch.randn(shape))


def test_names_of_modules_and_globals():
    model = nn.Linear(2, 2)

    class MyHTTPModule(CompiledModule):
        c, t = export_global(AbstractF32), export_global_tree({"a": [torch.ones(1)]})
        params = export_parameters(model)

        def _still_public(self):
            return self.c

        def save_mlir(self): ...

    class Child(MyHTTPModule, export_name="other"):
        c = export_global(AbstractI32, name="n")

    context = ir.Context()
    module = CompiledModule.get_mlir_module(MyHTTPModule(context=context))
    assert module.context is context
    for text in (
        "module @my_h_t_t_p",
        "@_c.global",
        "@_t.a.0",
        "@_params.weight",
        "public @_still_public(",
        "@save_mlir(",
    ):
        assert text in str(module)
    child = str(CompiledModule.get_mlir_module(aot.export(Child).compiled_module))
    assert "module @other" in child and "@_c.n " in child and "@_c.global" not in child
    assert not hasattr(Child, "get_mlir_module")
    assert abstractify(Child.params) == {"weight": AbstractTensor(2, 2), "bias": AbstractTensor(2)}
    assert repr(AbstractTensor(3, None, dtype=torch.float16)) == "AbstractTensor(3, None, dtype=torch.float16)"


def test_phases(tmp_path):
    instance = Numbers(import_to="torch-ir")
    assert "torch.aten" in str(CompiledModule.get_mlir_module(instance))
    CompiledModule.run_import(instance, "FULL")
    CompiledModule.save_mlir(instance, tmp_path / "m.mlir")
    assert "torch.aten" not in (tmp_path / "m.mlir").read_text()
    with pytest.raises(ValueError, match="INPUT"):
        Numbers(import_to="INPUT")


def test_an_instance_holds_the_values_of_its_moment(tmp_path):
    value = torch.ones(3)
    module = CompiledModule.create_from_dict("Held", {"g": export_global(value), "get": lambda self: self.g})
    exported = aot.export(module)
    value.zero_()
    exported.compile(tmp_path / "m.vmfb")
    assert tte.load(tmp_path / "m.vmfb").get().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (5, "cannot export 'member', which is a int"),
        (nn.ReLU(), "cannot export"),
        (lambda self, x: x, "needs a default"),
        (lambda self, *x: x, "positional"),
        (lambda self, *, x=AbstractF32: x, "positional"),
    ],
)
def test_a_class_with_a_bad_member_cannot_be_defined(member, message):
    with pytest.raises(TypeError, match=message):
        type("Bad", (CompiledModule,), {"member": member})


X = AbstractTensor(3)


@pytest.mark.parametrize(
    ("procedure", "kind", "message"),
    [
        (lambda self, x=5: x, RuntimeError, "has a int for a type"),
        (lambda self, x=X: setattr(self, "other", x), AttributeError, "not a global"),
        (lambda self: self.other, AttributeError, "no global or function 'other'"),
        (lambda self, x=X: setattr(self, "fixed", x), TypeError, "mutable=True"),
        (lambda self, x=X: self.fixed.add_(x), RuntimeError, "immutable"),
        (lambda self, x=X: setattr(self, "state", x[1:]), TypeError, r"must be AbstractTensor\(3,"),
        (lambda self, x=X: setattr(self, "state", x.double()), TypeError, "float64"),
        (lambda self: self.number.set(1.5), TypeError, "must be AbstractI32"),
        (lambda self, n=AbstractIndex: self.number.set(n), TypeError, "must be AbstractI32"),
        (lambda self, x=X: setattr(self, "tree", {"b": x}), TypeError, r"keys \['a'\]"),
        (lambda self, x=X: self._program(x.long()), TypeError, "argument 'input' of '_program'"),
        (lambda self, x=X: self._program(x, x), TypeError, "2 positional"),
        (lambda self: self.tree.clear(), TypeError, "keeps its shape"),
        (lambda self: "text", TypeError, "returns a str"),
        (lambda self, x=AbstractTensor(None): [x[i] for i in range(len(x))], RuntimeError, "one size only"),
        (lambda self, n=AbstractIndex: self.state if n > 0 else -self.state, RuntimeError, "data-dependent"),
    ],
)
def test_a_bad_procedure_names_its_fault(procedure, kind, message):
    class Bad(CompiledModule):
        fixed, state = export_global(torch.ones(3)), export_global(X, mutable=True)
        number, tree = export_global(AbstractI32, mutable=True), export_global_tree({"a": X}, mutable=True)
        _program = torch.export.export(nn.ReLU(), (torch.ones(3),))
        run = procedure

    with pytest.raises(kind, match=message) as caught:
        Bad()
    assert isinstance(caught.value, TurbineError)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: export_global(X, external=True, uninitialized=True, mutable=True), "external=True"),
        (lambda: export_global(X, uninitialized=True), "mutable=True"),
        (lambda: export_global(X, mutible=True), "mutible"),
        (lambda: export_global_tree({"a": 1}), "'a' is a int"),
        (lambda: abstractify([1]), "no abstract type"),
        (lambda: aot.export(Counter, torch.ones(1)), "example inputs"),
        (lambda: aot.export(Counter, function_name="f"), "function_name"),
        (lambda: CompiledModule.create_from_dict("M", {"g": export_global(AbstractTensor(None))})(), "dynamic shaped"),
    ],
)
def test_bad_declarations(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_builtins_work_only_in_a_procedure():
    for call in (jittable(torch.relu), lambda x: IREE.tensor_dim(x, 0)):
        with pytest.raises(RuntimeError, match="only inside a procedure"):
            call(torch.ones(1))


def test_an_override_reaches_its_base_and_sizes_may_need_a_factor(deploy):
    class Base(CompiledModule):
        def run(self, x=AbstractTensor(None)):
            return x.reshape(-1, 4).sum(1)

    class Derived(Base):
        def run(self, x=AbstractTensor(None)):
            return super().run(x) * 2

    run = deploy(Derived)
    assert_same(run, lambda x: x.reshape(-1, 4).sum(1) * 2, torch.randn(20))
    with pytest.raises(TurbineError):
        run(torch.ones(21))


def test_a_procedure_s_switches_do_not_stay_on_the_model():
    model = nn.Linear(3, 3)
    aot.export(CompiledModule.create_from_dict("M", {"run": lambda self, x=X: model.eval().requires_grad_(False)(x)}))
    assert model.training and model.weight.requires_grad
