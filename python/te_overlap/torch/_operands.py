"""The operands of a product: which are served, and how they become the library's matrices."""

from typing import NamedTuple

import torch
from torch.autograd import forward_ad

GATHER, SCATTER, REDUCE = OPERATIONS = (
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "matmul_all_reduce",
)
WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# What FP8 kernels need of widths and addresses.
FP8_MULTIPLE = 16
E4M3_MAX = 448.0


class Operands(NamedTuple):
    """The first arguments of every op."""

    a: torch.Tensor
    b: torch.Tensor
    a_scale: torch.Tensor | None = None
    b_scale: torch.Tensor | None = None
    out_dtype: torch.dtype | None = None
    bias: torch.Tensor | None = None
    use_fast_accum: bool = False

    def has_row_scales(self) -> bool:
        """Whether either scale is one for each row of `a`, or for each column of `b`."""
        if self.a_scale is None or self.b_scale is None:
            return False
        if self.a_scale.numel() != 1 or self.b_scale.numel() != 1:
            return True
        # With one row on each rank, as in decoding, the ranks' row scales may still differ.
        return self.a_scale.shape == (*self.a.shape[:-1], 1) and takes_row_scales(self.a.device)

    def wide_type(self) -> torch.dtype:
        """The type of the backward pass, and by default that of the result."""
        if self.a.dtype in WIDE_TYPES:
            return self.a.dtype
        return self.b.dtype if self.b.dtype in WIDE_TYPES else torch.bfloat16

    def result_type(self) -> torch.dtype:
        return self.wide_type() if self.out_dtype is None else self.out_dtype

    def _tensors(self) -> tuple[tuple[str, torch.Tensor | None], ...]:
        scales = ("a_scale", self.a_scale), ("b_scale", self.b_scale)
        return ("a", self.a), ("b", self.b), *scales, ("bias", self.bias)

    def fault_in_kinds(self) -> str | None:
        """Which argument is not even the right kind of object, if any."""
        for name, value in self._tensors():
            if value is None and name not in ("a", "b"):
                continue
            if not isinstance(value, torch.Tensor):
                return f"{name} must be a tensor, not {type(value).__name__}"
            if type(value).__name__ == "DTensor":
                return f"{name} is a DTensor. Pass {name}.to_local(), and its mesh as the group"
        if self.out_dtype is not None and not isinstance(self.out_dtype, torch.dtype):
            return f"out_dtype must be a torch.dtype, not {type(self.out_dtype).__name__}"
        if not isinstance(self.use_fast_accum, bool):
            return f"use_fast_accum must be a bool, not {type(self.use_fast_accum).__name__}"
        return None

    def fault(self, dim: int = 0) -> str | None:
        """Why they cannot be multiplied with a collective along `dim`, if they cannot.

        It looks at no address or stride, so all ranks come to the same answer.
        """
        a, b = self.a, self.b
        if a.dim() < 2 or b.dim() != 2 or a.shape[-1] != b.shape[0]:
            return f"a is {list(a.shape)} and b is {list(b.shape)}, not [..., n, k] and [k, m]"
        if not isinstance(dim, int) or not (0 <= dim < a.dim() - 1 or -a.dim() <= dim < -1):
            return f"dim is {dim}, and must be one of a's {a.dim()} dimensions other than the last"
        if a.device.type not in ("cuda", "cpu", "meta"):
            return f"a is on {a.device}, and must be on a CUDA device or the CPU"
        if fault := self._fault_in_addresses():
            return fault
        for name, tensor in (("a", a), ("b", b)):
            if tensor.dtype not in WIDE_TYPES + FP8_TYPES:
                return f"{name} is {tensor.dtype}, and must be bf16, fp16, fp32, E4M3 or E5M2"
        if self.result_type() not in WIDE_TYPES:
            return f"out_dtype is {self.out_dtype}, and must be bf16, fp16 or fp32"
        bias, wanted = self.bias, (b.shape[1:], self.result_type())
        if bias is not None and (bias.shape, bias.dtype) != wanted:
            return (
                f"bias is {list(bias.shape)} {bias.dtype}, and must be [{b.shape[1]}] {wanted[1]} "
                "like a row of the result"
            )
        unscaled = self.a_scale is None and self.b_scale is None
        return self._fault_without_scales() if unscaled else self._fault_in_fp8()

    def _fault_in_addresses(self) -> str | None:
        """The library takes each tensor's address on trust."""
        for name, tensor in self._tensors():
            if tensor is None:
                continue
            if tensor.device != self.a.device:
                return f"a is on {self.a.device}, and {name} is on {tensor.device}"
            if tensor.layout != torch.strided:
                return f"{name} is {tensor.layout}, and must be dense"
        if self.a_scale is None and self.b_scale is None:
            return None
        for name, scale, shape in (
            ("a_scale", self.a_scale, (*self.a.shape[:-1], 1)),
            ("b_scale", self.b_scale, (1, self.b.shape[-1])),
        ):
            if scale is None:
                return f"{name} is missing, and FP8 needs both scales"
            if scale.dtype != torch.float32 or (scale.numel() != 1 and scale.shape != shape):
                return (
                    f"{name} is {list(scale.shape)} {scale.dtype}, and must hold one fp32, or be "
                    f"{list(shape)} fp32"
                )
        return None

    def _fault_without_scales(self) -> str | None:
        a, b = self.a, self.b
        if a.dtype in FP8_TYPES or b.dtype in FP8_TYPES:
            return "an FP8 operand needs a_scale and b_scale"
        if self.use_fast_accum:
            return "use_fast_accum is for FP8, which needs a_scale and b_scale"
        if a.dtype != b.dtype:
            return f"a is {a.dtype} and b is {b.dtype}, and they must have one type"
        if self.result_type() not in (a.dtype, torch.float32):
            return f"out_dtype is {self.out_dtype}, and must be fp32 or the operands' {a.dtype}"
        return None

    def _fault_in_fp8(self) -> str | None:
        if self.bias is not None and self.bias.dtype == torch.float32:
            return "the result is fp32, and in FP8 only one of 16 bits can have a bias"
        if self.a.dtype == self.b.dtype == torch.float8_e5m2:
            return "a and b are both E5M2, and at most one may be"
        k, m = self.b.shape
        if k % FP8_MULTIPLE != 0 or m % FP8_MULTIPLE != 0:
            return f"b is [{k}, {m}], and in FP8 both sizes must be multiples of {FP8_MULTIPLE}"
        return None

    def fault_for_autograd(self) -> str | None:
        """Autograd would take a custom op's tangent for zero, and round the gradient of an FP8
        tensor to FP8 with no scale."""
        inputs = ("a", self.a, self.a_scale), ("b", self.b, self.b_scale), ("bias", self.bias, None)
        for name, operand, scale in inputs:
            if operand is None:
                continue
            if forward_ad.unpack_dual(operand).tangent is not None:
                return f"{name} has a tangent, and there is no forward-mode derivative"
            wanted = operand.requires_grad or (scale is not None and scale.requires_grad)
            if torch.is_grad_enabled() and operand.dtype in FP8_TYPES and wanted:
                return (
                    f"{name} is FP8, so neither it nor its scale can have a gradient. Pass the "
                    "tensor that it was made from, with the same scale, or detach both"
                )
        return None

    def fault_in_memory(self) -> str | None:
        """What the library's own check cannot see. FSDP frees a tensor's memory and keeps its
        shape, and an op can be called past the public functions."""
        if fault := self._fault_in_addresses():
            return fault
        for name, tensor in self._tensors():
            if tensor is None or tensor.numel() == 0:
                continue
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
            needed, held = (last + 1) * tensor.itemsize, tensor.untyped_storage().nbytes()
            if held < needed:
                return f"{name} needs a storage of {needed} bytes, and has one of {held}"
        return None

    def under_autocast(self) -> "Operands":
        """As `torch.matmul` would cast them."""
        device = self.a.device.type
        if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device):
            return self
        dtype = torch.get_autocast_dtype(device)
        a, b = (it.to(dtype) if it.dtype in WIDE_TYPES else it for it in (self.a, self.b))
        bias = self.bias
        if bias is not None and bias.dtype in WIDE_TYPES:
            bias = bias.to(Operands(a, b, out_dtype=self.out_dtype).result_type())
        return Operands(a, b, self.a_scale, self.b_scale, self.out_dtype, bias, self.use_fast_accum)

    def with_dim_first(self, dim: int) -> "Operands":
        """With views of `a` and its scales whose first dimension is the one that is shared out."""
        if not dim:
            return self
        a, b, a_scale = self[:3]
        if a_scale is not None and a_scale.dim() == a.dim():
            a_scale = a_scale.movedim(dim, 0)
        return Operands(a.movedim(dim, 0), b, a_scale, *self[3:])

    def as_stored(self) -> "Operands":
        """In the types and layouts that the library takes. Most are so already, and not copied."""
        a, b, a_scale, b_scale, _, bias, use_fast_accum = self
        bias = None if bias is None else _aligned(bias)
        if a_scale is None or b_scale is None:
            b = b if b.T.is_contiguous() else b.contiguous()
            return Operands(a.contiguous(), b, None, None, self.result_type(), bias)
        a, b = _aligned(in_fp8(a, a_scale)), _aligned(in_fp8(b, b_scale).T).T
        if self.has_row_scales():
            a_scale = _broadcastable(a_scale).expand(*a.shape[:-1], 1)
            b_scale = _broadcastable(b_scale).expand(1, b.shape[1])
        scales = _aligned(a_scale), _aligned(b_scale)
        return Operands(a, b, *scales, self.result_type(), bias, use_fast_accum)

    def multiply_in_fp8(self, result_scale: torch.Tensor | None = None) -> torch.Tensor:
        """PyTorch's product of two FP8 matrices, with no collective."""
        a, b, a_scale, b_scale, out_dtype, bias, use_fast_accum = self
        if a.is_cpu and self.has_row_scales():  # Older releases have no kernel for that.
            product = widened(a, a_scale, torch.float32) @ widened(b, b_scale, torch.float32)
            return (product if bias is None else product + bias).to(out_dtype)
        options = bias, result_scale, out_dtype, use_fast_accum
        return torch._scaled_mm(a, b, a_scale, b_scale, *options)


def takes_row_scales(device: torch.device) -> bool:
    """Whether the library does. On a GPU cuBLASLt needs Hopper and CUDA 12.9."""
    if device.type != "cuda":
        return True
    version = tuple(map(int, torch.version.cuda.split(".")))
    return version >= (12, 9) and torch.cuda.get_device_capability(device) == (9, 0)


def as_matrix(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Its rows, of which those with one index in `dim` are neighbours."""
    return tensor if tensor.dim() == 2 else tensor.movedim(dim, 0).flatten(0, -2)


def widened(operand: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """The values that an operand stands for."""
    if scale is not None and operand.dtype in FP8_TYPES:
        operand = operand.float() * _broadcastable(scale)
    return operand if operand.dtype == dtype else operand.to(dtype)


def _broadcastable(scale: torch.Tensor) -> torch.Tensor:
    return scale.reshape(()) if scale.numel() == 1 else scale


def in_fp8(operand: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    if operand.dtype in FP8_TYPES:
        return operand
    scaled = operand.float() / _broadcastable(scale)
    return scaled.clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % FP8_MULTIPLE == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
