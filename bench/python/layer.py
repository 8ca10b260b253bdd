"""One rank's share of Megatron's transformer layer. A step is one micro-batch, forward and back.

`modelled_layer` and `real_layer` give it peers.
"""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig, build_module
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

# Each of the sequences of a packed micro-batch has this many tokens.
_PACKED_LENGTH = 256
# So many steps cast the weights to FP8 anew, while their scales settle. Later ones use the cache.
_SETTLING_STEPS = 3

# Megatron compiles its activation and its residuals. As in a job, each shape gets kernels of its
# own. All contenders must get the same kernels, so Inductor may not choose them by timing.
torch._dynamo.config.automatic_dynamic_shapes = False
torch._dynamo.config.recompile_limit = 256
torch._inductor.config.triton.autotune_pointwise = False
torch._inductor.config.compile_threads = 1


@dataclass
class Request:
    # `hidden`, `ffn`, `heads` and `kv_heads`.
    model: dict[str, int]
    tokens: int
    # Only for a modelled rank. Real ranks all get the same request.
    rank: int
    ranks: int
    # Megatron's `fp8_recipe`, or None for bf16.
    fp8: str | None
    fp32_gradients: bool
    packed: bool
    frozen: bool
    overlap: bool
    # The dgrads' reduce-scatters overlap their own GEMMs, in place of the bulk overlaps.
    scatter_with_dgrad: bool


def _configuration(request: Request, options: dict[str, Any]) -> TransformerConfig:
    """A Llama layer, with the fusions that Megatron-Bridge's recipes turn on."""
    return TransformerConfig(
        num_layers=1,
        hidden_size=request.model["hidden"],
        ffn_hidden_size=request.model["ffn"],
        num_attention_heads=request.model["heads"],
        num_query_groups=request.model["kv_heads"],
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        apply_rope_fusion=True,
        gradient_accumulation_fusion=True,
        bf16=True,
        params_dtype=torch.bfloat16,
        tensor_model_parallel_size=request.ranks,
        sequence_parallel=True,
        tp_comm_overlap=request.overlap,
        tp_comm_overlap_rs_dgrad=request.scatter_with_dgrad,
        **({"fp8": "hybrid", "fp8_recipe": request.fp8} if request.fp8 else {}),
        **options,
    )


def _positions(request: Request) -> dict[str, Any]:
    """The layer's arguments that say where each token stands."""
    head = request.model["hidden"] // request.model["heads"]
    group = parallel_state.get_context_parallel_group()
    rotary = RotaryEmbedding(head, rotary_percent=1.0, cp_group=group)
    if not request.packed:
        return {"rotary_pos_emb": rotary(request.tokens)}
    ends = [*range(0, request.tokens, _PACKED_LENGTH), request.tokens]
    bounds = torch.tensor(ends, dtype=torch.int32, device="cuda")
    packing = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        max_seqlen_q=_PACKED_LENGTH,
        max_seqlen_kv=_PACKED_LENGTH,
    )
    return {"rotary_pos_emb": rotary(_PACKED_LENGTH, packed_seq=True), "packed_seq_params": packing}


class Layer:
    def __init__(self, request: Request, make: Callable[..., Any], **options: Any) -> None:
        """Megatron's process groups must exist.

        `make` gives the input, from a shape and a type. `options` go to Megatron's configuration.
        """
        self._request = request
        # What its overlap objects take, outside PyTorch's allocator.
        self.outside_bytes = 0
        self._steps = 0
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        self._config = _configuration(request, options)
        self._module: Any = None
        self._positions = _positions(request)
        local = (request.tokens // request.ranks, 1, request.model["hidden"])
        self._input = make(local, torch.bfloat16).requires_grad_()
        self._gradient = torch.randn_like(self._input)

    def _build(self) -> Any:
        """TE's modules must come after their overlap objects."""
        spec = get_gpt_layer_with_transformer_engine_spec()
        module = build_module(spec, config=self._config).requires_grad_(not self._request.frozen)
        for weight in module.parameters():
            if weight.requires_grad:
                dtype = torch.float32 if self._request.fp32_gradients else weight.dtype
                weight.main_grad = torch.zeros_like(weight, dtype=dtype)
            if weight.requires_grad and weight.dim() == 2:
                # Megatron's DDP marks a weight so, and drops the dummy gradient that it then gets.
                weight.grad_added_to_main_grad = False
                weight.register_post_accumulate_grad_hook(lambda it: setattr(it, "grad", None))
        return module

    def close(self) -> None:
        self._module = None
        self._destroy_buffers()
        FP8GlobalStateManager.reset()

    def _destroy_buffers(self) -> None:
        torch.cuda.synchronize()
        # Nothing that Megatron compiles refers to them, and compiling it again takes seconds.
        with mock.patch.object(torch.compiler, "reset"):
            te.destroy_ub()
        # Stock TE's objects must all go before the next are made.
        gc.collect()
        torch.cuda.empty_cache()

    def make_buffers(self, options: dict[str, Any]) -> None:
        """Replaces the overlap objects by new ones, with `options` as their `ub_cfgs`."""
        self._destroy_buffers()
        self._construct_buffers(options)

    def _construct_buffers(self, options: dict[str, Any]) -> None:
        """It measures the whole GPU's memory, so other processes must be idle."""
        request, modes = self._request, te.UserBufferQuantizationMode
        free_before, _ = torch.cuda.mem_get_info()
        # TE would make a new group of real peers for each bootstrap, and never destroy it.
        with mock.patch.object(dist, "new_group", return_value=dist.group.WORLD):
            te.initialize_ub(
                [request.tokens, request.model["hidden"]],
                request.ranks,
                quantization_modes=[modes.FP8 if request.fp8 else modes.NONE],
                ub_cfgs=options,
            )
        self.outside_bytes = max(free_before - torch.cuda.mem_get_info()[0], 0)

    def run(self, way: str, index: int) -> None:
        """One step. `serial` and `call` differ only in how the layer was built."""
        if self._module is None:
            self._module = self._build()
        if self._steps < _SETTLING_STEPS:
            self._module.set_is_first_microbatch()
        self._steps += 1
        self._input.grad = None
        with get_fp8_context(self._config):
            output, _ = self._module(self._input, attention_mask=None, **self._positions)
        output.backward(self._gradient)
        self._output = output.detach()

    @contextlib.contextmanager
    def cpu_time_in_linears(self) -> Iterator[list[float]]:
        """Gives, for each eager step, the microseconds that the CPU spends in the four linears."""
        steps: list[float] = []

        def enter(*_: Any) -> None:
            steps[-1] -= 1e6 * time.perf_counter()

        def leave(*_: Any) -> None:
            steps[-1] += 1e6 * time.perf_counter()

        # With hooks on the modules, te-overlap would leave the SwiGLU to Megatron.
        def timed(forward: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                enter()
                output = forward(*args, **kwargs)
                leave()
                output.grad_fn.register_prehook(enter)
                output.grad_fn.register_hook(leave)
                return output

            return wrapper

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._module.register_forward_pre_hook(lambda *_: steps.append(0)))
            for linear in (te.Linear, te.LayerNormLinear):
                hooks.enter_context(mock.patch.object(linear, "forward", timed(linear.forward)))
            yield steps

    def check(self, way: str) -> None:
        results = () if way == "link" else (self._output, self._input.grad)
        if not all(result.isfinite().all() and result.any() for result in results):
            raise RuntimeError("the results are zero or not finite, which changes their speed")
