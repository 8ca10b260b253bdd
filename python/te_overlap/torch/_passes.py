"""The passes of linears that share an input. One that has a collective is one call of rust/linear,
unless it is too small to gain.

`dim` is the dimension whose tokens the ranks share out, or None if each rank has all. Then a
column-parallel forward pass and a row-parallel backward pass do not communicate, and are PyTorch's.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_overlap.torch import _collectives, _groups, _native, _small
from te_overlap.torch._operands import GATHER, REDUCE, SCATTER, Operands


class Sharding(NamedTuple):
    """The last arguments of each op."""

    is_column: bool
    dim: int | None
    # The largest share that a rank has of the first weight's width.
    full_share: int
    # What the report calls the linear.
    layer: str
    ranks: int
    group: str

    def output_tokens(self, x: Tensor) -> list[int]:
        """All dimensions of the output but the last."""
        sizes = list(x.shape[:-1])
        if self.dim is not None:
            size = sizes[self.dim]
            sizes[self.dim] = size * self.ranks if self.is_column else size // self.ranks
        return sizes

    def reversed(self) -> "Sharding":
        """The one whose forward pass moves tokens as this one's backward pass does."""
        return self._replace(is_column=not self.is_column)


def _new_outputs(x: Tensor, weights: list[Tensor], _biases: object, *sharding: Any) -> list[Tensor]:
    tokens = Sharding(*sharding).output_tokens(x)
    return [x.new_empty((*tokens, weight.shape[0])) for weight in weights]


def _new_gradients(
    dys: list[Tensor],
    _x: Tensor | None,
    weights: list[Tensor],
    trained: int,
    keeps_gathered: bool,
    *sharding: Any,
) -> list[Tensor]:
    """Those of the input and of the first `trained` weights, and then all ranks' `dy` if kept."""
    dy = dys[0]
    tokens = Sharding(*sharding).reversed().output_tokens(dy)
    shapes = [(*tokens, weights[0].shape[1]), *(weight.shape for weight in weights[:trained])]
    if keeps_gathered:
        shapes.append((*tokens, dy.shape[-1]))
    return [dy.new_empty(shape) for shape in shapes]


def _new_rows(
    rows: Tensor, _x: object, _linears: int, is_backward: bool, *others: Any
) -> list[Tensor]:
    sharding = Sharding(*others).reversed() if is_backward else Sharding(*others)
    return [rows.new_empty((*sharding.output_tokens(rows), rows.shape[-1]))]


def _forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], *others: Any
) -> list[Tensor]:
    results, sharding = _new_outputs(x, weights, biases, *others), Sharding(*others)
    x, inputs, words = _checked("the input", x, x, x.numel()), x.shape[-1], list[int]()
    weights = [_checked("weight", it, x, it.shape[0] * inputs) for it in weights]
    biases = [_checked("bias", it, x, len(of)) for it, of in zip(biases, weights, strict=True)]
    call = _Call.of(False, x, results[0], sharding)
    if call.is_small():
        group, x, ys = _groups.named(sharding.group), _matrix(x), list(map(_matrix, results))
        if sharding.is_column:
            x = _small.gathered(group, x)
            for weight, bias, y in zip(weights, biases, ys, strict=True):
                _small.multiply(x, Operands(x, weight.T), bias, y)
        else:
            bias = biases[0] if group.rank() == 0 else None
            _small.multiply_and_sum(group, x, Operands(x, weights[0].T), bias, ys[0])
        return results
    for weight, bias, y in zip(weights, biases, results, strict=True):
        words += weight.shape[0], weight.data_ptr(), _address(bias), y.data_ptr(), 0
    call.queue((x.data_ptr(), 0, 0), words)
    return results


def _backward(
    dys: list[Tensor],
    x: Tensor | None,
    weights: list[Tensor],
    trained: int,
    keeps_gathered: bool,
    *others: Any,
) -> list[Tensor]:
    results = _new_gradients(dys, x, weights, trained, keeps_gathered, *others)
    dx, sharding, words = results[0], Sharding(*others), list[int]()
    x, tokens = _checked("the input", x, dx, dx.numel()), math.prod(dys[0].shape[:-1])
    weights = [_checked("weight", it, dx, it.shape[0] * dx.shape[-1]) for it in weights]
    pairs = zip(dys, weights, strict=True)
    dys = [_checked("the output's gradient", it, dx, tokens * len(of)) for it, of in pairs]
    call = _Call.of(True, dx, dys[0], sharding)
    if call.is_small():
        group, matrices = _groups.named(sharding.group), list(map(_matrix, results))
        dys, x = list(map(_matrix, dys)), None if x is None else _matrix(x)
        if sharding.is_column:
            _small.column_backward(group, dys, x, weights, matrices)
        else:
            dy = _small.gathered(group, dys[0], matrices[-1] if keeps_gathered else None)
            torch.mm(dy, weights[0], out=matrices[0])
            if trained:
                torch.mm(dy.T, x, out=matrices[1])
        return results
    for index, (weight, dy) in enumerate(zip(weights, dys, strict=True)):
        dweight = results[1 + index].data_ptr() if index < trained else 0
        words += weight.shape[0], weight.data_ptr(), 0, dy.data_ptr(), dweight
    call.queue((_address(x), dx.data_ptr(), results[-1].data_ptr() if keeps_gathered else 0), words)
    return results


def _without_gemms(
    rows: Tensor, x: Tensor | None, linears: int, is_backward: bool, *others: Any
) -> list[Tensor]:
    (result,), sharding = _new_rows(rows, x, linears, is_backward, *others), Sharding(*others)
    rows = _checked(
        "the output's gradient" if is_backward else "the input", rows, rows, rows.numel()
    )
    x = _checked("the input", x, result, result.numel())
    like_x, y = (result, rows) if is_backward else (rows, result)
    call = _Call.of(is_backward, like_x, y, sharding)
    if not call.is_small():
        addresses = (_address(x), result.data_ptr(), 0) if is_backward else (rows.data_ptr(), 0, 0)
        call.queue(addresses, [y.shape[-1], 0, 0, y.data_ptr(), 0] * linears)
        return [result]
    group = _groups.named(sharding.group)
    if x is not None:
        _small.gathered(group, _matrix(x))
    collective = _small.add_up if call.sums() else _small.gathered
    collective(group, _matrix(rows), _matrix(result))
    return [result]


def _checked(name: str, tensor: Tensor | None, like: Tensor, count: int) -> Any:
    """`tensor`, made contiguous. The library takes its address on trust."""
    if tensor is None:
        return None
    if (tensor.dtype, tensor.device) != (like.dtype, like.device) or tensor.numel() != count:
        raise ValueError(
            f"te-overlap: {name} is {list(tensor.shape)} {tensor.dtype} on {tensor.device}, "
            f"and must have {count} elements of {like.dtype} on {like.device}"
        )
    # FSDP frees a tensor's memory and keeps its shape.
    if tensor.untyped_storage().nbytes() == 0:
        raise ValueError(f"te-overlap: the memory of {name} has been freed")
    return tensor.contiguous()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else int(tensor.data_ptr())


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


class _Call(NamedTuple):
    """A pass, without its memory."""

    group: _groups.Group
    is_backward: bool
    sharding: Sharding
    # Those of all ranks, and the width of the input.
    tokens: tuple[int, ...]
    inputs: int
    # The width of what travels.
    hidden: int
    dtype: torch.dtype

    @staticmethod
    def of(is_backward: bool, x: Tensor, y: Tensor, sharding: Sharding) -> "_Call":
        group = _groups.of(_groups.named(sharding.group), x.device, for_linears=True)
        whole, travels = (y, x) if sharding.is_column else (x, y)
        sizes = whole.shape[:-1], x.shape[-1], travels.shape[-1]
        return _Call(group, is_backward, sharding, *sizes, x.dtype)

    def sums(self) -> bool:
        return self.is_backward == self.sharding.is_column

    def is_small(self) -> bool:
        """Counts the pass if it is."""
        sharding, size = self.sharding, self.dtype.itemsize
        operation = (REDUCE if sharding.dim is None else SCATTER) if self.sums() else GATHER
        kind = _groups.CallKind(operation, self.hidden, size, sharding.full_share, size)
        if is_small := self.group.is_small(kind, math.prod(self.tokens)):
            _native.ledger().count(sharding.layer, _small.REASON)
        return is_small

    def queue(self, addresses: tuple[int, int, int], of_weights: list[int]) -> None:
        """The words are those of `Pass` in rust/c/src/linear.rs, and five for each weight."""
        is_column, dim, full_share, layer, _, _ = self.sharding
        kind = self.is_backward, is_column, dim is None
        sizes = math.prod(self.tokens), self.inputs, _native.TYPES[self.dtype], full_share
        words = (
            *kind,
            *sizes,
            *addresses,
            _native.ledger().layer(layer),
            len(of_weights) // 5,
            *of_weights,
        )
        packed = (ctypes.c_size_t * len(words))(*words)
        self.group.queue_pass(packed, _note(self.tokens, full_share))


@functools.lru_cache(maxsize=1024)
def _note(tokens: tuple[int, ...], full_share: int) -> bytes:
    """What the ranks must agree on and the library's matrices do not show."""
    return f"tokens {list(tokens)}, shards of {full_share}".encode()


def _define(name: str, parameters: str, kernel: Any, new_results: Any) -> Any:
    def guarded(*arguments: Any) -> Any:
        with _groups.Guard(_groups.named(arguments[-1])):
            return kernel(*arguments)

    sharding = "bool is_column, int? dim, SymInt full_share, str layer, int ranks, str group_name"
    op = _collectives.define(f"linear_{name}({parameters}, {sharding})", guarded, new_results)

    def run(tensors: Sequence[Tensor | None], *arguments: Any) -> Any:
        if _collectives.are_plain(tensors):
            return kernel(*arguments)
        return _collectives.awaited(op(*arguments))

    return run


# Each takes a list of all its tensors, and then the op's arguments.
forward = _define("forward", "Tensor x, Tensor[] weights, Tensor?[] biases", _forward, _new_outputs)
backward = _define(
    "backward",
    "Tensor[] dys, Tensor? x, Tensor[] weights, int trained, bool keeps_gathered",
    _backward,
    _new_gradients,
)
_collectives_alone = _define(
    "collectives",
    "Tensor rows, Tensor? x, int linears, bool is_backward",
    _without_gemms,
    _new_rows,
)


def gathered(part: Tensor, sharding: Sharding) -> Tensor:
    """All ranks' tokens. Peers may be in any pass whose one collective is an all-gather."""
    return _collectives_alone([part], part, None, 1, not sharding.is_column, *sharding)[0]


def summed(part: Tensor, sharding: Sharding, linears: int = 1, x: Tensor | None = None) -> Tensor:
    """This rank's tokens of the sum of all ranks' `part`. Peers may be in the pass of `linears`
    that has the sum. If they gather their input again for a wgrad, `x` is this rank's part."""
    return _collectives_alone([part, x], part, x, linears, sharding.is_column, *sharding)[0]
