import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import turbine_te as tte
from tests.support import assert_same, relative_error

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
FACTORIES = """
import torch
from torch import nn
from turbine_te import aot, ops

def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 4))

def dynamic():
    return model(), torch.randn(2, 8), ({0: torch.export.Dim("rows", min=2)},)

@torch.library.custom_op("cli_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2

class Miscompiled(nn.Module):
    def forward(self, x):
        return double(x)

ops.register_lowering(double, lambda x: x * 3)

class Functions(aot.CompiledModule):
    def half(self, x=aot.AbstractTensor(2)):
        return x / 2

    def square(self, x=aot.AbstractTensor(2)):
        return x * x
"""


@pytest.fixture(scope="module")
def factories(tmp_path_factory):
    (path := tmp_path_factory.mktemp("my models") / "cli_factories.py").write_text(FACTORIES)
    return lambda name: Path(f"{path}:{name}")


def test_an_encoder_gets_its_inputs_and_dynamic_sizes(cli):
    config = transformers.BertConfig(vocab_size=9, max_position_embeddings=40, **SMALL)
    (model := transformers.BertModel(config).eval()).save_pretrained("bert")
    vocabulary = {word: place for place, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the"])}
    transformers.BertTokenizer(vocabulary).save_pretrained("bert")
    # Neither a repository's own code nor a kernel from the hub is run.
    Path("bert/own.py").write_text("open('touched', 'w')")
    for name, extras in {
        "config": {"auto_map": {"AutoModel": "own.A", "AutoConfig": "own.B"}, "attn_implementation": "nobody/kernel"},
        "tokenizer_config": {"auto_map": {"AutoTokenizer": ["own.C", "own.C"]}},
    }.items():
        path = Path("bert", f"{name}.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | extras))

    assert "last_hidden_state" in cli("export bert -o m.onnx").out
    assert not Path("touched").exists()
    run = tte.load("m.onnx")
    for shape in ((1, 40), (3, 5)):
        ids = torch.randint(9, shape)
        assert_same(run, model, ids, attention_mask=torch.ones_like(ids), token_type_ids=ids % 2)
    cli("export bert -o m.onnx --max-length 41", error="only 40 positions")


def test_a_vision_model_gets_the_size_of_its_preprocessor(cli):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    (model := transformers.ResNetForImageClassification(config).eval()).save_pretrained("resnet")
    Path("resnet/preprocessor_config.json").write_text('{"size": 30, "crop_size": {"height": 20, "width": 24}}')
    cli("export resnet -o m.onnx")
    assert_same(tte.load("m.onnx"), model, torch.randn(3, 3, 20, 24))


def test_a_factory_is_quantized_calibrated_and_plotted(cli, factories):
    np.save("typical.npy", x := np.random.default_rng(0).standard_normal((50, 8)))
    options = "-o m.vmfb --fp8 --calibrate typical.npy --skip 2 --external-params --plot loss.png"
    done = cli("export", factories("dynamic"), options)
    assert "quantization_loss" in done.out
    assert "Compiling for host" in done.err
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")
    assert Path("m.irpa").exists()

    import cli_factories

    x = torch.from_numpy(x).float()
    expected = tte.quantize(cli_factories.model().eval(), calibrate=[x], skip=["2"])
    assert relative_error(tte.load("m.vmfb")(x), expected(x)) < 1e-5


def test_a_mismatch_leaves_the_earlier_artifact(cli, factories):
    np.save("x.npy", np.ones(3, np.float32))
    Path("m.onnx").write_text("earlier")
    assert "FAILED" in cli("export", factories("Miscompiled"), "-o m.onnx --input x.npy", error="disagree").out
    assert Path("m.onnx").read_text() == "earlier"
    assert sorted(each.name for each in Path().iterdir()) == ["m.onnx", "x.npy"]
    cli("export", factories("Miscompiled"), "-o m.onnx --input x.npy --no-compare")
    cli("run m.onnx x.npy -o y.npy")
    assert np.load("y.npy").tolist() == [3, 3, 3]


def test_a_module_for_another_machine_is_written_without_a_comparison(cli, factories):
    target = "aarch64" if tte.runtime.machine.architecture() == "x86_64" else "x86-64-v3"
    assert (
        "Not compared: the module was built for"
        in cli("export", factories("dynamic"), "-o m.vmfb --target", target).err
    )
    assert Path("m.vmfb").exists()


def test_several_functions_are_exported_and_run(cli, factories):
    np.save("x.npy", [2, 3])
    assert "Not compared" in cli("export", factories("Functions"), "-o m.onnx").err
    assert "[4. 9.]" in cli("run m.onnx x.npy --function square").out
    Path("other.1.onnx").write_bytes(Path("m.onnx").read_bytes())
    cli("export", factories("Functions"), "-o other.onnx", error="another file has it")


def test_mistakes_are_named(cli, factories):
    Path("weights.pth").touch()
    for words, error in {
        "x -o m.bin": "must be a .vmfb or an .onnx",
        "x -o absent/m.vmfb": "does not exist",
        "--fp8 x -o m.vmfb": "put SOURCE before it",
        "x -o m.vmfb --fp8 delayed": "--calibrate",
        "x -o m.vmfb --plot a.png": "needs --fp8",
        "x -o m.vmfb --target z80": "unknown target 'z80'",
        "x -o m.onnx --target host": "only to a .vmfb",
        "./absent -o m.vmfb": "'./absent' does not exist",
        "weights.pth -o m.vmfb": "another kind",
        "absent.pt2 -o m.vmfb": "No such file",
        "absent.module:make -o m.vmfb": "cannot import 'absent.module'",
        "json:absent -o m.vmfb": "has no 'absent'",
        "builtins:dict -o m.vmfb": "but got a dict",
        "json:loads -o m.vmfb": "--debug shows the traceback",
    }.items():
        cli("export", words, error=error)
    cli("export", factories("model"), "-o m.vmfb", error="do not fit Sequential.forward")
