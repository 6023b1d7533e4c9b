import pytest
import torch
from torch import nn

from tests.support import Call, assert_same
from turbine_te import TurbineError, aot


def rebind(self, x):
    result, self.plain = x + self.plain, x * 2
    return result


def fill_in(self, x):
    self.late = x + 0 if self.late is None else self.late + x
    return self.late


def count(self, x):
    self.total[self.position] = x[0]
    self.position += 1
    return self.total + 0


def swap_data(self, x):
    self.total.data = self.total + x
    return self.total * 1


def cache_and_log(self, x):
    if self.late is None:
        self.late = torch.arange(3.0)
    self.plain, self.position = x * 2, self.position + 1
    self.total += x
    return x + self.late + self.total


def keep_input(self, x):
    result, self.total = x + self.total, x
    return result


def model(forward):
    module = Call(forward, total=torch.zeros(3), late=None)
    module.plain, module.position = torch.zeros(3), 0
    return module


@pytest.mark.parametrize(
    ("forward", "name"), [(rebind, "plain"), (fill_in, "late"), (count, "position"), (swap_data, "total.data")]
)
def test_state_that_would_be_frozen_is_refused(forward, name):
    module = model(forward)
    with pytest.raises(TurbineError, match=f"'{name}'"):
        aot.export(module, torch.ones(3))
    assert (module.late, module.position, module.total.sum(), module.plain.sum()) == (None, 0, 0, 0)


@pytest.mark.parametrize("forward", [cache_and_log, keep_input])
def test_caches_logs_and_assigned_buffers_are_fine(deploy, forward):
    module = model(forward)
    run = deploy(module, torch.ones(3))
    for _ in range(3):
        assert_same(run, module, torch.randn(3))


def test_an_lstm(deploy):
    module = nn.LSTM(4, 5, 2, bidirectional=True).eval()
    assert_same(deploy(module, torch.ones(3, 2, 4)), module, torch.randn(3, 2, 4))


def test_buffers_that_inner_modules_assign(deploy):
    def swap(self, x):
        self.a, self.b = self.b + x, self.a
        return self.a - self.b

    def outer(self, x):
        self.total = self.total + self.inner(x)
        return self.total + 0

    module = Call(outer, unused=None, total=torch.zeros(3), inner=Call(swap, a=torch.ones(3), b=torch.zeros(3)))
    run = deploy(module, torch.ones(3))
    for _ in range(4):
        assert_same(run, module, torch.randn(3))


def test_a_buffer_that_grows_is_refused():
    def forward(self, x):
        self.total = torch.cat([self.total, x])
        return self.total.sum()

    with pytest.raises(TurbineError, match="gives 'total' another shape"):
        aot.export(model(forward), torch.ones(3))
