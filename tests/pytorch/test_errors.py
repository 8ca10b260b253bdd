"""Bad input raises before anything is queued, and ranks that disagree get a report."""

import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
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
    each_function,
    expect_report,
    needs_gpu,
    scale,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from te_overlap.torch import _ops


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, device=DEVICE).to(dtype)


def good():
    return {"a": ones(2 * RANKS, 16), "b": ones(16, 32)}


def in_fp8(**changes):
    operands = {name: tensor.to(E4M3) for name, tensor in good().items()}
    return operands | {"a_scale": scale(1), "b_scale": scale(1)} | changes


def freed(rows, cols):
    """As FSDP leaves a parameter, a vector if `rows` is 0. Its address is not null."""
    whole = ones(4 + rows, cols)
    part = whole[4:] if rows else whole[1]
    whole.untyped_storage().resize_(0)
    return part


BAD = {
    "a must be a tensor, not list": lambda: {"a": [1.0]},
    "b must be a tensor, not NoneType": lambda: {"b": None},
    "a_scale must be a tensor, not float": lambda: in_fp8(a_scale=1.0),
    r"a is \[16\] and b is \[16, 32\], not": lambda: {"a": ones(16)},
    r"b is \[32, 16\], not": lambda: {"b": ones(32, 16)},
    r"b is \[16, 16, 32\], not": lambda: {"b": ones(16, 16, 32)},
    "a needs a storage of .* bytes, and has one of 0": lambda: {"a": freed(2 * RANKS, 16)},
    "b needs a storage of .* bytes, and has one of 0": lambda: {"b": freed(16, 32)},
    "and b is on meta": lambda: {"b": good()["b"].to("meta")},
    "must be dense": lambda: {"b": good()["b"].to_sparse()},
    "a is torch.float64, and must be": lambda: {"a": good()["a"].double()},
    "must have one type": lambda: {"b": good()["b"].half()},
    "must be a torch.dtype, not str": lambda: {"out_dtype": "bf16"},
    "out_dtype is torch.int8": lambda: {"out_dtype": torch.int8},
    "must be fp32 or the operands'": lambda: {"out_dtype": torch.float16},
    "an FP8 operand needs a_scale": lambda: in_fp8(a_scale=None, b_scale=None),
    "b_scale is missing": lambda: in_fp8(b_scale=None),
    "a_scale is .* must hold one fp32": lambda: in_fp8(a_scale=ones(2 * RANKS).float()),
    r"b_scale is \[32, 1\] .* or be \[1, 32\]": lambda: in_fp8(b_scale=ones(32, 1).float()),
    "bias must be a tensor, not int": lambda: {"bias": 1},
    r"bias is \[16\] .* must be \[32\]": lambda: {"bias": ones(16)},
    r"bias is \[32\] torch.float16": lambda: {"bias": ones(32).half()},
    "and bias is on meta": lambda: {"bias": ones(32).to("meta")},
    "bias needs a storage": lambda: {"bias": freed(0, 32)},
    "can have a bias": lambda: in_fp8(bias=ones(32).float(), out_dtype=torch.float32),
    "use_fast_accum is for FP8": lambda: {"use_fast_accum": True},
    "use_fast_accum must be a bool": lambda: in_fp8(use_fast_accum=None),
    "b_scale is .* must hold one fp32": lambda: in_fp8(b_scale=scale(1).half()),
    "out_dtype is torch.float8_e4m3fn": lambda: in_fp8(out_dtype=E4M3),
    "both E5M2": lambda: in_fp8(a=good()["a"].to(E5M2), b=good()["b"].to(E5M2)),
    "multiples of 16": lambda: in_fp8(b=ones(16, 8, dtype=E4M3)),
    "b is FP8, so neither": lambda: in_fp8(b=ones(16, 32, dtype=E4M3).requires_grad_()),
    "a is FP8, so neither": lambda: in_fp8(a_scale=scale(1).requires_grad_()),
    "group must be a ProcessGroup": lambda: {"group": "0"},
}


@each_function
def test_bad_input_queues_nothing_and_the_group_goes_on(function, calls):
    for words, changes in BAD.items():
        with pytest.raises(ValueError, match=f"^te-overlap: .*{words}"):
            function(**good() | changes())
    assert calls() == 0
    Problem(function).check()


@pytest.mark.parametrize("function", [GATHER, SCATTER])
@pytest.mark.parametrize("dim", [1, -1, 2, -3, None])
def test_a_bad_dimension(function, dim):
    with pytest.raises(ValueError, match="other than the last"):
        function(**good(), dim=dim)


def test_rows_that_cannot_be_shared_out():
    with pytest.raises(ValueError, match=f"{RANKS} ranks cannot share out dim 0"):
        SCATTER(ones(RANKS + 1, RANKS, 16), ones(16, 32))


def test_an_op_that_is_called_directly_checks_too():
    a, b, name = ones(4, 16, dtype=E4M3), ones(16, 16, dtype=E4M3), dist.group.WORLD.group_name
    with pytest.raises(ValueError, match="must hold one fp32"):
        operands = a, b, ones(1), ones(1), None, None, False
        _ops.PRODUCT(REDUCE.__name__, *operands, 0, RANKS, name)


@needs_gpu
def test_operands_on_the_gpu_and_the_cpu():
    with pytest.raises(ValueError, match="a_scale is on cpu"):
        GATHER(**in_fp8(a_scale=torch.tensor(1.0)))


@each_function
def test_a_second_derivative_is_refused(function):
    a, b = (tensor.requires_grad_() for tensor in good().values())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(function(a, b).sum(), (a, b), create_graph=True)


def test_a_forward_mode_derivative_is_refused():
    operands = tuple(good().values())
    with pytest.raises(ValueError, match="no forward-mode derivative"):
        torch.func.jvp(REDUCE, operands, operands)


def test_a_destroyed_group_is_refused_also_once_another_has_its_name(request):
    group, c10d = dist.new_group(), torch._C._distributed_c10d
    name = group.group_name
    dist.barrier()
    dist.destroy_process_group(group)
    with pytest.raises(ValueError, match="has been destroyed"):
        REDUCE(**good(), group=group)
    c10d._register_process_group(name, dist.group.WORLD)
    request.addfinalizer(lambda: c10d._unregister_process_group(name))
    with pytest.raises(ValueError, match="has been destroyed"):
        REDUCE(**good(), group=group)


def test_an_exception_in_set_up_reaches_the_caller(own_group):
    broken = mock.patch.object(dist, "all_gather_into_tensor", side_effect=KeyboardInterrupt)
    with broken, pytest.raises(KeyboardInterrupt):
        GATHER(**good(), group=own_group)
    Problem(GATHER).check(own_group)


@pytest.mark.parametrize("is_set_up", [False, True])
def test_a_rank_that_alone_was_refused_is_reported(own_group, is_set_up):
    if is_set_up:
        Problem(GATHER).check(own_group)
    if RANK == 0:
        with pytest.raises(ValueError):
            GATHER(ones(4, 3), ones(16, 32), own_group)
    expect_report("different call", lambda: GATHER(**good(), group=own_group))


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_rank_that_alone_ran_out_of_memory_is_reported(own_group, in_backward):
    problem = Problem(GATHER, (2, 4), dim=1)

    def step():
        a = problem.a().requires_grad_()
        result = problem.run(a, problem.b(), own_group)
        return torch.autograd.grad(result, a, result)[0] if in_backward else result

    step()
    if RANK == 0:
        # In the copy for `dim`, or ahead of the backward pass's collective.
        place = "_ops.widened" if in_backward else "_operands.Operands.as_stored"
        failing = mock.patch(f"te_overlap.torch.{place}", side_effect=torch.OutOfMemoryError)
        with failing, pytest.raises(torch.OutOfMemoryError):
            step()
    expect_report("different call.*after 1 refused", step)


@pytest.mark.parametrize("rows, k", [(0, 16), (2, 0)])
def test_a_rank_that_alone_had_nothing_to_gather_is_reported(own_group, rows, k):
    Problem(GATHER).check(own_group)
    if RANK == 0:
        assert not GATHER(ones(rows, k), ones(k, 32), own_group).any()
    expect_report("after 1 refused or empty", lambda: GATHER(**good(), group=own_group))


def test_ranks_of_different_shapes_are_reported_with_both(own_group):
    Problem(REDUCE).check(own_group)
    both = r"(?=.*all-reduce of \[4, 32\] bf16)(?=.*all-reduce of \[5, 32\] bf16)"
    expect_report(both, lambda: REDUCE(ones(4 + RANK % 2, 16), ones(16, 32), own_group))


@pytest.mark.parametrize("differ_in", ["dim", "shape"])
def test_ranks_whose_matrices_alone_agree_are_reported(own_group, differ_in):
    Problem(GATHER).check(own_group)
    shape, dim = ((3, 3), RANK % 2) if differ_in == "dim" else ([(2, 3), (3, 2)][RANK % 2], 0)
    first = r"\[3, 3, k\] and dim is 1" if differ_in == "dim" else r"\[3, 2, k\]"
    expect_report(first, lambda: GATHER(ones(*shape, 16), ones(16, 32), own_group, dim=dim))


def test_ranks_that_gather_with_different_scales_get_nothing_readable(own_group):
    operands = in_fp8(a_scale=scale(1 + RANK))
    expect_report("different values of its scale", lambda: GATHER(**operands, group=own_group))


def test_ranks_of_which_only_one_gathers_row_scales_are_reported(own_group):
    Problem(GATHER).check(own_group)
    operands = in_fp8(b_scale=ones(1, 32).float()) if RANK == 0 else in_fp8()
    expect_report("in row-scaled FP8", lambda: GATHER(**operands, group=own_group))


def test_a_wait_lasts_as_long_as_the_process_group_allows(own_group):
    problem = Problem(REDUCE)
    problem.check(own_group)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(milliseconds=300), own_group)
    if RANK == 0:
        expect_report("not answered within 300ms", lambda: REDUCE(**good(), group=own_group))


def test_a_dtensor_and_a_mesh_of_two_dimensions_get_their_remedies():
    mesh = init_device_mesh(DEVICE.type, (1, RANKS), mesh_dim_names=("dp", "tp"))
    a = DTensor.from_local(good()["a"], mesh["tp"], [Shard(0)], run_check=False)
    with pytest.raises(ValueError, match=r"a is a DTensor. Pass a.to_local\(\)"):
        GATHER(a, good()["b"], mesh["tp"])
    with pytest.raises(ValueError, match=r'as in mesh\["tp"\]'):
        GATHER(**good(), group=mesh)
    Problem(GATHER).check(mesh["tp"])
