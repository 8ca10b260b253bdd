"""torch.compile and CUDA graphs."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
import torch.distributed as dist
import torch.utils.checkpoint
from numbers_for_tests import (
    DEVICE,
    E4M3,
    FUNCTIONS,
    GATHER,
    RANK,
    RANKS,
    REDUCE,
    SCATTER,
    Problem,
    assert_same,
    each_function,
    expect_report,
    needs_gpu,
    scale,
)

from te_overlap.torch import _groups
from te_overlap.torch._operands import Operands


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


@each_function
@pytest.mark.parametrize("in_fp8", [False, True])
def test_pytorchs_own_checks_of_an_op(function, in_fp8):
    problem = Problem(function)
    scales = (scale(1), scale(2)) if in_fp8 else (None, None)
    operands = problem.a(), problem.b(), *scales, None, None, False
    arguments = (*operands, 0, function is GATHER, "", RANKS, dist.group.WORLD.group_name)
    op = getattr(torch.ops._c10d_functional, f"te_overlap_{function.__name__}").default
    torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])


@each_function
def test_one_graph_serves_every_length_forward_and_backward(function, own_group, calls):
    options = {} if function is REDUCE else {"dim": 1}

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def compiled(a, b):
        return function(a, b, own_group, **options)

    for length in (5, 7, 11):
        problem = Problem(function, (3, length * RANKS), seed=length, **options)
        a, b = problem.a().requires_grad_(), problem.b().requires_grad_()
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            problem.check_backward(compiled(a, b), a, b)
    assert calls() == (3 if function is REDUCE else 6)


def test_bad_input_to_compiled_code_raises_the_same_error():
    problem = Problem(GATHER)
    with pytest.raises(ValueError, match="must have one type"):
        torch.compile(GATHER, backend="aot_eager")(problem.a(), problem.b().half())
    problem.check()


def test_a_whole_graph_names_the_bad_input_too():
    problem = Problem(GATHER)
    compiled = torch.compile(GATHER, backend="aot_eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="Message: te-overlap: a is"):
        compiled(problem.a(), problem.b().T)


@pytest.mark.parametrize("mishap", ["bad input", "no memory"])
def test_a_compiled_call_that_fails_on_one_rank_is_reported(own_group, mishap):
    problem = Problem(GATHER, (2, 4), dim=1)
    compiled = torch.compile(lambda a, b: GATHER(a, b, own_group, dim=1), fullgraph=True)
    a, b = problem.a(), problem.b()
    assert_same(compiled(a, b), problem.wanted)
    if RANK == 0 and mishap == "bad input":
        with pytest.raises(torch._dynamo.exc.Unsupported):
            compiled(a.half(), b)
    elif RANK == 0:

        def copy(tensor):
            assert not tensor.is_contiguous(), "the copy for dim has been made outside the guard"
            raise torch.OutOfMemoryError

        failing = mock.patch.object(Operands, "as_stored", lambda operands: copy(operands.a))
        with failing, pytest.raises(torch.OutOfMemoryError):
            compiled(a, b)
    expect_report("after 1 refused", lambda: compiled(a, b))


def test_compiled_autograd():
    problem = Problem(GATHER)

    def gradients(context):
        a, b = (it(torch.float32).requires_grad_() for it in (problem.a, problem.b))
        loss = SCATTER(GATHER(a, b), b.T).sum()
        with context:
            loss.backward()
        return a.grad, b.grad

    compiling = torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager"))
    torch.testing.assert_close(gradients(compiling), gradients(nullcontext()), rtol=0, atol=0)


def all_three(a, b, fp8_a, fp8_b, one):
    gathered = GATHER(a, b)
    return (
        SCATTER(gathered, b.T),
        REDUCE(a, b),
        GATHER(fp8_a, fp8_b, a_scale=one, b_scale=one),
    )


def operands_of(seed):
    problem = Problem(GATHER, seed=seed)
    wide = problem.a().requires_grad_(), problem.b().requires_grad_()
    return *wide, problem.a(E4M3), problem.b(E4M3), scale(2**seed)


def step(function, operands):
    """The results and the gradients, copied to the CPU."""
    results = function(*operands)
    gradients = torch.autograd.grad(results[:2], operands[:2], [it.detach() for it in results[:2]])
    return [tensor.detach().cpu().double() for tensor in (*results, *gradients)]


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=needs_gpu)])
def test_inductor_gives_what_eager_code_does(mode, calls):
    compiled = torch.compile(all_three, fullgraph=True, mode=mode)
    for seed in range(4):
        wanted, before = step(all_three, operands_of(seed)), calls()
        for result, eager in zip(step(compiled, operands_of(seed)), wanted, strict=True):
            torch.testing.assert_close(result, eager, rtol=2**-7, atol=1)
    assert calls() - before == 6


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("ranks_differ_in", ["order", "use"])
def test_ranks_keep_their_collectives_however_they_use_the_results(backend, ranks_differ_in):
    first, second = (Problem(REDUCE, seed=seed) for seed in (1, 2))
    is_odd = RANK % 2 == 1

    @torch.compile(backend=backend, fullgraph=True)
    def both(a, b, other_a, other_b):
        p, q = REDUCE(a, b), REDUCE(other_a, other_b)
        if not is_odd:
            return p * 2, q * 4
        return (q * 4, p * 2) if ranks_differ_in == "order" else (q * 4,)

    wanted = [2 * first.wanted, 4 * second.wanted]
    for needs_gradient in (False, True):
        operands = (first.a(), first.b(), second.a(), second.b())
        results = both(*(tensor.requires_grad_(needs_gradient) for tensor in operands))
        for result, right in zip(results, wanted[::-1] if is_odd else wanted, strict=False):
            assert_same(result, right)


def test_inductors_scheduler_takes_them_for_collectives_and_so_keeps_their_order():
    problem, found = Problem(GATHER), []

    def look(nodes):
        found.extend(filter(torch._inductor.utils.contains_collective, nodes))
        return nodes

    options = {"_pre_fusion_custom_pass": look, "force_disable_caches": True}
    with torch._inductor.config.patch(options):
        torch.compile(lambda a, b: [it(a, b) for it in FUNCTIONS])(problem.a(), problem.b())
    assert len(found) == len(FUNCTIONS)


def mlp(a, b):
    return SCATTER(GATHER(a, b, dim=1).relu(), b.T, dim=1).relu()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("saving", ["checkpoint", "budget"])
def test_compiled_code_may_recompute_to_save_memory(backend, saving, calls):
    problem = Problem(GATHER, (2, 4), dim=1)

    def gradients(function):
        operands = [it(torch.float32).requires_grad_() for it in (problem.a, problem.b)]
        return torch.autograd.grad(function(*operands).sum(), operands)

    def checkpointed(a, b):
        return torch.utils.checkpoint.checkpoint(mlp, a, b, use_reentrant=False)

    wanted, before = gradients(mlp), calls()
    function, budget = (checkpointed, 1.0) if saving == "checkpoint" else (mlp, 0.3)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        results = gradients(torch.compile(function, backend=backend, fullgraph=True))
    for result, right in zip(results, wanted, strict=True):
        assert_same(result, right.cpu().double())
    # As with PyTorch's own collectives, only a checkpoint repeats one.
    assert calls() - before == (6 if saving == "checkpoint" else 4)


@needs_gpu
def test_a_cuda_graph_replays_among_eager_calls(calls):
    problems = [Problem(function) for function in FUNCTIONS]
    a, b = problems[0].a(), problems[0].b()
    for problem in problems:
        problem.check()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [function(a, b) for function in FUNCTIONS]
    for seed in range(1, 4):
        problems = [Problem(function, seed=seed) for function in FUNCTIONS]
        a.copy_(problems[0].a())
        b.copy_(problems[0].b())
        before = calls()
        if seed % RANKS == RANK:
            for function, result in zip(FUNCTIONS, results, strict=True):
                result.copy_(function(a, b))
        else:
            graph.replay()
        torch.cuda.synchronize()
        assert calls() - before == len(FUNCTIONS)
        # This one outgrows the buffers that the graph uses.
        Problem(SCATTER, (8000 * seed * RANKS,)).check()
        for problem, result in zip(problems, results, strict=True):
            assert_same(result, problem.wanted)


@needs_gpu
def test_set_up_and_growth_are_refused_in_a_capture(own_group):
    b = torch.ones(64, 64, device=DEVICE)
    for rows in (4, 16384):
        a, graph = torch.ones(rows, 64, device=DEVICE), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), pytest.raises(Exception, match="once before the capture"):
            GATHER(a, b, own_group)
        assert GATHER(a, b, own_group).eq(64).all()


@needs_gpu
def test_a_group_that_is_collected_in_a_capture_does_not_spoil_it():
    problem, group = Problem(GATHER), dist.new_group()
    for each in (None, group):
        problem.check(each)
    held = _groups.of(group, DEVICE)  # As by a failed call's traceback.
    dist.barrier()
    dist.destroy_process_group(group)
    a, b, graph = problem.a(), problem.b(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del held
        result = GATHER(a, b)
    graph.replay()
    assert_same(result, problem.wanted)
