"""Models that exercise the CUDA kernels. CI runs them in Triton's interpreter, and `benchmarks.cuda` on a GPU."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import turbine_te as tte
from benchmarks.cuda.trials import Trial, worst_error
from tests.support import RECIPES, Call, awkward_values, randomized
from turbine_te import aot, ops
from turbine_te.ops.cache import attend_to_cache, write_cache

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The relative error that a row may have: the type's rounding, and for FP8 the short sums of the tensor cores.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
FP8_SUMS = 3e-4
ROWS = Dim("rows", min=1)


@dataclass
class Case:
    model: nn.Module
    calls: list[tuple[torch.Tensor, ...]]  # the first is the example
    tolerance: float
    kernels: set[str]
    dynamic_shapes: object = None
    # If each row of the results depends on the same row of the inputs alone: other row counts to call it with.
    row_counts: tuple[int, ...] = ()
    # If it is too deep for FP8 to be reproducible: the unquantized model, from which it must be as far as eager is.
    reference: nn.Module | None = None
    options: dict = field(default_factory=dict)

    def export(self):
        shapes = self.dynamic_shapes or (tuple({0: ROWS} for _ in self.calls[0]) if self.row_counts else None)
        shapes = (shapes,) if shapes and isinstance(self.model, Call) else shapes
        return aot.export(self.model, *self.calls[0], dynamic_shapes=shapes, **self.options)

    def trials(self):
        trials = []
        for inputs in self.calls:
            expected, tolerance = _listed(self.model(*inputs)), self.tolerance
            if self.reference:
                exact = _listed(
                    self.reference(*(each.float() if each.is_floating_point() else each for each in inputs))
                )
                expected, tolerance = exact, tolerance * worst_error(expected, exact)
            trials.append(Trial(list(inputs), expected, tolerance))
        first = trials[0]
        return trials + [Trial(first.inputs, first.expected, first.tolerance, rows) for rows in self.row_counts]


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _side_by_side(*layers):
    return Call(
        lambda self, x: [layer(x[:, : layer.in_features]) for layer in self.layers], layers=nn.ModuleList(layers)
    )


def product(dtype):
    model = _side_by_side(nn.Linear(208, 1288, dtype=dtype), nn.Linear(33, 7, dtype=dtype))
    x = torch.randn(37, 208).to(dtype)
    return Case(model, [(x,)], TOLERANCES[dtype], {"matmul"}, row_counts=(1, 16, 17, 1500))


def recipe(name):
    model = nn.Linear(400, 1288)
    x = torch.randn(37, 400) * torch.logspace(1, -1, 400)
    model = tte.quantize(model, RECIPES[name], **({"calibrate": [x]} if name == "delayed" else {}))
    kernels = {"matmul"} if name == "weight only" else {"matmul", "rows"}
    if name == "current":
        return Case(model, [(x,), (x[:3],), (x.repeat(22, 1),)], FP8_SUMS, kernels, ({0: ROWS},))
    return Case(model, [(x,)], FP8_SUMS, kernels, row_counts=(1, 800 if name in ("mx", "weight only") else 1700))


def long_sums():
    """Positive terms show most what a short running sum loses."""
    layer = nn.Linear(4096, 136, bias=False)
    layer.weight.abs_()
    return Case(tte.quantize(layer), [(torch.rand(9, 4096),)], 1e-3, {"matmul", "rows"}, row_counts=(70, 9000))


def mixed_operands():
    weight = torch.randn(70, 200) * torch.logspace(-1, 1, 200)
    scale = ops.dynamic_scale(weight, (16,))

    def products(self, x, codes):
        scale = ops.dynamic_scale(x, (0,), E5M2)
        return [
            ops.scaled_matmul(x.bfloat16(), self.codes),
            ops.scaled_matmul(x.half(), self.codes),
            ops.scaled_matmul(x.half(), self.codes.bfloat16()),
            ops.scaled_matmul(codes, self.codes),
            ops.scaled_matmul(ops.quantize(x, scale, (0,), E5M2), self.codes, scale, self.scale, None, (0,), (16,)),
        ]

    model, x = Call(products, codes=ops.quantize(weight, scale, (16,)), scale=scale), torch.randn(70, 200)
    return Case(model, [(x, (x * 30).to(E4M3))], FP8_SUMS, {"matmul", "rows"})


def activations():
    functions = [torch.relu, functional.gelu, partial(functional.gelu, approximate="tanh")]
    functions += [functional.silu, torch.sigmoid, torch.tanh]
    layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in functions)
    for layer in layers:
        layer.weight.copy_(torch.eye(2))
    model = Call(lambda self, x: [f(layer(x)) for f, layer in zip(functions, self.layers, strict=True)], layers=layers)
    sizes = torch.cat([torch.logspace(-8, 2.5, 250), torch.tensor([0, 1e10, 1e15, torch.nan])])
    return Case(model, [(torch.stack([sizes, -sizes], 1),)], 2e-6, {"matmul"})


def gates_and_residuals():
    def block(self, x):
        hidden = functional.silu(self.gate(x)) * self.up(x)
        return hidden, x + self.down(hidden)

    model = Call(block, gate=nn.Linear(48, 80), up=nn.Linear(48, 80), down=nn.Linear(80, 48))
    return Case(model, [(torch.randn(2, 9, 48),)], 1e-5, {"matmul"})


def joint_products():
    """Four products of the same few rows, one of them with no bias, and a fifth whose weight is not yet there."""

    def products(self, x):
        results = [layer(x) for layer in self.layers]
        return *results, functional.linear(x, results[1].repeat(2, 1)[:, :1] * x[:1])

    layers = nn.ModuleList(nn.Linear(200, columns, bias=columns != 7) for columns in (70, 7, 33, 40))
    return Case(Call(products, layers=tte.quantize(layers)), [(torch.randn(3, 200),)], FP8_SUMS, {"matmul", "rows"})


def fused_fp8_epilogue():
    model = Call(
        lambda self, x, gate, skip: functional.gelu(self.layer(x), approximate="tanh") * gate + skip,
        layer=tte.quantize(nn.Linear(256, 1288, dtype=torch.bfloat16)),
    )
    inputs = tuple(torch.randn(21, width).bfloat16() for width in (256, 1288, 1288))
    return Case(model, [inputs], TOLERANCES[torch.bfloat16], {"matmul", "rows"}, row_counts=(2, 3500))


def every_code():
    """Times one, each code comes out as it is."""

    def products(self, x, y, ones):
        pairs = ((x, E4M3), (y, E5M2))
        coded = [ops.scaled_matmul(ops.quantize(v, self.scale, dtype=f), self.one, self.scale) for v, f in pairs]
        return [*coded, ops.scaled_matmul(ones, self.codes)]

    codes = torch.arange(256, dtype=torch.uint8).view(E4M3).reshape(256, 1)
    model = Call(products, scale=torch.ones(()), one=torch.ones(1, 1).to(E4M3), codes=codes)
    x, y = (torch.from_numpy(awkward_values(each)).reshape(-1, 1) for each in (E4M3, E5M2))
    return Case(model, [(x, y, torch.ones(1, 1).bfloat16())], 0, {"matmul", "rows"})


def _through_identity(x, identity, block, **rule):
    scale = ops.dynamic_scale(x, block, **rule)
    return ops.scaled_matmul(ops.quantize(x, scale, block), identity, scale, x_block=block)


def dynamic_scales():
    rules = [((0,), {}), ((0,), {"amax_bound": 2.0}), ((32,), {"power_of_two": True}), ((128,), {})]
    model = Call(
        lambda self, x: [_through_identity(x, self.identity, block, **rule) for block, rule in rules],
        identity=torch.eye(200).to(E4M3),
    )
    x = torch.randn(70, 200) * torch.logspace(-20, 20, 70)[:, None]
    x[1, 3], x[2, 5], x[3], x[4] = torch.nan, torch.inf, 0, x[35] * 1e-42
    return Case(model, [(x,)], 0, {"matmul", "rows"})


def fused_norm_codes():
    """Whatever the norm's rounding, the codes are exactly those of its result."""

    def difference(self, x):
        normalized = self.norm(x)
        scale = ops.dynamic_scale(-normalized, (0,))
        apart = ops.dequantize(ops.quantize(-normalized, scale, (0,)), scale, (0,))
        return _through_identity(normalized, self.identity, (0,)) != -apart

    model = Call(difference, norm=randomized(nn.LayerNorm(200)).bfloat16(), identity=torch.eye(200).to(E4M3))
    return Case(model, [(torch.randn(70, 200).bfloat16(),)], 0, {"matmul", "rows"})


def norms(dtype):
    layers = [nn.LayerNorm(5000), nn.RMSNorm(77), nn.LayerNorm(8, elementwise_affine=False), nn.RMSNorm(1)]
    model = Call(
        lambda self, x: [norm(x[:, : norm.normalized_shape[0]]) for norm in self.layers],
        layers=randomized(nn.ModuleList(layers)).to(dtype),
    )
    return Case(model, [((torch.randn(5, 5000) + 3).to(dtype),)], TOLERANCES[dtype], {"rows"}, row_counts=(1, 33))


def odd_addresses():
    def sliced(self, flat):
        product = self.layer(flat[1:].reshape(-1, 64))
        return product, torch.cat([flat[:3], self.norm(flat[:-1].reshape(-1, 64)).reshape(-1)])

    model = Call(sliced, layer=nn.Linear(64, 64), norm=nn.LayerNorm(64))
    return Case(model, [(torch.randn(64 * 70 + 1),)], 1e-5, {"matmul", "rows"})


def attention(dtype, depth, value_depth=None):
    def attend(q, k, v, seen, bias):
        run = partial(functional.scaled_dot_product_attention, q, k, v, enable_gqa=True)
        return run(is_causal=True), run(seen), run(bias, scale=-0.1)

    def inputs(batch, queries, keys):
        shapes = (4, queries, depth), (2, keys, depth), (2, keys, value_depth or depth)
        seen, bias = torch.rand(batch, 1, queries, keys) < 0.7, torch.randn(4, 1, keys).to(dtype)
        seen[:, :, 0], bias[..., 1::3] = False, torch.finfo(dtype).min
        return (*(torch.randn(batch, *shape).to(dtype) for shape in shapes), seen, bias)

    batch, queries, keys = Dim("batch"), Dim("queries"), Dim("keys")
    shapes = ({0: batch, 2: queries}, *[{0: batch, 2: keys}] * 2, {0: batch, 2: queries, 3: keys}, {2: keys})
    calls = [inputs(2, 5, 9), inputs(1, 1, 140), inputs(1, 150 if dtype != torch.float32 else 40, 131)]
    return Case(Call(attend), calls, 2 * TOLERANCES[dtype], {"attention"}, shapes)


def attention_in_place():
    """Query, key and value are parts of one projection, with the sequence first."""

    def attend(x):
        q, k, v = (part.permute(1, 2, 0, 3) for part in x.unflatten(-1, (2, 3, 32)).unbind(-2))
        whole = functional.scaled_dot_product_attention(q, k, v).permute(2, 0, 1, 3).flatten(2)
        return whole, functional.scaled_dot_product_attention(q[0, :, :2], k[1], v[1])

    calls = [(torch.randn(length, 2, 192).half(),) for length in (7, 270)]
    return Case(Call(attend), calls, 2e-3, {"attention"}, ({0: Dim.DYNAMIC},))


def cached_attention(dtype, heads, key_heads, depth, value_depth=None, capacity=300, **options):
    """One token, which is split over the keys, and then several. The slots that are not yet filled hold NaN."""

    def append(query, key, value, keys, values, filled):
        position, results = filled.item(), []
        torch._check(position >= 0)
        for part in (slice(1), slice(1, None)):
            keys, values = write_cache(keys, key[:, part], position), write_cache(values, value[:, part], position)
            results.append(attend_to_cache(query[:, part], keys, values, position, 2 * depth**-0.5, **options))
            position = position + 1
        return *results, keys, values

    def inputs(filled, tokens):
        sizes = (heads, depth), (key_heads, depth), (key_heads, value_depth or depth)
        caches = [torch.randn(1, capacity, *each).to(dtype) for each in sizes[1:]]
        for cache in caches:
            cache[:, filled:] = torch.nan
        return *(torch.randn(1, tokens, *each).to(dtype) for each in sizes), *caches, torch.tensor(filled)

    calls, shapes = [inputs(0, 5), inputs(64, 41), inputs(capacity - 3, 3)], (*[{1: Dim.DYNAMIC}] * 3, *[None] * 3)
    kernels = {"cache_write", "cached_attention", "merge"}
    return Case(Call(append), calls, 2 * TOLERANCES[dtype], kernels, shapes)


def transformer_layer():
    layer = randomized(tte.nn.TransformerLayer(128, 256, 2, activation="swiglu", params_dtype=torch.bfloat16))
    model, calls = tte.quantize(layer), [(torch.randn(length, 2, 128).bfloat16(),) for length in (5, 70)]
    kernels, options = {"matmul", "rows", "attention"}, {"external_params": True}
    return Case(model, calls, 1.5, kernels, ({0: Dim("length", max=512)},), reference=layer.float(), options=options)


CASES = {
    **{f"{dtype}".replace("torch.", "product "): partial(product, dtype) for dtype in TOLERANCES},
    **{f"recipe {name}": partial(recipe, name) for name in RECIPES},
    "long sums": long_sums,
    "mixed operands": mixed_operands,
    "activations": activations,
    "gates and residuals": gates_and_residuals,
    "joint products": joint_products,
    "fused FP8 epilogue": fused_fp8_epilogue,
    "every code": every_code,
    "dynamic scales": dynamic_scales,
    "fused norm codes": fused_norm_codes,
    "norms float32": partial(norms, torch.float32),
    "norms bfloat16": partial(norms, torch.bfloat16),
    "odd addresses": odd_addresses,
    "attention bfloat16": partial(attention, torch.bfloat16, 128),
    "attention float16": partial(attention, torch.float16, 20, 72),
    "attention float32": partial(attention, torch.float32, 64),
    "attention wide": partial(attention, torch.bfloat16, 256),
    "attention in place": attention_in_place,
    "cache bfloat16": partial(cached_attention, torch.bfloat16, 6, 2, 128),
    "cache float16": partial(cached_attention, torch.float16, 20, 1, 20, 72, window=70, soft_cap=1.5),
    "cache float32": partial(cached_attention, torch.float32, 2, 2, 64, capacity=130, window=37),
    "cache wide": partial(cached_attention, torch.bfloat16, 2, 1, 256, soft_cap=50.0),
    "transformer layer": transformer_layer,
}


def make(name, cases=CASES):
    torch.manual_seed(0)
    with torch.no_grad():
        return cases[name]()
