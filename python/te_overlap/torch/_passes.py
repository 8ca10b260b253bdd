"""The passes of linears that share an input. One that has a collective is one call of rust/linear.

`dim` is the dimension whose tokens the ranks share out, or None if each rank has all. Then a
column-parallel forward pass and a row-parallel backward pass do not communicate, and are PyTorch's.
"""

import copy
import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import linear

from te_overlap.torch import _collectives, _groups, _native
from te_overlap.torch._ops import is_asked_for

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Sharding(NamedTuple):
    """The last arguments of both ops."""

    is_column: bool
    dim: int | None
    # The largest share that a rank has of the first weight's width.
    full_share: int
    ranks: int
    group: str

    def output_tokens(self, x: Tensor) -> list[int]:
        """All dimensions of the output but the last."""
        sizes = list(x.shape[:-1])
        if self.dim is not None:
            size = sizes[self.dim]
            sizes[self.dim] = size * self.ranks if self.is_column else size // self.ranks
        return sizes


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
    dy, backwards = dys[0], Sharding(not sharding[0], *sharding[1:])
    tokens = backwards.output_tokens(dy)
    shapes = [(*tokens, weights[0].shape[1]), *(weight.shape for weight in weights[:trained])]
    if keeps_gathered:
        shapes.append((*tokens, dy.shape[-1]))
    return [dy.new_empty(shape) for shape in shapes]


def _forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], *sharding: Any
) -> list[Tensor]:
    ys, memory = _new_outputs(x, weights, biases, *sharding), _Memory(x)
    inputs, words = x.shape[-1], list[int]()
    for weight, bias, y in zip(weights, biases, ys, strict=True):
        rows = weight.shape[0]
        given = memory.of("weight", weight, rows * inputs), memory.of("bias", bias, rows)
        words += rows, *given, y.data_ptr(), 0
    addresses = memory.of("the input", x, x.numel()), 0, 0
    _queue(False, x, ys[0], addresses, words, Sharding(*sharding))
    return ys


def _backward(
    dys: list[Tensor],
    x: Tensor | None,
    weights: list[Tensor],
    trained: int,
    keeps_gathered: bool,
    *sharding: Any,
) -> list[Tensor]:
    results = _new_gradients(dys, x, weights, trained, keeps_gathered, *sharding)
    dx, memory, words = results[0], _Memory(dys[0]), list[int]()
    inputs, tokens = dx.shape[-1], math.prod(dys[0].shape[:-1])
    for index, (weight, dy) in enumerate(zip(weights, dys, strict=True)):
        rows, dweight = weight.shape[0], results[1 + index].data_ptr() if index < trained else 0
        gradient = memory.of("the output's gradient", dy, tokens * rows)
        words += rows, memory.of("weight", weight, rows * inputs), 0, gradient, dweight
    gathered = results[-1].data_ptr() if keeps_gathered else 0
    addresses = memory.of("the input", x, dx.numel()), dx.data_ptr(), gathered
    _queue(True, dx, dys[0], addresses, words, Sharding(*sharding))
    return results


class _Memory:
    """Gives the addresses of tensors, which the library takes on trust, and keeps any copies."""

    def __init__(self, like: Tensor) -> None:
        self._kind, self._kept = (like.dtype, like.device), list[Tensor]()

    def of(self, name: str, tensor: Tensor | None, count: int) -> int:
        if tensor is None:
            return 0
        if (tensor.dtype, tensor.device) != self._kind or tensor.numel() != count:
            raise ValueError(
                f"te-overlap: {name} is {list(tensor.shape)} {tensor.dtype} on {tensor.device}, "
                f"and must have {count} elements of {self._kind[0]} on {self._kind[1]}"
            )
        # FSDP frees a tensor's memory and keeps its shape.
        if tensor.untyped_storage().nbytes() == 0:
            raise ValueError(f"te-overlap: the memory of {name} has been freed")
        self._kept.append(tensor := tensor.contiguous())
        return int(tensor.data_ptr())


def _queue(
    is_backward: bool,
    x: Tensor,
    y: Tensor,
    addresses: tuple[int, int, int],
    of_weights: list[int],
    sharding: Sharding,
) -> None:
    """The words are those of `Pass` in rust/c/src/linear.rs, and five for each weight."""
    is_column, dim, full_share, _, group = sharding
    tokens = (y if is_column else x).shape[:-1]
    kind = is_backward, is_column, dim is None
    sizes = math.prod(tokens), x.shape[-1], _native.TYPES[x.dtype], full_share
    words = (*kind, *sizes, *addresses, len(of_weights) // 5, *of_weights)
    library_group = _groups.of(_groups.named(group), x.device, for_linears=True)
    library_group.queue_pass((ctypes.c_size_t * len(words))(*words), _note(tokens, full_share))


@functools.lru_cache(maxsize=1024)
def _note(tokens: tuple[int, ...], full_share: int) -> bytes:
    """What the ranks must agree on and the library's matrices do not show."""
    return f"tokens {list(tokens)}, shards of {full_share}".encode()


def _define(name: str, parameters: str, kernel: Any, new_results: Any) -> Any:
    def guarded(*arguments: Any) -> Any:
        with _groups.Guard(_groups.named(arguments[-1])):
            return kernel(*arguments)

    sharding = "bool is_column, int? dim, SymInt full_share, int ranks, str group_name"
    op = _collectives.define(f"linear_{name}({parameters}, {sharding})", guarded, new_results)

    def run(tensors: Sequence[Tensor | None], *arguments: Any) -> Any:
        """Plain tensors are spared the op, unless a mode must see it."""
        are_plain = all(it is None or type(it) in PLAIN_TYPES for it in tensors)
        if are_plain and not torch._C._len_torch_dispatch_stack():
            return kernel(*arguments)
        return _collectives.awaited(op(*arguments))

    return run


_run_forward = _define(
    "forward", "Tensor x, Tensor[] weights, Tensor?[] biases", _forward, _new_outputs
)
_run_backward = _define(
    "backward",
    "Tensor[] dys, Tensor? x, Tensor[] weights, int trained, bool keeps_gathered",
    _backward,
    _new_gradients,
)


def _moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    """It is contiguous and no view, like the result of a linear."""
    if source == destination:
        return tensor
    return tensor.movedim(source, destination).clone(memory_format=torch.contiguous_format)


def _sum_of_tokens(tensor: Tensor) -> Tensor:
    return tensor.sum(tuple(range(tensor.dim() - 1)))


def _like(parameter: DTensor, local: Tensor) -> DTensor:
    """As `from_local`, in a fraction of its time."""
    return DTensor(local, copy.copy(parameter._spec), requires_grad=False)


class Linears(torch.autograd.Function):  # type: ignore[misc]
    """Takes a `Sharding` and the caller's input, then this rank's input, the weights and biases.

    The parameters are contiguous DTensors, or None for no bias. The first weight should be the
    widest.
    """

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Sharding, Tensor], x: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        sharding, given = call
        count, dim = len(parameters) // 2, sharding.dim
        local = [None if it is None else it._local_tensor for it in parameters]
        weights, biases = local[:count], local[count:]
        # A rank's tokens must be neighbours in memory.
        ctx.moved = dim if dim and math.prod(x.shape[:dim]) != 1 else 0
        ctx.sharding = sharding = sharding._replace(dim=0) if ctx.moved else sharding
        x = _moved(x, ctx.moved, 0)
        if sharding.is_column and dim is None:
            ys = [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        else:
            ys = _run_forward([x, *local], x, weights, biases, *sharding)
        if not any(ctx.needs_input_grad[2 : 2 + count]):
            x = None
        elif not ctx.moved and x.dtype == given.dtype:
            # PyTorch saves a gathered copy, so a caller may change its shard in place. Any other
            # change is an error, which only the caller's own tensor would show.
            x = x.clone() if sharding.is_column and dim is not None else given
        ctx.save_for_backward(x, *parameters[:count])
        ctx.biases = parameters[count:]
        ctx.set_materialize_grads(False)
        outputs = tuple(_moved(y, 0, ctx.moved) for y in ys)
        if not ctx.needs_input_grad[1]:
            needs = ctx.needs_input_grad[2:]
            frozen = [y for i, y in enumerate(outputs) if not (needs[i] or needs[count + i])]
            ctx.mark_non_differentiable(*frozen)
        return outputs

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        with _groups.Guard(_groups.named(ctx.sharding.group)):
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "te-overlap: overlap_linears has no second derivative (create_graph)"
                )
            return None, *_gradients(ctx, dys)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gradients(ctx: Any, all_dys: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Those of the input, the weights and the biases. A linear whose output is unused gets none.

    Compiled autograd must not trace it: Dynamo does not keep alive what only an address refers to.
    """
    (x, *parameters), sharding, count = ctx.saved_tensors, ctx.sharding, len(all_dys)
    x = x._local_tensor if isinstance(x, DTensor) else x
    wants_dx, *wanted = (is_asked_for(node) for node, _ in ctx.next_functions[: 1 + count])
    given = {i: _moved(dy, ctx.moved, 0) for i, dy in enumerate(all_dys) if dy is not None}
    gradients: list[Tensor | None] = [None] * (1 + 2 * count)
    if not given:
        return gradients
    trained = [i for i in given if wanted[i]]
    order = trained + [i for i in given if not wanted[i]]
    dys, weights = [given[i] for i in order], [parameters[i]._local_tensor for i in order]
    with_dbias = [i for i in given if ctx.needs_input_grad[2 + count + i]]

    if sharding.dim is None and not (sharding.is_column and wants_dx):
        dx = dys[0] @ weights[0] if wants_dx else None
        dweights = [given[i].flatten(0, -2).T @ x.flatten(0, -2) for i in trained]
    else:
        keeps_gathered = bool(with_dbias) and not sharding.is_column
        arguments = dys, x if trained else None, weights, len(trained), keeps_gathered
        dx, *dweights = _run_backward([x, *dys, *weights], *arguments, *sharding)
        if keeps_gathered:
            given[0] = dweights.pop()
    if wants_dx:
        gradients[0] = _moved(dx, 0, ctx.moved)
    for index, dweight in zip(trained, dweights, strict=True):
        gradients[1 + index] = _like(parameters[index], dweight)
    for index in with_dbias:
        gradients[1 + count + index] = _like(ctx.biases[index], _sum_of_tokens(given[index]))
    return gradients
