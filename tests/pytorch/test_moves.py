"""When autograd runs the work that backward passes do for each other. It needs no TE and no GPU.

The linears multiply by one number, and a stand-in for the library takes every offer of help.
tests/gpu/training has the same cases with the real things.
"""

import ctypes
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_overlap

NAMES = ("qkv", "proj", "fc1", "fc2")
KIND = SimpleNamespace(BACKWARD=0, WGRAD=1, COPY_GATHERED=2)


class Call(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("layer", "x", "saved", "gathered_copy")]


class Buffer:
    def __init__(self):
        self.shape, self.tenant, self.contents = self, None, None

    def vacate(self):
        tenant, self.tenant = self.tenant and self.tenant(), None
        if tenant:
            tenant.leave_buffer()


class Model:
    """Weights of 2 with a main_grad, their buffers, and what has happened to them."""

    def __init__(self, monkeypatch):
        package = ModuleType("stand_in")
        package.__path__ = []
        native = SimpleNamespace(Call=Call, Kind=KIND, run=self.run, current_stream=lambda _: 0)
        monkeypatch.setitem(sys.modules, "stand_in", package)
        monkeypatch.setitem(sys.modules, "stand_in.native", native)
        path = Path(te_overlap.__file__).parent / "_layer/linear/moves.py"
        spec = importlib.util.spec_from_file_location("stand_in.moves", path)
        self.moves = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.moves)
        self.buffers, self.weights, self.layers = {name: Buffer() for name in NAMES}, {}, []
        self.hooks = []

    def weight(self, label):
        if label not in self.weights:
            self.weights[label] = weight = torch.full((1,), 2.0, requires_grad=True)
            weight.main_grad = 0.0
            weight.register_post_accumulate_grad_hook(
                lambda it: self.hooks.append((label, it.main_grad))
            )
        return self.weights[label]

    def linear(self, x, name, number="", is_served=True):
        weight, is_column, layer = (
            self.weight(name + number),
            name in ("qkv", "fc1"),
            self.moves.Member(),
        )
        sizes = SimpleNamespace(backward=0, gathered=4)
        layer.linear = SimpleNamespace(
            is_column=is_column, gather_buffer=self.buffers[name], description=sizes
        )
        layer.linear.backward_words, layer.linear.device = (len(self.layers),), 0
        layer.stream, layer.weight, layer.is_served = 0, weight, is_served
        self.layers.append(layer)
        token = self.moves.pair(name, layer if is_served else None, weight, not is_column)
        if token is not None and not is_served:
            x, token = self.moves.tie(x, token), None
        return Node.apply(layer, x, weight, token)

    def attention(self, x, number="", **options):
        return self.linear(self.linear(x, "qkv", number, **options), "proj", number, **options)

    def mlp(self, x, number="", **options):
        return self.linear(self.linear(x, "fc1", number, **options), "fc2", number, **options)

    def wgrad(self, call):
        layer = self.layers[call.layer]
        gathered = layer.copy if call.gathered_copy else layer.linear.gather_buffer.contents
        layer.weight.main_grad += gathered * (layer.dy if layer.linear.is_column else layer.x)

    def run(self, kind, call, _scratch, _stream, later=0, earlier=0, is_gathered=0, _fc1=0):
        layer = self.layers[call.layer]
        buffer, is_column = layer.linear.gather_buffer, layer.linear.is_column
        if kind == KIND.COPY_GATHERED:
            layer.copy = buffer.contents
            return False
        if kind == KIND.BACKWARD and not is_gathered:
            buffer.contents = layer.x if is_column else layer.dy
        if later:
            self.wgrad(Call.from_address(later))
        if earlier and is_column:
            other = self.layers[Call.from_address(earlier).layer]
            other.linear.gather_buffer.contents = other.x
        if is_column or not earlier:
            self.wgrad(call)
        return bool(earlier)

    def moved(self):
        names = "wgrad for a later layer", "wgrad by itself", "early gather", "copy out of a buffer"
        return [self.moves.counts[name] for name in names]


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x, weight, _token):
        ctx.layer, layer.x, saved = layer, x.item(), x.clone()
        ctx.save_for_backward(x, saved)
        layer.enter(ctx, saved)
        return x * weight

    @staticmethod
    def backward(ctx, dy):
        (x, _), layer = ctx.saved_tensors, ctx.layer
        layer.dy = dy.item()
        if layer.is_served:
            layer.run_backward(Call(*layer.linear.backward_words), None, x, [dy])
        else:
            layer.linear.gather_buffer.vacate()
            layer.weight.main_grad += layer.x * layer.dy
        return None, 2 * dy, layer.hand_over(torch.zeros(1)), None


@pytest.fixture
def model(monkeypatch):
    return Model(monkeypatch)


def start(value=1.0):
    return torch.full((1,), value, requires_grad=True)


def test_a_hook_sees_the_wgrad_that_was_held_back(model):
    model.mlp(model.attention(start())).backward()
    assert model.hooks == [("fc1", 8), ("fc2", 8), ("qkv", 8), ("proj", 8)]
    assert model.moved() == [2, 0, 1, 0]


def test_a_weight_gets_its_gradient_from_a_node_that_follows_the_wgrad(model):
    loss, given = model.mlp(model.attention(start())), []
    release, weight = model.layers[-1].release(), model.weights["fc2"]
    release.register_hook(lambda results, _: given.append((results[0], weight.main_grad)))
    loss.backward()
    assert given == [(torch.zeros(1), 8)]


def test_hooks_come_in_the_same_order_on_tes_path(model):
    model.mlp(model.attention(start(), is_served=False), is_served=False).backward()
    assert model.hooks == [("fc1", 8), ("fc2", 8), ("qkv", 8), ("proj", 8)]


def test_nothing_moves_out_of_a_recomputed_mlp(model):
    def mlp(x):
        return model.mlp(x) if torch.is_grad_enabled() else 4 * x

    checkpoint(mlp, model.attention(start()), use_reentrant=True).backward()
    assert dict(model.hooks) == dict.fromkeys(NAMES, 8)
    assert model.moved() == [1, 0, 0, 0]


def test_nothing_moves_between_separate_backward_calls(model):
    middle = model.attention(start())
    model.mlp(cut := middle.detach().requires_grad_()).backward()
    assert dict(model.hooks) == {"fc1": 8, "fc2": 8}
    middle.backward(cut.grad)
    assert dict(model.hooks) == dict.fromkeys(NAMES, 8)
    assert model.moved() == [1, 0, 0, 0]


def test_no_wgrad_is_held_if_autograd_will_skip_the_weight(model):
    torch.autograd.grad(model.mlp(model.attention(x := start())), x)
    assert [weight.main_grad for weight in model.weights.values()] == [8] * 4
    assert model.moved() == [0, 0, 1, 0]


def test_interleaved_micro_batches_keep_to_their_own_data(model):
    first, second = (model.mlp(model.attention(start(value))) for value in (1.0, 10.0))
    first.backward()
    third = model.mlp(model.attention(start(100.0)))
    third.backward()
    second.backward()
    assert [seen for label, seen in model.hooks if label == "fc2"] == [8, 808, 888]
    assert [weight.main_grad for weight in model.weights.values()] == [888] * 4
    assert model.moved() == [6, 0, 3, 0]


@pytest.mark.parametrize("name", ["fc2", "qkv"])
def test_data_that_waits_in_a_buffer_survives_another_user(model, name):
    def use_buffer(_):
        model.buffers[name].vacate()
        model.buffers[name].contents = -1

    middle = model.attention(start())
    middle.register_hook(use_buffer)
    model.mlp(middle).backward()
    assert dict(model.hooks) == dict.fromkeys(NAMES, 8)
    assert model.moved() == ([2, 0, 1, 1] if name == "fc2" else [2, 0, 0, 0])


def test_a_layer_moves_the_tenant_out_of_its_own_buffer(model):
    def run_another_mlp(_):
        with torch.enable_grad():
            model.mlp(start(5.0), "'").backward()

    middle = model.attention(start())
    middle.register_hook(run_another_mlp)
    model.mlp(middle).backward()
    assert dict(model.hooks) == dict.fromkeys(NAMES, 8) | {"fc1'": 10, "fc2'": 10}
    assert model.moved() == [2, 0, 1, 1]


def test_a_wgrad_runs_by_itself_if_its_partners_pass_has_gone_first(model):
    middle = model.attention(start())
    # The two halves are parallel branches, and autograd runs the higher number first.
    middle.grad_fn._set_sequence_nr(2**40)
    (model.mlp(start()) + middle).backward()
    assert dict(model.hooks) == dict.fromkeys(NAMES, 2)
    assert model.moved()[:2] == [1, 1]


def test_an_input_under_saved_tensor_hooks_is_not_gathered_early(model):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        output = model.mlp(model.attention(start()))
    output.backward()
    assert dict(model.hooks) == dict.fromkeys(NAMES, 8)
    assert model.moved() == [2, 0, 0, 0]


def test_a_backward_call_that_fails_leaves_no_wgrad_for_the_next(model):
    middle = model.attention(start())
    failing = middle.register_hook(lambda _: 1 / 0)
    output = model.mlp(middle)
    with pytest.raises(ZeroDivisionError):
        output.backward(retain_graph=True)
    failing.remove()
    for weight in model.weights.values():
        weight.main_grad = 0.0
    middle.backward(torch.ones(1))
    assert [model.weights[name].main_grad for name in NAMES] == [2, 2, 0, 0]


def test_an_input_that_changes_before_its_wgrad_is_an_error(model):
    inner = model.linear(model.attention(start()), "fc1")
    inner.register_hook(lambda gradient: gradient + inner.detach().zero_())
    with pytest.raises(RuntimeError, match="changed before its wgrad"):
        model.linear(inner, "fc2").backward()
