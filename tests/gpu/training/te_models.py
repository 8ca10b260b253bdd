"""Small MLPs of TE's own modules, for the ways into overlap that Megatron's GPT does not take."""

import contextlib
import datetime
import os
import time
from unittest import mock

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
)

from training.cases import CAPACITY, HIDDEN, TP

INNER = 4 * HIDDEN
RECIPES = {
    "delayed": DelayedScaling,
    "tensorwise": Float8CurrentScaling,
    "blockwise": Float8BlockScaling,
}


def replica(case):
    """This rank's place among the data-parallel replicas."""
    return dist.get_rank() // TP % case.replicas


class Model:
    """A subclass builds `module`, which takes this rank's tokens and gives as many."""

    loss_scale = 1024

    def __init__(self, case, overlap):
        self.case, self.overlap, self.dtype = case, overlap, getattr(torch, case.dtype)
        self.recipe = RECIPES[case.recipe]() if case.recipe else None
        self.parallel = {
            "tp_group": dist.new_subgroups(TP)[0] if case.replicas > 1 else dist.group.WORLD,
            "tp_size": TP,
            "sequence_parallel": True,
            "params_dtype": self.dtype,
        }
        torch.manual_seed(dist.get_rank())
        self.module = self.build()

    def forward(self, tokens):
        return self.module(tokens)

    def autocast(self):
        return te.autocast(enabled=self.recipe is not None, recipe=self.recipe)

    def finish_backward(self):
        pass

    def step(self, generator):
        outputs = {}
        for number, count in enumerate(self.case.tokens):
            shards = torch.randn(2, TP, count // TP // 2, 2, self.case.hidden, generator=generator)
            tokens, gradient = shards[:, dist.get_rank() % TP].to("cuda", self.dtype)
            tokens = tokens.clone().requires_grad_()
            with self.autocast():
                output = self.forward(tokens)
            output.backward(gradient.clone())
            self.finish_backward()
            outputs[f"output {number}"] = output.detach().clone()
            outputs[f"input gradient {number}"] = tokens.grad.clone()
        return outputs

    def linears(self, **options):
        on = self.overlap
        column = {"ub_overlap_ag": on, "ub_bulk_dgrad": on, "ub_bulk_wgrad": on} | options
        row = {"ub_overlap_ag": on, "ub_overlap_rs": on} | options
        return [
            te.Linear(
                HIDDEN, INNER, parallel_mode="column", ub_name="fc1", **column, **self.parallel
            ),
            torch.nn.ReLU(),
            te.Linear(INNER, HIDDEN, parallel_mode="row", ub_name="fc2", **row, **self.parallel),
        ]


class Mlp(Model):
    options = ()

    def build(self):
        flags = ("ub_overlap_ag", "ub_overlap_rs", "ub_bulk_dgrad", "ub_bulk_wgrad")
        options = dict.fromkeys(flags, self.overlap) | self.parallel | dict(self.options)
        return te.LayerNormMLP(HIDDEN, INNER, set_parallel_mode=True, **options)


class SwigluMlp(Mlp):
    options = (("activation", "swiglu"), ("zero_centered_gamma", True))


class LlamaMlp(Mlp):
    options = (("activation", "swiglu"), ("normalization", "RMSNorm"), ("bias", False))


class GraphedMlp(Mlp):
    """Two lengths get CUDA graphs, and others stay eager. Without overlap all do."""

    def __init__(self, case, overlap):
        super().__init__(case, overlap)
        self.graphs = {}
        for count in (CAPACITY, 512) if overlap else ():
            shape = (count // TP // 2, 2, HIDDEN)
            sample = torch.randn(shape, device="cuda", dtype=self.dtype, requires_grad=True)
            with self.autocast():
                self.graphs[shape] = torch.cuda.make_graphed_callables(
                    torch.nn.Sequential(self.module), (sample,), num_warmup_iters=1
                )

    def forward(self, tokens):
        return self.graphs.get(tuple(tokens.shape), self.module)(tokens)


class Linears(Model):
    def build(self):
        return torch.nn.Sequential(*self.linears())


class Fp8Weights(Linears):
    def build(self):
        with te.quantized_model_init(recipe=self.recipe):
            return super().build()


class DelayedWgrad(Model):
    """Two blocks share the buffers, and all their wgrads come after the backward pass."""

    options = ()

    def build(self):
        options = {"delay_wgrad_compute": True, "bias": False} | dict(self.options)
        return torch.nn.Sequential(*self.linears(**options), *self.linears(**options))

    def finish_backward(self):
        for module in self.module:
            if isinstance(module, te.Linear):
                module.backward_dw()


class DelayedWithoutBulkWgrad(DelayedWgrad):
    options = (("ub_bulk_wgrad", False),)


class Pruned(Linears):
    """As under ModelOpt, the widths are computed and not stored."""

    class Linear(te.Linear):
        in_features = property(lambda self: self.weight.shape[1])

    def build(self):
        for linear in (linears := self.linears())[::2]:
            del linear.in_features
            linear.__class__ = self.Linear
        return torch.nn.Sequential(*linears)


class Swapped(Linears):
    """As ModelOpt's quantisation does, it replaces a part of TE's function in each call."""

    def forward(self, tokens):
        function = te.module.linear._Linear
        original = function.forward

        def halve_weight(ctx, weight, *others):
            return original(ctx, weight / 2, *others)

        with mock.patch.object(function, "forward", staticmethod(halve_weight)):
            return self.module(tokens)


class Late(Linears):
    def forward(self, tokens):
        self.module(tokens)
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
        time.sleep(20 * dist.get_rank())
        return self.module(tokens)


class Skipping(Linears):
    """One rank's batch is refused in TE's Python, and that rank goes on to its next."""

    def forward(self, tokens):
        if dist.get_rank() == 1:
            with contextlib.suppress(Exception):
                self.module(tokens.cpu())
        return self.module(tokens)


class Compiled(Linears):
    """With a frozen weight, so that the layer has attributes to change while it is traced."""

    def __init__(self, case, overlap):
        super().__init__(case, overlap)
        os.environ.pop("TORCHDYNAMO_DISABLE", None)
        self.module[0].requires_grad_(False)
        if overlap:
            self.forward = torch.compile(self.module, backend="aot_eager")


class Ops(Model):
    def build(self):
        def linear(inputs, outputs, mode, name):
            return te.ops.BasicLinear(
                inputs,
                outputs,
                dtype=self.dtype,
                tensor_parallel_mode=mode,
                tensor_parallel_group=dist.group.WORLD,
                sequence_parallel=True,
                userbuffers_options={"comm_name": name} if self.overlap else None,
            )

        # TE rounds a bias differently with overlap, which FP8 would magnify.
        bias = [] if self.recipe else [te.ops.Bias(INNER // TP, dtype=self.dtype)]
        return te.ops.Sequential(
            linear(HIDDEN, INNER, "column", "fc1"),
            *bias,
            te.ops.ReLU(),
            linear(INNER, HIDDEN, "row", "fc2"),
        )


MODELS = {
    "mlp": Mlp,
    "swiglu_mlp": SwigluMlp,
    "llama_mlp": LlamaMlp,
    "graphed_mlp": GraphedMlp,
    "linears": Linears,
    "fp8_weights": Fp8Weights,
    "delayed_wgrad": DelayedWgrad,
    "delayed_no_bulk": DelayedWithoutBulkWgrad,
    "compiled": Compiled,
    "ops": Ops,
    "pruned": Pruned,
    "swapped": Swapped,
    "late": Late,
    "skipping": Skipping,
}
