"""Tensors with no elements, no axes, odd strides or no batch, and layers that write in place."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import Call, assert_same

ROWS = ({0: Dim("rows")},)


def test_no_elements(deploy):
    def forward(x, empty):
        reductions = empty.sum(0), empty.mean(), empty.prod(0), (empty > 0).any(), (empty > 0).all(), empty.softmax(1)
        return (
            *reductions,
            torch.cat([empty, x]),
            empty.T @ empty + x[0],
            x[:0].sort()[0],
            x.index_add(0, empty[:, 0].long(), empty),
        )

    inputs = torch.randn(2, 3), torch.ones(0, 3)
    assert_same(deploy(Call(forward), *inputs), forward, *inputs)


def test_a_dynamic_size_of_zero(deploy):
    model = Call(lambda self, x: (self.linear(x).relu().sum(0), x.mean(), (x > 0).all()), linear=nn.Linear(3, 2))
    run = deploy(model, torch.ones(2, 3), dynamic_shapes=(ROWS,))
    for rows in (0, 1, 5):
        assert_same(run, model, torch.randn(rows, 3))


def test_no_axes(deploy):
    def forward(x):
        return nn.functional.normalize(x, dim=0), x.cumprod(0), *x.sort(), *x.median(0), x.var(False), x.nonzero()

    assert_same(deploy(Call(forward), torch.tensor(1.0)), forward, torch.tensor(-2.5))


def test_inputs_that_are_not_contiguous(deploy):
    def forward(x):
        return x.reshape(-1) * 2, x.T.contiguous(), x[::2].cumsum(1)

    run = deploy(Call(forward), torch.ones(4, 6).T)
    for x in (torch.randn(6, 4), torch.randn(4, 6).T, torch.randn(12, 9)[::2, 1:5], torch.randn(4).expand(6, 4)):
        torch.testing.assert_close(run(x), forward(x))


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d])
def test_a_convolution_with_no_batch(deploy, kind):
    model = kind(2, 4, 3, padding=1)
    x = torch.randn(2, *[6] * len(model.kernel_size))
    assert_same(deploy(model, x), model, x)


def test_a_bfloat16_linear_layer(deploy):
    model = nn.Linear(64, 64).bfloat16()
    run = deploy(model, torch.ones(2, 64).bfloat16(), dynamic_shapes=ROWS)
    for rows in (1, 3, 70):
        assert_same(run, model, torch.randn(rows, 64).bfloat16())


def test_activations_in_place(deploy):
    kinds = nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.Mish, nn.SiLU, nn.Hardswish, nn.Hardtanh, nn.RReLU, nn.ReLU6
    model = nn.Sequential(*(layer for kind in kinds for layer in (kind(inplace=True), nn.Linear(4, 4)))).eval()
    assert_same(deploy(model, torch.ones(2, 4), dynamic_shapes=ROWS), model, torch.randn(5, 4))


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_norms_in_training_mode_update_their_statistics(deploy, kind):
    def forward(self, x):
        return self.norm(x), self.norm.running_mean.clone(), self.norm.running_var.clone()

    model = Call(forward, norm=kind(3, affine=True, track_running_stats=True))
    run = deploy(copy.deepcopy(model), torch.randn(2, 3, 5), dynamic_shapes=(ROWS,))
    for rows in (4, 1, 7):
        assert_same(run, model, torch.randn(rows, 3, 5) + 2)


def test_lowering_does_not_narrow_the_dynamic_sizes(deploy):
    def forward(x):
        pooled = nn.functional.max_pool2d(x, 3, 2), nn.functional.adaptive_avg_pool2d(x, 3), x.unfold(3, 3, 2).sum(-1)
        return *pooled, nn.functional.interpolate(x, scale_factor=0.6, mode="bilinear")

    sizes = {2: Dim.AUTO(min=3), 3: Dim.AUTO(min=3)}
    run = deploy(Call(forward), torch.ones(2, 2, 11, 13), dynamic_shapes=((sizes,),))
    for shape in [(5, 5), (6, 6), (7, 5), (12, 12), (9, 30)]:
        assert_same(run, forward, torch.randn(2, 2, *shape))
