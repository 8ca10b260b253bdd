"""Allocates the results of an operation, and queues it.

The operands come `with_dim_first`. The results have `dim` in its own place again, though in memory
it is still the outermost.

Checking operands and describing them to the library takes longer than queueing the work. So all
that follows from their sizes, strides and types is worked out once, as a `Product`.
"""

import math
from typing import Any

import torch
import torch.distributed as dist

from te_overlap.torch import _groups, _native, _small
from te_overlap.torch._operands import FP8_TYPES, GATHER, OPERATIONS, SCATTER, Operands, as_matrix

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_TYPE_OR_NONE = (torch.dtype, type(None))
# A caller whose shapes never repeat must not fill memory.
_MAX_PRODUCTS = 1024


def new_results(
    operation: str, operands: Operands, dim: int, keep_gathered: bool, ranks: int
) -> list[torch.Tensor]:
    """The product, and then all ranks' `a` and any row scales of it, if those are to be kept."""
    a, length = operands.a, operands.a.shape[0]
    length = length * ranks if operation == GATHER else length
    length = length // ranks if operation == SCATTER else length
    results = [_new_rows(a, dim, length, operands.b.shape[1], operands.result_type())]
    if keep_gathered:
        # What travels is FP8 if there are scales.
        is_rounded = operands.a_scale is not None and a.dtype not in FP8_TYPES
        dtype = torch.float8_e4m3fn if is_rounded else a.dtype
        results.append(_new_rows(a, dim, length, a.shape[-1], dtype))
        if operands.has_row_scales():
            results.append(_new_rows(a, dim, length, 1, torch.float32))
    return results


def _new_rows(
    a: torch.Tensor, dim: int, length: int, width: int, dtype: torch.dtype
) -> torch.Tensor:
    """It is no view. FSDP2 loses its hook on a view that is then changed in place."""
    shape = [length, *a.shape[1:-1], width]
    if dim == 0:
        return a.new_empty(shape, dtype=dtype)
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * torch.sym_max(size, 1))
    for values in (shape, strides):
        values.insert(dim, values.pop(0))
    return a.new_empty_strided(shape, strides, dtype=dtype)


def signature(operands: Operands) -> tuple[Any, ...] | None:
    """All that checks and descriptions depend on. None unless the tensors are plain and dense."""
    a, b, a_scale, b_scale, out_dtype, bias, use_fast_accum = operands
    if not (isinstance(use_fast_accum, bool) and isinstance(out_dtype, _TYPE_OR_NONE)):
        return None
    words: tuple[Any, ...] = out_dtype, use_fast_accum
    for it in a, b, a_scale, b_scale, bias:
        if it is None:
            words += (None,)
        elif type(it) in PLAIN_TYPES and it.layout is torch.strided and not it.is_neg():
            words += it.shape, it.stride(), it.dtype, it.device
        else:
            return None
    return words


def remember(known: dict[Any, "Product"], key: object, product: "Product") -> None:
    if len(known) >= _MAX_PRODUCTS:
        known.clear()
    known[key] = product


_products: dict[Any, "Product"] = {}


def prepared(
    operation: str, operands: Operands, dim: int, keep_gathered: bool, ranks: int
) -> "Product":
    words = signature(operands)
    key = operation, words, dim, keep_gathered, ranks
    if (product := _products.get(key)) is None:
        product = Product(operation, operands, dim, keep_gathered, ranks)
        if words is not None:
            remember(_products, key, product)
    return product


def run(
    operation: str,
    operands: Operands,
    dim: int,
    keep_gathered: bool,
    group: dist.ProcessGroup,
) -> list[torch.Tensor]:
    """Fills `new_results`, with overlap at any size. Each rank's product gets its own bias."""
    with _groups.Guard(group):
        product = prepared(operation, operands, dim, keep_gathered, group.size())
        return product.run(operands, group, is_routed=True)


class Product:
    """An operation on any operands with one `signature`."""

    def __init__(
        self, operation: str, operands: Operands, dim: int, keep_gathered: bool, ranks: int
    ) -> None:
        if fault := operands.fault_in_memory():
            raise ValueError(f"te-overlap: {fault}")
        self.operation, self.dim, self._device = operation, dim, operands.a.device
        # Each tensor's place among the operands, and the elements from its first to its last.
        self._spans = [
            (index, 1 + sum((n - 1) * step for n, step in zip(it.shape, it.stride(), strict=True)))
            for index, it in enumerate(operands)
            if isinstance(it, torch.Tensor) and it.numel() > 0
        ]
        # Scales and biases may be copied for their address alone.
        is_bare = operands.a_scale is None and operands.bias is None
        a, b = operands.a, operands.b
        self._is_stored = (
            is_bare and a.is_contiguous() and (b.is_contiguous() or b.T.is_contiguous())
        )
        self._arguments = keep_gathered, ranks
        self._described: _Described | None = None

    def run(
        self, operands: Operands, group: dist.ProcessGroup, is_routed: bool = False, layer: str = ""
    ) -> list[torch.Tensor]:
        """Fills `new_results`, within a guard. Unless it `is_routed` from one of PyTorch's ops, a
        sum takes only rank 0's bias, and a small call the process group's collective. With no
        `layer`, the report has the call under its weight's shape."""
        for index, span in self._spans:
            it: Any = operands[index]
            if it.untyped_storage().nbytes() < (it.storage_offset() + span) * it.itemsize:
                raise ValueError(f"te-overlap: {operands.fault_in_memory()}")
        operation, dim = self.operation, self.dim
        stored = operands if self._is_stored else operands.as_stored()
        a, bias, described = stored.a, stored.bias, self._described
        if described is None:
            results = new_results(operation, stored, dim, *self._arguments)
            described = self._described = _Described(operation, stored, dim, results, group.size())
        else:
            results = [
                a.new_empty_strided(n, steps, dtype=of) for n, steps, of in described.results
            ]
        if described.has_nothing_to_gather:
            results[0][...] = 0 if bias is None else bias
            _groups.count_skipped(group, "it had nothing to gather")
            return results
        if bias is not None and not (is_routed or operation == GATHER or group.rank() == 0):
            bias = None
        library = _groups.of(group, self._device)
        if is_routed or not described.is_small(library):
            addresses = _addresses(stored, bias, results, layer)
            library.queue(described.description, addresses, described.note, described.is_empty)
            return results
        _native.ledger().count(layer or described.weight_shape, _small.REASON)
        if operation == GATHER:
            matrices = [as_matrix(it, dim) for it in results]
            _small.gather_and_multiply(group, as_matrix(a, 0), stored, matrices)
        else:
            _small.multiply_and_sum(
                group, as_matrix(a, 0), stored, bias, as_matrix(results[0], dim)
            )
        return results


def _addresses(
    stored: Operands, bias: torch.Tensor | None, results: list[torch.Tensor], layer: str
) -> bytes:
    a, b, a_scale, b_scale, _, _, _ = stored
    d, gathered, gathered_scale = (*results, None, None)[:3]
    tensors = a, a_scale, b, b_scale, d, None, gathered, gathered_scale, bias, None
    handle = _native.ledger().layer(layer) if layer else 0
    return _native.addresses(*[0 if it is None else it.data_ptr() for it in tensors], handle)


class _Described:
    """Stored operands and their results in the library's terms, but for their addresses."""

    def __init__(
        self, operation: str, stored: Operands, dim: int, results: list[torch.Tensor], ranks: int
    ) -> None:
        a = stored.a
        self.results = [(it.shape, it.stride(), it.dtype) for it in results]
        self.has_nothing_to_gather = operation == GATHER and a.shape[-1] == 0
        flags = _native.ROW_SCALES * stored.has_row_scales()
        flags |= _native.FAST_ACCUMULATION * stored.use_fast_accum
        gathered = _native.rows(results[1] if len(results) > 1 else None)
        matrices = _native.rows(a), _native.weight(stored.b), _native.rows(results[0]), gathered
        self.description = _native.Description(
            1 + OPERATIONS.index(operation), flags, (*matrices, _native.rows(stored.bias))
        )
        self.note, self.weight_shape = _note(a.shape[:-1], dim), tuple(stored.b.shape)

        travels = a if operation == GATHER else results[0]
        self._rows = math.prod(a.shape[:-1]) * (ranks if operation == GATHER else 1)
        self.is_empty, self._kind = travels.numel() == 0, None
        if not self.is_empty and _small.takes(operation, stored):
            sizes = travels.shape[-1], travels.itemsize, 0, a.itemsize
            self._kind = _groups.CallKind(operation, *sizes)
        self._may_be_tf32 = a.is_cuda and a.dtype == torch.float32

    def is_small(self, library: _groups.Group) -> bool:
        if self._may_be_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return False
        return self._kind is not None and library.is_small(self._kind, self._rows)


def _note(leading: tuple[int, ...], dim: int) -> bytes:
    """What the ranks must agree on and the library's matrices do not show."""
    if len(leading) == 1:
        return b""
    sizes = [*leading[1 : dim + 1], leading[0], *leading[dim + 1 :]]
    return f"a is [{', '.join(map(str, sizes))}, k] and dim is {dim}".encode()
