"""Users' text stays text, and an artifact knows nothing of where it was made."""

import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import turbine_te as tte
from tests.support import Call, assert_same
from turbine_te import aot

NAME = "a \"b\" 'c' \\ } @d::e=%f 模型 نموذج\n"
DOTTED = f"v1.5 {NAME}.x"


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict(
            {NAME: nn.Linear(2, 2), "class": nn.Embedding(3, 2), "一": nn.Linear(2, 2), "二": nn.Linear(2, 2)}
        )
        self.register_buffer(f"{NAME}total", torch.zeros(2))

    def forward(self, 输入, fields, **named):
        rows = (
            self.layers["一"](self.layers["二"](self.layers[NAME](输入)))
            + self.layers["class"](fields[DOTTED])
            + named["mask"] * named["другой"]
        )
        torch._assert_async(rows.isfinite().all(), DOTTED)
        return {DOTTED: rows, "": self.get_buffer(f"{NAME}total").add_(rows.sum(0)) + 1}


def arguments():
    named = {"mask": torch.randn(2), "другой": torch.randn(2)}
    return (torch.randn(3, 2), {DOTTED: torch.randint(3, (3,))}), named


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("suffix", ["vmfb", "onnx"])
def test_any_names_work_and_the_files_can_be_moved(tmp_path, monkeypatch, suffix, external):
    (folder := tmp_path / '-it\'s a "folder" $HOME [1] *.d').mkdir()
    model, (args, named), file = Named(), arguments(), f"-my 模型 'v1.5' \"x\" %s.{suffix}"
    exported = aot.export(
        model, args=args, kwargs=named, module_name=DOTTED, function_name=DOTTED, external_params=external
    )
    monkeypatch.chdir(folder)
    (exported.compile if suffix == "vmfb" else exported.save_onnx)(file)
    exported.save_mlir("m.mlirbc")
    monkeypatch.chdir(tmp_path)
    moved = folder.rename(tmp_path / "новая папка")

    run, (args, named) = tte.load(moved / file), arguments()
    for call in (run, getattr(run, DOTTED)):
        assert_same(call, model, *args, **named)
    with pytest.raises(tte.TurbineError) as caught:
        run(args[0] / 0, args[1], **named)
    assert DOTTED in str(caught.value)
    for each in moved.iterdir():
        content = each.read_bytes()
        for location in (tmp_path.parent, Path(__file__).parents[2], Path(torch.__file__).parent, sys.prefix):
            assert f"{location}/".encode() not in content
        assert b"/tmp/" not in content and b".partial" not in content


def test_a_failed_check_quotes_names_as_they_are(deploy):
    model, shapes = Call(lambda fields: fields[DOTTED] + 1), (({DOTTED: {0: torch.export.Dim("行", min=2, max=4)}},),)
    run = deploy(model, {DOTTED: torch.ones(3)}, dynamic_shapes=shapes)
    assert_same(run, model, {DOTTED: torch.randn(4)})
    with pytest.raises(tte.TurbineError, match="行") as caught:
        run({DOTTED: torch.ones(5)})
    assert repr(DOTTED) in str(caught.value)


def test_any_names_work_in_procedures(deploy):
    model = nn.Sequential(OrderedDict({NAME: nn.Linear(2, 2)}))

    def step(self, x=aot.AbstractTensor(2)):
        self.state[DOTTED][:1] += model(x)[:1]
        return self.state[DOTTED]

    state = aot.export_global_tree({DOTTED: torch.zeros(2)}, mutable=True)
    attributes = {"params": aot.export_parameters(model), "state": state, DOTTED: step}
    run, x = deploy(aot.CompiledModule.create_from_dict(NAME, attributes)), torch.randn(2)
    run[DOTTED](x)
    torch.testing.assert_close(run[DOTTED](x), model(x) * torch.tensor([2, 0]))


def test_a_keyword_that_is_no_identifier(build_onnx):
    class Masked(nn.Module):
        def forward(self, x, **named):
            return x * named["attention-mask"]

    x, named = torch.randn(2), {"attention-mask": torch.randn(2)}
    assert_same(build_onnx(Masked(), x, kwargs=named), Masked(), x, **named)
