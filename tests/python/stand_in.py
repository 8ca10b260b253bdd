"""As much of PyTorch and TE as the layer touches, so that it can be tested without either.

TE's functions that the layer wraps or calls in `module/base.py` are the real ones, taken from a
release's source. Tensors have only a shape and a type. The buffer classes make the checks of TE's
extension, against a shape that changes as te_overlap.h says. The three modules only report the
attributes that their forward sees. tests/gpu/training_suite.py runs the real things.
"""

import __future__

import ast
import ctypes
import enum
import functools
import math
import os
import sys
import warnings
from dataclasses import dataclass, replace
from types import ModuleType, SimpleNamespace

RANKS = 2
REAL_NAMES = {
    "UserBufferQuantizationMode",
    "initialize_ub",
    "get_ub",
    "destroy_ub",
    "fill_userbuffers_buffer_for_all_gather",
    "grad_output_preprocess",
}


@dataclass(frozen=True)
class DType:
    number: int
    itemsize: int


UINT8, FP32, FP16, BF16 = DTYPES = DType(0, 1), DType(4, 4), DType(5, 2), DType(6, 2)


@dataclass
class Tensor:
    shape: tuple
    dtype: DType = BF16
    requires_grad: bool = True
    address: int = 0

    def size(self):
        return self.shape

    def numel(self):
        return math.prod(self.shape)

    def element_size(self):
        return self.dtype.itemsize

    def data_ptr(self):
        return self.address

    def contiguous(self):
        return self

    def view(self, *shape):
        known = abs(math.prod(shape))
        shape = tuple(self.numel() // known if size == -1 else size for size in shape)
        assert math.prod(shape) == self.numel()
        return replace(self, shape=shape)

    def reshape(self, shape):
        return self.view(*shape)

    def __getitem__(self, part):
        assert part.stop <= self.shape[0]
        return replace(self, shape=(part.stop - (part.start or 0),))

    def copy_(self, source):
        assert (source.shape, source.dtype) == (self.shape, self.dtype)


class Buffer:
    """tex.CommOverlap and tex.CommOverlapP2P, on the library."""

    def __init__(self, buffer_shape, buffer_dtype, helper, tp_size, *_, **__):
        self.whole = Tensor(tuple(buffer_shape), buffer_dtype, address=len(state.buffers) + 1)
        self.size_in_bytes = self.whole.numel() * buffer_dtype.itemsize
        self.scale_bytes, self.skipmc, self.helper = 0, os.environ.get("UB_SKIPMC"), helper
        state.buffers[self.whole.address] = self

    def with_cublasmp(self):
        return False

    def is_fp8_ubuf(self):
        return self.whole.element_size() == 1

    def get_communication_stream(self):
        return "send", "receive"

    def copy_into_buffer(self, input, local_chunk=False):
        if input.element_size() != self.whole.element_size():
            raise RuntimeError("TE: another size of element")
        Buffer.get_buffer(self, local_chunk, input.shape)

    def get_buffer(self, local_chunk=False, shape=None):
        rows, width = self.whole.shape
        rows //= RANKS if local_chunk else 1
        if shape is not None and math.prod(shape) != rows * width:
            raise RuntimeError("TE: another count of elements")
        return replace(self.whole, shape=tuple(shape or (rows, width)))


_REFUSAL = ctypes.create_string_buffer(b"te-overlap: that shape does not fit")


@ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_size_t] * 3, ctypes.c_int, ctypes.c_size_t)
def _set_shape(address, rows, columns, number, scale_bytes):
    buffer, (dtype,) = state.buffers[address], [d for d in DTYPES if d.number == number]
    state.shapes_set += 1
    size_in_bytes = max(rows * columns * dtype.itemsize, 32 * RANKS * scale_bytes)
    if rows % RANKS or size_in_bytes > buffer.size_in_bytes:
        return ctypes.addressof(_REFUSAL)
    buffer.whole, buffer.scale_bytes = Tensor((rows, columns), dtype, address=address), scale_bytes
    return None


# As the layer gets it: with no parameters declared, so that its own conversions are tested.
set_shape = ctypes.PYFUNCTYPE(ctypes.c_char_p)(ctypes.cast(_set_shape, ctypes.c_void_p).value)


class Recipe:
    x_block_scaling_dim = grad_block_scaling_dim = 1

    def __getattr__(self, question):
        return lambda: question == self.kind


def recipe_class(kind):
    return type(kind, (Recipe,), {"kind": kind})


DelayedScaling, CurrentScaling = recipe_class("delayed"), recipe_class("float8_current_scaling")
BlockScaling, Nvfp4 = recipe_class("float8_block_scaling"), recipe_class("nvfp4")


class BlockStorage:
    def __init__(self, data, scales, column_data, column_scales, fp8_dtype, quantizer, is_2d):
        self._rowwise_data, self._rowwise_scale_inv, self._fp8_dtype = data, scales, fp8_dtype
        self._columnwise_data, self._columnwise_scale_inv = column_data, column_scales

    def update_usage(self, rowwise_usage=None, columnwise_usage=None):
        assert not rowwise_usage or self._rowwise_data
        assert not columnwise_usage or self._columnwise_data


class BlockQuantizer:
    rowwise_usage, columnwise_usage = True, False

    def set_usage(self, *, rowwise, columnwise):
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise

    def __call__(self, tensor):
        *leading, width = tensor.shape
        tokens = math.prod(leading)
        rows = Tensor(tensor.shape, UINT8), Tensor((width // 128, tokens), FP32)
        columns = Tensor((width, *leading), UINT8), Tensor((tokens // 128, width), FP32)
        return BlockStorage(
            *(rows if self.rowwise_usage else (None, None)),
            *(columns if self.columnwise_usage else (None, None)),
            *(None, self, False),
        )


class Group:
    """A process group."""

    def __init__(self, *ranks):
        self.ranks = list(ranks)


BUFFERS_GROUP, STRIDED_GROUP = Group(0, 1), Group(0, 2)


class Projection:
    """te.Linear and te.LayerNormLinear, with the flags that Megatron gives them."""

    def __init__(self, name, mode, width, inner_width):
        is_column = mode == "column"
        self.ub_name, self.parallel_mode, self.tp_size = name, mode, RANKS
        self.tp_group, widths = BUFFERS_GROUP, (width, inner_width)
        self.in_features, self.out_features = widths if is_column else widths[::-1]
        self.ub_overlap_ag_fprop = self.ub_bulk_dgrad = self.ub_bulk_wgrad = is_column
        self.ub_overlap_rs_fprop = self.ub_overlap_ag_dgrad = not is_column
        self.ub_overlap_rs_dgrad = False
        self.weight_names, self.weight = ["weight"], Tensor(widths)
        self._parameters = {"weight": self.weight}
        self.wgrad_store = SimpleNamespace(delay_wgrad_compute=lambda: False)

    def parameters(self):
        return [self.weight]

    def forward(self, inp, fails=False):
        if fails:
            raise ValueError("TE's forward failed")
        flags = {name for name, value in vars(self).items() if name[:3] == "ub_" and value is True}
        return self.ub_name, flags


class Mlp:
    """te.LayerNormMLP."""

    def __init__(self, inner_width):
        self.tp_group, self.tp_size, self.size_per_partition = BUFFERS_GROUP, RANKS, inner_width
        self.return_layernorm_output_gathered = False
        self.ub_overlap_ag = self.ub_overlap_rs = self.ub_bulk_dgrad = self.ub_bulk_wgrad = True
        self.ub_overlap_rs_dgrad = False
        self.wgrad_store = SimpleNamespace(delay_wgrad_compute=lambda: False)

    def parameters(self):
        return [Tensor((1,))]

    def forward(self, inp):
        return {name for name, value in vars(self).items() if name[:3] == "ub_" and value is True}


class WeightGradStore:
    def __init__(self, delay_wgrad_compute=False, ub_bulk_wgrad=False):
        assert not (delay_wgrad_compute and ub_bulk_wgrad)
        self.is_delayed = delay_wgrad_compute


state = SimpleNamespace()


def _module(name, **contents):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(contents)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or _module(parent), child, module)
    return module


def _class(name, *bases, **members):
    return type(name, bases, members)


def _overlapped(*_, **__):
    return "overlapped"


def _ubuf_built_with_mpi():
    """The library's own, if the process has it. TE's extension calls that without Python's lock."""
    name = "_ZN18transformer_engine19ubuf_built_with_mpiEv"
    if hasattr(process := ctypes.CDLL(None), "nvte_overlap_version"):
        process[name]()
    return False


def _install_torch():
    def nothing(*_, **__):
        return None

    _module(
        "torch",
        **{"uint8": UINT8, "float32": FP32, "float16": FP16, "bfloat16": BF16},
        **{"dtype": DType, "Tensor": Tensor},
        __version__="2.10.0a0+local",
        _C=SimpleNamespace(),
        is_grad_enabled=lambda: state.grad_enabled,
        is_autocast_enabled=lambda: state.autocast is not None,
        get_autocast_dtype=lambda _: state.autocast,
        as_tensor=lambda source: Tensor(source.__cuda_array_interface__["shape"], FP32),
    )
    _module(
        "torch.cuda",
        **dict.fromkeys(("empty_cache", "is_current_stream_capturing"), nothing),
        is_initialized=lambda: False,
        get_device_capability=lambda: (9, 0),
    )
    _module(
        "torch.compiler",
        **dict.fromkeys(("is_compiling", "is_dynamo_compiling", "reset"), nothing),
        **dict.fromkeys(("assume_constant_result", "disable"), lambda function: function),
    )
    _module(
        "torch.distributed",
        **dict.fromkeys(("new_group", "is_mpi_available", "is_gloo_available"), nothing),
        is_initialized=lambda: True,
        get_process_group_ranks=lambda group: group.ranks,
        get_rank=lambda group=None: state.rank,
        get_world_size=lambda group=None: RANKS,
    )
    _module(
        "transformer_engine_torch",
        CommOverlapHelper=lambda *groups: groups,
        ubuf_built_with_mpi=_ubuf_built_with_mpi,
        CommOverlap=_class("CommOverlap", Buffer),
        CommOverlapP2P=_class("CommOverlapP2P", Buffer),
        CommOverlapType=SimpleNamespace(RS=0, AG=1),
        device_supports_multicast=lambda: state.has_multicast,
        get_stream_priority_range=lambda: (0, -1),
        swap_first_dims=lambda t, *, out: replace(t, shape=(*t.shape[1::-1], *t.shape[2:])),
        bulk_overlap_ag_with_external_gemm=lambda *call: state.external_gathers.append(call),
    )


@functools.cache
def _real_code(folder):
    path = folder / "module/base.py"
    nodes = ast.walk(ast.parse(path.read_text()))
    chosen = [node for node in nodes if getattr(node, "name", None) in REAL_NAMES]
    module = ast.Module([n for n in chosen if not isinstance(n, ast.alias)], type_ignores=[])
    return compile(module, str(path), "exec", __future__.annotations.compiler_flag)


def install(folder):
    """Put the stand-ins in sys.modules. `folder` is the `pytorch` directory of a release of TE."""
    vars(state).update(buffers={}, shapes_set=0, external_gathers=[], rank=0, recipe=None)
    vars(state).update(grad_enabled=True, autocast=None, has_multicast=False)
    _install_torch()
    te = "transformer_engine.pytorch"
    pytorch = sys.modules.get(te) or _module(te)
    pytorch.__path__ = [str(folder)]
    pytorch.LayerNormMLP = _class("LayerNormMLP", Mlp)
    for name in ("Linear", "LayerNormLinear"):
        setattr(pytorch, name, _class(name, Projection))

    others = ("QuantizedTensor", "QuantizedTensorStorage", "Float8TensorStorage")
    others += ("MXFP8TensorStorage", "MXFP8Quantizer")
    others += ("Float8Quantizer", "Float8CurrentScalingQuantizer")
    base = _module(
        f"{te}.module.base",
        **{name: _class(name) for name in others},
        **{"os": os, "math": math, "warnings": warnings, "Enum": enum.Enum},
        **{"torch": sys.modules["torch"], "tex": sys.modules["transformer_engine_torch"]},
        **dict.fromkeys(("_ub_communicators", "_MIN_STREAM_PRIORITY", "_cublas_workspace")),
        **{"_MAX_STREAM_PRIORITY": None, "_NUM_MAX_UB_STREAMS": 3, "_ub_initialized": False},
        Float8BlockwiseQTensorStorage=BlockStorage,
        get_workspace=lambda: SimpleNamespace(repeat=lambda _: None),
    )
    exec(_real_code(folder), vars(base))
    base.TransformerEngineBaseModule = _class(
        "TransformerEngineBaseModule", grad_output_preprocess=base.grad_output_preprocess
    )
    pytorch.initialize_ub = base.initialize_ub
    fill = "fill_userbuffers_buffer_for_all_gather"
    _module(f"{te}.module.linear", **{fill: getattr(base, fill)})

    _module(f"{te}.module._common", WeightGradStore=_class("WeightGradStore", WeightGradStore))
    manager = SimpleNamespace(
        is_fp8_enabled=lambda: state.recipe is not None, get_fp8_recipe=lambda: state.recipe
    )
    _module(f"{te}.quantization", FP8GlobalStateManager=manager)
    _module(
        "transformer_engine.common.recipe",
        DelayedScaling=DelayedScaling,
        Float8CurrentScaling=CurrentScaling,
    )
    _module(f"{te}.tensor.float8_blockwise_tensor", Float8BlockQuantizer=BlockQuantizer)
    _module(
        f"{te}.tensor.storage.float8_blockwise_tensor_storage",
        Float8BlockwiseQTensorStorage=BlockStorage,
    )
    for way in ("Forward", "Backward"):
        fused = _class(f"Userbuffers{way}Linear", **{f"fuser_{way.lower()}": _overlapped})
        _module(f"{te}.ops.fused.userbuffers_{way.lower()}_linear", **{fused.__name__: fused})
    # The library's linears need the real modules, so the layer finds nothing of them to install.
    for package in ("te_overlap", "_te_overlap"):
        sys.modules[f"{package}._layer.linear"] = SimpleNamespace(te=SimpleNamespace(install=dict))
    pytorch.ops.BasicLinear = _class("BasicLinear", pre_fuser_forward=lambda *_, **__: None)
    return pytorch
