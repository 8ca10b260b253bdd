"""The jobs that training_suite.py trains with overlap on and off, and what each must show."""

import random
from dataclasses import dataclass, field, replace

HIDDEN = 512
CAPACITY = 1024  # The tokens that initialize_ub is given.
TP = 2

# A transformer layer overlaps four collectives forward. Backward it overlaps one for each of its
# two row-parallel linears, and two for each column-parallel one.
FORWARD, BACKWARD = 4, 6
LAYER = FORWARD + BACKWARD
# Block-scaled FP8 gathers each row-parallel gradient a second time.
BLOCK_LAYER = LAYER + 2

# Errors are relative to each tensor's norm. These are two roundings in each format.
FP16_ROUNDING = 2**-10
BF16_ROUNDING = 2**-7
E4M3_ROUNDING = 2**-3


@dataclass(frozen=True)
class Case:
    calls: int
    """The overlapped operations that each rank must have queued in a step."""
    paths: dict = field(default_factory=dict)
    """Some counts of `_layer/linear/moves.py`, for each step."""
    tokens: tuple[int, ...] = (CAPACITY,)
    """For each micro-batch of a step."""
    hidden: int = HIDDEN
    capacity: int = CAPACITY
    """The models of te_models.py take no other sizes."""
    model: str = "gpt"
    """Megatron's GPT of two layers, or a key of `MODELS` in te_models.py or blocks.py."""
    config: dict = field(default_factory=dict)
    """For Megatron's TransformerConfig."""
    change: str | None = None
    """A function of gpt.py that alters the model once it is built."""
    recipe: str | None = None
    dtype: str = "bfloat16"
    ub_cfgs: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    batch: int = 2
    stages: int = 1
    chunks: int = 1
    """Of the model in each stage. With more than one, the pipeline is interleaved."""
    replicas: int = 1
    second_replicas_tokens: tuple[int, ...] | None = None
    """If they differ. Then only the first replica's counts are checked."""
    steps: int = 2
    learning_rate: float = 0.01
    packed: bool = False
    prompt: int = 0
    """The tokens of a forward pass under no_grad that follows each step."""
    warning: str | None = None
    """Part of the one warning that the group must print. Without it there must be none."""
    layers: dict | None = None
    """Each step's counts in `te_overlap.report()`, as `reported` gives them."""
    late_layer: str | None = None
    """The layer in which that report must have rank 0 waiting for a slow rank 1."""
    report: str | None = None
    """Part of the report with which the job must end."""
    hazard: str | None = None
    """The same under TE_OVERLAP_PYTHON_LAYER=0."""
    tolerance: float = 0
    """0 asks for the same bits."""
    backend: str = "nccl"
    """For what is not overlapped. Ranks that share a GPU wait a time slice for each NCCL call."""


def passes(linears, *, moved=0, alone=0, early=0, copied=0, swiglu=0):
    """The backward passes that the library runs, and what they do for each other."""
    return {
        "backward": linears,
        "wgrad for a later layer": moved,
        "wgrad by itself": alone,
        "early gather": early,
        "copy out of a buffer": copied,
        "SwiGLU": swiglu,
    }


LEFT = "not overlapped"


def reported(overlapped, left=0):
    """Of so many passes through one of Megatron's layers, forward and backward."""
    column = "all-gather + GEMM", "bulk all-gather", "bulk reduce-scatter"
    row = "GEMM + reduce-scatter", "all-gather + GEMM"
    operations = {"qkv": column, "proj": row, "fc1": column, "fc2": row}
    counts = {(name, it): overlapped for name, its in operations.items() for it in its}
    return counts | {(name, LEFT): left for name in operations if left}


def _drawn_lengths(count):
    """All different, so that every micro-batch needs new plans."""
    return tuple(random.Random(15).sample(range(TP, CAPACITY + 1, TP), count))


FP8_BUF = {name: {"method": "pipeline", "fp8_buf": True} for name in ("proj_fprop", "fc2_fprop")}
RING_RS = {"method": "ring_exchange"}
VARIABLE_PIPELINE = {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
# With these times, an MLP this wide has room for a second gather, and attention's GEMMs are shorter
# than their collectives. So backward passes work for each other, as they do in a large model.
SLOW = {"TE_OVERLAP_COST_MODEL": "sm_gflops=63,idle_loss=0.001", "TE_OVERLAP_LINK_GBPS": "3"}
FUSED, LIBRARY = ({"TE_OVERLAP_GEMM": choice} for choice in ("fused", "library"))
BLOCKING = FUSED | {"CUDA_LAUNCH_BLOCKING": "1"}
WIDE = 8 * HIDDEN
LLAMA = Case(
    4 * LAYER,
    passes(16, moved=8, early=4, swiglu=4),
    tokens=(CAPACITY, 768),
    config={
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "ffn_hidden_size": WIDE,
    },
    change="wrap_in_ddp",
)
BLOCKS = Case(2 * LAYER, passes(8, moved=4, early=2), model="blocks")
# Its dgrads and wgrads are large enough for the fused GEMM.
LARGE_BLOCKS = Case(2 * LAYER, {"backward": 8}, (4096,), hidden=4096, capacity=4096, model="blocks")
# TE's own SwiGLU has another exponential, and casts to FP8 with no rounding to 16 bits.
LLAMA_MLP = Case(5, passes(2, swiglu=1), model="llama_mlp", tolerance=BF16_ROUNDING)
# Its GEMMs are large enough for every use of the fused GEMM.
LONG_LLAMA = replace(
    LLAMA,
    calls=LAYER,
    paths={"backward": 4, "SwiGLU": 1},
    tokens=(2048,),
    hidden=2048,
    capacity=2048,
    config=LLAMA.config | {"ffn_hidden_size": 8192, "num_layers": 1},
    steps=200,
    learning_rate=0.03,
    environment=FUSED,
)
NO_PASSES = {"forward": 0, "backward": 0}


def _llama(calls, paths, config=(), **others):
    return replace(LLAMA, calls=calls, paths=paths, config=LLAMA.config | dict(config), **others)


CASES = {
    # No case sets UB_SKIPMC, so on a GPU without multicast each of them shows that none is needed.
    "full_length": Case(2 * LAYER, passes(8), layers=reported(2)),
    "fewer_tokens": Case(6 * LAYER, passes(24), tokens=(CAPACITY - 128, CAPACITY, 256)),
    "odd_shares": Case(4 * LAYER, passes(16), tokens=(2, 518), batch=1),
    "packed": Case(4 * LAYER, tokens=(760, 1000), batch=1, packed=True),
    "prompt": Case(2 * LAYER + 2 * FORWARD, {"forward": 16}, prompt=64),
    "more_tokens": Case(
        2 * LAYER,
        tokens=(CAPACITY + 256, 512, 2 * CAPACITY),
        warning="TE_OVERLAP_MAX_TOKENS",
        layers=reported(2, left=4),
    ),
    "raised_capacity": Case(
        4 * LAYER, tokens=(CAPACITY + 256, 512), environment={"TE_OVERLAP_MAX_TOKENS": "1280"}
    ),
    "recomputation": Case(
        4 * (LAYER + FORWARD), {"forward": 32}, tokens=(768, 512), config=RECOMPUTE
    ),
    "cuda_graphs": Case(8 * LAYER, tokens=(CAPACITY, 512, 640, CAPACITY), change="capture_graphs"),
    "slow_rank": Case(2 * LAYER, change="delay_fc2", layers=reported(2), late_layer="fc2"),
    # One of the two graphs has more tokens than the buffers hold.
    "slow_rank_in_cuda_graphs": Case(
        2 * LAYER,
        tokens=(CAPACITY, 512),
        capacity=512,
        change="delay_graphs",
        warning="TE_OVERLAP_MAX_TOKENS",
        layers=reported(2, left=2),
        late_layer="qkv",
    ),
    "ring_reduce_scatter": Case(
        4 * (LAYER - 2),
        tokens=(768, 512),
        config={"tp_comm_overlap_rs_dgrad": True},
        ub_cfgs=dict.fromkeys(("proj_fprop", "fc2_fprop", "qkv_dgrad", "fc1_dgrad"), RING_RS),
    ),
    "main_grad": Case(4 * LAYER, passes(16), tokens=(768, 512), change="accumulate_in_fp32"),
    # A frozen column-parallel weight has one overlap backward rather than two.
    "frozen_weight": Case(
        2 * (2 * LAYER - 1),
        passes(16),
        tokens=(CAPACITY, 768),
        change="freeze_one_fc1",
        hazard="dgrad unreduced",
    ),
    "frozen_weight_fp8": Case(
        2 * LAYER - 1, passes(8), change="freeze_one_fc1", recipe="tensorwise"
    ),
    # The first layer's qkv has nothing to send a gradient to.
    "lora": Case(2 * (2 * FORWARD + 7), passes(14), tokens=(CAPACITY, 768), change="add_lora"),
    "lora_block_fp8": Case(2 * FORWARD + 7, change="add_lora", recipe="blockwise"),
    "only_fc2_trained": Case(
        2 * FORWARD + 4, change="train_only_first_fc2", hazard="skip the all-gather"
    ),
    "fp16": Case(4 * LAYER, passes(16), tokens=(CAPACITY, 768), dtype="float16"),
    "fp32": Case(4 * LAYER, NO_PASSES, tokens=(CAPACITY, 768), dtype="float32"),
    "fp8_delayed": Case(4 * LAYER, passes(16), tokens=(CAPACITY, 528), recipe="delayed"),
    "fp8_current": Case(4 * LAYER, passes(16), tokens=(CAPACITY, 528), recipe="tensorwise"),
    "fp8_buf_current": Case(2 * LAYER, recipe="tensorwise", ub_cfgs=FP8_BUF),
    "block_fp8": Case(4 * BLOCK_LAYER, NO_PASSES, tokens=(CAPACITY, 768), recipe="blockwise"),
    "block_fp8_only_reduce_scatter": Case(
        2 * 4,
        recipe="blockwise",
        config={"tp_comm_overlap_ag": False, "tp_comm_bulk_dgrad": False},
    ),
    "block_fp8_uneven": Case(
        2 * BLOCK_LAYER, tokens=(640, 512), recipe="blockwise", warning="a multiple of 256 tokens"
    ),
    "block_fp8_cuda_graphs": Case(
        3 * (5 + 1), tokens=(CAPACITY, 512, 768), model="graphed_mlp", recipe="blockwise"
    ),
    "pipeline": Case(
        5 * (LAYER + FORWARD),
        tokens=(512, 1280, *_drawn_lengths(4)),
        batch=1,
        stages=2,
        steps=1,
        config=VARIABLE_PIPELINE | RECOMPUTE,
        warning="TE_OVERLAP_MAX_TOKENS",
    ),
    # Under Megatron's DDP, backward passes work for each other.
    "llama": LLAMA,
    "llama_fp8_current": replace(LLAMA, recipe="tensorwise", change="wrap_in_bf16_ddp"),
    "llama_fp8_delayed": replace(LLAMA, recipe="delayed", steps=3),
    "llama_fused_gemm_fp16": replace(LLAMA, dtype="float16", environment=FUSED),
    "llama_fused_gemm_fp8": replace(LLAMA, recipe="delayed", steps=3, environment=FUSED),
    "llama_library_gemm_fp8": replace(LLAMA, recipe="delayed", steps=3, environment=LIBRARY),
    "llama_blocking_launches": replace(LLAMA, environment=BLOCKING),
    "llama_blocking_launches_fp8": replace(LLAMA, recipe="delayed", environment=BLOCKING),
    "llama_frozen_fc1": _llama(
        2 * (2 * LAYER - 1), passes(16, swiglu=4), change="freeze_one_fc1", recipe="delayed"
    ),
    "llama_watched": _llama(4 * LAYER, passes(16), change="watch_inside_mlps", recipe="delayed"),
    "llama_with_tes_fc2": _llama(
        2 * (2 * LAYER - 1), passes(14, swiglu=2), change="leave_one_fc2_to_te", recipe="delayed"
    ),
    "llama_prompt": _llama(4 * LAYER + 2 * FORWARD, {"forward": 24}, change=None, prompt=64),
    "llama_cuda_graphs": _llama(4 * LAYER, {"SwiGLU": 2}, change="capture_graphs"),
    "llama_replicas": replace(LLAMA, replicas=2),
    # The second replica's last micro-batch takes TE's path, while gradients are being reduced.
    "llama_unequal_replicas": replace(LLAMA, replicas=2, second_replicas_tokens=(512, 1280)),
    "llama_recomputed_layers": _llama(
        4 * (LAYER + FORWARD), passes(16, moved=8, early=4, swiglu=4), RECOMPUTE, recipe="delayed"
    ),
    "llama_recomputed_mlp": _llama(
        4 * (LAYER + 2),
        passes(16, moved=4, swiglu=4),
        {"recompute_granularity": "selective", "recompute_modules": ["mlp"]},
    ),
    "llama_interleaved": _llama(
        8 * LAYER,
        passes(32, moved=16, early=8, swiglu=8),
        {
            "num_layers": 4,
            "virtual_pipeline_model_parallel_size": 2,
            "batch_p2p_comm": False,
            "microbatch_group_size_per_vp_stage": 2,
        },
        tokens=(CAPACITY,) * 4,
        stages=2,
        chunks=2,
        steps=1,
    ),
    "blocks": BLOCKS,
    "blocks_fp8": replace(BLOCKS, recipe="delayed"),
    "blocks_in_one_graph": Case(2 * LAYER, NO_PASSES, model="one_graph"),
    "blocks_in_separate_graphs": Case(2 * LAYER, NO_PASSES, model="separate_graphs"),
    "blocks_across_graphs": Case(2 * LAYER, passes(4), model="across_graphs"),
    "blocks_checkpointed": Case(2 * (LAYER + FORWARD), passes(8, moved=4), model="checkpointed"),
    "blocks_with_two_mlps": Case(
        LAYER + 5, passes(6, moved=2, early=1, copied=1), model="two_mlps", recipe="tensorwise"
    ),
    "blocks_reduced_by_module": Case(2 * LAYER, passes(8, early=2), model="reduced_by_module"),
    "blocks_with_hooks_on_another_stream": replace(
        BLOCKS, model="hooks_on_another_stream", environment={"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    ),
    "blocks_fp8_weights": replace(BLOCKS, model="blocks_of_fp8_weights", recipe="delayed", steps=1),
    "large_blocks": LARGE_BLOCKS,
    "large_blocks_fp8": replace(LARGE_BLOCKS, recipe="tensorwise"),
    "blocks_under_fsdp": Case(2 * LAYER, NO_PASSES, model="fsdp", replicas=2),
    "swapped_function": Case(5, NO_PASSES, model="swapped"),
    # TE's other ways into overlap, which Megatron's GPT does not take by default.
    "layernorm_mlp": Case(
        2 * 5,
        passes(4),
        tokens=(768, 1280, 512),
        model="mlp",
        dtype="float16",
        warning="MAX_TOKENS",
    ),
    "swiglu_mlp": Case(5, passes(2), model="swiglu_mlp"),
    "swiglu_mlp_fp8_current": Case(5, passes(2), model="swiglu_mlp", recipe="tensorwise"),
    "swiglu_mlp_fp8_delayed": Case(5, passes(2), model="swiglu_mlp", recipe="delayed", steps=3),
    "llama_mlp": LLAMA_MLP,
    "llama_mlp_fp8_current": replace(LLAMA_MLP, recipe="tensorwise", tolerance=E4M3_ROUNDING),
    "llama_mlp_fp8_delayed": replace(LLAMA_MLP, recipe="delayed", tolerance=E4M3_ROUNDING),
    "linears_fp8_current": Case(5, passes(2), model="linears", recipe="tensorwise"),
    "linears_fp8_weights": Case(5, passes(2), model="fp8_weights", recipe="tensorwise", steps=1),
    "linears_block_fp8": Case(2 * 6, tokens=(768, 512), model="linears", recipe="blockwise"),
    # Here the partial sums really are rounded to FP8, which is what the option asks for.
    "fp8_buf_delayed": Case(
        5, model="linears", recipe="delayed", ub_cfgs=FP8_BUF, tolerance=E4M3_ROUNDING
    ),
    "fusible_ops_fp8": Case(2 * 5, tokens=(768, 512), model="ops", recipe="tensorwise"),
    "delayed_wgrad": Case(2 * 2, model="delayed_wgrad", warning="delay_wgrad_compute"),
    # Without the layer, TE itself refuses the one above.
    "delayed_wgrad_no_bulk": Case(
        2 * 2, model="delayed_no_bulk", warning="delay_wgrad_compute", hazard="a delayed wgrad"
    ),
    "computed_attributes": Case(5, model="pruned"),
    "timeout_of_the_group": Case(
        0, model="late", backend="gloo", environment={"UB_TIMEOUT": ""}, report="within 2s"
    ),
    "timeout_in_the_amaxes": Case(
        0,
        model="late",
        recipe="tensorwise",
        backend="gloo",
        environment={"UB_TIMEOUT": ""},
        report="all-gather of FP8's amaxes",
    ),
    "batch_skipped_by_one_rank": Case(0, model="skipping", report="after 1 refused"),
    "fusible_ops": Case(
        2 * 5,
        tokens=(768, 1280, 512),
        model="ops",
        dtype="float16",
        warning="MAX_TOKENS",
        tolerance=FP16_ROUNDING,  # TE fuses the bias into the GEMM only with overlap.
    ),
    "torch_compile": Case(
        2 * 4, tokens=(768, 1280, 512), model="compiled", steps=1, warning="MAX_TOKENS"
    ),
    # Last, because other jobs' NCCL kernels would hold up each of their many steps.
    "llama_200_steps": LONG_LLAMA,
    "llama_200_steps_fp8": replace(LONG_LLAMA, recipe="tensorwise", change="wrap_in_bf16_ddp"),
    "pipeline_200_lengths": Case(
        200 * LAYER,
        tokens=_drawn_lengths(200),
        batch=1,
        stages=2,
        steps=1,
        config=VARIABLE_PIPELINE | {"use_ring_exchange_p2p": True},
        backend="gloo",
    ),
}
