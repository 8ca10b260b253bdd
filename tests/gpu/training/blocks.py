"""Blocks of TE's four linears, in arrangements where moving work between passes could go wrong."""

import torch
import transformer_engine.pytorch as te
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from training.cases import CAPACITY, HIDDEN, TP, WIDE
from training.te_models import Model


def watch_main_grads(module, seen):
    """Whenever a weight's hook runs, `seen` gets its main_grad, as a reduction would."""
    for name, weight in module.named_parameters():
        if weight.dim() == 2 and weight.requires_grad:

            def hook(weight, name=name):
                seen[f"main_grad of {name} at its hook"] = weight.main_grad.clone()

            weight.register_post_accumulate_grad_hook(hook)


class Half(torch.nn.Sequential):
    """Attention or the MLP: two linears and a residual."""

    def forward(self, tokens):
        return tokens + super().forward(tokens)


class Blocks(Model):
    """Two transformer layers, whose weights have a main_grad as under Megatron's DDP."""

    halves = ("attention", "mlp") * 2
    has_main_grads = has_hooks = True

    def __init__(self, case, overlap):
        super().__init__(case, overlap)
        self.parts, self.seen = list(self.module), {}
        if self.has_main_grads:
            self.weights = [it for it in self.module.parameters() if it.dim() == 2]
            for weight in self.weights:
                weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
                weight.grad_added_to_main_grad = False
            if self.has_hooks:
                watch_main_grads(self.module, self.seen)

    def half(self, kind):
        hidden, is_mlp = self.case.hidden, kind == "mlp"
        first, second, width = ("fc1", "fc2", WIDE) if is_mlp else ("qkv", "proj", hidden)
        on, common = self.overlap, self.parallel | {"fuse_wgrad_accumulation": self.has_main_grads}
        common["bias"] = hidden == HIDDEN  # The fused GEMM makes no bias gradient.
        column = dict.fromkeys(("ub_overlap_ag", "ub_bulk_dgrad", "ub_bulk_wgrad"), on) | common
        row = dict.fromkeys(("ub_overlap_ag", "ub_overlap_rs"), on) | common
        return Half(
            te.LayerNormLinear(hidden, width, parallel_mode="column", ub_name=first, **column),
            torch.nn.Tanh(),
            te.Linear(width, hidden, parallel_mode="row", ub_name=second, **row),
        )

    def build(self):
        return torch.nn.ModuleList(map(self.half, self.halves))

    def forward(self, tokens):
        for part in self.parts:
            tokens = part(tokens)
        return tokens

    def step(self, generator):
        for weight in self.weights if self.has_main_grads else ():
            weight.main_grad.zero_()
        return super().step(generator) | self.seen

    def graphed(self, *parts):
        """Without overlap it stays eager."""
        whole = torch.nn.Sequential(*parts)
        if not self.overlap:
            return whole
        shape = (CAPACITY // TP // 2, 2, HIDDEN)
        sample = torch.randn(shape, device="cuda", dtype=self.dtype, requires_grad=True)
        return torch.cuda.make_graphed_callables(whole, (sample,), num_warmup_iters=1)


class OneGraph(Blocks):
    def __init__(self, case, overlap):
        super().__init__(case, overlap)
        self.parts = [self.graphed(*self.parts)]


class SeparateGraphs(Blocks):
    def __init__(self, case, overlap):
        super().__init__(case, overlap)
        self.parts = list(map(self.graphed, self.parts))


class AcrossGraphs(Blocks):
    """The first attention and the second MLP pair up. A replay between them uses all buffers."""

    def __init__(self, case, overlap):
        super().__init__(case, overlap)
        self.parts[1:3] = [self.graphed(*self.parts[1:3])]


class Checkpointed(Blocks):
    """PyTorch's own recomputation, which keeps one graph and has hooks on the saved tensors."""

    def forward(self, tokens):
        return checkpoint(super().forward, tokens, use_reentrant=False, early_stop=False)


class TwoMlps(Blocks):
    """The first MLP pairs up with attention. The second gathers in its buffer meanwhile."""

    halves = ("attention", "mlp", "mlp")

    def forward(self, tokens):
        attention, first, second = self.parts
        tokens = attention(tokens)
        # Autograd goes by these numbers, so it runs the first MLP's nodes before the second's.
        paired, other = first(tokens), -second(tokens)
        lowest = tokens.grad_fn._sequence_nr()
        lower_sequence_numbers(other.grad_fn, lowest)
        return paired + other


def lower_sequence_numbers(node, number):
    if node is not None and number < node._sequence_nr() < 2**63:
        node._set_sequence_nr(number)
        for earlier, _ in node.next_functions:
            lower_sequence_numbers(earlier, number)


class ReducedByModule(Blocks):
    """As FSDP does, something other than Megatron's DDP reads gradients when a module is done."""

    has_hooks = False

    def __init__(self, case, overlap):
        super().__init__(case, overlap)
        for weight in self.weights:
            del weight.grad_added_to_main_grad
        self.parts[1].register_full_backward_hook(self.read_gradient)

    def read_gradient(self, mlp, *_):
        self.seen["fc2's main_grad after its module"] = mlp[-1].weight.main_grad.clone()


class HooksOnAnotherStream(Blocks):
    """Megatron Bridge builds DDP on a side stream, on which the weights' hooks then run."""

    def __init__(self, case, overlap):
        super().__init__(case, overlap)
        with torch.cuda.stream(torch.cuda.Stream()):
            self.accumulators = [it.expand_as(it).grad_fn.next_functions for it in self.weights]

    def forward(self, tokens):
        for part in self.parts:
            tokens = part(tokens)
            tokens.register_hook(lambda _: torch.cuda._sleep(10**8))
        return tokens


class Fp8Weights(Blocks):
    def build(self):
        with te.quantized_model_init(recipe=self.recipe):
            return super().build()


class Fsdp(Blocks):
    """Each half frees its weights and reduces their gradients as soon as its backward pass ends."""

    has_main_grads = False

    def __init__(self, case, overlap):
        super().__init__(case, overlap)
        mesh = init_device_mesh("cuda", (case.replicas, TP), mesh_dim_names=("replicas", "tp"))
        for part in self.parts:
            fully_shard(part, mesh=mesh["replicas"], reshard_after_forward=True)


MODELS = {
    "blocks": Blocks,
    "one_graph": OneGraph,
    "separate_graphs": SeparateGraphs,
    "across_graphs": AcrossGraphs,
    "checkpointed": Checkpointed,
    "two_mlps": TwoMlps,
    "reduced_by_module": ReducedByModule,
    "hooks_on_another_stream": HooksOnAnotherStream,
    "blocks_of_fp8_weights": Fp8Weights,
    "fsdp": Fsdp,
}
