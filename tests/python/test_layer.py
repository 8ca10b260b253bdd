"""The layer, on each release's own initialize_ub, fill and start of backward. See stand_in.py."""

import os
import random
import sys
import threading
import weakref
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import ANY

import pytest

import stand_in
from stand_in import BF16, BUFFERS_GROUP, FP16, FP32, RANKS, STRIDED_GROUP, UINT8, Tensor, state
from te_overlap import _layer, _library

TOKENS, WIDTH = 1024, 256
COLUMN = {"ub_overlap_ag_fprop", "ub_bulk_dgrad", "ub_bulk_wgrad"}
ROW = {"ub_overlap_rs_fprop", "ub_overlap_ag_dgrad"}
one_release = pytest.mark.parametrize("te_python", ["2.21.0"], indirect=True)


class Job:
    """TE with the layer on it."""

    def __init__(self, te, capsys):
        self.te, self.base, self.capsys = te, te.module.base, capsys

    def initialize(self, recipe=None, **options):
        modes = self.base.UserBufferQuantizationMode
        options.setdefault("quantization_modes", [modes.FP8 if recipe else modes.NONE])
        self.te.initialize_ub([TOKENS, WIDTH], RANKS, **options)
        state.recipe = recipe and recipe()

    def column(self, width=WIDTH, inner_width=512):
        return self.te.LayerNormLinear("fc1", "column", width, inner_width)

    def row(self):
        return self.te.Linear("fc2", "row", WIDTH, 512)

    def fill(self, name, tensor, quantizer=None):
        buffer = self.base.get_ub(name, quantizer is not None)
        fill = self.te.module.linear.fill_userbuffers_buffer_for_all_gather
        return fill(buffer, tensor, quantizer, None)[0]

    def start_backward(self, gradient, mode, quantizer=None, **attributes):
        context = SimpleNamespace(sequence_parallel=True, debug=False, backward_override=None)
        vars(context).update(ub_bulk_wgrad=False, ub_bulk_dgrad=False, ub_overlap_rs_dgrad=False)
        vars(context).update(ub_overlap_ag=False, use_bias=False)
        vars(context).update(fp8=quantizer is not None, tp_group=None)
        vars(context).update(attributes)
        preprocess = self.base.TransformerEngineBaseModule.grad_output_preprocess
        return preprocess(context, gradient, mode == "row", quantizer)[0]

    def warnings(self):
        return self.capsys.readouterr().err.splitlines()


@pytest.fixture
def bare_job(te_python, monkeypatch, capsys):
    """Without the layer. `state.told` has the calls of the library's other functions."""

    def function(name, *_, **__):
        def recorded(*arguments):
            state.told.append((name, *arguments))
            return 0 if name == "calls_on" else 1

        return stand_in.set_shape if name == "set_shape" else recorded

    before, state.told = dict(sys.modules), []
    monkeypatch.setattr(_library, "function", function)
    monkeypatch.delenv("UB_SKIPMC", raising=False)
    yield Job(stand_in.install(te_python), capsys)
    _layer.install.cache_clear()
    for name in set(sys.modules) - set(before):
        if name.startswith(("torch", "transformer_engine", "te_overlap._layer.")):
            del sys.modules[name]
            vars(_layer).pop(name.removeprefix("te_overlap._layer."), None)


@pytest.fixture
def job(bare_job):
    _layer.install()
    return bare_job


def shard(tokens, dtype=BF16):
    return Tensor((tokens // RANKS // 2, 2, WIDTH), dtype)


def test_each_call_has_its_own_length_and_type(job):
    job.initialize()
    generator = random.Random(15)
    for _ in range(20):
        tokens, dtype = generator.randrange(4, TOKENS + 1, 4), generator.choice([BF16, FP16])
        assert job.column().forward(shard(tokens, dtype)) == ("fc1", COLUMN)
        gathered = job.fill("fc1_fprop", shard(tokens, dtype))
        assert (gathered.shape, gathered.dtype) == ((tokens // 2, 2, WIDTH), dtype)
        # Before 2.21 the modules ask for this buffer with no shape.
        options = {"ub_name": "fc1", "ub_bulk_wgrad": True, "activation_dtype": dtype}
        job.start_backward(Tensor((tokens // 2, 2, 512)), "column", **options)
        dgrad = job.base.get_ub("fc1_wgrad", False).get_buffer(local_chunk=False)
        assert (dgrad.shape, dgrad.dtype) == ((tokens, WIDTH), dtype)
    assert not job.warnings()


@one_release
def test_the_library_hears_only_of_changes(job):
    job.initialize()
    for tokens in (TOKENS, 512, 512, 512, TOKENS):
        job.fill("fc1_fprop", shard(tokens))
    assert state.shapes_set == 2


@one_release
def test_an_error_that_is_not_about_the_length_is_passed_on(bare_job, monkeypatch):
    failures = [RuntimeError("CUDA error")]

    def get_buffer(self, local_chunk=False, shape=None):
        if shape and failures:
            raise failures.pop()
        return self.whole

    monkeypatch.setattr(stand_in.Buffer, "get_buffer", get_buffer)
    _layer.install()
    bare_job.initialize()
    with pytest.raises(RuntimeError, match="CUDA error"):
        bare_job.base.get_ub("fc1_fprop", False).get_buffer(shape=(TOKENS, WIDTH))


@one_release
def test_a_buffer_refuses_what_does_not_fit_and_stays_usable(job):
    job.initialize()
    buffer = job.base.get_ub("fc1_fprop", False)
    for tensor, message in [
        (Tensor((TOKENS, WIDTH)), "^te-overlap: that shape does not fit"),
        (Tensor((TOKENS, WIDTH), FP16), "^te-overlap: that shape does not fit"),
        (Tensor((3, 5)), "not rows of 256"),
        (shard(TOKENS, UINT8), "TE: another size of element"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            buffer.copy_into_buffer(tensor, local_chunk=True)
    assert buffer.get_buffer().shape == (TOKENS, WIDTH)
    assert buffer.get_buffer(True, (8, WIDTH)) == Tensor((8, WIDTH), BF16, address=ANY)
    with pytest.raises(RuntimeError, match="that shape does not fit"):
        buffer.get_buffer(shape=(2 * TOKENS, WIDTH))


@pytest.mark.parametrize("has_multicast", [False, True])
def test_multicast_is_waived_only_where_there_is_none(job, has_multicast):
    state.has_multicast = has_multicast
    job.initialize()
    assert {buffer.skipmc for buffer in state.buffers.values()} == {None if has_multicast else "1"}
    assert "UB_SKIPMC" not in os.environ


@pytest.mark.parametrize("recipe", [None, stand_in.CurrentScaling])
def test_a_frozen_weight_has_its_dgrad_reduced_by_the_dgrad_gemm(job, recipe):
    job.initialize(recipe)
    linear = job.column()
    linear._parameters["weight"].requires_grad = False
    name, flags = linear.forward(shard(512))
    assert flags == {"ub_overlap_ag_fprop", "ub_overlap_rs_dgrad"}
    get_ub, is_fp8 = job.base.get_ub, recipe is not None
    assert get_ub(f"{name}_fprop", is_fp8) is get_ub("fc1_fprop", is_fp8)
    assert get_ub(f"{name}_dgrad", is_fp8) is get_ub("fc1_wgrad", is_fp8)
    linear._parameters["weight"].requires_grad = True
    assert linear.forward(shard(512)) == ("fc1", COLUMN)
    assert not job.warnings()


@one_release
def test_a_linear_with_no_dgrad_gemm_overlaps_only_forward(job):
    job.initialize()
    assert job.row().forward(Tensor((512, 512)))[1] == ROW
    assert job.row().forward(Tensor((512, 512), requires_grad=False))[1] == {"ub_overlap_rs_fprop"}


@one_release
def test_a_delayed_wgrad_keeps_nothing_in_a_buffer(job):
    job.initialize()
    assert job.te.module._common.WeightGradStore(True, True).is_delayed
    row, mlp = job.row(), job.te.LayerNormMLP(512)
    row.wgrad_store.delay_wgrad_compute = mlp.wgrad_store.delay_wgrad_compute = lambda: True
    assert row.forward(Tensor((512, 512)))[1] == {"ub_overlap_rs_fprop"}
    assert mlp.forward(shard(512)) == {"ub_overlap_rs"}
    (warning,) = job.warnings()
    assert "delay_wgrad_compute" in warning


@one_release
@pytest.mark.parametrize("rank", [0, 1])
def test_too_many_tokens_take_the_ordinary_path_with_one_warning(job, rank):
    job.initialize()
    state.rank, column = rank, job.column()
    for tokens in (TOKENS + 4, 4 * TOKENS, 0):
        assert column.forward(shard(tokens))[1] == set()
        assert job.row().forward(Tensor((tokens, 512)))[1] == set()
        assert job.te.LayerNormMLP(512).forward(shard(tokens)) == set()
    with pytest.raises(ValueError):
        column.forward(shard(4 * TOKENS), fails=True)
    assert column.forward(shard(TOKENS))[1] == COLUMN
    warnings = job.warnings()
    assert len(warnings) == (rank == 0)
    assert all("1028 tokens" in line and "TE_OVERLAP_MAX_TOKENS" in line for line in warnings)


@one_release
def test_fp32_gets_as_many_tokens_as_the_buffers_were_made_for(job):
    job.initialize()
    state.autocast = FP16
    assert job.column().forward(shard(TOKENS, FP32))[1] == COLUMN
    narrow = job.base.get_ub("fc1_fprop", False)
    assert narrow.size_in_bytes == TOKENS * WIDTH * 2
    state.autocast = None
    for dtype in (FP32, BF16):
        assert job.column().forward(shard(TOKENS, dtype))[1] == COLUMN
        assert job.fill("fc1_fprop", shard(TOKENS, dtype)).dtype == dtype
    wide = job.base.get_ub("fc1_fprop", False)
    assert (wide.size_in_bytes, wide.helper) == (TOKENS * WIDTH * 4, (BUFFERS_GROUP, None))
    assert not job.warnings()


@one_release
def test_a_subclass_may_compute_its_attributes(job):
    job.initialize()

    class Pruned(job.te.LayerNormLinear):
        def __getattr__(self, name):
            return {"in_features": WIDTH, "ub_bulk_wgrad": True}[name]

    pruned = Pruned("fc1", "column", WIDTH, 512)
    del pruned.in_features, pruned.ub_bulk_wgrad
    pruned.weight.requires_grad = False
    assert pruned.forward(shard(512))[1] == {"ub_overlap_ag_fprop", "ub_overlap_rs_dgrad"}
    assert pruned.ub_bulk_wgrad


@one_release
def test_the_buffers_follow_the_timeout_of_the_layers_group(job):
    class Group(stand_in.Group):
        options = SimpleNamespace(_timeout=timedelta(minutes=30))
        _device_types = (SimpleNamespace(type="cuda"),)

        def _get_backend(self, _):
            return self

    job.initialize()
    column = job.column()
    column.tp_group = Group(0, 1)
    for minutes in (30, 30, 2):
        Group.options._timeout = timedelta(minutes=minutes)
        column.forward(shard(512))
    told = [call[1:] for call in state.told if call[0] == "private_job_timeout"]
    assert sorted(told) == [(it, ms) for it in state.buffers for ms in (120_000, 1_800_000)]


@one_release
def test_a_forward_call_that_raises_counts_as_refused_on_every_buffer(job):
    job.initialize()
    with pytest.raises(ValueError):
        job.column().forward(shard(512), fails=True)
    told = [call[1:] for call in state.told if call[0] == "private_refused"]
    assert sorted(told) == [(it, b"ValueError: TE's forward failed") for it in state.buffers]


@one_release
@pytest.mark.parametrize(
    ("words", "context"),
    [
        ("dgrad unreduced", {"requires_wgrad": False}),
        ("skip the all-gather", {"requires_dgrad": False, "ub_bulk_dgrad": True}),
        ("gathered norm", {"fc2_weight_requires_grad": 1, "return_layernorm_output_gathered": 1}),
        ("consecutive ranks", {"tp_group": STRIDED_GROUP, "tp_size": RANKS}),
    ],
)
def test_a_call_that_has_come_past_the_layer_is_stopped_in_backward(job, words, context):
    job.initialize()
    with pytest.raises(RuntimeError, match=words):
        job.start_backward(Tensor((512, 512)), "column", ub_bulk_wgrad=True, **context)


@one_release
def test_the_check_of_a_group_does_not_keep_it_alive(job):
    job.initialize()
    options = {"ub_bulk_dgrad": True, "tp_size": RANKS}
    job.start_backward(Tensor((512, 512)), "column", tp_group=BUFFERS_GROUP, **options)
    guard, group = sys.modules["te_overlap._layer.guard"], stand_in.Group(0, 1)
    job.start_backward(Tensor((512, 512)), "column", tp_group=group, **options)
    assert len(guard._known_groups) == 2
    reference = weakref.ref(group)
    del group
    assert reference() is None and len(guard._known_groups) == 1


@pytest.mark.parametrize("layer", ["on", "off"])
@pytest.mark.parametrize(
    ("is_wrapped", "given", "taken"), [(True, "", "restart"), (True, "nan", "nan"), (False, "", "")]
)
def test_an_in_process_restart_is_seen(bare_job, monkeypatch, layer, is_wrapped, given, taken):
    monkeypatch.setenv("TE_OVERLAP_PYTHON_LAYER", layer)
    monkeypatch.setenv("TE_OVERLAP_ON_FAILURE", given)
    _layer.install()
    module = "nvidia_resiliency_ext.inprocess.monitor_thread"
    monitor = type("MonitorThread", (), {"__module__": module})()
    monkeypatch.setattr(threading, "enumerate", lambda: [monitor] if is_wrapped else [])
    state.has_multicast = True
    bare_job.initialize()
    assert os.environ["TE_OVERLAP_ON_FAILURE"] == taken


HAZARDS = {
    "dgrad unreduced": lambda layer: setattr(layer.weight, "requires_grad", False),
    "a delayed wgrad": lambda layer: setattr(layer.wgrad_store, "delay_wgrad_compute", lambda: 1),
    "consecutive ranks": lambda layer: setattr(layer, "tp_group", STRIDED_GROUP),
}


@one_release
@pytest.mark.parametrize("words", HAZARDS)
def test_without_the_layer_a_call_that_would_go_wrong_is_stopped(bare_job, monkeypatch, words):
    monkeypatch.setenv("TE_OVERLAP_PYTHON_LAYER", "no")
    _layer.install()
    column = bare_job.column()
    assert column.forward(shard(TOKENS))[1] == COLUMN
    HAZARDS[words](column)
    with pytest.raises(RuntimeError, match=f"{words}.*Unset TE_OVERLAP_PYTHON_LAYER"):
        column.forward(shard(TOKENS))


@one_release
def test_without_the_layer_a_missing_gather_or_gradient_is_stopped_too(bare_job, monkeypatch):
    monkeypatch.setenv("TE_OVERLAP_PYTHON_LAYER", "0")
    _layer.install()
    mlp, no_gradient = bare_job.te.LayerNormMLP(512), Tensor((512, 512), requires_grad=False)
    mlp.return_layernorm_output_gathered = True
    for layer, words in ((mlp, "gathered norm"), (bare_job.row(), "skip the all-gather")):
        state.grad_enabled = False
        layer.forward(no_gradient)
        state.grad_enabled = True
        with pytest.raises(RuntimeError, match=words):
            layer.forward(no_gradient)
    frozen = bare_job.column()
    frozen.weight.requires_grad = False
    assert frozen.forward(no_gradient)[1] == COLUMN, "it has no backward pass"


@pytest.mark.parametrize("recipe", [stand_in.DelayedScaling, stand_in.CurrentScaling])
def test_a_layer_that_comes_within_initialize_ub_serves_that_call(bare_job, monkeypatch, recipe):
    tex = sys.modules["transformer_engine_torch"]
    tex.ubuf_built_with_mpi = _layer.install
    monkeypatch.setenv("TE_OVERLAP_MAX_TOKENS", str(2 * TOKENS))
    state.has_multicast = True
    bare_job.initialize(recipe, ub_cfgs={"fc2_fprop": {"method": "pipeline", "fp8_buf": True}})
    assert bare_job.column().forward(shard(2 * TOKENS))[1] == COLUMN
    assert ("private_name_buffer", ANY, b"fc1_fprop") in state.told
    flags = bare_job.row().forward(Tensor((TOKENS, 512)))[1]
    assert ("ub_overlap_rs_fprop" in flags) == (recipe is stand_in.DelayedScaling)


@one_release
def test_new_buffers_with_a_raised_capacity_are_used(job, monkeypatch):
    job.initialize()
    assert job.column().forward(shard(2000))[1] == set()
    job.base.destroy_ub()
    monkeypatch.setenv("TE_OVERLAP_MAX_TOKENS", "2k")
    with pytest.raises(RuntimeError, match="TE_OVERLAP_MAX_TOKENS must be a whole number"):
        job.initialize()
    monkeypatch.setenv("TE_OVERLAP_MAX_TOKENS", " 1999\n")
    job.initialize()
    assert job.column().forward(shard(2000))[1] == COLUMN


@one_release
@pytest.mark.parametrize(
    ("buffers", "recipe", "tokens", "widths", "said"),
    [
        (None, stand_in.Nvfp4, 512, (WIDTH, 512), "NVFP4 cannot"),
        (None, stand_in.recipe_class("custom"), 512, (WIDTH, 512), "custom recipe"),
        (None, stand_in.CurrentScaling, 512, (WIDTH, 512), "UserBufferQuantizationMode.FP8"),
        (stand_in.CurrentScaling, None, 512, (WIDTH, 512), "UserBufferQuantizationMode.NONE"),
        (None, None, 512, (128, 512), "width 128"),
        (stand_in.BlockScaling, stand_in.BlockScaling, 384, (WIDTH, 512), "multiple of 256"),
        (stand_in.BlockScaling, stand_in.BlockScaling, 512, (WIDTH, 192), "multiples of 128"),
        (stand_in.BlockScaling, stand_in.recipe_class("mxfp8"), 64, (WIDTH, 512), "of 256"),
    ],
)
def test_what_cannot_overlap_says_why_once(job, buffers, recipe, tokens, widths, said):
    job.initialize(buffers)
    state.recipe = recipe and recipe()
    for _ in range(2):
        assert job.column(*widths).forward(Tensor((tokens // RANKS, widths[0])))[1] == set()
    (warning,) = job.warnings()
    assert said in warning


@one_release
def test_a_flag_that_contradicts_its_buffer_is_left_out(job):
    job.initialize(ub_cfgs={"fc1_dgrad": {"method": "ring_exchange"}})
    assert job.column().forward(shard(512))[1] == COLUMN - {"ub_bulk_dgrad"}
    (warning,) = job.warnings()
    assert "ub_bulk_dgrad" in warning and "fc1_dgrad" in warning


@one_release
def test_a_module_without_overlap_is_left_alone(job):
    job.initialize()
    state.recipe, linear = stand_in.Nvfp4(), job.row()
    linear.ub_overlap_rs_fprop = linear.ub_overlap_ag_dgrad = False
    assert linear.forward(Tensor((8 * TOKENS, 512))) == ("fc2", set())
    assert not job.warnings()


@pytest.mark.parametrize("as_list", [False, True])
def test_fp8_buf_holds_fp8_only_under_delayed_scaling(job, as_list):
    config = {"fc2_fprop": {"method": "pipeline", "fp8_buf": True}}
    job.initialize(stand_in.CurrentScaling, ub_cfgs=[config] if as_list else config)
    buffer = job.base.get_ub("fc2_fprop", True)
    assert (buffer.is_fp8_ubuf(), buffer.size_in_bytes) == (False, TOKENS * WIDTH * 2)
    assert job.row().forward(Tensor((TOKENS, 512)))[1] == ROW
    state.recipe = stand_in.DelayedScaling()
    assert buffer.is_fp8_ubuf()
    assert not job.base.get_ub("proj_fprop", True).is_fp8_ubuf()
    assert config["fc2_fprop"]["fp8_buf"], "the caller's configuration was changed"


def test_a_block_scaled_gradient_is_gathered_both_ways(job):
    job.initialize(stand_in.BlockScaling)
    dgrad, wgrad = (job.base.get_ub(name, True) for name in ("fc2_dgrad", "fc2_wgrad"))
    options = {"ub_name": "fc2", "ub_overlap_ag": True, "requires_wgrad": True}
    gathered = job.start_backward(
        shard(512), "row", stand_in.BlockQuantizer(), ub_obj_gradout=dgrad, **options
    )
    assert gathered._rowwise_data.numel() == 512 * WIDTH
    assert gathered._rowwise_scale_inv.shape == (WIDTH // 128, 512)
    assert dgrad.scale_bytes == wgrad.scale_bytes == 256 * WIDTH // 128 * 4

    gathered.update_usage(rowwise_usage=True)
    assert not state.external_gathers, "the dgrad GEMM has not been queued yet"
    for _ in range(2):
        gathered.update_usage(columnwise_usage=True)
    assert state.external_gathers == [(wgrad, "send", "receive")]
    assert gathered._columnwise_data.shape == (WIDTH, 256, 2)
    assert gathered._columnwise_scale_inv.shape == (512 // 128, WIDTH)


@one_release
@pytest.mark.parametrize("contexts_reversed", [False, True])
def test_a_fused_op_that_cannot_overlap_runs_its_parts(job, contexts_reversed):
    job.initialize()
    order, fused = [], job.te.ops.fused

    def operation(name, **attributes):
        return SimpleNamespace(
            fuser_forward=lambda _, x, **__: (order.append(name) or x, [()]),
            fuser_backward=lambda _, dx, **__: (order.append(name) or dx, [(name,)], [()]),
            **attributes,
        )

    linear = operation(
        "linear", weight=Tensor((512, WIDTH)), _userbuffers_options={"comm_name": "fc1"}
    )
    both = SimpleNamespace(basic_ops=[linear, operation("bias")], sequence_parallel=True)
    both.tensor_parallel_group = BUFFERS_GROUP
    both.tensor_parallel_mode, both.tensor_parallel_size = "column", RANKS
    forward = fused.userbuffers_forward_linear.UserbuffersForwardLinear.fuser_forward
    backward = fused.userbuffers_backward_linear.UserbuffersBackwardLinear.fuser_backward
    contexts = [SimpleNamespace(requires_grad=True) for _ in range(2)]

    storage = SimpleNamespace(size=shard(512).size)  # Quantized by the operation before.
    assert forward(both, contexts, storage, basic_op_kwargs=[{}, {}]) == "overlapped"
    forward(both, contexts, shard(2 * TOKENS), basic_op_kwargs=[{}, {}])
    step = -1 if contexts_reversed else 1
    _, gradients, _ = backward(both, contexts[::step], Tensor((2 * TOKENS, 512)))
    assert order == ["linear", "bias", "bias", "linear"]
    assert gradients == [("linear",), ("bias",)][::step]


@one_release
@pytest.mark.parametrize(("mode", "shared"), [("column", "forward"), ("row", "backward")])
def test_a_fused_op_gathers_shards_that_share_a_scale(job, mode, shared):
    job.initialize(stand_in.CurrentScaling)
    quantizers = {
        way: SimpleNamespace(with_amax_reduction=False) for way in ("forward", "backward")
    }
    linear = job.te.ops.BasicLinear()
    vars(linear).update(sequence_parallel=True, tensor_parallel_mode=mode, _userbuffers_options={})
    vars(linear).update(tensor_parallel_group="group", get_quantizer=lambda way, _: quantizers[way])
    linear.pre_fuser_forward(requires_grad=True)
    assert [way for way in quantizers if quantizers[way].with_amax_reduction] == [shared]
    assert quantizers[shared].amax_reduction_group == "group"


@one_release
def test_a_group_other_than_the_buffers_does_not_overlap(job):
    job.initialize()
    strided = job.column()
    strided.tp_group = STRIDED_GROUP
    assert job.column().forward(shard(512))[1] == COLUMN
    assert strided.forward(shard(512))[1] == set()
    (warning,) = job.warnings()
    assert "consecutive ranks" in warning


@one_release
def test_an_mlp_keeps_the_gradient_of_its_gathered_norm_output(job):
    job.initialize()
    mlp = job.te.LayerNormMLP(512)
    mlp.return_layernorm_output_gathered = True
    assert mlp.forward(shard(512)) == {"ub_overlap_ag", "ub_overlap_rs", "ub_bulk_dgrad"}
    (warning,) = job.warnings()
    assert "return_layernorm_output_gathered" in warning
