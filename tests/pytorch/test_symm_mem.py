"""PyTorch's fused ops after `route_symm_mem`. Here its own kernels only say that they ran."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from numbers_for_tests import (
    DEVICE,
    E4M3,
    GATHER,
    RANK,
    RANKS,
    SCATTER,
    Problem,
    assert_same,
    expect_report,
    row_scales,
    scale,
)

import te_overlap
import te_overlap.torch as overlap

OPS = torch.ops.symm_mem
LEADING = (2 * RANKS, 3 * RANKS)
BF16 = torch.bfloat16


class ReachedPyTorch(Exception):
    pass


@pytest.fixture(scope="module", autouse=True)
def routed():
    def pytorchs_kernel(*arguments, **options):
        raise ReachedPyTorch(arguments, options)

    library = torch.library.Library("symm_mem", "IMPL")
    for name in ("all_gather_{}matmul", "{}matmul_reduce_scatter"):
        for scaled in ("", "scaled_"):
            op = f"fused_{name.format(scaled)}"
            library.impl(op, pytorchs_kernel, DEVICE.type.upper(), allow_override=True)
    overlap.route_symm_mem()
    overlap.route_symm_mem()
    return library


def world():
    return dist.group.WORLD.group_name


def on_meta(value):
    if isinstance(value, list):
        return [on_meta(it) for it in value]
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def layouts(value):
    if isinstance(value, list | tuple):
        return [layouts(it) for it in value]
    return None if value is None else (value.shape, value.stride(), value.dtype)


def call(op, *arguments, **options):
    """Compiled code takes the result to be laid out as the op's meta kernel says."""
    result = op(*arguments, **options)
    assert layouts(result) == layouts(op(*on_meta(list(arguments)), **options))
    return result


def by_name(op, **given):
    """From 2.16 on, these ops are told the kind of each scale, and take none for the result."""
    given |= {"group_name": world(), "result_scale": None}
    given |= {f"{kind}_type_{side}": 0 for kind in ("scaling", "swizzle") for side in "ab"}
    given["scaling_type_a"] = given["scaling_type_b"] = int(given["A_scale"].dim() > 0)
    return call(op, *(given[argument.name] for argument in op.default._schema.arguments))


def gather_scaled(a, bs, a_scale, dim, dtypes, biases=None, b_scales=None):
    nothing, op = [None] * len(bs), OPS.fused_all_gather_scaled_matmul
    given = {"A_scale": a_scale, "B_scales": b_scales or [scale(0.5)] * len(bs), "gather_dim": dim}
    given |= {"biases": biases or nothing, "result_scales": nothing, "out_dtypes": dtypes}
    return by_name(op, A=a, Bs=bs, use_fast_accum=[True] * len(bs), **given)


def scatter_scaled(a, b, dims, shape, a_scale=None, b_scale=None, bias=None, out_dtype=BF16):
    scales = (scale(4), scale(0.5)) if a_scale is None else (a_scale, b_scale)
    given = {"A_scale": scales[0], "B_scale": scales[1]}
    given |= {"orig_scatter_dim": dims[0], "scatter_dim_after_maybe_reshape": dims[1]}
    given |= {"output_shape": list(shape), "bias": bias, "out_dtype": out_dtype}
    op = OPS.fused_scaled_matmul_reduce_scatter
    return by_name(op, A=a, B=b, reduce_op="sum", use_fast_accum=False, **given)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("return_a", [False, True])
@pytest.mark.parametrize("widths", [[16], [16, 48, 32]])
def test_all_gather(dim, return_a, widths, calls):
    problems = [Problem(GATHER, LEADING, m=m, dim=dim) for m in widths]
    a, bs = problems[0].a(), [problem.b() for problem in problems]
    gathered, results = call(OPS.fused_all_gather_matmul, a, bs, dim, world(), return_A=return_a)
    if return_a:
        assert_same(gathered, torch.cat(problems[0].all_a, dim))
    for result, problem in zip(results, problems, strict=True):
        assert_same(result, problem.wanted)
    assert calls() == 1


def test_autocast_changes_no_result_of_an_all_gather():
    problem = Problem(GATHER)
    with torch.autocast(DEVICE.type, torch.float16):
        _, results = OPS.fused_all_gather_matmul(problem.a(), [problem.b()] * 2, 0, world())
    for result in results:
        assert_same(result, problem.wanted, BF16)


@pytest.mark.parametrize("dim", [0, 1])
def test_scaled_all_gather(dim, calls):
    problems = [Problem(GATHER, LEADING, m=m, dim=dim) for m in (48, 32, 16)]
    bs, bias = [problem.b(E4M3) for problem in problems], torch.ones(48, device=DEVICE, dtype=BF16)
    dtypes = [BF16, torch.float32, torch.float16]
    a = problems[0].a(E4M3)
    gathered, results = gather_scaled(a, bs, scale(4), dim, dtypes, [bias, None, None])
    assert_same(gathered.float(), torch.cat(problems[0].all_a, dim))
    for result, problem, added in zip(results, problems, (1, 0, 0), strict=True):
        assert_same(result, 2 * problem.wanted + added)
    assert calls() == 1


@pytest.mark.parametrize("leading, dim", [(LEADING, 0), (LEADING, 1), ((1,), 0)])
@pytest.mark.parametrize("is_replicated", [False, True])
def test_all_gather_with_row_scales(leading, dim, is_replicated, calls):
    problems = [Problem(GATHER, leading, m=m, dim=dim) for m in (32, 48)]
    first, second = (problem.by_rows() for problem in problems)
    all_scales = torch.cat([row_scales(*leading, 1, seed=rank) for rank in range(RANKS)], dim)
    a_scale = all_scales if is_replicated else first["a_scale"]
    bs, b_scales = ([it[name] for it in (first, second)] for name in ("b", "b_scale"))
    biases = [torch.ones(problem.m, device=DEVICE, dtype=BF16) for problem in problems]
    gathered, results = gather_scaled(first["a"], bs, a_scale, dim, [BF16] * 2, biases, b_scales)
    assert_same(gathered.float() * all_scales, torch.cat(problems[0].all_a, dim))
    for result, problem in zip(results, problems, strict=True):
        assert_same(result, problem.wanted + 1)
    assert calls() == 1


def test_the_scale_of_a_single_row_travels_also_beside_one_scale_for_the_weight():
    problem, op = Problem(GATHER, (1,)), OPS.fused_all_gather_scaled_matmul
    if "scaling_type_a" in str(op.default._schema):
        pytest.skip("this release wants one kind of scale for both")
    given, nothing = problem.by_rows(), [None]
    scales, options = (given["a_scale"], [scale(1)]), (nothing, nothing, [BF16], [False])
    _, (result,) = op(given["a"], [problem.b(E4M3)], *scales, 0, world(), *options)
    assert_same(result, problem.wanted)


@pytest.mark.parametrize("leading, dim", [(LEADING, 0), (LEADING, 1), ((1, 2 * RANKS), 1)])
@pytest.mark.parametrize("reduce_op", ["sum", "avg"])
def test_reduce_scatter(leading, dim, reduce_op, calls):
    problem, factor = Problem(SCATTER, leading, dim=dim), RANKS if reduce_op == "avg" else 1
    a, b = factor * problem.a(), problem.b()
    result = call(OPS.fused_matmul_reduce_scatter, a, b, reduce_op, dim, world())
    assert_same(result, problem.wanted)
    assert calls() == 1


@pytest.mark.parametrize(
    "leading, dim, is_flat",
    [
        *((LEADING, dim, is_flat) for dim in (0, 1) for is_flat in (False, True)),
        ((1, 2 * RANKS), 1, True),
        ((2, 3, RANKS), 2, False),
    ],
)
def test_scaled_reduce_scatter(leading, dim, is_flat, calls):
    problem = Problem(SCATTER, leading, dim=dim)
    a = problem.a(E4M3).flatten(0, -2) if is_flat else problem.a(E4M3)
    result = scatter_scaled(a, problem.b(E4M3), (dim, 0 if is_flat else dim), (*leading, 48))
    assert_same(result, 2 * problem.wanted)
    given = problem.by_rows()
    if is_flat:
        given |= {name: given[name].flatten(0, -2) for name in ("a", "a_scale")}
    result = scatter_scaled(dims=(dim, 0 if is_flat else dim), shape=(*leading, 48), **given)
    assert_same(result, problem.wanted)
    assert calls() == 2


def test_a_bias_on_one_rank_alone(calls):
    problem, bias = Problem(SCATTER, LEADING), torch.ones(48, device=DEVICE, dtype=BF16)
    a, b, shape = problem.a(E4M3), problem.b(E4M3), (*LEADING, 48)
    result = scatter_scaled(a, b, (0, 0), shape, bias=bias if RANK == 1 else None)
    assert_same(result, 2 * problem.wanted + 1)
    bias.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="bias needs a storage"):
        scatter_scaled(a, b, (0, 0), shape, bias=bias)
    assert calls() == 1


def test_what_pytorchs_pipeline_would_scatter_wrongly_takes_its_plain_collective(monkeypatch):
    def plain(*arguments):
        raise LookupError(len(arguments))

    monkeypatch.setattr(symm_mem, "_fused_scaled_matmul_reduce_scatter_fallback", plain)
    problem = Problem(SCATTER, LEADING, dim=1)
    flat = problem.a(E4M3).flatten(0, 1)
    count = len(OPS.fused_scaled_matmul_reduce_scatter.default._schema.arguments)
    with pytest.raises(LookupError, match=str(count)):
        scatter_scaled(flat, problem.b(E4M3), (1, 0), (*LEADING, 48), out_dtype=E4M3)


def test_ranks_may_have_weights_of_different_widths(calls):
    problem = Problem(GATHER, m=17)
    width = 17 if RANK == 0 else 16
    _, (result,) = OPS.fused_all_gather_matmul(problem.a(), [problem.b()[:, :width]], 0, world())
    assert_same(result, problem.wanted[:, :width])
    assert calls() == 1


def test_what_is_not_served_is_left_to_pytorch(calls):
    problem = Problem(SCATTER, LEADING)
    a, b, a8, b8 = problem.a(), problem.b(), problem.a(E4M3), problem.b(E4M3)
    by_row, shape = torch.ones(*LEADING, 1, device=DEVICE), (*LEADING, 48)
    gather, scatter = OPS.fused_all_gather_matmul, OPS.fused_matmul_reduce_scatter
    for unserved in [
        lambda: gather(a, [b.repeat(RANKS, 1)], 2, world()),
        lambda: gather(a, [b], -2, world()),
        lambda: gather(a, [], 0, world()),
        lambda: gather(a, [b, b.T], 0, world()),
        lambda: gather(a, [b, b.clone().requires_grad_()], 0, world()),
        lambda: gather(a.double(), [b.double()], 0, world()),
        lambda: gather_scaled(a8, [b8], by_row.repeat(1, 1, 2), 0, [BF16]),
        lambda: gather_scaled(a8, [b8], scale(1), 0, [BF16], b_scales=[row_scales(1, 48)]),
        lambda: gather_scaled(a8, [b8], scale(1), 0, [None]),
        lambda: gather_scaled(a, [b8], scale(1), 0, [BF16]),
        lambda: scatter(a, b, "sum", 2, world()),
        lambda: scatter(a, b, "max", 0, world()),
        lambda: scatter(a.clone().requires_grad_(), b, "sum", 0, world()),
        lambda: scatter(a[1:], b, "sum", 0, world()),
        lambda: scatter(a.half(), b.half(), "avg", 0, world()),
        lambda: scatter_scaled(a8, b8, (0, 0), shape, by_row[1:], row_scales(1, 48)),
        lambda: scatter_scaled(a8, b8, (0, 0), shape, bias=b[0].half()),
        lambda: scatter_scaled(a8, b8, (0, 0), shape, out_dtype=None),
    ]:
        with pytest.raises(ReachedPyTorch):
            unserved()
    with symm_mem._test_mode(), pytest.raises(ReachedPyTorch) as reached:
        gather(a, [b], 1, world(), return_A=False)
    (given_a, _, dim, name), options = reached.value.args
    assert (given_a is a, dim, name, options) == (True, 1, world(), {"return_A": False})
    assert calls() == 0
    problem.check()


def test_a_rank_that_alone_got_pytorchs_error_is_reported(own_group):
    problem, name = Problem(SCATTER), own_group.group_name
    a, b = problem.a(), problem.b()
    if RANK == 0:
        with pytest.raises(ReachedPyTorch):
            OPS.fused_matmul_reduce_scatter(a, b.T, "sum", 0, name)
    expect_report("different call", lambda: OPS.fused_matmul_reduce_scatter(a, b, "sum", 0, name))


def test_tf32_is_left_to_pytorch(request):
    problem = Problem(SCATTER, m=72)
    arguments = problem.a(torch.float32), problem.b(torch.float32), "sum", 0, world()
    assert_same(OPS.fused_matmul_reduce_scatter(*arguments), problem.wanted)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with pytest.raises(ReachedPyTorch):
        OPS.fused_matmul_reduce_scatter(*arguments)
    layers = json.loads(te_overlap.report("json"))["layers"]
    reasons = {it["name"]: [f["reason"] for f in it["not_overlapped"]] for it in layers}
    assert "the input is fp32, and TF32 is on" in reasons["weight 32 x 72"]


def test_async_tp_that_inductor_has_made(calls, monkeypatch):
    """The program has plain collectives, and never names a fused op."""
    collectives, group = torch.distributed._functional_collectives, dist.group.WORLD

    def mlp(a, b):
        hidden = (collectives.all_gather_tensor(a, 0, group) @ b).relu()
        return collectives.reduce_scatter_tensor(hidden @ b.T, "sum", 0, group)

    problem = Problem(GATHER, k=16, m=16)
    whole = torch.cat(problem.all_a)
    wanted = sum((whole @ b).relu() @ b.T for b in problem.all_b).chunk(RANKS)[problem.own]
    # Inductor's pass asks for it, and a build for the CPU has none.
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    compiled = torch.compile(mlp, fullgraph=True, options={"_micro_pipeline_tp": True})
    assert_same(compiled(problem.a(), problem.b()), wanted)
    assert calls() == 2


def test_no_graph_that_was_cached_before_routing_is_taken_in_any_thread():
    with ThreadPoolExecutor() as pool:
        tag = pool.submit(lambda: torch.compiler.config.cache_key_tag).result()
    assert tag == torch.compiler.config.cache_key_tag and tag.count("te-overlap") == 1
