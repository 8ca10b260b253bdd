"""Kernels for PyTorch's four fused `symm_mem` ops, which hand back what they do not serve.

Each kernel takes its op's arguments by name, as releases differ in their order and number. It
returns a reason to leave the call to PyTorch. All ranks must decide alike, so only what they must
have in common counts. Results have the strides of PyTorch's own, which compiled code relies on.
"""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.compiler.config
import torch.distributed._symmetric_memory as symm_mem

from te_overlap.torch import _groups, _native, _run
from te_overlap.torch._operands import (
    FP8_TYPES,
    GATHER,
    SCATTER,
    Operands,
    as_matrix,
    takes_row_scales,
)

Gathered = tuple[torch.Tensor | None, list[torch.Tensor]]

# Arguments that only some releases have, with the values that are served. The scaling types are
# those for a tensor and for rows, which the scales' shapes show too.
_SERVED = {
    "scaling_type_a": (0, 1),
    "scaling_type_b": (0, 1),
    "swizzle_type_a": (0,),
    "swizzle_type_b": (0,),
    "result_scale": (None,),
}
_UNFIT = "the operands' sizes, types or scales are not served"


def _obstacle(operands: Operands, dim: int) -> str | None:
    a, b, a_scale, _, _, bias, _ = operands
    if dim < 0 or operands.fault(dim) is not None:
        return _UNFIT
    # The fused ops have no gradient, which PyTorch's kernels say with an error.
    if torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in (a, b, bias)):
        return "an operand needs a gradient"
    if a_scale is not None:
        has_gemm = not operands.has_row_scales() or takes_row_scales(a.device)
        return None if has_gemm and a.dtype in FP8_TYPES and b.dtype in FP8_TYPES else _UNFIT
    # The library never rounds fp32 to TF32, and so would be the slower.
    is_tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "the input is fp32, and TF32 is on" if is_tf32 else None


def _gather(
    products: Sequence[Operands | None],
    multiply: Callable[..., torch.Tensor],
    dim: int,
    group_name: str,
    return_a: bool,
) -> Gathered | str:
    """`products` has None for each that is not served. The widest of the rest overlaps with the
    all-gather. `multiply` then makes each other from its index, the gathered rows and any scales of
    theirs."""
    served = {index: product for index, product in enumerate(products) if product is not None}
    if not served:
        return _UNFIT
    widest = max(served, key=lambda index: served[index].b.shape[1])
    keep_gathered, group = return_a or len(products) > 1, _groups.named(group_name)
    operands = served[widest].with_dim_first(dim)
    product, *gathered = _run.run(GATHER, operands, dim, keep_gathered, group)

    def other(index: int) -> torch.Tensor:
        rows = multiply(index, *(as_matrix(it, dim) for it in gathered))
        return rows.unflatten(0, product.movedim(dim, 0).shape[:-1]).movedim(0, dim)

    results = [product if index == widest else other(index) for index in range(len(products))]
    return gathered[0] if return_a else None, results


def _scatter(operands: Operands, reduce_op: str, dim: int, group_name: str) -> torch.Tensor | str:
    group = _groups.named(group_name)
    # A sum in fp16 may overflow where the mean would not.
    reductions = ("sum",) if operands.result_type() == torch.float16 else ("sum", "avg")
    if reduce_op not in reductions:
        return f"{reduce_op!r} is not served as a reduction in this type"
    if obstacle := _obstacle(operands, dim):
        return obstacle
    if operands.a.shape[dim] % group.size() != 0:
        return "the ranks cannot share the rows equally"
    (result,) = _run.run(SCATTER, operands.with_dim_first(dim), dim, False, group)
    if reduce_op == "avg":
        result /= group.size()
    # Unlike `contiguous`, `view` also gives a dimension of size 1 the usual stride.
    return result.contiguous().view(-1).view(result.shape)


def _all_gather_matmul(
    A: torch.Tensor, Bs: list[torch.Tensor], gather_dim: int, group_name: str, return_A: bool
) -> Gathered | str:
    products = [Operands(A, b) for b in Bs]
    for product in products:
        if obstacle := _obstacle(product, gather_dim):
            return obstacle

    def multiply(i: int, rows: torch.Tensor) -> torch.Tensor:
        # With `out`, autocast does not apply, as it does not to PyTorch's own kernel.
        return torch.mm(rows, Bs[i], out=rows.new_empty(len(rows), Bs[i].shape[1]))

    return _gather(products, multiply, gather_dim, group_name, return_A)


def _all_gather_scaled_matmul(
    A: torch.Tensor,
    Bs: list[torch.Tensor],
    A_scale: torch.Tensor,
    B_scales: list[torch.Tensor],
    gather_dim: int,
    group_name: str,
    biases: list[torch.Tensor | None],
    out_dtypes: list[Any],
    use_fast_accum: list[bool],
    result_scales: list[torch.Tensor | None] | None = None,
) -> Gathered | str:
    scales = [None] * len(Bs) if result_scales is None else result_scales
    if any(len(it) != len(Bs) for it in (B_scales, biases, scales, out_dtypes, use_fast_accum)):
        return _UNFIT
    if not 0 <= gather_dim < A.dim() - 1:
        return _UNFIT
    group, length = _groups.named(group_name), A.shape[gather_dim]
    if A_scale.dim() == A.dim() and A_scale.shape[gather_dim] == length * group.size():
        A_scale = A_scale.narrow(gather_dim, length * group.rank(), length)  # It has all ranks'.
    # To PyTorch this is a scale for each of the rank's rows, even if that is one, and is gathered.
    by_row = A_scale.shape[:-1] == A.shape[:-1]
    dtypes = symm_mem._maybe_convert_scalar_types_to_dtypes(out_dtypes)
    dtypes = [dtype or b.dtype for dtype, b in zip(dtypes, Bs, strict=True)]

    def operands(i: int, a: torch.Tensor, a_scale: torch.Tensor = A_scale) -> Operands:
        b_scale = B_scales[i]
        if by_row and b_scale.numel() == 1:
            b_scale = b_scale.reshape(1, 1).repeat(1, Bs[i].shape[-1])
        return Operands(a, Bs[i], a_scale, b_scale, dtypes[i], biases[i], use_fast_accum[i])

    def if_served(i: int) -> Operands | None:
        product = operands(i, A)
        fits = scales[i] is None and product.has_row_scales() == by_row
        return product if fits and not _obstacle(product, gather_dim) else None

    def multiply(i: int, *gathered: torch.Tensor) -> torch.Tensor:
        return operands(i, *gathered).multiply_in_fp8(scales[i])

    products = [if_served(i) for i in range(len(Bs))]
    return _gather(products, multiply, gather_dim, group_name, return_a=True)


def _matmul_reduce_scatter(
    A: torch.Tensor, B: torch.Tensor, reduce_op: str, scatter_dim: int, group_name: str
) -> torch.Tensor | str:
    return _scatter(Operands(A, B), reduce_op, scatter_dim, group_name)


def _scaled_matmul_reduce_scatter(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scale: torch.Tensor,
    B_scale: torch.Tensor,
    reduce_op: str,
    orig_scatter_dim: int,
    scatter_dim_after_maybe_reshape: int,
    group_name: str,
    output_shape: list[int] | None,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
) -> torch.Tensor | str:
    """`A` may be a flattened view, and `output_shape` is then that of the product before it was."""
    if out_dtype is None or not output_shape:
        return _UNFIT
    if math.prod(output_shape[:-1]) != math.prod(A.shape[:-1]):
        return _UNFIT
    if A_scale.shape == (*A.shape[:-1], 1):
        A_scale = A_scale.reshape(*output_shape[:-1], 1)
    A = A.reshape(*output_shape[:-1], A.shape[-1])
    operands = Operands(A, B, A_scale, B_scale, out_dtype, bias, use_fast_accum)
    return _scatter(operands, reduce_op, orig_scatter_dim, group_name)


def _pytorch_would_scatter_wrong_rows(given: dict[str, Any]) -> bool:
    """Its pipeline for the scaled reduce-scatter cuts `A` as it lies, and then only relabels the
    parts. That is right if the cut dimension is outermost, or the second of an unflattened `A`."""
    if not (shape := given.get("output_shape")):
        return False
    dims = given["orig_scatter_dim"], given["scatter_dim_after_maybe_reshape"]
    is_outermost = dims[1] == 0 and math.prod(shape[: dims[0]]) == 1
    return not (is_outermost or (dims == (1, 1) and given["A"].shape[:-1] == tuple(shape[:-1])))


_KERNELS: dict[str, Callable[..., Any]] = {
    "fused_all_gather_matmul": _all_gather_matmul,
    "fused_all_gather_scaled_matmul": _all_gather_scaled_matmul,
    "fused_matmul_reduce_scatter": _matmul_reduce_scatter,
    "fused_scaled_matmul_reduce_scatter": _scaled_matmul_reduce_scatter,
}


def _layer(op_name: str, given: dict[str, Any]) -> str | tuple[int, int]:
    """The report has served calls under their weight's shape too."""
    weight = (given.get("Bs") or [given.get("B")])[0]
    return tuple(weight.shape) if weight is not None and weight.dim() == 2 else op_name


def _ahead_of_pytorch(name: str, dispatch_key: str) -> Callable[..., Any]:
    op, ours = getattr(torch.ops.symm_mem, name).default, _KERNELS[name]
    # PyTorch has none for the CPU.
    has_kernel = op.has_kernel_for_dispatch_key(dispatch_key)
    pytorchs = torch.library.get_kernel(op, dispatch_key) if has_kernel else None
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    optional = {name: values for name, values in _SERVED.items() if name in defaults}
    # An argument that a later release adds leaves all calls to PyTorch.
    names = [name for name in defaults if name not in optional]
    is_known = set(names) <= set(inspect.signature(ours).parameters)

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        given = defaults | dict(zip(defaults, arguments, strict=False)) | options
        # If the arguments are bad on this rank alone, its peers are in a call of te-overlap's.
        with _groups.Guard(_groups.named(given["group_name"])):
            # In its test mode PyTorch runs the plain collectives, as a reference.
            may_serve = is_known and not symm_mem._is_test_mode
            result = "PyTorch's test mode is on, or the call has an option that is not served"
            if may_serve and all(given[name] in values for name, values in optional.items()):
                result = ours(**{name: given[name] for name in names})
                if not isinstance(result, str):
                    return result
            _native.ledger().count(_layer(name, given), result)
            if _pytorch_would_scatter_wrong_rows(given):
                return symm_mem._fused_scaled_matmul_reduce_scatter_fallback(*given.values())
            if pytorchs is None:
                raise NotImplementedError(
                    f"te-overlap does not serve this call of {op}, and PyTorch has no "
                    f"{dispatch_key} kernel for it"
                )
            return pytorchs.call_boxed(keys, *arguments, **options)

    return kernel


def _let_inductor_fuse() -> None:
    """Its async-TP pass skips a group for which the program has not enabled symmetric memory, which
    te-overlap does not need and PyTorch's kernels enable by themselves. Graphs that were cached
    without the fused ops must not be taken again."""
    pytorchs_answer = symm_mem.is_symm_mem_enabled_for_group

    def is_enabled(group_name: str) -> bool:
        return not symm_mem._is_test_mode or bool(pytorchs_answer(group_name))

    symm_mem.is_symm_mem_enabled_for_group = is_enabled
    config = torch.compiler.config
    config.cache_key_tag += "+te-overlap"
    # In later releases that holds for this thread alone.
    config._config["cache_key_tag"].default = config.cache_key_tag


@functools.cache
def route() -> Any:
    """The kernels stay registered for as long as the cache holds the result."""
    library = torch.library.Library("symm_mem", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _KERNELS:
            for dispatch_key in ("CUDA", "CPU"):
                kernel = torch._disable_dynamo(_ahead_of_pytorch(name, dispatch_key))
                library.impl(name, kernel, dispatch_key, with_keyset=True, allow_override=True)
    _let_inductor_fuse()
    _native.ledger().expect_calls()
    return library
