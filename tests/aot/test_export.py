import copy
import gc
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tests.support import Call, assert_same, mlp
from turbine_te import TurbineError, aot


@pytest.mark.parametrize("strict", [False, True])
def test_examples_positionally_or_by_keyword_without_a_warning(deploy, strict):
    model, x = mlp(), torch.randn(3, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        runs = [deploy(model, x, strict_export=strict), deploy(model, args=(x,)), deploy(model, kwargs={"input": x})]
    for run in runs:
        assert_same(run, model, x)
        assert_same(run, model, input=x)


@pytest.mark.parametrize("form", ["plain", "functional", "file"])
def test_an_exported_program_is_read_and_left_alone(deploy, tmp_path, form):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.LayerNorm(8))
    program = torch.export.export(model, (torch.ones(3, 8),), dynamic_shapes=({0: Dim("batch")},))
    if form == "functional":
        program = program.run_decompositions()
    if form == "file":
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    before = str(program)
    assert_same(deploy(program), model, torch.randn(5, 8))
    assert str(program) == before


def test_the_model_is_never_changed():
    def forward(self, x):
        self.total += x
        self.weight.mul_(2)
        self.calls.append(1)
        self.seen = True
        return self.norm(x) + self.total

    model = Call(forward, total=torch.zeros(2, 3), weight=nn.Parameter(torch.ones(3)), norm=nn.BatchNorm1d(3))
    model.calls = []
    before, tensors = copy.deepcopy(model.state_dict()), model.state_dict(keep_vars=True)
    aot.export(model, x := torch.ones(2, 3))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(tensor is tensors[name] for name, tensor in model.state_dict(keep_vars=True).items())
    assert (model.calls, hasattr(model, "seen"), model.training, x.sum()) == ([], False, True, 6)


@pytest.mark.parametrize("size", [1, 3])
def test_a_plain_tensor_attribute_is_neither_changed_nor_silently_frozen(size):
    model = Call(lambda self, x: self.count.add_(1) * x, unused=torch.ones(1))
    model.count = torch.zeros(size)
    with pytest.raises(TurbineError, match="buffer"):
        aot.export(model, torch.ones(3))
    assert model.count.sum() == 0


def test_an_export_keeps_the_values_of_its_moment(tmp_path):
    from turbine_te import load

    model, x = mlp(), torch.randn(2, 8)
    expected, exported = model(x), aot.export(model, x)
    model[0].weight.zero_()
    exported.compile(tmp_path / "model.vmfb")
    torch.testing.assert_close(load(tmp_path / "model.vmfb")(x), expected)


def test_one_example_for_two_arguments_does_not_tie_them(deploy):
    x = torch.ones(3)
    assert_same(deploy(Call(torch.sub), x, x), torch.sub, torch.randn(3), torch.randn(3))


def test_regions_without_gradients_or_under_autocast(deploy):
    def forward(self, x):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            plain = self.layer(x)
        with torch.autocast("cpu", torch.bfloat16):
            return plain, self.layer(x)

    model = Call(forward, layer=nn.Linear(4, 4))
    assert_same(deploy(model, torch.ones(2, 4)), model, torch.randn(2, 4))


def test_an_export_inside_autocast_follows_it(deploy):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(deploy(model, x), model, x)


@pytest.mark.parametrize(
    "model",
    [
        nn.Dropout(0.5),
        nn.RReLU(),
        Call(lambda x: x + torch.randn_like(x)),
        Call(lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)),
        Call(lambda x: x.clone().uniform_()),
    ],
)
def test_random_ops_are_refused(model):
    x = torch.ones(1, 2, 3, 4)
    for source, args in ((model, (x,)), (torch.export.export(model, (x,)), ())):
        with pytest.raises(TurbineError, match=r"\.eval\(\)"):
            aot.export(source, *args)


def test_inactive_dropout_is_fine(deploy):
    model = nn.Sequential(nn.Dropout(0.5).eval(), nn.Dropout(0.0), nn.Dropout1d().eval(), nn.Tanh())
    assert_same(deploy(model, torch.ones(2, 3)), model, torch.randn(2, 3))


@pytest.mark.parametrize(
    "options", [{"args": (torch.ones(1, 8),)}, {"kwargs": {}}, {"dynamic_shapes": (None,)}, {"strict_export": True}]
)
def test_tracing_options_make_no_sense_for_an_exported_program(options):
    program = torch.export.export(mlp(), (torch.ones(1, 8),))
    with pytest.raises(ValueError, match=next(iter(options))):
        aot.export(program, **options)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: aot.export(mlp()), ValueError, "missing a required argument: 'input'"),
        (lambda: aot.export(mlp(), torch.ones(8), args=(torch.ones(8),)), ValueError, "both"),
        (lambda: aot.export(mlp(), args=torch.ones(1, 8)), ValueError, r"args=\(x,\)"),
        (lambda: aot.export(nn.Linear), TypeError, "the class Linear"),
        (lambda: aot.export(torch.relu, torch.ones(1)), TypeError, "nn.Module, an ExportedProgram"),
        (lambda: aot.export(mlp(), torch.ones(8), function_name="a$b"), ValueError, "function_name"),
        (lambda: aot.export(mlp(), torch.ones(8), module_name=""), ValueError, "module_name"),
        (lambda: aot.export(Call(lambda x: x if x.sum() > 0 else -x), torch.ones(2)), RuntimeError, "cannot capture"),
    ],
)
def test_bad_calls_name_their_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, TurbineError)


def test_all_unsupported_ops_are_reported_with_their_lines():
    @torch.library.custom_op("export_tests::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    opaque.register_fake(torch.empty_like)

    class Model(nn.Module):
        def forward(self, x):
            return opaque(torch.linalg.svdvals(x))

    with pytest.raises(TurbineError, match=r"(?s)svd.* at .*test_export.py:\d+.*export_tests.opaque"):
        aot.export(Model(), torch.ones(2, 2)).compile(None)


def test_a_failed_export_leaves_garbage_collection_on():
    with pytest.raises(TurbineError):
        aot.export(torch.nn.Linear(2, 2), torch.ones(3))
    assert gc.isenabled()
