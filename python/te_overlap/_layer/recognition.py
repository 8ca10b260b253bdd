"""Compares a TE's Python with what the layer takes for granted.

It reads the source rather than the version, so that a container's own build of a release, or a
later release that has changed none of this, is served too.
"""

import re
import zlib
from pathlib import Path

from .rules import LINEAR_FLAGS, MLP_FLAGS

_PROJECTION_TEXTS = (
    "def forward(self,inp:",
    "self.ub_name=",
    "self.weight_names=",
    "self.wgrad_store=",
    "self.parallel_mode=",
    "self.in_features=",
    "self.out_features=",
    "self.tp_size=",
    'ub_name+"_fprop"',
    'ub_name+"_dgrad"',
    'ub_name+"_wgrad"',
    "TransformerEngineBaseModule.grad_output_preprocess(",
    ".requires_wgrad=",
    "grad_output.update_usage(columnwise_usage=True)",
    "_total.update_usage(columnwise_usage=True)",
)

# What each file must hold, white space aside.
_TEXTS = {
    "module/base.py": (
        "def initialize_ub(shape:list,tp_size:int,",
        "ub_cfgs:",
        "self.tp_group=",
        "_ub_communicators[(name,quantization_mode)]=",
        "=tex.CommOverlap(",
        "=tex.CommOverlapP2P(",
        "def get_ub(name:str,use_fp8:bool)",
        "def fill_userbuffers_buffer_for_all_gather(comm,local_tensor:torch.Tensor,"
        "quantizer:Optional[Quantizer],process_group,)",
        "def grad_output_preprocess(ctx,grad_output:torch.Tensor,row_parallel_mode:bool,"
        "quantizer:Optional[Quantizer],)",
    ),
    "module/_common.py": ("def __init__(self,delay_wgrad_compute=False,ub_bulk_wgrad=False)",),
    "module/linear.py": _PROJECTION_TEXTS,
    "module/layernorm_linear.py": _PROJECTION_TEXTS,
    "module/layernorm_mlp.py": (
        "def forward(self,inp:",
        "self.wgrad_store=",
        "self.size_per_partition=",
        "self.return_layernorm_output_gathered=",
        "self.tp_size=",
        "TransformerEngineBaseModule.grad_output_preprocess(",
        ".fc2_weight_requires_grad=",
        # Unlike the other two, this module minds a frozen weight by itself.
        ".fc1_weight_requires_grad and",
        "grad_output.update_usage(columnwise_usage=True)",
        "ln_out_total.update_usage(columnwise_usage=True)",
    ),
    "ops/fused/userbuffers_forward_linear.py": (
        "class UserbuffersForwardLinear(",
        "def fuser_forward(self,basic_op_ctxs:list[OperationContext],input_:torch.Tensor,*,",
        '_userbuffers_options["comm_name"]',
    ),
    "ops/fused/userbuffers_backward_linear.py": (
        "class UserbuffersBackwardLinear(",
        "def fuser_backward(self,basic_op_ctxs:list[OperationContext],grad_output:torch.Tensor,*,",
    ),
    "ops/basic/basic_linear.py": (
        "def pre_fuser_forward(self,*,",
        "self._userbuffers_options:",
        'self.get_quantizer("backward",0)',
    ),
    "quantization.py": ("def is_fp8_enabled(cls)", "def get_fp8_recipe(cls)"),
    "tensor/float8_blockwise_tensor.py": ("class Float8BlockQuantizer(",),
    "tensor/storage/float8_blockwise_tensor_storage.py": ("class Float8BlockwiseQTensorStorage(",),
}

# A module's switches for overlap. With one more, turning these off would not turn overlap off.
_FLAGS = {
    "module/linear.py": LINEAR_FLAGS,
    "module/layernorm_linear.py": LINEAR_FLAGS,
    "module/layernorm_mlp.py": MLP_FLAGS,
}


# The linears skip the code of these files, and so serve only the source that they were tested with:
# that of TE 2.21.0. These are its CRC-32s.
_CHECKSUMS = {
    "module/linear.py": 0x59C3B5F9,
    "module/layernorm_linear.py": 0x2307E406,
    "module/layernorm_mlp.py": 0x5C7EE5B7,
}


def has_known_linears(folder: Path) -> bool:
    """For a `pytorch` directory that has no `difference`."""
    return all(zlib.crc32((folder / name).read_bytes()) == crc for name, crc in _CHECKSUMS.items())


def _squeezed(text: str) -> str:
    return "".join(text.split())


def difference(folder: Path) -> str | None:
    """The first thing that is not as expected in TE's `pytorch` directory."""
    for name, texts in _TEXTS.items():
        try:
            source = (folder / name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return f"{name} cannot be read"
        squeezed = _squeezed(source)
        for text in texts:
            if _squeezed(text) not in squeezed:
                return f"{name} has no `{text}`"
        if name in _FLAGS:
            flags = set(re.findall(r"self\.(ub_\w+)", source)) - {"ub_name"}
            if others := flags ^ set(_FLAGS[name]):
                return f"{name} differs in `{min(others)}`"
    return None
