"""The collectives alone, for linears whose hooks must see what lies between collective and GEMM.

PyTorch then multiplies. Peers may have no such hook, so this rank takes part in each collective
of the passes that they run.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from te_overlap.torch import _groups, _passes
from te_overlap.torch._nodes import Layout, refuse_second_derivative
from te_overlap.torch._ops import is_asked_for
from te_overlap.torch._passes import Sharding


class Gather(torch.autograd.Function):  # type: ignore[misc]
    """Gives the replicated input of column-parallel linears, from this rank's part.

    It takes a trained weight only to have a backward pass whenever the linears do. With several, a
    zero-bubble schedule would come back to it once for each.
    """

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Sharding, DeviceMesh, torch.dtype, int], x: Tensor, _weight: DTensor
    ) -> DTensor:
        """Under autocast the rows travel in the GEMMs' type, and so come rounded."""
        sharding, mesh, ctx.dtype, ctx.linears = call
        ctx.layout = layout = Layout.of(x, sharding)
        whole = x.detach()
        if sharding.dim is not None:
            # Peers gather it again for their wgrads, and the caller may change it meanwhile.
            is_trained = ctx.needs_input_grad[2]
            part = layout.for_pass(whole).to(ctx.dtype, copy=is_trained)
            ctx.save_for_backward(part if is_trained else None)
            whole = layout.for_caller(_passes.gathered(part, layout.sharding)).to(x.dtype)
        return DTensor.from_local(whole, mesh, [Replicate()])

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor | None, ...]:
        with _groups.Guard(_groups.named(ctx.layout.sharding.group)):
            refuse_second_derivative()
            return None, _sum_of(ctx, gradient), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _sum_of(ctx: Any, gradient: DTensor) -> Tensor | None:
    """It takes part in all collectives of the peers' backward pass, their second gather too."""
    layout, sharding = ctx.layout, ctx.layout.sharding
    wants_dx, wants_dweight = (is_asked_for(node) for node, _ in ctx.next_functions)
    x = ctx.saved_tensors[0] if wants_dweight and sharding.dim is not None else None
    if not wants_dx:
        if x is not None:
            _passes.gathered(x, sharding)
        return None
    is_partial = gradient.placements[0].is_partial()
    part = gradient.to_local() if is_partial else gradient.full_tensor() / sharding.ranks
    part = layout.for_pass(part.to(ctx.dtype))
    return layout.for_caller(_passes.summed(part, sharding, ctx.linears, x))


class Sum(torch.autograd.Function):  # type: ignore[misc]
    """Gives this rank's part of a row-parallel linear's output, from its partial one."""

    @staticmethod
    def forward(ctx: Any, sharding: Sharding, partial: DTensor) -> Tensor:
        part, ctx.mesh = partial._local_tensor, partial.device_mesh
        ctx.layout = layout = Layout.of(part, sharding)
        y = _passes.summed(layout.for_pass(part), layout.sharding)
        # A checkpoint recomputes only as far as something is saved, and peers save their weight.
        ctx.save_for_backward(y.new_empty(0))
        return layout.for_caller(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, DTensor]:
        layout, sharding, _ = ctx.layout, ctx.layout.sharding, ctx.saved_tensors
        with _groups.Guard(_groups.named(sharding.group)):
            refuse_second_derivative()
            if sharding.dim is not None:
                dy = layout.for_caller(_passes.gathered(layout.for_pass(dy), sharding))
            return None, DTensor.from_local(dy, ctx.mesh, [Replicate()])
