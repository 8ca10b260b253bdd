"""Results and gradients, which are exact."""

import gc
import sys
import threading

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
    each_function,
    needs_gpu,
    scale,
)

import te_overlap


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
    assert not te_overlap.active()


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


def test_a_process_group_takes_its_buffers_with_it():
    def shared_mappings():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return sum("memfd:" in line for line in maps)

    before, group = shared_mappings(), dist.new_group()
    Problem(SCATTER).check(group)
    assert shared_mappings() > before
    dist.barrier()
    dist.destroy_process_group(group)
    del group
    assert shared_mappings() <= before


@needs_gpu
@each_function
def test_a_layer_of_real_size(function):
    problem = Problem(function, (256 * RANKS,), k=1024, m=512)
    a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
    problem.check_backward(function(a, b), a, b)
    a, b = problem.a(E4M3), problem.b(E4M3)
    assert_same(function(a, b, a_scale=scale(2), b_scale=scale(0.5)), problem.wanted)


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
