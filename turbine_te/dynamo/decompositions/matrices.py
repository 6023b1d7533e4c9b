"""Inverses, determinants, linear systems and the exponential of small matrices."""

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.factorizations import (
    householder,
    identity_like,
    in_float64,
    lu_factor,
    permuted,
    solve_triangular,
    times_q,
)
from turbine_te.dynamo.decompositions.tools import check, positions
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten
_MOST_SQUARINGS = 32


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


def _lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    if adjoint:
        x = solve_triangular(lu.mT, solve_triangular(lu.mT, b, upper=False), upper=True, unitriangular=True)
        return permuted(x, pivots, backwards=True)
    return solve_triangular(lu, solve_triangular(lu, permuted(b, pivots), upper=False, unitriangular=True), upper=True)


def _lu_unpack(lu: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> list[Tensor]:
    rank, nothing = torch.sym_min(*lu.shape[-2:]), lu.new_zeros(0)
    parts = [lu[..., :rank].tril(-1) + identity_like(lu, rank), lu[..., :rank, :].triu()]
    order = permuted(identity_like(lu, lu.shape[-2]), pivots, backwards=True) if unpack_pivots else nothing
    return [order, *(parts if unpack_data else [nothing, nothing])]


def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    lu, pivots, status = lu_factor(a, check_errors=check_errors)
    is_vector = b.ndim == 1 or same_shape(b.shape, a.shape[:-1])
    x = _lu_solve(lu, pivots, b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x, lu, pivots, status


def _inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    x, _, _, status = _solve(a, identity_like(a, a.shape[-1]), check_errors=check_errors)
    return x, status


def _determinant(a: Tensor, *, as_logarithm: bool = False) -> tuple[Tensor, ...]:
    lu, pivots, _ = lu_factor(a)
    factors = torch.where(pivots == positions(pivots, -1) + 1, 1, -1) * lu.diagonal(0, -2, -1)
    parts = (factors.sign().prod(-1), factors.abs().log().sum(-1)) if as_logarithm else (factors.prod(-1),)
    return *parts, lu, pivots


def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    vectors, factors = householder(a)
    rank = a.shape[-2] if mode == "complete" else factors.shape[-1]
    return a.new_zeros(0) if mode == "r" else times_q(vectors, factors, identity_like(a, rank)), vectors[
        ..., :rank, :
    ].triu()


def _exponential(a: Tensor) -> Tensor:
    """Taylor's series of the matrix halved until it is small, squared as often. The identity is added last."""
    norm = a.abs().sum((-2, -1), keepdim=True)
    check(~(norm.isfinite() & (norm > 2.0 ** (_MOST_SQUARINGS - 2))), "a matrix is too large for matrix_exp")
    halvings = (norm.log2().ceil() + 2).clamp(0, _MOST_SQUARINGS)
    a, total = a / 2**halvings, torch.zeros_like(a)
    for term in reversed(range(1, 13)):
        total = (a + a @ total) / term
    for step in range(_MOST_SQUARINGS):
        total = torch.where(halvings > step, 2 * total + total @ total, total)
    return total + identity_like(a, a.shape[-1])


def _check_status(status: Tensor, name: str, *, is_matrix: bool) -> None:
    check(status == 0, f"{name} got a matrix that is singular or not positive-definite")


RULES: Rules = {
    aten._linalg_check_errors.default: _check_status,
    **in_float64(
        {
            aten.cholesky_solve.default: _cholesky_solve,
            aten.cholesky_inverse.default: lambda a, upper=False: _cholesky_solve(
                identity_like(a, a.shape[-1]), a, upper
            ),
            aten.linalg_lu_solve.default: _lu_solve,
            aten.lu_unpack.default: _lu_unpack,
            aten.linalg_lu.default: lambda a, pivot=True: _lu_unpack(*lu_factor(a, pivot=pivot)[:2], True, pivot),
            aten._linalg_solve_ex.default: _solve,
            aten.linalg_inv_ex.default: _inverse,
            aten._linalg_det.default: _determinant,
            aten._linalg_slogdet.default: lambda a: _determinant(a, as_logarithm=True),
            aten.linalg_qr.default: _qr,
            aten.linalg_householder_product.default: lambda a, tau: times_q(a, tau, identity_like(a, a.shape[-1])),
            aten.linalg_matrix_exp.default: _exponential,
        }
    ),
}
