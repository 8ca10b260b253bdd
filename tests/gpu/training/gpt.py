"""Megatron's GPT under Megatron's schedules, and the changes that cases make to it."""

import time
from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from training import cases
from training.blocks import watch_main_grads
from training.te_models import replica

VOCABULARY = 512
LORA_RANK = 16
SWIGLU = {"activation_func": torch.nn.functional.silu, "bias_activation_fusion": True}


def exchange_through_host(
    tensor_send_prev, tensor_recv_prev, tensor_send_next, tensor_recv_next, group, **_
):
    """Megatron's hook for messages between stages. Gloo sends only from the CPU."""
    stages, stage = dist.get_process_group_ranks(group), dist.get_rank(group)
    before, after = stages[stage - 1], stages[(stage + 1) % len(stages)]
    sends = [
        dist.isend(tensor.detach().cpu(), peer, group)
        for tensor, peer in ((tensor_send_prev, before), (tensor_send_next, after))
        if tensor is not None
    ]
    for tensor, peer in ((tensor_recv_prev, before), (tensor_recv_next, after)):
        if tensor is not None:
            received = torch.empty(tensor.shape, dtype=tensor.dtype)
            dist.recv(received, peer, group)
            tensor.detach().copy_(received)
    for send in sends:
        send.wait()


def initialize(case):
    dist.ring_exchange = exchange_through_host
    parallel_state.initialize_model_parallel(
        cases.TP,
        case.stages,
        case.chunks if case.chunks > 1 else None,
        create_gloo_process_groups=False,
    )


def configuration(case, overlap):
    dtype = getattr(torch, case.dtype)
    return TransformerConfig(
        hidden_size=case.hidden,
        num_attention_heads=8,
        tensor_model_parallel_size=cases.TP,
        pipeline_model_parallel_size=case.stages,
        sequence_parallel=True,
        tp_comm_overlap=overlap,
        bf16=dtype is torch.bfloat16,
        fp16=dtype is torch.float16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        # It is deterministic, and compiles nothing for a new length.
        attention_backend=AttnBackend.unfused,
        **({"fp8": "hybrid", "fp8_recipe": case.recipe} if case.recipe else {}),
        **(SWIGLU if case.config.get("gated_linear_unit") else {}),
        **{"num_layers": 2} | case.config,
    )


class Model:
    def __init__(self, case, overlap):
        self.case, self.overlap = case, overlap
        self.loss_scale = 1024 if case.dtype == "float16" else 1
        torch.manual_seed(1)
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        self.config, self.seen = configuration(case, overlap), {}
        stages = range(case.chunks) if case.chunks > 1 else [None]
        self.chunks = [self.build(stage) for stage in stages]
        self.module = self.chunks[0] if case.chunks == 1 else torch.nn.ModuleList(self.chunks)
        if case.change:
            globals()[case.change](self)

    def build(self, stage):
        place = {"ignore_virtual": stage is None, "vp_stage": stage}
        chunk = GPTModel(
            self.config,
            get_gpt_layer_with_transformer_engine_spec(),
            vocab_size=VOCABULARY,
            max_sequence_length=2 * self.case.capacity,
            pre_process=parallel_state.is_pipeline_first_stage(**place),
            post_process=parallel_state.is_pipeline_last_stage(**place),
            vp_stage=stage,
        )
        return chunk.to("cuda", getattr(torch, self.case.dtype))

    def inputs(self, tokens, generator):
        """A micro-batch, and its labels."""
        batch = self.case.batch
        ids = torch.randint(VOCABULARY, (batch, tokens // batch + 1), generator=generator).cuda()
        positions = torch.arange(tokens // batch, device="cuda").expand(batch, -1)
        inputs = {"input_ids": ids[:, :-1], "position_ids": positions, "attention_mask": None}
        if self.case.packed:
            ends = torch.tensor([0, 100, tokens // 2, tokens], dtype=torch.int32, device="cuda")
            inputs["packed_seq_params"] = PackedSeqParams(
                qkv_format="thd",
                cu_seqlens_q=ends,
                cu_seqlens_kv=ends,
                max_seqlen_q=tokens // 2,
                max_seqlen_kv=tokens // 2,
            )
        return inputs, ids[:, 1:].contiguous()

    def loss(self, token_losses):
        loss = token_losses.float().mean()
        return loss * self.loss_scale, loss.detach().clone()

    def step(self, generator):
        def forward(lengths, module):
            inputs, labels = self.inputs(next(lengths), generator)
            return module(**inputs, labels=labels), self.loss

        case, tokens = self.case, self.case.tokens
        if case.second_replicas_tokens and replica(case):
            tokens = case.second_replicas_tokens
        wrapped = [it for it in self.chunks if isinstance(it, DistributedDataParallel)]
        for chunk in wrapped:
            chunk.zero_grad_buffer()
        lengths = [iter(tokens) for _ in self.chunks]
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=lengths if case.chunks > 1 else lengths[0],
            model=self.chunks if case.chunks > 1 else self.chunks[0],
            num_microbatches=len(case.tokens),
            seq_length=case.capacity // case.batch,
            micro_batch_size=case.batch,
            forward_only=False,
        )
        for chunk in wrapped:
            chunk.finish_grad_sync()
        self.sum_replicated_gradients()
        outputs = {f"loss {number}": loss for number, loss in enumerate(losses)} | self.seen
        if case.prompt:
            with torch.no_grad():
                outputs["prompt's logits"] = self.module(**self.inputs(case.prompt, generator)[0])
        return outputs

    def sum_replicated_gradients(self):
        """Under sequence parallelism each rank has seen only its own tokens with these."""
        group = parallel_state.get_tensor_model_parallel_group()
        for parameter in self.module.parameters():
            if parameter.requires_grad and getattr(parameter, "sequence_parallel", False):
                # In place: a main_grad that leaves DDP's buffer is never zeroed again.
                dist.all_reduce(getattr(parameter, "main_grad", parameter.grad), group=group)


def freeze_one_fc1(model):
    model.module.decoder.layers[1].mlp.linear_fc1.weight.requires_grad_(False)


def watch_inside_mlps(model):
    """A loss on the first MLP's gate and up, and a hook on the gradient of the second's SwiGLU."""
    first, second = (layer.mlp for layer in model.module.decoder.layers)

    def watch(_linear, inputs):
        inputs[0].register_hook(lambda it: model.seen.update({"SwiGLU's gradient": it.clone()}))

    def keep(_linear, _inputs, outputs):
        first.kept = outputs[0].float().square().mean()

    first.linear_fc1.register_forward_hook(keep)
    first.register_forward_hook(lambda _mlp, _inputs, it: (it[0] + first.kept.to(it[0]), it[1]))
    second.linear_fc2.register_forward_pre_hook(watch)


def leave_one_fc2_to_te(model):
    """Its fc1 has applied the SwiGLU by the time that this shows."""
    model.module.decoder.layers[0].mlp.linear_fc2.ub_overlap_ag_dgrad = False


def train_only_first_fc2(model):
    """Its input needs no gradient, so TE runs no dgrad GEMM there."""
    model.module.requires_grad_(False)
    model.module.decoder.layers[0].mlp.linear_fc2.weight.requires_grad_(True)


def add_lora(model):
    model.module.requires_grad_(False)

    def add_adapter(linear, inputs, outputs):
        low_rank = inputs[0] @ linear.lora_a
        gathered = tensor_parallel.gather_from_sequence_parallel_region(low_rank)
        return outputs[0] + gathered @ linear.lora_b, outputs[1]

    def parameter(linear, *shape):
        return torch.nn.Parameter(torch.randn(shape).mul(0.05).to(linear.weight))

    for layer in model.module.decoder.layers:
        for linear in (layer.self_attention.linear_qkv, layer.mlp.linear_fc1):
            linear.lora_a = parameter(linear, cases.HIDDEN, LORA_RANK)
            linear.lora_a.sequence_parallel = True
            linear.lora_b = parameter(linear, LORA_RANK, linear.weight.shape[0])
            linear.register_forward_hook(add_adapter)


def accumulate_in_fp32(model):
    """Gradient accumulation fusion in TE's linears. In the output layer it would need Apex."""
    for module in model.module.decoder.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
            module.weight.main_grad = torch.zeros_like(module.weight, dtype=torch.float32)


def wrap_in_ddp(model, reduces_in_fp32=True):
    """Megatron's DDP, which reduces each weight's gradient as soon as its hook has run."""
    for module in model.module.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
    options = DistributedDataParallelConfig(
        grad_reduce_in_fp32=reduces_in_fp32, overlap_grad_reduce=True, bucket_size=1
    )
    model.chunks = [DistributedDataParallel(model.config, options, it) for it in model.chunks]
    no_syncs = [chunk.no_sync for chunk in model.chunks]
    model.config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]
    # In the first micro-batch, the main_grad of a weight that is not TE's is still 0 at its hook.
    if model.case.replicas == 1 and len(model.case.tokens) > 1:
        watch_main_grads(model.module, model.seen)


def wrap_in_bf16_ddp(model):
    wrap_in_ddp(model, reduces_in_fp32=False)


class _Decoder(torch.nn.Module):
    """Megatron's stack of layers, as a module of one tensor."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder, self.eager = decoder, decoder.forward

    def forward(self, hidden_states):
        return self.eager(hidden_states=hidden_states, attention_mask=None)


def capture_graphs(model):
    """Two lengths get CUDA graphs, and others stay eager. Without overlap all do."""
    if not model.overlap:
        return
    decoder, batch, graphs = model.module.decoder, model.case.batch, {}
    eager = _Decoder(decoder)
    for tokens in (cases.CAPACITY, 512):
        shape = (tokens // batch // cases.TP, batch, cases.HIDDEN)
        sample = torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        # There is no dropout, and Megatron's switch of random states cannot be captured.
        with mock.patch.object(tensor_parallel.get_cuda_rng_tracker(), "fork", nullcontext):
            graphs[shape] = torch.cuda.make_graphed_callables(
                _Decoder(decoder), (sample,), num_warmup_iters=1
            )

    def forward(hidden_states, **_):
        return graphs.get(tuple(hidden_states.shape), eager)(hidden_states)

    decoder.forward = forward


def _delay_rank_1(model, module):
    if model.overlap and dist.get_rank() == 1:
        module.register_forward_pre_hook(lambda *_: time.sleep(3))


def delay_fc2(model):
    _delay_rank_1(model, model.module.decoder.layers[0].mlp.linear_fc2)


def delay_graphs(model):
    capture_graphs(model)
    _delay_rank_1(model, model.module.decoder)
