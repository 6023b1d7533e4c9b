"""`FxProgramsBuilder`, and the table of decompositions."""

import threading

import pytest
import torch
from torch import nn
from torch.export import Dim, ExportedProgram

import turbine_te as tte
from tests.support import Call, assert_same, mlp
from turbine_te import aot
from turbine_te.aot import AbstractTensor, CompiledModule, current_aot_decompositions, extend_aot_decompositions

aten = torch.ops.aten


def predict(model, x, *, shift):
    return model.layers(x) * (2 if x.shape[0] == 1 else 3) + model.total + shift


def record(model, x):
    model.total += model.layers(x).sum(0)


@pytest.mark.parametrize("strict", [False, True])
def test_a_builder_s_programs_share_one_model(deploy, strict):
    model = Call(None, layers=mlp(), total=torch.zeros(4))
    builder, x = aot.FxProgramsBuilder(model), torch.ones(3, 8)
    shapes = {"x": {0: Dim("rows")}, "shift": None}
    program = builder.export_program(args=(x,), kwargs={"shift": torch.ones(4)}, dynamic_shapes=shapes, strict=strict)(
        predict
    )
    builder.export_program(record, args=(x,), name="add")
    builder.export_program(record, args=(x,), name="_private")
    assert isinstance(program, ExportedProgram) and builder.programs["predict"].target is program
    assert "root.total" in program.state_dict
    with pytest.raises(ValueError, match="already"):
        builder.export_program(record, args=(x,), name="add")

    run = deploy(builder, external_params=True)
    assert [entry.name for entry in run.manifest.entry_points] == ["predict", "add"]
    assert {each.names[0] for each in run.manifest.tensors} == set(model.state_dict())
    for rows in (1, 5):
        assert_same(run.add, lambda x: record(model, x), torch.randn(3, 8))
        assert_same(
            run.predict, lambda x, shift: predict(model, x, shift=shift), torch.randn(rows, 8), shift=torch.randn(4)
        )


def test_a_procedure_takes_a_builder_s_path_for_size_one(deploy):
    model = Call(None, layers=mlp(), total=torch.ones(4))
    builder = aot.FxProgramsBuilder(model)

    class Calling(CompiledModule):
        @builder.export_program(args=(torch.ones(3, 8),), dynamic_shapes=({0: Dim("rows")},))
        def _predict(model, x):
            return predict(model, x, shift=1)

        def run(self, x=AbstractTensor(8, None)):
            return self._predict(x.T)

    run = deploy(Calling)
    for rows in (1, 4):
        assert_same(run, lambda x: predict(model, x.T, shift=1), torch.randn(8, rows))


def test_the_table_nests_is_copied_and_belongs_to_its_thread():
    default, seen = current_aot_decompositions(), []
    current_aot_decompositions().clear()
    with extend_aot_decompositions(
        from_current=False, add_ops=[aten.masked_fill.Tensor, aten.masked_fill.Scalar]
    ) as outer:
        with extend_aot_decompositions(remove_ops=[aten.masked_fill.Tensor]) as inner:
            assert list(inner) == list(current_aot_decompositions()) == [aten.masked_fill.Scalar]
            (thread := threading.Thread(target=lambda: seen.append(current_aot_decompositions()))).start()
            thread.join()
        assert len(outer) == len(current_aot_decompositions()) == 2
    assert default and seen == [default] == [current_aot_decompositions()]


def spelled(exported):
    return {op for op in ("masked_fill", "gelu", "erf") if f"torch.aten.{op}" in str(exported.mlir_module)}


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ({}, {"gelu"}),
        ({"add_ops": [aten.gelu]}, {"erf"}),
        ({"remove_ops": [aten.masked_fill]}, {"gelu", "masked_fill"}),
        ({"from_current": False}, {"gelu", "masked_fill"}),
    ],
)
def test_the_table_decides_what_the_module_shows_and_not_what_it_computes(tmp_path, options, whole):
    model, x = Call(lambda x: nn.functional.gelu(x).masked_fill(x > 1, 7)), torch.randn(20)
    with extend_aot_decompositions(**options):
        exported, function = aot.export(model, x), aot.jittable(model)
    later = aot.export(CompiledModule.create_from_dict("M", {"run": lambda self, x=AbstractTensor(20): function(x)}))
    assert spelled(exported) == spelled(later) == whole
    exported.compile(tmp_path / "m.vmfb")
    exported.save_onnx(tmp_path / "m.onnx")
    for name in ("m.vmfb", "m.onnx"):
        assert_same(tte.load(tmp_path / name), model, x)


def test_a_decomposition_of_one_s_own(deploy):
    with extend_aot_decompositions() as table:
        table[aten.sin.default] = torch.cos
        assert_same(deploy(Call(torch.sin), torch.ones(3)), torch.cos, torch.randn(3))


def test_stated_sizes_are_still_checked(tmp_path):
    rows = Dim("rows", min=2, max=9)
    model, shapes = Call(lambda x, y: x.sum() + y), (({0: rows}, {0: 2 * rows}),)
    exported = aot.export(
        model, torch.ones(3), torch.ones(6), dynamic_shapes=shapes, import_symbolic_shape_expressions=True
    )
    text = str(exported.mlir_module)
    assert 'torch.symbolic_int "rows" {min_val = 2, max_val = 9}' in text and "(s0 * 2)" in text
    # A changed module is compiled as it is.
    exported.mlir_module.attributes["test.changed"] = exported.mlir_module.attributes["sym_name"]
    exported.compile(tmp_path / "m.vmfb")
    run = tte.load(tmp_path / "m.vmfb")
    assert_same(run, model, torch.randn(4), torch.randn(8))
    for sizes in ((10, 20), (4, 9)):
        with pytest.raises(tte.TurbineError, match="must"):
            run(*map(torch.ones, sizes))
