"""IREE writes in place wherever it can, and misses some of the readers that this disturbs."""

import random

import pytest
import torch
from torch.export import Dim

from tests.support import Call, assert_same

SHAPE = (300, 64)
ORDER = torch.randperm(300, generator=torch.Generator().manual_seed(0))[:200]
# Pairs of regions with equal shapes.
REGIONS = [
    (slice(1, None), slice(None, -1)),
    (slice(None, -1), slice(1, None)),
    ((slice(None), slice(1, None)), (slice(None), slice(None, -1))),
    ((slice(2, None), slice(None, 32)), (slice(None, -2), slice(16, 48))),
    (0, 0),
    (3, 4),
    (ORDER, slice(200)),
    (slice(200), ORDER),
]
CHANGES = [
    torch.clone,
    lambda part: part * 2,
    lambda part: part.flip(0),
    lambda part: part.reshape(-1).clone().view(part.shape),
]


def program(seed):
    """A few writes among three tensors, with values read before the writes and used after them."""
    chooser = random.Random(seed)
    steps = [
        (chooser.randrange(3), chooser.choice(REGIONS), chooser.choice(CHANGES), chooser.random()) for _ in range(4)
    ]

    def forward(self, x):
        tensors, kept = [self.state, x, x + self.state], []
        for index, (written, read), change, luck in steps:
            target = tensors[index]
            kept.append(target[written].clone())
            target[written] = change((target if luck < 0.75 else tensors[index - 1])[read])
        return [each + 1 for each in kept], kept[0], tensors[2], self.state * 1

    return Call(forward, state=torch.randn(SHAPE))


@pytest.mark.parametrize("seed", range(16))
def test_random_programs(deploy, seed):
    model = program(seed)
    run = deploy(model, torch.ones(SHAPE))
    for _ in range(2):
        assert_same(run, model, torch.randn(SHAPE))


def shift_right(x):
    y = x.clone()
    y[:, 1:] = x[:, :-1]
    return y


def test_a_shifted_copy(deploy):
    assert_same(deploy(Call(shift_right), torch.ones(2, 40)), shift_right, torch.randn(2, 40))
    run = deploy(Call(shift_right), torch.ones(2, 40), dynamic_shapes=(({0: Dim.AUTO, 1: Dim.AUTO(min=3)},),))
    assert_same(run, shift_right, torch.randn(500, 70))


def test_a_sliding_cache_and_a_shifted_weight(deploy):
    def forward(self, x):
        self.cache[:-1] = self.cache[1:].clone()
        self.cache[-1] = x
        shifted = self.fixed.clone()
        shifted[1:] = self.fixed[:-1]
        return self.cache + shifted

    model = Call(forward, cache=torch.randn(5000, 256), fixed=torch.randn(5000, 256))
    run = deploy(model, torch.ones(256))
    for _ in range(3):
        assert_same(run, model, torch.randn(256))


def test_a_whole_tensor_written_into_itself(deploy):
    def forward(self, x, order):
        self.state[order] = self.state.clone()
        self.places[self.places.clone()] = order
        y = x.index_put((order[:1],), x[3] * 2)
        return y.index_add(0, order, y), self.state * 1, self.places * 1

    model = Call(forward, state=torch.randn(7, 19), places=torch.randperm(7))
    run = deploy(model, torch.ones(7, 19), torch.arange(7))
    for _ in range(2):
        assert_same(run, model, torch.randn(7, 19), torch.randperm(7))
