"""`overlap_linears` on a Llama of transformers, with random weights and `tp_plan="auto"`."""

import pytest
import torch
from models_for_tests import CALLS_WITHOUT, LINEARS_IN_A_BLOCK, assert_alike, mesh
from numbers_for_tests import DEVICE, ON_GPU, RANKS

from te_overlap.torch import overlap_linears

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:te-overlap")
LAYERS = 2


@pytest.fixture
def models(tmp_path, monkeypatch):
    """The second is left to PyTorch."""
    config = transformers.LlamaConfig(
        vocab_size=32 * RANKS,
        hidden_size=16 * RANKS,
        intermediate_size=24 * RANKS,
        num_hidden_layers=LAYERS,
        num_attention_heads=2 * RANKS,
        num_key_value_heads=RANKS,
        attention_bias=True,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    # Every rank saves a copy of its own.
    whole = transformers.LlamaForCausalLM(config)
    config.save_pretrained(tmp_path)
    pytest.importorskip("safetensors.torch").save_model(whole, tmp_path / "model.safetensors")
    monkeypatch.setenv("LOCAL_RANK", str(DEVICE.index or 0))  # Ranks may share a GPU.
    load = transformers.LlamaForCausalLM.from_pretrained
    # The tests' default group is Gloo's, on which DTensor cannot gather CUDA tensors.
    options = {"device_mesh": mesh() if ON_GPU else None, "local_files_only": True}
    both = [load(tmp_path, tp_plan="auto", **options) for _ in range(2)]
    report = overlap_linears(both[0])
    in_layers = [name for name in report.taken if ".layers." in name]
    assert len(in_layers) == LAYERS * LINEARS_IN_A_BLOCK and not report.left, report
    return both


def text():
    return torch.randint(32, (3, 7), generator=torch.Generator().manual_seed(0)).to(DEVICE)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_it_trains_as_without_it(models, checkpoints, calls):
    losses = []
    for model in models:
        model.train()
        if checkpoints:
            model.gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model(text(), labels=text(), use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
    assert_alike(torch.stack(losses[:3]), torch.stack(losses[3:]))
    assert losses[2] < 0.99 * losses[0]
    for result, wanted in zip(*(it.parameters() for it in models), strict=True):
        assert_alike(result, wanted)
    forward, backward = CALLS_WITHOUT
    # The head's backward pass is one more.
    assert calls() == 3 * (LAYERS * (forward * (1 + checkpoints) + backward) + 1)


def test_it_generates_as_without_it(models, calls):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    result, wanted = (model.generate(text()[:1], **options) for model in models)
    assert torch.equal(result, wanted)
    assert calls() == 3 * LAYERS * CALLS_WITHOUT[0]
