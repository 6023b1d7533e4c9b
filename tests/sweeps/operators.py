"""PyTorch's own samples of each operator, several in one exported module."""

import random
import re
import warnings
from functools import cache, partial

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from tests.support import Call
from tests.sweeps.outcomes import NOT_CAPTURED, Outcome, failure, on_each_backend
from turbine_te import aot
from turbine_te.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int64": torch.int64, "bool": torch.bool}
_OTHER_FAMILIES = r"(fft|linalg|special|signal|masked|sparse)\.|stft|to_sparse|jiterator"
_RANDOM = (
    r"rand|bernoulli|multinomial|(log_)?normal$|normal\.|(uniform|cauchy|exponential|geometric)$|.*_lowrank"
    r"|nn.functional.(dropout|alpha_dropout|feature_alpha_dropout.with_train|fractional)"
)
_UNDEFINED_VALUES = r"(new_)?empty|resize_"
_PLACE_OF_DIM = {"topk": 1, "kthvalue": 1, "mode": 0}  # among the arguments after the first
_TOLERANCES = {
    torch.float64: {"rtol": 1e-4, "atol": 1e-4},  # some samples widen a float32 result
    torch.float32: {"rtol": 1e-4, "atol": 1e-4},
    torch.float16: {"rtol": 4e-3, "atol": 4e-3},
    torch.bfloat16: {"rtol": 3e-2, "atol": 3e-2},
}


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db  # this takes seconds

    return {info.full_name: info for info in op_db}


def names():
    excluded = re.compile("|".join((_OTHER_FAMILIES, _RANDOM, _UNDEFINED_VALUES)))
    return [name for name in operators() if not excluded.match(name)]


def supports(name, dtype):
    return DTYPES[dtype] in operators()[name].supported_dtypes("cpu")


def examine(name, dtype, backends, *, dynamic, count=5, seed=0):
    """The outcome on each back end, for those of `count` samples that torch.export captures."""
    info = operators()[name]
    with warnings.catch_warnings(action="ignore"):
        calls = _calls(info, DTYPES[dtype], count, seed)
        outcomes = _examine_calls(info, calls, backends, dynamic)
        if outcomes[backends[0]].kind == NOT_CAPTURED and len(calls) > 1:
            calls = [call for call in calls if _is_captured(info, call, dynamic)]
            outcomes = _examine_calls(info, calls, backends, dynamic)
    return outcomes


def _calls(info, dtype, count, seed):
    torch.manual_seed(seed)
    calls = [(each.input, each.args, each.kwargs) for each in info.sample_inputs("cpu", dtype, set_seed=False)]
    random.Random(seed).shuffle(calls)
    usable = (call for call in calls if _is_repeatable(*_as_model(info, [call])))
    return [call for _, call in zip(range(count), usable, strict=False)]


def _is_repeatable(model, inputs):
    """It takes and gives real, dense tensors, and eager gives the same result twice."""
    try:
        first, second = (model(*_copies(inputs)) for _ in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except Exception:
        return False
    tensors = [each for each in pytree.tree_leaves((inputs, first)) if isinstance(each, torch.Tensor)]
    return all(each.layout == torch.strided and not each.is_complex() for each in tensors)


def _as_model(info, calls):
    leaves, structure = pytree.tree_flatten(calls)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def forward(*inputs):
        given = dict(zip(places, inputs, strict=True))
        filled = pytree.tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
        return pytree.tree_leaves([_apply(info, first, *args, **kwargs) for first, args, kwargs in filled])

    return Call(forward), [leaves[place] for place in places]


def _apply(info, x, /, *args, **kwargs):
    result = info.op(x, *args, **kwargs)
    if info.name not in _PLACE_OF_DIM or not x.ndim:
        return result
    # Eager picks any of several equal elements, so a position is judged by the element that it points to.
    dim = [*args[_PLACE_OF_DIM[info.name] :], kwargs.get("dim", -1)][0]
    values, places = (each if each.ndim == x.ndim else each.unsqueeze(dim) for each in result)
    found = values, x.gather(dim, places)
    return [each.sort(dim)[0] for each in found] if args[3:] == (False,) else found


def _copies(inputs):
    return [each.detach().clone() for each in inputs]


def _dynamic_shapes(inputs):
    return (tuple({axis: Dim.AUTO(min=2) for axis, size in enumerate(x.shape) if size > 1} for x in inputs),)


def _is_captured(info, call, dynamic):
    try:
        _export(*_as_model(info, [call]), dynamic)
    except Exception as error:
        return failure(error).kind != NOT_CAPTURED
    return True


def _export(model, inputs, dynamic):
    shapes = _dynamic_shapes(inputs) if dynamic and inputs else None
    return aot.export(model, args=tuple(_copies(inputs)), dynamic_shapes=shapes)


def _examine_calls(info, calls, backends, dynamic):
    if not calls:
        return dict.fromkeys(backends, Outcome(NOT_CAPTURED))
    model, inputs = _as_model(info, calls)
    has_sorter = any(kwargs.get("sorter") is not None for _, _, kwargs in calls)  # doubled, it would no longer sort
    check = partial(_compare if has_sorter else _check, model, inputs)
    return on_each_backend(partial(_export, model, inputs, dynamic), check, backends)


def _check(model, inputs, run):
    """Dynamic sizes are also doubled, where eager takes that and tracing has not ruled it out."""
    _compare(model, inputs, run)
    shapes = [spec.shape for spec in run.manifest.entry_points[0].variants[0].inputs]
    grown = [_doubled(x, shape) for x, shape in zip(inputs, shapes, strict=True)]
    if any(new is not old for new, old in zip(grown, inputs, strict=True)) and _is_repeatable(model, grown):
        try:
            _compare(model, grown, run, is_grown=True)
        except InputError as error:
            if "; got '" not in str(error):  # it ends a message about sizes
                raise


def _doubled(x, shape):
    for axis, size in enumerate(shape):
        x = x.repeat_interleave(2, axis) if isinstance(size, str) else x
    return x


def _compare(model, inputs, run, *, is_grown=False):
    ours, theirs = _copies(inputs), _copies(inputs)
    actual, expected = [*run(*ours), *ours], [*model(*theirs), *theirs]
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if (
            getattr(wanted, "dtype", None) == getattr(got, "dtype", None) == torch.bfloat16
            and got.shape == wanted.shape
        ):
            wanted = _nearer(got, wanted, _widened(model, inputs, torch.bfloat16, torch.float32)[number])
        tolerance = _TOLERANCES.get(getattr(wanted, "dtype", None), {})
        if (
            is_grown
            and tolerance
            and got.shape == wanted.shape
            and not got.allclose(wanted, equal_nan=True, **tolerance)
        ):
            # The samples' sums have many times as many terms now, and eager's own rounding can exceed the tolerance.
            exact = _widened(model, inputs, torch.float32, torch.float64)[number]
            tolerance = tolerance | {
                "atol": tolerance["atol"] + 2 * (wanted - exact).nan_to_num(0, 0, 0).abs().max().item()
            }
        torch.testing.assert_close(got, wanted, equal_nan=True, **tolerance, msg=f"result {number}: {{}}".format)


def _widened(model, inputs, narrow, wide):
    inputs = [each.to(wide) if each.dtype == narrow else each for each in _copies(inputs)]
    return [*model(*inputs), *inputs]


def _nearer(got, eager, exact):
    """Eager rounds each step of some ops to bfloat16. To agree with its float32 result, rounded once, is as right."""
    if exact.shape != eager.shape:
        return eager
    is_nearer = ((got - exact).abs() < (got - eager).abs()) | (eager.isnan() & ~got.isnan())
    return torch.where(is_nearer, exact.to(eager.dtype), eager)
