"""Cholesky, LU and QR factors of small matrices, and triangular systems. Each column is a step in the graph."""

from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import check, in_float, own_indices, positions, trailing
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
MOST_STEPS = 32


def _steps(*sizes: int) -> range:
    known = [static(size) for size in sizes]
    if None in known or min(known) > MOST_STEPS:  # type: ignore[type-var,operator]
        raise NotImplementedError(f"the matrix must have a fixed size, of at most {MOST_STEPS}; a batch may be dynamic")
    return range(min(known))  # type: ignore[type-var,arg-type]


def _row(x: Tensor, index: int) -> Tensor:
    return x.narrow(-2, index, 1)


def _column(x: Tensor, index: int) -> Tensor:
    return x.narrow(-1, index, 1)


def identity_like(x: Tensor, columns: int) -> Tensor:
    return (positions(x, -2) == torch.arange(columns)).to(x.dtype).expand(*x.shape[:-1], columns)


def _first_failure(is_bad: Tensor) -> Tensor:
    """LAPACK's status: 0, or the place of the first bad pivot, counted from 1."""
    count = is_bad.shape[-1]
    places = torch.nn.functional.pad(torch.where(is_bad, torch.arange(count), count), (0, 1), value=count)
    return ((places.amin(-1) + 1) % (count + 1)).int()


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    rows, x = positions(a, -2), b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    for step in _steps(a.shape[-1])[:: -1 if upper else 1]:
        solved = _row(x, step) if unitriangular else _row(x, step) / _row(_column(a, step), step)
        rest = torch.where(rows < step if upper else rows > step, x - _column(a, step) * solved, x)
        x = torch.where(rows == step, solved, rest)
    return x


def cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    a, columns = a.mT if upper else a, positions(a, -1)
    for step in _steps(a.shape[-1]):
        column = _column(a, step) / _row(_column(a, step), step).sqrt()
        a = torch.where(columns == step, column, torch.where(columns > step, a - column * column.mT, a))
    status = _first_failure(~(a.diagonal(0, -2, -1) > 0))
    if check_errors:
        check(status == 0, "a matrix is not positive-definite")
    return a.tril().mT if upper else a.tril(), status


@own_indices
def _swapped(x: Tensor, step: int, other: Tensor) -> Tensor:
    """Exchanges a row with the one that `other` names for each matrix."""
    rows, other = positions(x, -2), other.long().clamp(0, x.shape[-2] - 1)
    order = torch.where(rows == step, other, torch.where(rows == other, step, rows))
    return x.gather(-2, order.expand(x.shape))


def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns, pivots = positions(a, -2), positions(a, -1), [a.new_zeros(*a.shape[:-2], 0, dtype=torch.int64)]
    for step in _steps(*a.shape[-2:]):
        best = torch.where(rows >= step if pivot else rows == step, _column(a, step).abs(), -1).argmax(-2, keepdim=True)
        a = _swapped(a, step, best)
        corner = _row(_column(a, step), step)
        factors = _column(a, step) / torch.where(corner == 0, 1, corner)
        below = torch.where(columns == step, factors, a - factors * _row(a, step))
        a = torch.where((rows > step) & (columns >= step), below, a)
        pivots.append(best.squeeze(-1) + 1)
    status = _first_failure(a.diagonal(0, -2, -1) == 0)
    if check_errors:
        check(status == 0, "a matrix is singular")
    return a, torch.cat(pivots, -1).int(), status


def permuted(x: Tensor, pivots: Tensor, *, backwards: bool = False) -> Tensor:
    """Makes or undoes the row exchanges of an LU factorization."""
    check((pivots >= 1) & (pivots <= x.shape[-2]), "a pivot is out of range")
    x = x.expand(*torch.broadcast_shapes(x.shape[:-2], pivots.shape[:-1]), *x.shape[-2:])
    for step in _steps(pivots.shape[-1])[:: -1 if backwards else 1]:
        x = _swapped(x, step, trailing(pivots[..., step], 2) - 1)
    return x


def _reflected(x: Tensor, vectors: Tensor, step: int, factor: Tensor) -> Tensor:
    """Applies the Householder reflection that LAPACK keeps below a diagonal element."""
    rows = positions(vectors, -2)
    vector = torch.where(rows > step, _column(vectors, step), (rows == step).to(x.dtype))
    return x - factor * vector * (vector * x).sum(-2, keepdim=True)


def householder(a: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns, factors = positions(a, -2), positions(a, -1), [a.new_zeros(*a.shape[:-2], 0)]
    for step in _steps(*a.shape[-2:]):
        column = _column(a, step)
        top, rest = _row(column, step), torch.where(rows > step, column * column, 0).sum(-2, keepdim=True)
        length = torch.where(rest == 0, top, -torch.copysign((top * top + rest).sqrt(), top))
        factor = torch.where(rest == 0, 0, (length - top) / length)
        below = torch.where(rows > step, column / torch.where(rest == 0, 1, top - length), column)
        a = torch.where(columns == step, torch.where(rows == step, length, below), a)
        a = torch.where(columns > step, _reflected(a, a, step, factor), a)
        factors.append(factor.squeeze(-1))
    return a, torch.cat(factors, -1)


def times_q(vectors: Tensor, factors: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if not left:
        return times_q(vectors, factors, x.mT, True, not transpose).mT
    for step in _steps(factors.shape[-1])[:: 1 if transpose else -1]:
        x = _reflected(x, vectors, step, trailing(factors[..., step], 2))
    return x


def in_float64(rules: Rules) -> Rules:
    return {op: in_float(rule, torch.float64) for op, rule in rules.items()}


def _old_triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


def _old_cholesky(a: Tensor, upper: bool = False) -> Any:
    return cholesky(a, upper=upper, check_errors=True)[0]


RULES: Rules = in_float64(
    {
        aten.linalg_solve_triangular.default: solve_triangular,
        aten.triangular_solve.default: _old_triangular_solve,
        aten.linalg_cholesky_ex.default: cholesky,
        **({aten.cholesky.default: _old_cholesky} if hasattr(aten, "cholesky") else {}),  # torch 2.14 has dropped it
        aten.linalg_lu_factor_ex.default: lu_factor,
        aten.geqrf.default: householder,
        aten.ormqr.default: times_q,
    }
)
