"""Calls that are too small to gain take the process group's collective."""

import pytest
import torch
from numbers_for_tests import (
    DEVICE,
    E4M3,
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


@each_function
def test_small_calls_give_the_same_results_and_gradients(function, costed_group, calls):
    for leading, dim in (((RANKS,), 0), ((2, RANKS), 0 if function is REDUCE else 1)):
        # The second call finds its operands' signature known.
        for seed in range(2):
            problem = Problem(function, leading, dim=dim, seed=seed)
            a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
            problem.check_backward(problem.run(a, b, costed_group), a, b)
            bias = drawn((problem.m,), seed)
            with torch.inference_mode():
                result = problem.run(a, b, costed_group, bias=bias.to(DEVICE, a.dtype))
            assert_same(result, problem.wanted + bias)
    assert calls() == 0


@each_function
def test_of_small_calls_with_one_fp8_scale_only_an_all_gather_overlaps(
    function, costed_group, calls
):
    problem = Problem(function)
    a, b = problem.a(E4M3), problem.b(E4M3)
    result = function(a, b, costed_group, a_scale=scale(2), b_scale=scale(0.25))
    assert_same(result, problem.wanted / 2, torch.bfloat16)
    assert calls() == (function is GATHER)


@each_function
def test_no_small_call_with_row_scales_overlaps(function, costed_group, calls):
    for leading, dim in (((RANKS,), 0), ((2, RANKS), 0 if function is REDUCE else 1)):
        problem = Problem(function, leading, dim=dim)
        given = problem.by_rows()
        result = problem.run(given.pop("a"), given.pop("b"), costed_group, **given)
        assert_same(result, problem.wanted, torch.bfloat16)
        # A backward pass reads the gathered rows and their scales.
        a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
        problem.check_backward(problem.run(a, b, costed_group, **given), a, b)
    assert calls() == 0


def test_a_rank_with_no_columns_passes_on_its_row_scales(costed_group, calls):
    problem = Problem(GATHER, (RANKS,), m=48 * RANK)
    scales = {"a_scale": row_scales(RANKS, 1, seed=RANK), "b_scale": scale(1)}
    assert_same(GATHER(problem.a(), problem.b(), costed_group, **scales), problem.wanted)
    assert calls() == 0


@pytest.mark.parametrize("function", [GATHER, SCATTER], ids=lambda it: it.__name__)
def test_ranks_whose_weights_differ_agree_on_which_calls_are_small(function, costed_group, calls):
    hidden, counts = 4096 if DEVICE.type == "cuda" else 256, []
    k, m = (hidden, 64 * RANK) if function is GATHER else (64 * RANK, hidden)
    for rows in (1, 64, 512, 4096):
        a, b = (torch.ones(it, device=DEVICE).bfloat16() for it in ((rows * RANKS, k), (k, m)))
        wanted = hidden if function is GATHER else 32 * RANKS * (RANKS - 1)
        assert function(a, b, costed_group).eq(wanted).all()
        counts.append(calls())
    assert counts[0] == 0 and counts[-1] > 0


def test_the_call_after_a_refusal_is_the_librarys(costed_group, calls):
    problem = Problem(SCATTER)
    problem.check(costed_group)
    with pytest.raises(ValueError, match="must have one type"):
        SCATTER(problem.a(), problem.b().half(), costed_group)
    for _ in range(2):
        problem.check(costed_group)
    assert calls() == 1


def test_a_known_call_whose_memory_has_been_freed_is_refused(costed_group):
    problem = Problem(GATHER)
    a, b = problem.a(), problem.b()
    GATHER(a, b, costed_group)
    b.untyped_storage().resize_(2)
    with pytest.raises(ValueError, match="b needs a storage of"):
        GATHER(a, b, costed_group)


@needs_gpu
def test_fp32_is_not_rounded_to_tf32(costed_group, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    a = torch.full((64, 64), 1 + 2**-20, device=DEVICE)
    assert GATHER(a, torch.eye(64, device=DEVICE), costed_group).eq(a[0, 0]).all()


def test_the_call_after_an_empty_one_is_the_librarys(costed_group, calls):
    """So a rank whose batch alone was empty cannot pass for its peers' earlier call."""
    problem = Problem(REDUCE)
    problem.check(costed_group)
    REDUCE(problem.a()[:0], problem.b(), costed_group)
    before = calls()
    for _ in range(2):
        problem.check(costed_group)
    assert calls() == before + 1


def test_a_negated_view_keeps_its_sign(costed_group):
    a, b = torch.ones(2, 4, device=DEVICE), torch.eye(4, device=DEVICE)
    assert REDUCE(a, b, costed_group).eq(RANKS).all()
    assert REDUCE(torch._neg_view(a), b, costed_group).eq(-RANKS).all()


def test_one_row_on_each_rank_keeps_its_own_scale(costed_group):
    a, b = (torch.ones(rows, 16, device=DEVICE).to(E4M3) for rows in (1, 16))
    result = GATHER(a, b, costed_group, a_scale=scale(1 + RANK).view(1, 1), b_scale=scale(1))
    assert result[:, 0].tolist() == [16 * (1 + rank) for rank in range(RANKS)]
