"""All-gathers block-scaled FP8, which TE's overlap refuses. The scales travel with the data.

With n tokens of width H on each of P ranks:

| usage | a rank's data | its scales | after the gather |
|---|---|---|---|
| row-wise | [n, H] | [H/128, n] | The library's GEMM reads each rank's scales where they are. |
| column-wise | [H, n] | [n/128, H] | The data is [P, H, n], and must become [H, P, n]. |

Column-wise data arrives during the dgrad GEMM. TE then asks the tensor for that usage, just before
the wgrad GEMM, and that is when it is put in order.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformer_engine_torch as tex
from transformer_engine.pytorch.module import base
from transformer_engine.pytorch.tensor.float8_blockwise_tensor import Float8BlockQuantizer
from transformer_engine.pytorch.tensor.storage.float8_blockwise_tensor_storage import (
    Float8BlockwiseQTensorStorage as Storage,
)

from . import buffers


def refusal() -> str:
    """Why block-scaled FP8 cannot be overlapped with this TE and GPU, and the remedy."""
    if "data_format" in inspect.signature(Storage.__new__).parameters:
        return "TE before 2.12 gathers block-scaled FP8 in another layout. Use TE 2.12 or later"
    if torch.cuda.get_device_capability()[0] >= 10:
        return "on this GPU TE emulates block-scaled FP8 with MXFP8. Use the MXFP8 recipe"
    return ""


def _fill_slot(buffer: Any, data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Put in this rank's data and scales. Returns where all ranks' scales will be, flat."""
    shape, count = buffer.shape, scales.numel()
    shape.fit(data.numel() * shape.ranks, torch.uint8, count * scales.element_size())
    start = torch.distributed.get_rank() % shape.ranks * count
    # First the scales: the data's copy orders the buffer's own stream after both.
    shape.scales[start : start + count].copy_(scales.view(-1))
    buffer.copy_without_fitting(data, True)
    return shape.scales[: shape.ranks * count]


def _storage(local: Any, quantizer: Any, data: Any = None, scales: Any = None) -> Any:
    """A tensor like `local`, with this row-wise data and none that is column-wise."""
    return Storage(data, scales, None, None, local._fp8_dtype, quantizer, False)


def _gather_rows(buffer: Any, local: Any, quantizer: Any) -> Any:
    data, scales = local._rowwise_data, local._rowwise_scale_inv
    all_scales = _fill_slot(buffer, data, scales).view(scales.shape[0], -1)
    all_data = buffer.get_buffer(False, [data.shape[0] * buffer.shape.ranks, *data.shape[1:]])
    return _storage(local, quantizer, all_data, all_scales)


def _gather_columns(
    buffer: Any, local: Any, gathered: Any, start_transfer: Callable[[], None] | None = None
) -> None:
    """Give `gathered` all ranks' column-wise data, at the time that TE asks for it."""
    data, scales = local._columnwise_data, local._columnwise_scale_inv
    all_scales = _fill_slot(buffer, data, scales).view(-1, scales.shape[1])

    # It also keeps `data` alive while another stream copies from it.
    def update_usage(
        rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        if not columnwise_usage:
            return Storage.update_usage(gathered, rowwise_usage, columnwise_usage)  # type: ignore[no-any-return]
        del gathered.update_usage
        if start_transfer:
            start_transfer()
        ranks, (width, first, *others) = buffer.shape.ranks, data.shape
        by_rank = buffer.get_buffer(False, [ranks, width, data.numel() // width])
        by_column = tex.swap_first_dims(by_rank, out=None)
        gathered._columnwise_data = by_column.view(width, ranks * first, *others)
        gathered._columnwise_scale_inv = all_scales
        # No other GEMM could read the row-wise scales as they lie.
        gathered._rowwise_data = gathered._rowwise_scale_inv = None

    # On the instance, because TE's extension takes no subclass.
    gathered.update_usage = update_usage


def gather_gradient_columns(
    name: str, gradient: torch.Tensor, quantizer: Any, gathered: Any
) -> None:
    """Gather a row-parallel layer's output gradient a second time, for the wgrad GEMM.

    TE has prepared only the row-wise `gathered`, from which blocks down the columns cannot be made.
    The transfer runs beside the dgrad GEMM, as TE has it for MXFP8.
    """
    dgrad, wgrad = base.get_ub(f"{name}_dgrad", True), base.get_ub(f"{name}_wgrad", True)
    quantizer.set_usage(rowwise=False, columnwise=True)
    local = _quantized(gradient.contiguous(), quantizer)

    def start_transfer() -> None:
        tex.bulk_overlap_ag_with_external_gemm(wgrad, *dgrad.get_communication_stream())

    _gather_columns(wgrad, local, gathered, start_transfer)


def _quantized(tensor: Any, quantizer: Any) -> Any:
    """`tensor` with the one usage that `quantizer` is set to."""
    if isinstance(tensor, Storage):
        data = tensor._rowwise_data if quantizer.rowwise_usage else tensor._columnwise_data
        if data is not None:
            return tensor
        tensor = tensor.dequantize()
    return quantizer(tensor)


def install() -> None:
    fill = base.fill_userbuffers_buffer_for_all_gather

    @functools.wraps(fill)
    def wrapper(comm: Any, local_tensor: Any, quantizer: Any, process_group: Any) -> Any:
        if quantizer is None or not is_block(quantizer) or comm.shape is None:
            return fill(comm, local_tensor, quantizer, process_group)
        local = _quantized(local_tensor, quantizer)
        if quantizer.rowwise_usage:
            return _gather_rows(comm, local, quantizer), local
        gathered = _storage(local, quantizer)
        _gather_columns(comm, local, gathered)
        return gathered, local

    buffers.rebind("fill_userbuffers_buffer_for_all_gather", wrapper)


def is_block(quantizer: Any) -> bool:
    return Float8BlockQuantizer in type(quantizer).__mro__  # isinstance() of an ABC is slower.
