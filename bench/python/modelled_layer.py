"""Megatron's layer on one rank, whose peers are modelled."""

import ctypes
from typing import Any

import layer
import native
import peers
from megatron.core import parallel_state
from transformer_engine.pytorch.module.base import get_ub

Request = layer.Request

# The values of `Ring` in stock_peers.h.
_GATHER, _AGGREGATED_GATHER, _SCATTER = range(3)


class Layer(layer.Layer):
    def __init__(self, request: Request) -> None:
        peers.join(request.rank, request.ranks)
        parallel_state.initialize_model_parallel(request.ranks, create_gloo_process_groups=False)
        super().__init__(request, native.noise)

    def close(self) -> None:
        super().close()
        parallel_state.destroy_model_parallel()
        peers.leave()

    def _construct_buffers(self, options: dict[str, Any]) -> None:
        """Also fills them, as no copy from a peer lands, and gives stock TE's objects peers."""
        request = self._request
        elements = request.tokens * request.model["hidden"]
        if not native.OURS:
            native.attempt("bench_make_up", *map(ctypes.c_size_t, (request.ranks, 2 * elements)))
        super()._construct_buffers(options)

        scattering = {"proj_fprop", "fc2_fprop", "qkv_wgrad", "fc1_wgrad"}
        dgrads = {"qkv_dgrad", "fc1_dgrad"}
        scattering |= dgrads if request.scatter_with_dgrad else set()
        for name in scattering | dgrads | {"qkv_fprop", "fc1_fprop", "proj_dgrad", "fc2_dgrad"}:
            buffer = get_ub(name, bool(request.fp8)).get_buffer()
            native.fill(buffer.data_ptr(), buffer.nbytes, buffer.dtype)
            if not native.OURS and name in options:
                gather = _AGGREGATED_GATHER if options[name]["aggregate"] else _GATHER
                native.attempt(
                    "bench_adopt",
                    ctypes.c_void_p(buffer.data_ptr()),
                    ctypes.c_size_t(elements * buffer.element_size()),
                    _SCATTER if name in scattering else gather,
                )

    def run(self, way: str, index: int) -> None:
        """`link` is one collective's transfers, and `gemm` the floor."""
        if way == "link":
            for _ in range(self._request.ranks - 1):
                native.transfer(self._input.nbytes)
            return
        peers.Group.is_free = way == "gemm"
        super().run(way, index)
