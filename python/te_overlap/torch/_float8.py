"""The passes of torchao's `Float8Linear` with its rowwise recipe, made of the three operations.

As in that recipe, each GEMM's operands are rounded to E4M3 with a scale for each row or column.
But a rank takes the scales from its own shard, with no all-reduce, and rounds before an all-gather.
The weight's gradient then rounds the gathered rows again, by columns. All scales are powers of two,
so either difference changes only values that are subnormal in E4M3.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from te_overlap.torch import _collectives, _groups
from te_overlap.torch._nodes import refuse_second_derivative
from te_overlap.torch._operands import (
    E4M3_MAX,
    FP8_MULTIPLE,
    GATHER,
    REDUCE,
    SCATTER,
    Operands,
    as_matrix,
    in_fp8,
    takes_row_scales,
    widened,
)
from te_overlap.torch._ops import is_asked_for
from te_overlap.torch._passes import Sharding

WATCHED = "a hook must see a Float8Linear's tensors, so all ranks need that hook"
_FORWARD = "torchao.float8.float8_linear", "Float8Linear.forward"
# A row of zeros is scaled as if it had this value.
_LEAST_AMAX = 1e-12

_takes_row_scales = torch.compiler.assume_constant_result(takes_row_scales)


def is_torchaos(linear: nn.Linear) -> bool:
    forward = type(linear).forward
    return (forward.__module__, getattr(forward, "__qualname__", None)) == _FORWARD


def has_rowwise_recipe(linear: nn.Linear) -> bool:
    return bool(linear.config == type(linear.config).from_recipe_name("rowwise"))


def obstacle(
    device: torch.device, types: list[torch.dtype], weight: Tensor, is_column: bool, ranks: int
) -> str | None:
    """Why a call is left to torchao, if it is. `types` are those of its input and parameters."""
    if any(dtype != torch.bfloat16 for dtype in types):
        return "a Float8Linear's input or a parameter is not bf16"
    sharded, whole = weight.shape if is_column else weight.shape[::-1]
    if sharded % (FP8_MULTIPLE * ranks) != 0 or whole % FP8_MULTIPLE != 0:
        return f"a Float8Linear's shards have sizes that are no multiples of {FP8_MULTIPLE}"
    return None if _takes_row_scales(device) else "row-wise scales need Hopper and CUDA 12.9"


def linears(
    sharding: Sharding, x: Tensor, weights: list[DTensor], biases: list[DTensor | None]
) -> list[Tensor]:
    """`x` is this rank's input. The weights are joined, so that one GEMM serves all."""
    shards = [weight.to_local() for weight in weights]
    if len(shards) == 1:
        ys = [_Linear.apply(sharding, x, shards[0])]
    else:
        joined = _Linear.apply(sharding, x, torch.cat(shards))
        parts = joined.split([len(shard) for shard in shards], -1)
        ys = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    return [y if it is None else y + _local(it, sharding) for y, it in zip(ys, biases, strict=True)]


def _local(bias: DTensor, sharding: Sharding) -> Tensor:
    if sharding.is_column or sharding.dim is None:
        return bias.to_local()
    # A rank adds it to its own tokens alone, so the way back must sum its gradients.
    return bias.redistribute(placements=bias.placements).to_local(grad_placements=[Partial()])


def _by_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """In E4M3, and for each row the least power of two by which it then fits."""
    amax = values.abs().amax(-1, keepdim=True).float().clamp(min=_LEAST_AMAX)
    scales = torch.exp2(-torch.floor(torch.log2(E4M3_MAX / amax)))
    return in_fp8(values, scales).contiguous(), scales


def _operands(rows: Tensor, weight: Tensor, use_fast_accum: bool = False) -> Operands:
    """For `rows @ weight.T`."""
    (a, a_scale), (b, b_scale) = _by_rows(rows), _by_rows(weight)
    return Operands(a, b.T, a_scale, b_scale.view(1, -1), rows.dtype, None, use_fast_accum)


def _product(
    sharding: Sharding, is_forward: bool, rows: Tensor, weight: Tensor, keeps_rows: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`rows @ weight.T` with the pass's collective, and if kept all tokens' rows and any scales."""
    dim, ranks, group = sharding.dim, sharding.ranks, sharding.group
    needs_all_tokens, kept = sharding.is_column == is_forward, rows if keeps_rows else None
    if needs_all_tokens and dim is None:
        product = _operands(rows.flatten(0, -2), weight, is_forward).multiply_in_fp8()
        return product.unflatten(0, rows.shape[:-1]).clone(), kept, None
    operation = GATHER if needs_all_tokens else REDUCE if dim is None else SCATTER
    operands, keeps_gathered = _operands(rows, weight, is_forward), keeps_rows and needs_all_tokens
    product, *gathered = _collectives.run(
        operation, operands, dim or 0, keeps_gathered, ranks, group, sharding.layer
    )
    return product.contiguous(), *(gathered or (kept, None))


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    """As in the recipe, only the forward GEMM accumulates fast."""

    @staticmethod
    def forward(ctx: Any, sharding: Sharding, x: Tensor, weight: Tensor) -> Tensor:
        y, *kept = _product(sharding, True, x, weight, ctx.needs_input_grad[2])
        ctx.sharding = sharding
        ctx.save_for_backward(weight, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        with _groups.Guard(_groups.named(ctx.sharding.group)):
            refuse_second_derivative()
            return None, *_gradients(ctx, dy)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Those of the input and the weight. Compiled autograd could not trace which are asked for."""
    (weight, x, x_scales), sharding = ctx.saved_tensors, ctx.sharding
    wants_dx, wants_dweight = (is_asked_for(node) for node, _ in ctx.next_functions)
    dx, all_dy, dy_scales = None, dy, None
    if wants_dx or not sharding.is_column:
        dx, all_dy, dy_scales = _product(sharding, False, dy, weight.T, wants_dweight)
    if not wants_dweight:
        return dx, None
    pairs = (all_dy, dy_scales), (x, x_scales)
    by_columns = (as_matrix(widened(*it, dy.dtype), sharding.dim or 0).T for it in pairs)
    return dx, _operands(*by_columns).multiply_in_fp8()
