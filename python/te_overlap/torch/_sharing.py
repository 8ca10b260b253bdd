"""Runs linears that share an input at the first one's call, and keeps the others' outputs.

An output is handed over only to a call that would have computed the same. Any other runs alone. So
a wrong guess at which linears share an input costs time, and changes no result. Linears that a hook
watches share their gathered input in the same way.

Dynamo does not look inside `run`, which AOTAutograd traces as plain Python. No graph therefore has
a side effect, which activation checkpointing would refuse.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from te_overlap.torch import _float8, _groups, _nodes, _watched
from te_overlap.torch._passes import Sharding


class _Kept(NamedTuple):
    operands: tuple[Tensor | None, ...]
    state: tuple[Any, ...]
    output: Tensor


class _Latest(threading.local):
    """The outputs of the thread's latest call with several weights, until they are asked for."""

    def __init__(self) -> None:
        self.kept: list[_Kept] = []


_latest = _Latest()


def _state(operands: Sequence[Tensor | None], *settings: Any) -> tuple[Any, ...]:
    """All that an output depends on, besides which tensors its operands are."""
    tracked = [it for it in operands if it is not None and not it.is_inference()]
    return torch.is_grad_enabled(), *settings, *[(it._version, it.requires_grad) for it in tracked]


def _take(operands: tuple[Tensor | None, ...], *settings: Any) -> Tensor | None:
    for index, kept in enumerate(_latest.kept):
        if all(one is other for one, other in zip(kept.operands, operands, strict=True)):
            del _latest.kept[index]
            return kept.output if kept.state == _state(operands, *settings) else None
    return None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run(
    x: Tensor,
    weights: list[DTensor],
    biases: list[DTensor | None],
    is_column: bool,
    dim: int | None,
    dtype: torch.dtype,
    as_dtensor: bool,
    may_have_alias: bool,
    is_float8: bool,
    layer: str,
) -> Tensor:
    """The output for the first weight, in `dtype`. `dim` is as in `_passes`."""
    y = _first(
        _multiply, layer, x, weights, biases, may_have_alias, is_column, dim, dtype, is_float8
    )
    return _as_dtensor(y, weights[0], is_column, dim) if as_dtensor else y


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def gather(
    x: Tensor,
    weights: list[DTensor],
    biases: list[DTensor | None],
    dim: int | None,
    dtype: torch.dtype,
    may_have_alias: bool,
    layer: str,
) -> DTensor:
    """The replicated input for the first weight. Peers may be in `run`."""
    return _first(_gather, layer, x, weights, biases, may_have_alias, True, dim, dtype)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def add_up(partial: DTensor, weight: DTensor, dim: int | None, layer: str) -> DTensor:
    """A row-parallel linear's output, from PyTorch's product. Peers may be in `run`."""
    return _as_dtensor(_add_up(layer, partial, weight, dim), weight, False, dim)


def _first(
    compute: Callable[..., list[Tensor]],
    layer: str,
    x: Tensor,
    weights: list[DTensor],
    biases: list[DTensor | None],
    may_have_alias: bool,
    *settings: Any,
) -> Tensor:
    if may_have_alias and x.is_inference():  # It has no version that would show a change.
        weights, biases = weights[:1], biases[:1]
    y = _take((x, weights[0], biases[0]), compute, *settings) if len(weights) == 1 else None
    if y is None:
        y, *others = compute(layer, x, weights, biases, *settings)
        if others:
            operands = [(x, *pair) for pair in zip(weights[1:], biases[1:], strict=True)]
            pairs = zip(operands, others, strict=True)
            _latest.kept = [_Kept(it, _state(it, compute, *settings), out) for it, out in pairs]
    return y


def _sharding(layer: str, weights: list[DTensor], is_column: bool, dim: int | None) -> Sharding:
    group = weights[0].device_mesh.get_group()
    ranks, width = group.size(), max(it.shape[0 if is_column else 1] for it in weights)
    return Sharding(is_column, dim, (width + ranks - 1) // ranks, layer, ranks, group.group_name)


def _in_type(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _local(x: Tensor) -> Tensor:
    return x.to_local() if isinstance(x, DTensor) else x


# Dynamo could otherwise compile each of these three as a frame of its own, after a graph break.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _multiply(
    layer: str,
    x: Tensor,
    weights: list[DTensor],
    biases: list[DTensor | None],
    is_column: bool,
    dim: int | None,
    dtype: torch.dtype,
    is_float8: bool,
) -> list[Tensor]:
    sharding = _sharding(layer, weights, is_column, dim)
    with _groups.Guard(_groups.named(sharding.group)):
        order = sorted(range(len(weights)), key=lambda index: -weights[index].shape[0])
        parameters = ([_in_type(it[index], dtype) for index in order] for it in (weights, biases))
        local = _in_type(_local(x), dtype)
        if is_float8:
            outputs = _float8.linears(sharding, local, *parameters)
        else:
            outputs = _nodes.linears(sharding, x, local, *parameters)
        return [outputs[order.index(index)] for index in range(len(weights))]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gather(
    layer: str,
    x: Tensor,
    weights: list[DTensor],
    _biases: object,
    is_column: bool,
    dim: int | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    sharding = _sharding(layer, weights, is_column, dim)
    with _groups.Guard(_groups.named(sharding.group)):
        call = sharding, weights[0].device_mesh, dtype, len(weights)
        trained = next((it for it in weights if it.requires_grad), weights[0])
        return [_watched.Gather.apply(call, _local(x), trained)] * len(weights)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _add_up(layer: str, partial: DTensor, weight: DTensor, dim: int | None) -> Tensor:
    sharding = _sharding(layer, [weight], False, dim)
    with _groups.Guard(_groups.named(sharding.group)):
        return _watched.Sum.apply(sharding, partial)


def _as_dtensor(y: Tensor, weight: DTensor, is_column: bool, dim: int | None) -> DTensor:
    mesh = weight.device_mesh
    if not is_column:
        return DTensor.from_local(y, mesh, [Replicate() if dim is None else Shard(dim)])
    # The ranks' shards may differ in width.
    shape, strides = torch.Size([*y.shape[:-1], weight.shape[0]]), [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(y, mesh, [Shard(y.dim() - 1)], shape=shape, stride=tuple(strides))
