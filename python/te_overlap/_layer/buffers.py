"""Makes each of TE's buffers a capacity, whose shape and type follow the calls.

TE's extension checks every copy and view against the shape that the library shows it. So the
classes here set that shape, when it changes, and then call TE's own methods.
"""

import ctypes
import functools
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import transformer_engine_torch as tex
from transformer_engine.pytorch.module import base
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from .. import _library, _settings
from .._job import TimeoutFollower, default_to_restart_mode, is_end_of_recomputation
from . import rules

# TE's numbers for the types among which a buffer may change. FP8 travels as bytes.
_WIDE_TYPES = {torch.float32: 4, torch.float16: 5, torch.bfloat16: 6}
_TYPES = _WIDE_TYPES | {torch.uint8: 0}

_size, _address = ctypes.c_size_t, ctypes.c_void_p
# It has no argtypes, as converting the arguments would double its cost. Each Shape converts those
# that seldom change beforehand, with from_param.
_set_shape = _library.function("set_shape", ctypes.c_char_p)
_scales = _library.function("scales", _address, _address)
_calls_on = _library.function("calls_on", ctypes.c_uint64, _address)
_object = _library.function("private_object", _address, _address)
_set_name = _library.function("private_name_buffer", None, _address, ctypes.c_char_p)
_count_refusal = _library.function("private_refused", None, _address, ctypes.c_char_p)
_set_timeout = _library.function("private_job_timeout", None, _address, ctypes.c_uint64)

# The rule for each kind of call. Constructing a buffer clears it.
decisions: dict[Any, Any] = {}
# Each forward call runs these, to pass on the process group's timeout. There is at most one.
timeout_followers: list[Callable[[], None]] = []


class Shape:
    """The present shape of one buffer."""

    def __init__(self, address: int, facts: rules.BufferFacts, dtype: torch.dtype) -> None:
        self.address, self.facts, self.ranks, self.width = address, facts, facts.ranks, facts.width
        self.elements = facts.size_in_bytes // dtype.itemsize
        self.dtype, self.scale_bytes = dtype, 0
        self._c_address, self._c_width = _address.from_param(address), _size.from_param(facts.width)
        self._c_dtype, self._c_scale_bytes = _TYPES[dtype], _size.from_param(0)
        self._c_rows = _size()
        # A weak reference to the linear whose data waits in the buffer. See linear/moves.py.
        self.tenant: Any = None
        # How linear/kinds.py serves the calls whose forward pass is on this buffer.
        self.kinds_of_call: dict[Any, Any] = {}

    @functools.cached_property
    def object(self) -> int:
        """The address of the Rust object."""
        return int(_object(self.address))

    def vacate(self) -> None:
        """Comes before any use of the buffer."""
        if self.tenant:
            tenant, self.tenant = self.tenant(), None
            if tenant:
                tenant.leave_buffer()

    def fit(self, elements: int, dtype: torch.dtype, scale_bytes: int = 0) -> None:
        """Hold this many elements from all ranks together, with `scale_bytes` from each."""
        if dtype is self.dtype and scale_bytes == self.scale_bytes:
            if elements != self.elements:
                self.resize(elements)
            return
        if dtype not in _WIDE_TYPES or self.dtype not in _WIDE_TYPES:
            dtype = self.dtype  # TE's own check then refuses another element size.
        before = self._c_dtype, self._c_scale_bytes
        self._c_dtype, self._c_scale_bytes = _TYPES[dtype], _size.from_param(scale_bytes)
        try:
            self.resize(elements)
        except RuntimeError:
            self._c_dtype, self._c_scale_bytes = before
            raise
        self.dtype, self.scale_bytes = dtype, scale_bytes

    def resize(self, elements: int) -> None:
        """As `fit`, with the same type and scales. Lengths can change at every call."""
        if elements % self.width:
            raise RuntimeError(f"te-overlap: {elements} elements are not rows of {self.width}")
        rows = self._c_rows
        rows.value = elements // self.width
        refusal = _set_shape(
            self._c_address, rows, self._c_width, self._c_dtype, self._c_scale_bytes
        )
        if refusal:
            raise RuntimeError(f"te-overlap: {refusal.decode().removeprefix('te-overlap: ')}")
        self.elements = elements

    @functools.cached_property
    def scales(self) -> torch.Tensor:
        """The area beside the buffer whose contents an all-gather moves too, as fp32."""
        interface = {
            "version": 2,
            "typestr": "<f4",
            "shape": (self.facts.size_in_bytes // rules.BLOCK,),
            "data": (_scales(self.address), False),
        }
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))


def _with_room(shape: Sequence[int], dtype: torch.dtype, ranks: int) -> Sequence[int]:
    tokens = _settings.max_tokens()
    if dtype.itemsize == 2 and tex.ubuf_built_with_mpi():
        tokens *= 2  # Such buffers cannot be widened for fp32 later.
    if len(shape) != 2 or tokens <= shape[0]:
        return shape
    return [math.ceil(tokens / ranks) * ranks, shape[1]]


def _is_on_cublasmp(buffer: Any) -> bool:
    return bool(getattr(buffer, "with_cublasmp", bool)())


def _with_capacity(te_class: Any) -> type:
    copy_into_buffer, get_buffer = te_class.copy_into_buffer, te_class.get_buffer
    is_ring = te_class is tex.CommOverlapP2P

    class Buffer(te_class):  # type: ignore[misc]
        # None where the shape stays TE's business: under cuBLASMp, or with a type not in _TYPES.
        shape: Shape | None = None

        def __init__(
            self,
            buffer_shape: Sequence[int],
            buffer_dtype: torch.dtype,
            helper: Any,
            tp_size: int,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            self.remake = lambda *first: Buffer(*first, tp_size, *args, **kwargs)
            self.constructed = buffer_shape, buffer_dtype
            room = _with_room(buffer_shape, buffer_dtype, tp_size)
            default_to_restart_mode()
            torch.cuda.empty_cache()  # The library allocates beside PyTorch.
            te_class.__init__(self, room, buffer_dtype, helper, tp_size, *args, **kwargs)
            decisions.clear()
            for other in shapes():
                other.kinds_of_call.clear()
            if buffer_dtype in _TYPES and not _is_on_cublasmp(self):
                facts = rules.BufferFacts(
                    ranks=tp_size,
                    width=room[-1],
                    size_in_bytes=math.prod(room) * buffer_dtype.itemsize,
                    holds_fp8=buffer_dtype is torch.uint8,
                    is_ring=is_ring,
                )
                self.shape = Shape(get_buffer(self).data_ptr(), facts, buffer_dtype)
                self.shape.fit(math.prod(buffer_shape), buffer_dtype)

        def copy_into_buffer(self, input: torch.Tensor, local_chunk: bool = False) -> None:
            if shape := self.shape:
                elements = input.numel() * shape.ranks if local_chunk else input.numel()
                if input.dtype is not shape.dtype or shape.scale_bytes:
                    shape.fit(elements, input.dtype)
                elif elements != shape.elements:
                    shape.resize(elements)
            copy_into_buffer(self, input, local_chunk)

        def get_buffer(
            self, local_chunk: bool = False, shape: Sequence[int] | None = None
        ) -> torch.Tensor:
            # In TE's modules a copy or the start of backward has set the length already, so it is
            # compared only once TE has refused.
            try:
                return get_buffer(self, local_chunk, shape)
            except RuntimeError:
                if shape is None or not (present := self.shape):
                    raise
                elements = math.prod(shape) * (present.ranks if local_chunk else 1)
                if elements == present.elements:
                    raise
            present.fit(elements, present.dtype)
            return get_buffer(self, local_chunk, shape)

        def is_fp8_ubuf(self) -> bool:
            """Each row-parallel forward call asks, and the extension is slow to answer."""
            return self.shape.facts.holds_fp8 if self.shape else bool(te_class.is_fp8_ubuf(self))

        copy_without_fitting = te_class.copy_into_buffer

    Buffer.__name__ = Buffer.__qualname__ = te_class.__name__
    return Buffer


def _registered() -> dict[tuple[str, Any], Any]:
    """The buffers that have a `Shape`, by name and quantization mode."""
    buffers = base._ub_communicators or {}
    return {key: buffer for key, buffer in buffers.items() if getattr(buffer, "shape", None)}


def shapes() -> set[Shape]:
    return {buffer.shape for buffer in _registered().values()}


def are_left_to_te() -> bool:
    """Whether no rule applies: with no buffers TE raises its own error, and cuBLASMp needs none."""
    buffers = base._ub_communicators
    return not buffers or any(map(_is_on_cublasmp, buffers.values()))


def facts(mode: Any) -> dict[str, rules.BufferFacts]:
    """The buffers of a quantization mode, by name."""
    return {
        name: buffer.shape.facts for (name, its), buffer in _registered().items() if its is mode
    }


def prepare(mode: Any, group: Any, ranks: int, element_size: int) -> None:
    """Widens and names the buffers, and sets their timeout. All ranks of `group` must call it."""
    group = torch.distributed.group.WORLD if group is None else group
    if element_size == torch.float32.itemsize and all(it.ranks == ranks for it in shapes()):
        _widen(mode, group)
    for (name, _), buffer in _registered().items():
        if rules.BORROWED not in name:
            _set_name(buffer.shape.address, name.encode())

    def set_timeout(milliseconds: int) -> None:
        for shape in shapes():
            _set_timeout(shape.address, milliseconds)

    timeout_followers[:] = [follow := TimeoutFollower(group, set_timeout).follow]
    follow()  # Compiled forward calls skip the followers.


def _widen(mode: Any, group: Any) -> None:
    """Makes buffers of 16 bits again in fp32. Megatron asks for bf16 whatever its own type."""
    if tex.ubuf_built_with_mpi() or torch.cuda.is_current_stream_capturing():
        return
    # initialize_ub() has set them up over the whole job, of which only this group is here now.
    helper, made = functools.cache(lambda: tex.CommOverlapHelper(group, None)), {}
    for key, old in _registered().items():
        shape, dtype = old.constructed
        if key[1] is not mode or dtype.itemsize != 2:
            continue
        if id(old) not in made:
            made[id(old)] = new = old.remake(shape, torch.float32, helper())
            if "is_fp8_ubuf" in vars(old):
                new.is_fp8_ubuf = old.is_fp8_ubuf
            # Keeps the old buffer alive if it has been used, as a CUDA graph may refer to it.
            new.replaced = old if _calls_on(old.shape.address) else None
        base._ub_communicators[key] = made[id(old)]


def count_refusal(error: BaseException) -> None:
    """A layer that raises skips some of its calls. The library compares the ranks' counts of such
    errors, so that this rank's next call is reported rather than paired with the skipped one."""
    if not is_end_of_recomputation(error):
        reason = f"{type(error).__name__}: {error}".encode(errors="replace")
        for shape in shapes():
            _count_refusal(shape.address, reason)


def lend_wgrad_buffer(name: str, mode: Any) -> None:
    """Register the names under which a module finds its `_wgrad` buffer as its `_dgrad` one."""
    buffers = base._ub_communicators
    for asked, given in (("fprop", "fprop"), ("dgrad", "wgrad")):
        if (f"{name}_{given}", mode) in buffers:
            buffers[f"{name}{rules.BORROWED}_{asked}", mode] = buffers[f"{name}_{given}", mode]


@contextmanager
def _multicast_waived() -> Iterator[None]:
    """TE's Python insists on multicast unless this variable is set. te-overlap needs none."""
    before = os.environ.get("UB_SKIPMC")
    os.environ["UB_SKIPMC"] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ["UB_SKIPMC"]
        else:
            os.environ["UB_SKIPMC"] = before


def _sums_in_fp8(config: Any) -> list[str]:
    """The reduce-scatters for which TE would honour `fp8_buf` in one of `ub_cfgs`."""
    given = {name: options for name, options in (config or {}).items() if options}
    dgrads = [name for name in ("qkv_dgrad", "fc1_dgrad") if name in given]
    names = ["proj_fprop", "fc2_fprop"]
    names += [name for name in dgrads if given[name].get("method") == "pipeline"]
    return [name for name in names if name in given and given[name].get("fp8_buf")]


def _without_fp8_sums(config: Any) -> Any:
    changed = {name: {**config[name], "fp8_buf": False} for name in _sums_in_fp8(config)}
    return {**config, **changed} if changed else config


def _recipe_is_delayed() -> bool:
    return bool(FP8GlobalStateManager.get_fp8_recipe().delayed())


def _wrap_initialize_ub(initialize_ub: Callable[..., None]) -> Callable[..., None]:
    """Results must not depend on this wrapper. Without the Python package, the library installs the
    layer from inside the first initialize_ub() call, which therefore runs unwrapped."""

    @functools.wraps(initialize_ub)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(initialize_ub).bind(*args, **kwargs)
        given = call.arguments
        if given.get("with_cublasmp"):
            return initialize_ub(*args, **kwargs)

        _settings.max_tokens()  # A bad value must not leave TE half set up.

        # Only delayed scaling makes a product in FP8, and the recipe is not known yet. So such a
        # buffer is made wide enough for any recipe, and claims to hold FP8 only under that one.
        configs = given.get("ub_cfgs")
        if isinstance(configs, list | tuple):
            given["ub_cfgs"] = [_without_fp8_sums(config) for config in configs]
        elif configs:
            given["ub_cfgs"] = _without_fp8_sums(configs)

        with nullcontext() if tex.device_supports_multicast() else _multicast_waived():
            initialize_ub(*call.args, **call.kwargs)

        fp8, buffers = base.UserBufferQuantizationMode.FP8, base._ub_communicators
        modes = list(dict.fromkeys(mode for _, mode in buffers))
        if fp8 in modes:
            config = configs[modes.index(fp8)] if isinstance(configs, list | tuple) else configs
            for name in _sums_in_fp8(config):
                buffers[name, fp8].is_fp8_ubuf = _recipe_is_delayed

    return wrapper


def rebind(name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function of TE's `module.base`, also where TE has imported it by name."""
    original = getattr(base, name)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("transformer_engine.") and vars(module).get(name) is original:
            setattr(module, name, wrapper)


def install() -> None:
    tex.CommOverlap = _with_capacity(tex.CommOverlap)
    tex.CommOverlapP2P = _with_capacity(tex.CommOverlapP2P)
    rebind("initialize_ub", _wrap_initialize_ub(base.initialize_ub))
