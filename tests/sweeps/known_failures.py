"""The operators that export may refuse, and why. A wrong result or a crash is never expected."""

from tests.sweeps.outcomes import NOT_CAPTURED, REFUSED, RIGHT

REFUSALS = {
    **dict.fromkeys(("svd", "pinverse", "norm.nuc"), "singular values take an iteration that runs until it converges"),
    "histogramdd": "it has no rule",
    "hash_tensor": "it needs the bits of floats, which ONNX cannot read",
}
REFUSALS_IF_DYNAMIC = dict.fromkeys(
    (
        *("cholesky", "cholesky_inverse", "cholesky_solve", "triangular_solve"),
        *("lu", "lu_solve", "lu_unpack", "logdet", "geqrf", "ormqr", "qr"),
    ),
    "each column of the matrix is a step in the graph, so only the batch may be dynamic",
)


def is_expected(name, outcome, *, dynamic):
    may_refuse = name in REFUSALS or (dynamic and name in REFUSALS_IF_DYNAMIC)
    return outcome.kind in (RIGHT, NOT_CAPTURED) or (outcome.kind == REFUSED and may_refuse)
