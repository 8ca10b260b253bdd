"""Kernels for PyTorch's four fused `symm_mem` ops, which hand back what they do not serve.

Each kernel takes its op's arguments, and returns None to leave the call to PyTorch. All ranks must
decide alike, so only shapes, types and options count. Results have the strides of PyTorch's own,
which compiled code relies on.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed._symmetric_memory as symm_mem

from te_overlap.torch import _groups, _run
from te_overlap.torch._operands import FP8_TYPES, Operands, from_rows

Gathered = tuple[torch.Tensor | None, list[torch.Tensor]]


def _is_served(operands: Operands, dim: int) -> bool:
    a, b = operands.a, operands.b
    if dim < 0 or operands.fault(dim) is not None:
        return False
    # The fused ops have no gradient, which PyTorch's kernels say with an error.
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return False
    if operands.a_scale is not None:
        return a.dtype in FP8_TYPES and b.dtype in FP8_TYPES
    # The library never rounds fp32 to TF32, and so would be the slower.
    return not (a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32")


def _gather(
    products: Sequence[Operands | None],
    multiply: Callable[[torch.Tensor, int], torch.Tensor],
    dim: int,
    group_name: str,
    *,
    return_a: bool,
) -> Gathered | None:
    """`products` has None for each that is not served. The widest of the rest overlaps with the
    all-gather, and `multiply` then makes all others from the gathered rows."""
    served = {index: product for index, product in enumerate(products) if product is not None}
    if not served:
        return None
    widest = max(served, key=lambda index: served[index].b.shape[1])
    product, rows = _run.all_gather_matmul(
        served[widest].as_matrices(dim),
        _groups.named(group_name),
        keep_gathered=return_a or len(products) > 1,
    )
    results = [product if i == widest else multiply(rows, i) for i in range(len(products))]
    a = served[widest].a
    return from_rows(rows, a, dim) if return_a else None, [from_rows(it, a, dim) for it in results]


def _scatter(operands: Operands, reduce_op: str, dim: int, group_name: str) -> torch.Tensor | None:
    group = _groups.named(group_name)
    # A sum in fp16 may overflow where the mean would not.
    reductions = ("sum",) if operands.result_type() == torch.float16 else ("sum", "avg")
    if reduce_op not in reductions or not _is_served(operands, dim):
        return None
    if operands.a.shape[dim] % group.size() != 0:
        return None
    rows = _run.matmul_reduce_scatter(operands.as_matrices(dim), group)
    if reduce_op == "avg":
        rows /= group.size()
    moved = from_rows(rows, operands.a, dim)
    # Unlike `contiguous`, `view` also gives a dimension of size 1 the usual stride.
    return moved.contiguous().view(-1).view(moved.shape)


def _all_gather_matmul(
    a: torch.Tensor,
    bs: list[torch.Tensor],
    gather_dim: int,
    group_name: str,
    *,
    return_A: bool = True,
) -> Gathered | None:
    products = [Operands(a, b) for b in bs]
    if not all(_is_served(product, gather_dim) for product in products):
        return None

    def multiply(rows: torch.Tensor, i: int) -> torch.Tensor:
        # With `out`, autocast does not apply, as it does not to PyTorch's own kernel.
        return torch.mm(rows, bs[i], out=_run.new_product(products[i], len(rows)))

    return _gather(products, multiply, gather_dim, group_name, return_a=return_A)


def _all_gather_scaled_matmul(
    a: torch.Tensor,
    bs: list[torch.Tensor],
    a_scale: torch.Tensor,
    b_scales: list[torch.Tensor],
    gather_dim: int,
    group_name: str,
    biases: list[torch.Tensor | None],
    result_scales: list[torch.Tensor | None],
    out_dtypes: list[Any],
    use_fast_accum: list[bool],
) -> Gathered | None:
    lists = (b_scales, biases, result_scales, out_dtypes, use_fast_accum)
    if any(len(values) != len(bs) for values in lists):
        return None
    # To PyTorch this is a scale for each of the rank's rows, even if that is one, and is gathered.
    if a_scale.shape[:-1] == a.shape[:-1]:
        return None
    dtypes = symm_mem._maybe_convert_scalar_types_to_dtypes(out_dtypes)
    dtypes = [dtype or b.dtype for dtype, b in zip(dtypes, bs, strict=True)]

    def if_served(i: int) -> Operands | None:
        product = Operands(a, bs[i], a_scale, b_scales[i], dtypes[i])
        is_plain = biases[i] is None and result_scales[i] is None
        return product if is_plain and _is_served(product, gather_dim) else None

    def multiply(rows: torch.Tensor, i: int) -> torch.Tensor:
        options = biases[i], result_scales[i], dtypes[i], use_fast_accum[i]
        return torch._scaled_mm(rows, bs[i], a_scale, b_scales[i], *options)

    products = [if_served(i) for i in range(len(bs))]
    return _gather(products, multiply, gather_dim, group_name, return_a=True)


def _matmul_reduce_scatter(
    a: torch.Tensor, b: torch.Tensor, reduce_op: str, scatter_dim: int, group_name: str
) -> torch.Tensor | None:
    return _scatter(Operands(a, b), reduce_op, scatter_dim, group_name)


def _scaled_matmul_reduce_scatter(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    reduce_op: str,
    scatter_dim: int,
    scatter_dim_of_a: int,
    group_name: str,
    output_shape: list[int] | None,
    bias: torch.Tensor | None = None,
    result_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor | None:
    """`a` may be a flattened view, and `output_shape` is then that of the product before it was."""
    if bias is not None or result_scale is not None or out_dtype is None or not output_shape:
        return None
    leading = list(output_shape[:-1])
    if (leading, scatter_dim) != (list(a.shape[:-1]), scatter_dim_of_a):
        # Only if both dimensions are outermost do they give each rank the same rows.
        is_outermost = scatter_dim_of_a == 0 and math.prod(leading[:scatter_dim]) == 1
        if not is_outermost or math.prod(leading) != math.prod(a.shape[:-1]):
            return None
        a = a.reshape(*leading, a.shape[-1])
    return _scatter(Operands(a, b, a_scale, b_scale, out_dtype), reduce_op, scatter_dim, group_name)


_KERNELS: dict[str, Callable[..., Any]] = {
    "fused_all_gather_matmul": _all_gather_matmul,
    "fused_all_gather_scaled_matmul": _all_gather_scaled_matmul,
    "fused_matmul_reduce_scatter": _matmul_reduce_scatter,
    "fused_scaled_matmul_reduce_scatter": _scaled_matmul_reduce_scatter,
}


def _ahead_of_pytorch(name: str, dispatch_key: str) -> Callable[..., Any]:
    op = getattr(torch.ops.symm_mem, name).default
    # PyTorch has none for the CPU.
    has_kernel = op.has_kernel_for_dispatch_key(dispatch_key)
    pytorchs = torch.library.get_kernel(op, dispatch_key) if has_kernel else None
    group_at = [argument.name for argument in op._schema.arguments].index("group_name")

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        # In its test mode PyTorch runs the plain collectives, as a reference.
        result = None if symm_mem._is_test_mode else _KERNELS[name](*arguments, **options)
        if result is not None:
            return result
        # If the arguments are bad on this rank alone, its peers are in a call of te-overlap's.
        with _groups.counting_refusals(_groups.named(arguments[group_at])):
            if pytorchs is None:
                raise NotImplementedError(
                    f"te-overlap does not serve this call of {op}, and PyTorch has no "
                    f"{dispatch_key} kernel for it"
                )
            return pytorchs.call_boxed(keys, *arguments, **options)

    return kernel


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
    return library
