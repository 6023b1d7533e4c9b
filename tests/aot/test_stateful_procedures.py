"""Run-time slices, caches and training steps."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tests.support import assert_same
from turbine_te import TurbineError, aot
from turbine_te.aot import (
    IREE,
    AbstractF32,
    AbstractIndex,
    AbstractTensor,
    CompiledModule,
    export_buffers,
    export_global,
    export_parameters,
    jittable,
)
from turbine_te.errors import InputError

HEADS, LENGTH, WIDTH = 2, 12, 16
STEP = AbstractTensor(1, HEADS, None, WIDTH)


class Cache(CompiledModule):
    keys, values = (export_global(AbstractTensor(1, HEADS, LENGTH, WIDTH), mutable=True) for _ in range(2))
    length = export_global(AbstractIndex, mutable=True)

    def append(self, q=STEP, k=STEP, v=STEP):
        self.keys = IREE.tensor_update(self.keys, k, 0, 0, self.length, 0)
        self.values = IREE.tensor_update(self.values, v, 0, 0, self.length, 0)
        self.length = self.length + IREE.tensor_dim(k, 2)
        keys, values = (
            IREE.tensor_slice(each, 0, (0, HEADS), (0, self.length), (0, WIDTH)) for each in (self.keys, self.values)
        )
        bounds = [keys.dynamic_dim(2) == values.dynamic_dim(2), keys.dynamic_dim(2) <= LENGTH, q.dynamic_dim(2) < 8]
        return self.attend(q, keys, values, constraints=bounds)

    def drop(self, count=AbstractIndex):
        self.length = self.length - count

    @jittable
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v)


def test_a_key_value_cache_fills_to_its_last_slot(deploy):
    with pytest.warns(DeprecationWarning):
        run = deploy(Cache)
    keys = values = torch.empty(1, HEADS, 0, WIDTH)
    for count in (3, 1, 8, 5, 4, 2, 1, 1):
        q, k, v = torch.randn(3, 1, HEADS, count, WIDTH)
        if count >= 8 or keys.shape[2] + count > LENGTH:
            with pytest.raises(InputError, match="at most 7" if count >= 8 else "reaches outside|at most 12"):
                run.append(q, k, v)
            continue
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        torch.testing.assert_close(run.append(q, k, v), functional.scaled_dot_product_attention(q, keys, values))
    run.drop(LENGTH)
    torch.testing.assert_close(run.append(q, k, v), v)


class Grid(CompiledModule):
    grid = export_global(torch.arange(60.0).reshape(3, 4, 5), mutable=True)

    def read(self, a=AbstractIndex, b=AbstractIndex, m=AbstractIndex, n=AbstractIndex):
        return IREE.tensor_slice(self.grid, a, (b, m), (1, n))

    def write(self, x=AbstractTensor(None, None, 5), a=AbstractIndex, b=AbstractIndex):
        self.grid = IREE.tensor_update(self.grid, x, a, b, 0)

    def whole(self):
        return self.grid


@pytest.fixture(scope="module")
def grid(deploy):
    return deploy(Grid)


@given(*[st.integers(-1, 5)] * 4)
def test_blocks_are_read_and_written_exactly_or_refused(grid, a, b, m, n):
    expected = grid.whole()
    if min(a, b, m, n) >= 0 and a < 3 and b + m <= 4 and n < 5:
        assert torch.equal(grid.read(a, b, m, n), expected[a : a + 1, b : b + m, 1 : 1 + n])
    else:
        with pytest.raises(InputError):
            grid.read(a, b, m, n)
    x = torch.randn(max(n, 1), max(m, 1), 5)
    if min(a, b) >= 0 and a + len(x) <= 3 and b + x.shape[1] <= 4:
        grid.write(x, a, b)
        expected[a : a + len(x), b : b + x.shape[1]] = x
    else:
        with pytest.raises(InputError, match=r"reaches outside|at most|out of range"):
            grid.write(x, a, b)
    assert torch.equal(grid.whole(), expected)


def test_the_other_builtins_with_run_time_sizes(deploy):
    class Builtins(CompiledModule):
        def run(self, x=AbstractTensor(None, 6), n=AbstractIndex, f=AbstractF32):
            rows = IREE.tensor_dim(x, 0)
            padded = IREE.tensor_update(IREE.tensor_splat(rows + n, 6, value=f, dtype=torch.float32), x, n, 0)
            filled = IREE.tensor_update(IREE.tensor_empty(rows, 6), x, 0, 0)
            return (
                padded,
                IREE.tensor_reshape(filled, rows * 2, 3),
                IREE.tensor_splat(2, n, value=rows, dtype=torch.int32),
                IREE.tensor_slice(x, rows - 1, (2, 3)),
                IREE.tensor_dim(x, 1, dtype=torch.int32) + x.rank,
            )

    def expected(x, n, f):
        splat = torch.full((2, n), len(x), dtype=torch.int32)
        return torch.cat([torch.full((n, 6), f), x]), x.reshape(-1, 3), splat, x[-1:, 2:5], 8

    run = deploy(Builtins)
    for rows, n in [(1, 0), (4, 1), (2, 5)]:
        assert_same(run.run, expected, torch.randn(rows, 6), n, 2.5)


def test_torch_indexing_with_run_time_positions(deploy):
    def step(cache, x, at):
        cache[at] = x[0]
        cache[at + 1 : at + 1 + x.shape[0]] += x
        return cache[: at + 1].sum(0) + cache[at], torch.arange(at), torch.zeros(at, 2)

    class Indexing(CompiledModule):
        cache = export_global(torch.ones(8, 3), mutable=True)

        def run(self, x=AbstractTensor(2, 3), at=AbstractIndex):
            return step(self.cache, x, at)

    run, cache = deploy(Indexing), torch.ones(8, 3)
    for at in (0, 5, 8, 6, 2):
        if at < 6:
            assert_same(run.run, lambda x, at: step(cache, x, at), torch.randn(2, 3), at)
        else:
            with pytest.raises(InputError):
                run.run(torch.randn(2, 3), at)


def classifier():
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))


def optimizer_step(model, make):
    optimizer = make(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def manual_step(model):
    def step(x, y):
        loss = functional.cross_entropy(model(x), y)
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            parameter.data -= 0.1 * gradient
        return loss.detach()

    return step


STEPS = {
    "manual": manual_step,
    "sgd": lambda model: optimizer_step(model, lambda each: torch.optim.SGD(each, 0.1, momentum=0.9)),
    "adamw": lambda model: optimizer_step(model, lambda each: torch.optim.AdamW(each, 0.01, eps=1e-3)),
}
BATCH, LABELS = AbstractTensor(None, 6), AbstractTensor(None, dtype=torch.int64)


def batch(size):
    return torch.randn(size, 6), torch.randint(3, (size,))


@pytest.mark.parametrize("kind", STEPS)
@torch.enable_grad()
def test_a_training_step_updates_its_parameters(deploy, kind):
    model = classifier()
    step = STEPS[kind](model)
    step(*batch(4))  # gives the optimizer its state

    class Trainer(CompiledModule):
        params = export_parameters(model, mutable=True)

        def train(self, x=BATCH, y=LABELS):
            return jittable(step)(x, y)

        def weights(self):
            return self.params

    before = copy.deepcopy(model.state_dict())
    run = deploy(Trainer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for size in (5, 1, 9):
        assert_same(run.train, step, *batch(size))
    torch.testing.assert_close(run.weights(), dict(model.named_parameters()))


def test_a_functional_training_step(deploy):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).eval()

    def update(params, x, y):
        def loss(params):
            return functional.cross_entropy(torch.func.functional_call(model, params, (x,)), y)

        gradients, value = torch.func.grad_and_value(loss)(params)
        return {name: each - 0.1 * gradients[name] for name, each in params.items()}, value

    class Trainer(CompiledModule):
        params, buffers = export_parameters(model, mutable=True), export_buffers(model)

        def train(self, x=BATCH, y=LABELS):
            self.params, loss = jittable(update)(self.params, x, y)
            return loss

    run, params = deploy(Trainer), dict(model.named_parameters())
    for size in (5, 2, 9):
        params, expected = update(params, *(inputs := batch(size)))
        torch.testing.assert_close(run.train(*inputs), expected)


@pytest.mark.parametrize("fault", ["first step", "zero_grad"])
def test_a_step_that_needs_state_that_it_lacks_is_refused(fault):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9 * (fault == "first step"))

    class Trainer(CompiledModule):
        params = export_parameters(model, mutable=True)

        def train(self, x=AbstractTensor(2, 6)):
            model(x).sum().backward()
            optimizer.step()

    with pytest.raises(TurbineError, match=fault):
        aot.export(Trainer)
    assert not optimizer.state
    assert all(each.grad is None for each in model.parameters())


def test_globals_that_get_one_value_stay_apart(deploy):
    class Snapshot(CompiledModule):
        now, saved = (export_global(AbstractTensor(4), mutable=True) for _ in range(2))

        def save(self):
            self.saved = self.now

        def fill(self, value=AbstractF32):
            self.now = self.saved = IREE.tensor_splat(4, value=value, dtype=torch.float32)

        def poke(self, x=AbstractTensor(None), at=AbstractIndex):
            self.now = IREE.tensor_update(self.now, x, at)

        def take(self, x=AbstractTensor(4)):
            self.saved, before = x, x.clone()
            x.add_(1)
            return before

        def read(self):
            return torch.stack([self.now, self.saved])

    run = deploy(Snapshot)
    for reset, level in ((run.save, 0), (lambda: run.fill(5), 5)):
        reset()
        run.poke(torch.ones(2), 1)
        assert run.read().tolist() == [[level, 1, 1, level], [level] * 4]
    x = torch.zeros(4)
    assert (run.take(x).tolist(), x.tolist(), run.read()[1].tolist()) == ([0] * 4, [1] * 4, [0] * 4)


ASSUMPTIONS = {
    "a reshape": (lambda x, n: IREE.tensor_reshape(x, n, 3) + n, 2, 100),
    "a check": (lambda x, n: (torch._check(n == 3), x + n)[1], 3, 7),
    "a broadcast": (lambda x, n: IREE.tensor_slice(x, (0, n)) * x[:4], 4, 5),
    "a second read": (lambda x, n: IREE.tensor_slice(x, (0, n)) * torch.ones((x[1] + 2).long().item()), 3, 4),
    "a squeeze": (lambda x, n: IREE.tensor_slice(x, (0, n)).squeeze(0), 2, 1),
    "a division": (lambda x, n: x * (12 // n), 5, 0),
}


@pytest.mark.parametrize("name", ASSUMPTIONS)
def test_what_tracing_assumes_of_a_run_time_number_is_checked(deploy, name):
    body, good, bad = ASSUMPTIONS[name]
    module = CompiledModule.create_from_dict(
        "M", {"run": lambda self, x=AbstractTensor(6), n=AbstractIndex: body(x, n)}
    )
    run, x = deploy(module), torch.arange(6.0)
    expected = {
        "a reshape": x.reshape(2, 3) + 2,
        "a check": x + 3,
        "a broadcast": x[:4] ** 2,
        "a second read": x[:3],
        "a squeeze": x[:2],
        "a division": x * 2,
    }
    torch.testing.assert_close(run(x, good), expected[name])
    with pytest.raises(InputError):
        run(x, bad)


def test_a_run_time_length_may_equal_an_input_s(deploy):
    class Masked(CompiledModule):
        def run(self, x=AbstractTensor(8), mask=AbstractTensor(None), n=AbstractIndex):
            return IREE.tensor_slice(x, (0, n)) * mask

    run = deploy(Masked)
    for n in (1, 5, 8):
        assert_same(run, lambda x, mask, n: x[:n] * mask, torch.randn(8), torch.randn(n), n)
    with pytest.raises(InputError):
        run(torch.ones(8), torch.ones(3), 4)


def test_state_in_python_objects_is_refused_and_left_alone():
    model, holder = nn.Linear(2, 2), {"total": (total := torch.zeros(2))}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def rebind(self, x=AbstractTensor(2)):
        holder["total"] = holder["total"] + x

    def scheduled(self, x=AbstractTensor(2)):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        schedule.step()

    for procedure, message in (
        (rebind, "'total'"),
        (scheduled, "'lr'"),
        (lambda self: optimizer.step(), "no gradients"),
    ):
        with pytest.raises(TurbineError, match=message):
            aot.export(CompiledModule.create_from_dict("M", {"run": procedure}))
    assert holder["total"] is total
    assert (optimizer.param_groups[0]["lr"], schedule.last_epoch) == (0.1, 0)


def test_gradients_of_pooling_and_padding(deploy):
    def loss(x):
        parts = [
            functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            functional.avg_pool3d(x, 2, divisor_override=3),
            functional.adaptive_avg_pool2d(x, (3, 5)),
            functional.adaptive_max_pool2d(x, 3),
            functional.max_pool3d(x, 2, 1),
            functional.pad(x, (2, 1, -1, 3), mode="replicate"),
        ]
        return sum(each.square().sum() for each in parts)

    class Gradient(CompiledModule):
        def run(self, x=AbstractTensor(2, 2, 7, 8)):
            return torch.func.grad(loss)(x)

    assert_same(deploy(Gradient), torch.func.grad(loss), torch.randn(2, 2, 7, 8))


def test_a_tree_of_globals_shows_what_a_model_has_assigned(deploy):
    model = nn.Module()
    model.register_buffer("total", torch.zeros(2))

    class Adder(CompiledModule):
        buffers = export_buffers(model, mutable=True)

        def add(self, x=AbstractTensor(2)):
            before = self.buffers["total"] + 0
            assert not torch.compiler.is_exporting() or self.buffers is self.buffers
            model.total = model.total + x
            return torch.stack([before, self.buffers["total"]])

    run = deploy(Adder)
    assert [run(torch.ones(2))[:, 0].tolist() for _ in range(2)] == [[0, 1], [1, 2]]
