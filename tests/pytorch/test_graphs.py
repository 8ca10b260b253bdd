"""torch.compile and CUDA graphs."""

import pytest
import torch
import torch.distributed as dist
from numbers_for_tests import (
    DEVICE,
    E4M3,
    FUNCTIONS,
    GATHER,
    RANKS,
    REDUCE,
    SCATTER,
    Problem,
    assert_same,
    each_function,
    needs_gpu,
    scale,
)


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


@each_function
@pytest.mark.parametrize("in_fp8", [False, True])
def test_pytorchs_own_checks_of_an_op(function, in_fp8):
    problem = Problem(function)
    scales = (scale(1), scale(2)) if in_fp8 else (None, None)
    operands = problem.a().requires_grad_(), problem.b().requires_grad_(), *scales, None
    options = (True,) if function is GATHER else ()
    arguments = (*operands, *options, RANKS, dist.group.WORLD.group_name)
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    op = getattr(torch.ops.te_overlap, function.__name__).default
    torch.library.opcheck(op, arguments, test_utils=checks)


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
    # A replay does not pass through the library.
    assert calls() - before == (6 if mode == "default" else 0)


@needs_gpu
def test_a_cuda_graph_replays_among_eager_calls():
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
        graph.replay()
        # This one outgrows the buffers that the graph uses.
        Problem(SCATTER, (8000 * seed * RANKS,)).check()
        for problem, result in zip(problems, results, strict=True):
            assert_same(result, problem.wanted)


@needs_gpu
def test_set_up_and_growth_are_refused_in_a_capture(own_group):
    b = torch.ones(64, 64, device=DEVICE)
    for rows in (4, 8192):
        a, graph = torch.ones(rows, 64, device=DEVICE), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), pytest.raises(Exception, match="once before the capture"):
            GATHER(a, b, own_group)
        assert GATHER(a, b, own_group).eq(64).all()


@needs_gpu
def test_a_group_that_is_collected_in_a_capture_does_not_spoil_it():
    problem, group = Problem(GATHER), dist.new_group()
    for each in (None, group):
        problem.check(each)
    dist.barrier()
    dist.destroy_process_group(group)
    a, b, graph = problem.a(), problem.b(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del group, each
        result = GATHER(a, b)
    graph.replay()
    assert_same(result, problem.wanted)
