"""Results and gradients, which are exact."""

import ctypes
import gc
import sys
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from numbers_for_tests import (
    DEVICE,
    E4M3,
    E5M2,
    GATHER,
    RANK,
    RANKS,
    REDUCE,
    SCATTER,
    Problem,
    assert_same,
    drawn,
    each_function,
    needs_gpu,
    row_scales,
    scale,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import te_overlap
from te_overlap.torch import _groups


@each_function
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("b_is_row_major", [False, True])
def test_each_type_and_layout_with_gradients(function, dtype, b_is_row_major, calls):
    problem = Problem(function)
    a, b = problem.a(dtype), problem.b(dtype)
    a, b = a.requires_grad_(), (b.contiguous() if b_is_row_major else b).requires_grad_()
    result = function(a, b)
    assert result.dtype == dtype
    problem.check_backward(result, a, b)
    assert calls() == (1 if function is REDUCE else 2)


def test_te_is_neither_needed_nor_replaced():
    Problem(GATHER).check()
    assert "transformer_engine" not in sys.modules
    assert te_overlap.active() and not hasattr(ctypes.CDLL(None), "nvte_overlap_version")


@pytest.mark.parametrize("function", [GATHER, SCATTER])
@pytest.mark.parametrize("dim", [0, 1, 2, -2])
def test_any_dimension_but_the_last(function, dim):
    problem = Problem(function, (RANKS, 2 * RANKS, 3 * RANKS), k=5, m=3, dim=dim)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    problem.check_backward(problem.run(a, b), a, b)


@pytest.mark.parametrize("leading", [(1,), (RANKS + 1,), (1, 5)])
def test_an_all_reduce_takes_any_number_of_rows(leading):
    Problem(REDUCE, leading).check()


@each_function
@pytest.mark.parametrize("k, m", [(1, 8), (8, 1), (1, 1)])
def test_widths_of_one(function, k, m):
    problem = Problem(function, k=k, m=m)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    problem.check_backward(function(a, b), a, b)


def strewn(tensor):
    """The same values, with gaps and at an odd address."""
    room = tensor.new_zeros((len(tensor), 2 * tensor.shape[1] + 1))
    return room[:, 1::2].copy_(tensor)


def shifted(tensor):
    """The same values, dense and at an odd address."""
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@each_function
@pytest.mark.parametrize("place", [strewn, shifted])
def test_operands_may_lie_anywhere(function, place):
    problem = Problem(function)
    assert_same(function(place(problem.a()), place(problem.b())), problem.wanted)
    a, b = place(problem.a(E4M3)), place(problem.b(E4M3))
    result = function(a, b, a_scale=shifted(scale(2)), b_scale=shifted(scale(4)))
    assert_same(result, 8 * problem.wanted)


@each_function
def test_a_result_in_fp32(function):
    problem = Problem(function)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    result = function(a, b, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    problem.check_backward(result, a, b)


@each_function
@pytest.mark.parametrize(
    "a_type, b_type, out_dtype",
    [(E4M3, E4M3, None), (E5M2, E4M3, torch.float16), (E4M3, E5M2, torch.float32)],
)
def test_fp8_with_scales_that_change(function, a_type, b_type, out_dtype):
    problem = Problem(function)
    # All are kept, so each has an address of its own.
    scales = [(scale(a), scale(b).view(1, 1)) for a, b in [(2, 0.25), (0.5, 8)]]
    for a_scale, b_scale in scales:
        a, b = problem.a(a_type), problem.b(b_type)
        result = function(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=out_dtype)
        factor = (a_scale * b_scale).item()
        assert_same(result, factor * problem.wanted, out_dtype or torch.bfloat16)


@pytest.mark.parametrize("function", [SCATTER, REDUCE])
def test_each_rank_of_a_sum_has_scales_of_its_own(function):
    problem, mine = Problem(function), 2**RANK
    a = (problem.a() / mine).to(E4M3)
    result = function(a, problem.b(E4M3), a_scale=scale(mine), b_scale=scale(1))
    assert_same(result, problem.wanted)


@each_function
def test_wide_operands_with_scales_are_multiplied_in_fp8_and_have_gradients(function):
    problem = Problem(function)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    problem.check_backward(function(a, b, a_scale=scale(0.125), b_scale=scale(4)), a, b)
    # E4M3 has no 1.03125, and nothing above 448.
    rounded = function(1.03125 * a, 1000 * b, a_scale=scale(1), b_scale=scale(1))
    assert_same(rounded / 64, 7 * problem.wanted)


@each_function
@pytest.mark.parametrize(
    "leading, dim, options",
    [
        ((RANKS,), 0, {}),
        ((3, 5 * RANKS), 1, {"use_fast_accum": True, "out_dtype": torch.float16}),
        ((8 * RANKS,), 0, {"out_dtype": torch.float32}),
    ],
)
def test_row_scales(function, leading, dim, options):
    problem = Problem(function, leading, dim=dim)
    assert_same(problem.run(**problem.by_rows(), **options), problem.wanted)


@each_function
@pytest.mark.parametrize("by_row", ["a", "b"])
def test_one_operand_has_row_scales_and_the_other_one_scale_on_each_rank(function, by_row):
    problem, other = Problem(function), "b" if by_row == "a" else "a"
    values = (getattr(problem, other)() / 2**RANK).to(E5M2)
    operands = problem.by_rows() | {other: values, f"{other}_scale": scale(2**RANK)}
    assert_same(function(**operands), problem.wanted)


@each_function
def test_wide_operands_with_row_scales_have_gradients(function):
    problem = Problem(function, (2, 3 * RANKS), dim=1)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    problem.check_backward(problem.run(**problem.by_rows() | {"a": a, "b": b}), a, b)


@each_function
@pytest.mark.parametrize("kind", ["bf16", "to fp32", "fp8", "row scales", "autocast", "k=0"])
def test_a_bias_is_added_once_and_gets_the_gradient_of_all_rows(function, kind):
    problem = Problem(function, (2, 4 * RANKS), k=0 if kind == "k=0" else 32, dim=1)
    operands = {"a": problem.a(), "b": problem.b()} | {
        "to fp32": {"out_dtype": torch.float32},
        "fp8": {"a_scale": scale(2), "b_scale": scale(0.5), "use_fast_accum": True},
        "row scales": problem.by_rows(),
    }.get(kind, {})
    dtype = torch.float32 if kind in ("to fp32", "autocast") else torch.bfloat16
    bias = shifted((4 * row_scales(problem.m)).to(dtype)).requires_grad_()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=kind == "autocast"):
        result = problem.run(**operands, bias=bias)
    assert_same(result, problem.wanted + bias.detach().cpu())
    result.sum().backward()
    rows = result[..., 0].numel() * (RANKS if function is SCATTER else 1)
    assert_same(bias.grad, torch.full([problem.m], float(rows)).double(), dtype)


@each_function
def test_a_gradient_passes_a_frozen_fp8_weight(function):
    problem = Problem(function)
    a, b = problem.a().requires_grad_(), (4 * problem.b()).to(E4M3)
    result = function(a, b, a_scale=scale(1), b_scale=scale(0.25))
    result.backward(problem.gradient.to(DEVICE, result.dtype))
    assert_same(a.grad, problem.a_gradient)


@each_function
@pytest.mark.parametrize("trained", ["a", "b"])
def test_one_operand_is_frozen(function, trained):
    problem = Problem(function)
    operands = {"a": problem.a(), "b": problem.b()}
    operands[trained].requires_grad_()
    function(**operands).backward(problem.gradient.to(DEVICE, torch.bfloat16))
    assert_same(operands[trained].grad, getattr(problem, f"{trained}_gradient"))


@each_function
def test_a_frozen_weight_keeps_neither_the_activation_nor_the_scales(function):
    problem, scales = Problem(function), {"a_scale": scale(1), "b_scale": scale(1)}
    a = problem.a().requires_grad_()
    activation = a.clone()
    result = function(activation, problem.b(), **scales)
    for tensor in (activation, *scales.values()):
        tensor.mul_(2)  # Autograd would object, had it been saved.
    result.backward(problem.gradient.to(DEVICE, result.dtype))
    assert_same(a.grad, problem.a_gradient)


@each_function
def test_a_result_may_be_changed_in_place_and_used_for_two_backward_passes(function):
    problem = Problem(function, (RANKS, 2 * RANKS), dim=0 if function is REDUCE else 1)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    result = problem.run(a, b).add_(1)
    for _ in range(2):
        result.backward(problem.gradient.to(DEVICE, result.dtype), retain_graph=True)
    assert_same(a.grad, 2 * problem.a_gradient)
    assert_same(b.grad, 2 * problem.b_gradient)


@each_function
def test_autocast(function):
    problem = Problem(function)
    a, b = problem.a().requires_grad_(), problem.b(torch.float32).requires_grad_()
    with torch.autocast(DEVICE.type, torch.float16):
        result = function(a, b)
    assert result.dtype == torch.float16
    problem.check_backward(result, a, b)


@each_function
def test_activation_checkpointing(function):
    problem = Problem(function)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    result = torch.utils.checkpoint.checkpoint(function, a, b, use_reentrant=False)
    problem.check_backward(result, a, b)


@each_function
def test_a_group_is_set_up_and_grows_in_inference_mode(function, own_group):
    problems = [Problem(function, (rows * RANKS,), k=64, m=64) for rows in (4, 6000, 5)]
    with torch.inference_mode():
        for problem in problems:
            problem.check(own_group)


@each_function
def test_a_group_of_some_ranks(function):
    ranks = tuple(range(1, RANKS))
    group = dist.new_group(list(ranks))
    if RANK in ranks:
        Problem(function, (4 * len(ranks),), ranks=ranks).check(group)
        dist.destroy_process_group(group)
    else:
        with pytest.raises(ValueError, match="that this rank belongs to"):
            function(torch.ones(2, 2), torch.ones(2, 2), group)


def test_a_call_from_another_thread():
    problem, results = Problem(GATHER), []
    a, b = problem.a(), problem.b()
    thread = threading.Thread(target=lambda: results.append(GATHER(a, b)))
    thread.start()
    thread.join(timeout=60)
    assert_same(results[0], problem.wanted)


def shared_mappings():
    """By inode, since an earlier test's group may go meanwhile."""
    with open("/proc/self/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:" in line}


def group_with_buffers():
    """Returns a process group and the mappings that it has added."""
    before, group = shared_mappings(), dist.new_group()
    Problem(SCATTER).check(group)
    added = shared_mappings() - before
    assert added
    dist.barrier()
    return group, added


def test_destroying_a_process_group_frees_its_buffers_while_it_is_still_referenced():
    group, mappings = group_with_buffers()
    dist.destroy_process_group(group)
    assert not mappings & shared_mappings()


def test_a_destroyed_process_group_is_not_kept_alive():
    group, _ = group_with_buffers()
    dist.destroy_process_group(group)
    destroyed = weakref.ref(group)
    del group
    gc.collect()
    assert destroyed() is None


def test_buffers_that_a_reference_cycle_holds_are_freed_by_the_next_set_up(own_group):
    group, mappings = group_with_buffers()
    cycle = [_groups.of(group, DEVICE)]
    cycle.append(cycle)
    dist.destroy_process_group(group)
    gc.disable()
    try:
        del cycle
        assert mappings <= shared_mappings()
        Problem(SCATTER).check(own_group)
        assert not mappings & shared_mappings()
    finally:
        gc.enable()


@needs_gpu
@each_function
def test_a_layer_of_real_size(function):
    problem = Problem(function, (256 * RANKS,), k=1024, m=512)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    problem.check_backward(function(a, b), a, b)
    a, b = problem.a(E4M3), problem.b(E4M3)
    assert_same(function(a, b, a_scale=scale(2), b_scale=scale(0.5)), problem.wanted)
    for is_fast in (False, True):
        assert_same(function(**problem.by_rows(), use_fast_accum=is_fast), problem.wanted)


@needs_gpu
def test_calls_on_streams_that_are_not_ordered():
    problems = [Problem(function, seed=seed) for seed in range(4) for function in (GATHER, SCATTER)]
    operands, results = [(problem.a(), problem.b()) for problem in problems], []
    torch.cuda.synchronize()
    for index, problem in enumerate(problems):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(2_000_000 * ((index + RANK) % 3))
            results.append(problem.run(*operands[index]))
    torch.cuda.synchronize()
    for problem, result in zip(problems, results, strict=True):
        assert_same(result, problem.wanted)


@needs_gpu
def test_set_up_over_nccl():
    group = dist.new_group(backend="nccl")
    for function in (GATHER, SCATTER, REDUCE):
        Problem(function).check(group)
    dist.barrier()
    dist.destroy_process_group(group)


@each_function
@pytest.mark.parametrize("leading, dim", [((0,), 0), ((0, RANKS), 1), ((RANKS, 0), 1)])
def test_a_batch_of_no_rows_queues_nothing(function, leading, dim, calls):
    problem = Problem(function, leading, dim=dim)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    problem.check_backward(problem.run(a, b), a, b)
    assert calls() == 0
    Problem(function).check()


@each_function
@pytest.mark.parametrize("k, m", [(0, 8), (8, 0)])
def test_an_empty_weight(function, k, m):
    problem = Problem(function, k=k, m=m)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    problem.check_backward(function(a, b), a, b)


@each_function
def test_meta_tensors_give_shapes(function, calls):
    problem = Problem(function, (2, 3 * RANKS), dim=1)
    a, b = (tensor.to("meta").requires_grad_() for tensor in (problem.a(), problem.b()))
    result = problem.run(a, b)
    result.sum().backward()
    assert (result.is_meta, result.shape, a.grad.shape) == (True, problem.wanted.shape, a.shape)
    assert calls() == 0


def test_each_rank_has_a_share_of_the_weights_of_its_own_size():
    widths = [17, *[16] * (RANKS - 1)]
    whole = [drawn(shape, seed) for seed, shape in enumerate([(4 * RANKS, 8), (8, sum(widths))])]
    x, up = (tensor.requires_grad_() for tensor in whole)
    wanted = x @ up @ up.T
    wanted.sum().backward()
    own = x.detach().chunk(RANKS)[RANK], up.detach().split(widths, 1)[RANK]
    own_x, own_up = (tensor.float().to(DEVICE).requires_grad_() for tensor in own)
    result = SCATTER(GATHER(own_x, own_up), own_up.T)
    result.sum().backward()
    assert_same(result, wanted.chunk(RANKS)[RANK])
    assert_same(own_x.grad, x.grad.chunk(RANKS)[RANK])
    assert_same(own_up.grad, up.grad.split(widths, 1)[RANK])


@each_function
@pytest.mark.parametrize("by_grad", [False, True])
def test_a_backward_pass_makes_only_the_gradient_that_is_asked_for(function, by_grad, calls):
    problem = Problem(function)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    result, gradient = function(a, b), problem.gradient.to(DEVICE, a.dtype)
    if by_grad:
        (b.grad,) = torch.autograd.grad(result, b, gradient)
    else:
        result.backward(gradient, inputs=[b])
    assert_same(b.grad, problem.b_gradient)
    # A reduce-scatter's weight needs all ranks' gradients.
    assert calls() == (2 if function is SCATTER else 1)


@pytest.mark.parametrize("dim", [0, 1])
def test_fsdp_trains_through_a_result_that_is_changed_in_place(dim):
    class Block(torch.nn.Linear):
        def forward(self, x):
            return SCATTER(x, self.weight.T, dim=dim)

    problem = Problem(SCATTER, (RANKS, 2 * RANKS), dim=dim)
    block = Block(problem.k, problem.m, bias=False, device=DEVICE)
    block.weight.data.copy_(problem.all_b[0].detach().T)
    # Each rank is a replica by itself, so that the weight is gathered and freed with no peer.
    mesh = init_device_mesh(DEVICE.type, (RANKS, 1), mesh_dim_names=("tp", "dp"))
    fully_shard(block, mesh=mesh["dp"], reshard_after_forward=True)
    a = problem.a(torch.float32).requires_grad_()
    result = block(a)
    assert result._base is None
    result += 1
    result.sum().backward()
    assert_same(a.grad, problem.all_b[0].sum(1).expand(a.shape))


@needs_gpu
def test_a_long_contraction_is_rounded_once():
    """cuBLASLt splits this one, and would by its own choice round each part."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    shapes = (512 // RANKS, 50257), (50257, 1024)
    a, b = (
        torch.randint(-2, 3, it, generator=generator, device=DEVICE).bfloat16() for it in shapes
    )
    for weight in (b, b.T.contiguous().T):
        wanted = (a.double() @ b.double()).bfloat16().repeat(RANKS, 1)
        assert torch.equal(GATHER(a, weight), wanted)
