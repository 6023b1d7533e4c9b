"""State in the form that Transformer Engine is documented to save; it is written here by look-alike classes."""

import contextlib
import dataclasses
import enum
import io
import pickle
import sys
import types
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import turbine_te as tte
from tests.support import randomized
from turbine_te import TurbineError, nn, recipe
from turbine_te.nn.extra_state import read_extra_state

HOME = "transformer_engine.common.recipe"


class _FormatHelper(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    E4M3 = _FormatHelper(448, 448)
    HYBRID = _FormatHelper(448, 57344)


@dataclasses.dataclass
class DelayedScaling:
    margin: int = 1
    fp8_format: Format = Format.E4M3
    amax_compute_algo: str = "most_recent"
    fp8_dpa: bool = False


def pickled(fields):
    module = types.ModuleType(HOME)
    with pytest.MonkeyPatch.context() as patch:
        for name in (HOME, "transformer_engine"):
            patch.setitem(sys.modules, name, module)
        for kind in (_FormatHelper, Format, DelayedScaling):
            patch.setattr(kind, "__module__", HOME)
            setattr(module, kind.__name__, kind)
        return torch.frombuffer(bytearray(pickle.dumps(fields)), dtype=torch.uint8)


def scales(products=2):
    fields = {"extra_fp8_variables": {"num_gemms": products}}
    for direction, count in (("fwd", 3 * products), ("bwd", 2 * products)):
        fields[f"scale_{direction}"] = 2.0 ** torch.arange(4, count + 4)
        fields[f"amax_history_{direction}"] = torch.rand(16, count) * (torch.arange(16) > 0)[:, None]
    return fields


def checkpoint(layer, extra_state):
    return {**dict(randomized(layer).named_parameters()), "_extra_state": extra_state}


@pytest.mark.parametrize("version", [1, 2])
def test_delayed_scales_load_and_are_used(version):
    fields, layer = scales(), nn.LayerNormMLP(8, 16).eval()
    torch.save(fields, archive := io.BytesIO())
    extra_state = archive if version == 1 else pickled({**fields, "recipe": DelayedScaling()})
    layer.load_state_dict(checkpoint(nn.LayerNormMLP(8, 16), extra_state), strict=True)
    loaded = [getattr(layer, f"fc{n}_{operand}_scale") for operand in ("input", "weight", "grad") for n in (1, 2)]
    assert loaded == [2.0**-power for power in (4, 7, 5, 8, 4, 6)]
    assert torch.equal(layer.fc2_weight_amax_history[-16:], fields["amax_history_fwd"][:, 4])
    if version == 2:
        assert layer.products[0].delayed == recipe.DelayedScaling(1, recipe.Format.E4M3, 16, "most_recent")
    x = torch.randn(3, 8)
    with tte.autocast(recipe=recipe.DelayedScaling()):
        expected = layer(x)
    with tte.autocast():
        assert torch.equal(layer(x), expected)
    assert torch.equal(tte.quantize(layer)(x), expected)


def test_a_whole_layer_with_empty_states_loads_strictly():
    source = randomized(nn.TransformerLayer(8, 8, 2, qk_norm_type="LayerNorm", output_layernorm=True))
    state = dict(source.named_parameters())
    state |= {f"{name}._extra_state": torch.empty(0, dtype=torch.uint8) for name, _ in source.named_modules() if name}
    state["self_attention.core_attention._extra_state"] = pickled({**scales(3), "recipe": DelayedScaling()})
    layer = nn.TransformerLayer(8, 8, 2, qk_norm_type="LayerNorm", output_layernorm=True).eval()
    layer.load_state_dict(state, strict=True)
    x = torch.randn(3, 1, 8)
    assert torch.equal(layer(x), source(x))


def test_a_checkpoint_that_was_only_calibrated():
    fields, layer = scales(1), nn.Linear(8, 8)
    fields["scale_fwd"][:], fields["amax_history_fwd"][0] = 1, 4.48
    layer.load_state_dict(checkpoint(layer, pickled(fields)))
    assert layer.input_scale.item() == pytest.approx(0.01)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Smuggled(Touch):
    def __reduce__(self):
        torch.save(Touch(self.path), content := io.BytesIO(), _use_new_zipfile_serialization=False)
        return torch.storage._load_from_bytes, (content.getvalue(),)


@pytest.mark.parametrize("payload", [Touch, Smuggled])
def test_no_code_in_the_pickle_runs(tmp_path, payload):
    layer = nn.Linear(8, 8)
    torch.save({"scale_fwd": payload(tmp_path / "ran")}, archive := io.BytesIO())
    for extra_state in (pickled({"scale_fwd": payload(tmp_path / "ran")}), archive):
        with pytest.raises(TurbineError, match="_extra_state"):
            layer.load_state_dict(checkpoint(layer, extra_state))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (scales(2), "expected 3 fwd scales"),
        ({**scales(1), "scale_fwd": torch.zeros(3)}, "positive and finite"),
        ({**scales(1), "recipe": DelayedScaling(fp8_dpa=True)}, "fp8_dpa"),
    ],
)
def test_state_that_cannot_be_honoured_is_refused(fields, message):
    layer = nn.Linear(8, 8)
    with pytest.raises(TurbineError, match=message):
        layer.load_state_dict(checkpoint(layer, pickled(fields)))


@settings(max_examples=100)
@given(data=st.data())
def test_a_truncated_state_is_an_error(data):
    layer, whole = nn.Linear(2, 2), pickled({**scales(1), "recipe": DelayedScaling()})
    with pytest.raises(TurbineError, match="cannot read"):
        layer.load_state_dict(checkpoint(layer, whole[: data.draw(st.integers(1, 1500))]))


def as_archive(fields):
    torch.save(fields, archive := io.BytesIO())
    return archive


@settings(max_examples=400)
@given(data=st.data(), is_archive=st.booleans())
def test_a_state_with_any_bytes_changed_is_read_or_refused(data, is_archive):
    torch.manual_seed(0)
    whole = (
        as_archive(scales(1)).getvalue() if is_archive else pickled({**scales(1), "recipe": DelayedScaling()}).numpy()
    )
    content = bytearray(whole)
    for start, length, new in data.draw(
        st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 2), st.binary(max_size=3)), min_size=1, max_size=3)
    ):
        content[start : start + length] = new
    with contextlib.suppress(TurbineError):
        saved = read_extra_state("key", io.BytesIO(content) if is_archive else as_state(content), 1)
        for scale, history in saved.products[0].values() if saved else ():
            assert 0 < scale < torch.inf and history.isfinite().all()


def as_state(content):
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def doubled(times):
    value = ()
    for _ in range(times):
        value = (value, value)
    return value


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: torch.empty(2**26 + 1, dtype=torch.uint8), "larger than 67108864 bytes"),
        (lambda: as_state(b"})" + b"\x85" * 10**6 + b"Ns."), "nested more than 32 deep"),
        (lambda: pickled({"a": doubled(30)}), "more than 100000 items"),
        (lambda: as_archive({"a": list(range(100_001))}), "more than 100000 items"),
        (lambda: as_state(b"\x96" + (2**40).to_bytes(8, "little") + b"."), "only 1 remain"),
        (lambda: pickled({**scales(1), "amax_history_fwd": torch.ones(3).expand(2**40, 3)}), "larger than its storage"),
        (lambda: pickled({**scales(1), "scale_fwd": [1.0] * 3}), "expected a tensor, but got a list"),
        (lambda: pickled({"scale_fwd": torch.ones(3)}), "it lacks 'amax_history_fwd'"),
    ],
)
def test_state_past_a_limit_is_refused(state, message):
    with pytest.raises(TurbineError, match=message):
        read_extra_state("key", state(), 1)
