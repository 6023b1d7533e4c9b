"""A call with its expected results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from turbine_te.errors import InputError


@dataclass
class Trial:
    inputs: list[Any]
    expected: list[torch.Tensor]
    tolerance: float
    rows: int | None = None  # that many are drawn from the inputs and the results alike, so that files stay small
    entry: str = ""  # by default the first
    refusal: str = ""  # the call must fail, and say this

    def error(self, run: Any, device: str) -> float:
        inputs, expected = self.inputs, self.expected
        if self.rows is not None:
            drawn = torch.randint(len(inputs[0]), (self.rows,), generator=torch.Generator().manual_seed(self.rows))
            inputs, expected = [each[drawn] for each in inputs], [each[drawn] for each in expected]
        call = run[self.entry] if self.entry else run
        inputs = [each.to(device) if isinstance(each, torch.Tensor) else each for each in inputs]
        if self.refusal:
            refuses(lambda: call(*inputs), self.refusal)
            return 0.0
        results = call(*inputs)
        results = results if isinstance(results, tuple | list) else [] if results is None else [results]
        if any(each.device.type != device for each in results):
            raise AssertionError(f"the results left the {device} device")
        return worst_error([each.cpu() for each in results], expected)


def refuses(call: Callable[[], Any], reason: str) -> None:
    try:
        call()
    except InputError as error:
        assert reason in str(error), error
    else:
        raise AssertionError(f"no error that says {reason!r}")


def worst_error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The largest relative error of any row. Values that are not finite must be the same."""
    worst = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape:
            return math.inf
        got, wanted = got.double(), wanted.double()
        same = (got == wanted) | (got.isnan() & wanted.isnan())
        distance = torch.where(same, 0.0, got - wanted).norm(dim=-1)
        errors = torch.where(distance == 0, 0.0, distance / wanted.nan_to_num(0, 0, 0).norm(dim=-1))
        worst = max([worst, *errors.nan_to_num(math.inf, math.inf).flatten().tolist()])
    return worst
