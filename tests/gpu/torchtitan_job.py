"""One rank of one run of torchtitan_suite.py: TorchTitan's own trainer, with or without a line.

    torchtitan_job.py LINE LAYERS RESULT.json [TORCHTITAN OPTION]...

The model is the debug Llama with fewer layers, and the data one batch of made-up tokens.
"""

import dataclasses
import json
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch

import te_overlap.torch

TOKENS = 2048


def register_model(layers):
    # TorchTitan imports it for its own data sets.
    sys.modules["datasets"] = sys.modules["datasets.distributed"] = mock.Mock()
    from torchtitan.protocols import train_spec

    def batches(dp_world_size, dp_rank, tokenizer, job_config):
        shape = job_config.training.local_batch_size, job_config.training.seq_len + 1
        tokens = torch.randint(TOKENS, shape, generator=torch.Generator().manual_seed(dp_rank))
        while True:
            yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()

    llama = train_spec.get_train_spec("llama3")
    small = dataclasses.replace(llama.model_args["debugmodel"], n_layers=layers, vocab_size=TOKENS)
    changes = {"build_dataloader_fn": batches, "build_tokenizer_fn": None}
    spec = dataclasses.replace(
        llama, model_args={"small": small}, state_dict_adapter=None, **changes
    )
    train_spec.register_train_spec("llama", spec)


def forbid_pytorchs_fused_ops():
    """Routing then fails where it would hand a call back, for as long as the result is kept."""
    import torch.distributed._symmetric_memory as symm_mem

    def handed_back(*arguments):
        raise AssertionError("te-overlap has left a fused op to PyTorch")

    library = torch.library.Library("symm_mem", "IMPL")
    for name in ("all_gather_{}matmul", "{}matmul_reduce_scatter"):
        for scaled in ("", "scaled_"):
            library.impl(f"fused_{name.format(scaled)}", handed_back, "CUDA", allow_override=True)
    symm_mem._fused_scaled_matmul_reduce_scatter_fallback = handed_back
    return library


def main(line, layers, result_file, *options):
    warnings.filterwarnings("error", "te-overlap")
    register_model(int(layers))
    from torchtitan.config import ConfigManager
    from torchtitan.train import Trainer

    names = "--model.name=llama", "--model.flavor=small"
    trainer = Trainer(ConfigManager().parse_args([*names, *options]))
    result = {"losses": [], "gradient_norms": []}

    def log(step, loss, largest_loss, gradient_norm, extra_metrics):
        result["losses"].append(loss)
        result["gradient_norms"].append(gradient_norm)

    trainer.metrics_processor.log = log
    if line == "overlap_linears":
        report = te_overlap.torch.overlap_linears(trainer.model_parts[0])
        result |= {"taken": report.taken, "left": report.left}
    elif line == "route_symm_mem":
        _kept = forbid_pytorchs_fused_ops()
        te_overlap.torch.route_symm_mem()
    trainer.train()
    if os.environ["RANK"] == "0":
        Path(result_file).write_text(json.dumps(result | {"calls": te_overlap.calls()}))
    torch.distributed.barrier()
    trainer.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
