"""Megatron's layer on one of several real ranks."""

import collections
import math
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import layer
import real_rank
import torch
import torch.distributed as dist
import transformer_engine_torch as tex
from megatron.core import parallel_state
from sketch import sketch
from transformer_engine.pytorch.module import base

Request = layer.Request

if tex.ubuf_built_with_mpi():
    raise RuntimeError("this TE was built with NVTE_UB_WITH_MPI=1, so its ranks need mpirun")
if not tex.device_supports_multicast():
    # Stock TE refuses such a GPU otherwise.
    os.environ["UB_SKIPMC"] = "1"


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


class Layer(layer.Layer):
    def __init__(self, request: Request) -> None:
        # The groups serve all layers, as Megatron never frees their communicators.
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(
                request.ranks, create_gloo_process_groups=False
            )
        # With weights of this size, the residuals hide no error in a narrow layer, and the softmax
        # blows up no rounding in a wide one. So one tolerance serves all layers.
        deviation = math.sqrt(2 / request.model["hidden"])
        super().__init__(request, _empty, init_method_std=deviation)
        # Ranks differ in their data, and contenders do not.
        self._generator = torch.Generator("cuda").manual_seed(1 + dist.get_rank())
        self._draw_inputs()

    def _draw_inputs(self) -> None:
        """In place, since a graph holds their addresses."""
        self._input.detach().normal_(generator=self._generator)
        self._gradient.normal_(generator=self._generator)

    def time_calls(self, steps: int) -> dict[str, list[float]]:
        """The microseconds of each of stock TE's overlapped calls in rested steps, by its name."""
        names = {id(buffer): name for (name, _), buffer in base._ub_communicators.items()}
        gemm, spans = tex.generic_gemm, collections.defaultdict(list)

        def timed_gemm(*args: Any, **kwargs: Any) -> Any:
            first, results, last = real_rank.mark(), gemm(*args, **kwargs), real_rank.mark()
            if name := names.get(id(kwargs.get("comm_overlap"))):
                spans[name].append((first, last))
            return results

        with mock.patch.object(tex, "generic_gemm", timed_gemm):
            real_rank.rested(lambda: self.run("call", 0), steps, 0)
        return {
            name: [real_rank.microseconds_between(*span) for span in own[-steps:]]
            for name, own in spans.items()
        }

    def sketch_results(self, step: Callable[[], object]) -> dict[str, Any]:
        """Makes a step on new inputs, so that data left over from earlier steps is wrong."""
        self._draw_inputs()
        for gradient in self._weight_gradients().values():
            gradient.zero_()
        step()
        results = {"the output": self._output, "the input's gradient": self._input.grad}
        return {name: sketch(it) for name, it in (results | self._weight_gradients()).items()}

    def _weight_gradients(self) -> dict[str, torch.Tensor]:
        """TE adds a matrix's gradient to `main_grad`, and leaves a norm's to autograd."""
        return {
            f"the gradient of {name}": weight.main_grad if weight.dim() == 2 else weight.grad
            for name, weight in self._module.named_parameters()
            if weight.requires_grad
        }
