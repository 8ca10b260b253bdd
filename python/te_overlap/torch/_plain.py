"""The process group's own collectives, for calls that are too small to gain by overlap.

All tensors are contiguous, and the ranks share out their first dimension. The functions of
`torch.distributed` would repeat checks that take as long as such a call.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions


def _options(kind: Any) -> dict[bool, Any]:
    """By whether the collective runs beside the current stream, and not on it."""
    both = {False: kind(), True: kind()}
    for is_async, options in both.items():
        options.asyncOp = is_async
    return both


_GATHER = _options(AllgatherOptions)
_SCATTER = _options(dist.ReduceScatterOptions)
_REDUCE = _options(dist.AllreduceOptions)


def serves(group: dist.ProcessGroup, device_type: str) -> bool:
    """Gloo takes a GPU's tensors through the host, and MPI lacks these collectives."""
    backends = dict(it.split(":") for it in dist.get_backend_config(group).split(","))
    slow = ("mpi", "gloo") if device_type == "cuda" else ("mpi",)
    return device_type in backends and backends[device_type] not in slow


def wait(work: dist.Work | None) -> None:
    """Each of the collectives must be followed by this."""
    if work is not None:
        work.wait()


def all_gather(group: dist.ProcessGroup, whole: Tensor, part: Tensor, is_async: bool) -> Any:
    return group._allgather_base(whole, part, _GATHER[is_async])


def reduce_scatter(group: dist.ProcessGroup, part: Tensor, whole: Tensor, is_async: bool) -> Any:
    return group._reduce_scatter_base(part, whole, _SCATTER[is_async])


def all_reduce(group: dist.ProcessGroup, whole: Tensor, is_async: bool) -> Any:
    return group.allreduce([whole], _REDUCE[is_async])
