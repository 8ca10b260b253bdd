"""Operands whose products are exact in every type, and what one process makes of all ranks'.

Each rank draws every rank's operands, so no reference depends on a collective.
"""

import os
from dataclasses import dataclass

import pytest
import torch

import te_overlap.torch as overlap

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count()) if ON_GPU else torch.device("cpu")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

GATHER, SCATTER, REDUCE = FUNCTIONS = (
    overlap.all_gather_matmul,
    overlap.matmul_reduce_scatter,
    overlap.matmul_all_reduce,
)
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda it: it.__name__)
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")


def drawn(shape, seed):
    """Mostly zeros, and some -1 and 1."""
    values = torch.randint(-3, 4, tuple(shape), generator=torch.Generator().manual_seed(seed))
    return (values.sign() * (values.abs() == 3)).double()


def scale(value):
    return torch.tensor(float(value), device=DEVICE)


def row_scales(*shape, seed=0):
    """Powers of two from 1/4 to 4."""
    exponents = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed))
    return torch.exp2(exponents.float()).to(DEVICE)


def assert_same(result, wanted, dtype=None):
    assert dtype is None or result.dtype == dtype
    torch.testing.assert_close(result.detach().cpu().double(), wanted.detach(), rtol=0, atol=0)


def expect_report(words, call):
    """On a GPU a call only queues work, so its result is NaN and the next call has the report."""
    with pytest.raises(RuntimeError, match=words):
        for _ in range(2 if ON_GPU else 1):
            assert call().isnan().all().item()


@dataclass
class Problem:
    """`leading` are the dimensions of a rank's `a` but the last."""

    function: object
    leading: tuple = (8 * RANKS,)
    k: int = 32
    m: int = 48
    dim: int = 0
    seed: int = 0
    ranks: tuple = tuple(range(RANKS))

    def __post_init__(self):
        seeds = [1000 * self.seed + 3 * rank for rank in self.ranks]
        self.own = self.ranks.index(RANK)
        self.all_a = [drawn((*self.leading, self.k), it).requires_grad_() for it in seeds]
        self.all_b = [drawn((self.k, self.m), it + 1).requires_grad_() for it in seeds]
        results = self._results()
        self.wanted = results[self.own].detach()
        gradients = [drawn(self.wanted.shape, it + 2) for it in seeds]
        if self.function is REDUCE:  # The ranks' results are one tensor.
            results, gradients = results[:1], gradients[:1]
        torch.autograd.backward(results, gradients)
        self.gradient = gradients[self.own % len(gradients)]
        self.a_gradient, self.b_gradient = self.all_a[self.own].grad, self.all_b[self.own].grad

    def _results(self):
        if self.function is GATHER:
            return [torch.cat(self.all_a, self.dim) @ b for b in self.all_b]
        total = sum(a @ b for a, b in zip(self.all_a, self.all_b, strict=True))
        if self.function is SCATTER:
            return total.chunk(len(self.ranks), self.dim)
        return [total] * len(self.ranks)

    def a(self, dtype=torch.bfloat16):
        return self.all_a[self.own].detach().float().to(DEVICE, dtype)

    def b(self, dtype=torch.bfloat16):
        """As a linear layer's `weight.T`."""
        return self.all_b[self.own].detach().float().T.contiguous().to(DEVICE, dtype).T

    def by_rows(self, dtype=E4M3):
        """`a` and `b` with row scales, by name. Each row, and each rank, has another scale."""
        a_scale = row_scales(*self.leading, 1, seed=RANK)
        b_scale = row_scales(1, self.m, seed=RANKS + RANK)
        a, b = (self.a() / a_scale).to(dtype), (self.b() / b_scale).to(dtype)
        return {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale}

    def run(self, a, b, *arguments, **options):
        if self.function is not REDUCE:
            options["dim"] = self.dim
        return self.function(a, b, *arguments, **options)

    def check(self, *arguments):
        assert_same(self.run(self.a(), self.b(), *arguments), self.wanted)

    def check_backward(self, result, a, b):
        result.backward(self.gradient.to(DEVICE, result.dtype))
        assert_same(result, self.wanted)
        assert_same(a.grad, self.a_gradient, a.dtype)
        assert_same(b.grad, self.b_gradient, b.dtype)
