"""`from_pretrained` runs nothing that comes with a model."""

import json

import pytest
import torch
import transformers

import turbine_te as tte
from tests.faults.test_reading import Touch
from turbine_te.errors import ArtifactError


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Every piece of code in it leaves the file `ran`."""
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (tmp_path / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        (tmp_path / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("it asked whether to run the code"))
    yield tmp_path
    assert not (tmp_path / "ran").exists()


def configure(repository, **fields):
    file, classes = repository / "config.json", ("AutoConfig", "AutoModel", "AutoModelForCausalLM")
    file.write_text(
        json.dumps({**json.loads(file.read_text()), "auto_map": dict.fromkeys(classes, "own.Own"), **fields})
    )


@pytest.mark.parametrize("architectures", [["GPT2LMHeadModel"], None])
def test_a_known_model_loads_as_transformers_own_class(repository, architectures):
    configure(repository, architectures=architectures)
    assert type(tte.from_pretrained(repository)).__name__ == (architectures or ["GPT2Model"])[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activation_function": "GELU"}, "does not know 'GELU'"),
        ({"vocab_size": "8"}, "(?s)cannot load the config.*vocab_size"),
        ({"model_type": "own"}, "custom code"),
        ({"architectures": ["Own"]}, "Own, which is not one of transformers' models"),
        ({"architectures": ["AutoTokenizer"]}, "AutoTokenizer, which is not one of transformers' models"),
    ],
)
def test_a_model_that_needs_its_own_code_or_has_a_wrong_setting_is_refused(repository, fields, message):
    configure(repository, **fields)
    with pytest.raises(ArtifactError, match=message):
        tte.from_pretrained(repository)


def test_pickled_weights_run_no_code(repository):
    (repository / "model.safetensors").unlink()
    torch.save({"weight": Touch(repository / "ran")}, repository / "pytorch_model.bin")
    with pytest.raises(ArtifactError, match="cannot load"):
        tte.from_pretrained(repository)
