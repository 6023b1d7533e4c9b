"""Python arithmetic on dynamic sizes."""

import math

import torch
from torch.export import Dim

from tests.support import Call, assert_same

ANY = {0: Dim.DYNAMIC(min=2), 1: Dim.DYNAMIC(min=2)}


def test_formulas_of_sizes(deploy):
    def forward(x):
        n, m = x.shape
        ratio = n / m
        whole = [n // m, (n - 9) // m, (n - 9) % m, n**3, 2**m, m**n, n << 2, n >> 1, n & m, n | m, abs(n - m)]
        whole += [torch.sym_max(n, m), torch.sym_min(n, 4), torch.sym_ite(n > m, n, -m), round(ratio), round(n / 2)]
        whole += [math.ceil(ratio), math.floor(-ratio), math.trunc(-ratio)]
        real = [ratio, n**0.5, n**-1.5, torch.sym_sqrt(n)]
        return torch.stack([torch.full((), each) for each in whole]), [x * each for each in real]

    run = deploy(Call(forward), torch.ones(6, 4), dynamic_shapes=((ANY,),))
    for shape in [(2, 2), (3, 2), (5, 2), (8, 3), (7, 11), (32, 3)]:
        assert_same(run, forward, torch.randn(shape))


def test_formulas_as_shapes(deploy):
    def forward(x):
        n, m = x.shape
        padded = torch.nn.functional.pad(x, (0, -m % 4))
        return padded.sum(0).cumsum(0), x.new_ones(math.ceil(n * 1.5)), torch.arange(n, 3 * n + m, 3), x.repeat(m, 1)

    run = deploy(Call(forward), torch.ones(6, 5), dynamic_shapes=((ANY,),))
    for shape in [(2, 2), (3, 8), (7, 11)]:
        assert_same(run, forward, torch.randn(shape))
