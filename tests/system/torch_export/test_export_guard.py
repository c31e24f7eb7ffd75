"""An export computes what the module does or is refused, and leaves the module as it was."""

import copy
import itertools
import json
import logging
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradmesh
from comparisons import assert_same_training
from export_models import ROWS, SMALL, Call, Case, random_ids, randomised

X = torch.ones(2, 3)
LOG = logging.getLogger(__name__)
total_calls = 0


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def holding(function, **attributes):
    """Unlike the tensors that Call is given, these are no buffers."""
    module = Call(function)
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize(
    "draw",
    [
        lambda self: random.random(),
        lambda self: random.choice([1, 1, 1, 2]),
        lambda self: np.random.rand(),
        lambda self: self.python.random(),
        lambda self: self.numpy.uniform(),
        lambda self: np.random.default_rng().random() < 1e-9,
        lambda self: random.SystemRandom().random() < 1e-9,
    ],
)
def test_random_numbers_of_python_and_numpy_are_refused_with_their_line(draw):
    generators = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
    module = holding(lambda self, x: x * draw(self) if self.training else x, **generators)
    with pytest.raises(gradmesh.ExportError, match=r"test_export_guard\.py:\d+: it draws random"):
        gradmesh.export_torch(module, X)


def count_in_attribute(self, x):
    self.calls += self.training
    return x if self.calls < 1000 else -x


def count_in_dict(self, x):
    self.state["calls"] += 1
    return x


def count_in_array(self, x):
    self.array[0] += 1
    return x


def count_in_tensor(self, x):
    self.tensor = self.tensor + 1
    return torch.where(self.tensor < 1000, x, -x)


def count_in_global(self, x):
    global total_calls
    total_calls += 1
    return x


def remember_in_list(self, x):
    self.history.append(x)
    return x


def remember_last_batch(self, x):
    y, self.tensor = x + self.tensor, x.detach().mean()
    return y


def act_once(self, x):
    is_first, self.calls = self.calls == 0, 1
    return x * 2 if is_first else x


@pytest.mark.parametrize(
    ("forward", "path"),
    [
        (count_in_attribute, "self.0.calls"),
        (count_in_dict, "self.0.state['calls']"),
        (count_in_array, "self.0.array"),
        (count_in_tensor, "self.0.tensor"),
        (count_in_global, "total_calls"),
        (lambda self, x: x * (next(self.counter) < 1000), "self.0.counter"),
        (remember_in_list, "self.0.history"),
        (remember_last_batch, "self.0.tensor"),
        (act_once, "self.0.calls"),
    ],
)
def test_state_in_python_is_refused_by_name_and_left_as_it_was(forward, path):
    state, history, array, tensor = {"calls": 0}, [], np.zeros(1), torch.zeros(())
    part = holding(forward, calls=0, state=state, history=history, array=array, tensor=tensor)
    part.counter = itertools.count()

    with pytest.raises(gradmesh.ExportError, match="changes Python's state") as refusal:
        gradmesh.export_torch(nn.Sequential(part), X)

    assert path in str(refusal.value)
    assert (part.calls, total_calls, state, history, array[0]) == (0, 0, {"calls": 0}, [], 0)
    assert part.state is state
    assert part.tensor is tensor


def test_caches_and_kept_activations_are_no_state(run, tmp_path):
    def forward(self, x):
        if "ramp" not in self.cache:
            self.cache["ramp"] = torch.arange(3.0)
        LOG.debug("called")
        self.rows, self.last = x.shape[0], self.listed[0](x)
        return (self.last * self.cache["ramp"] + x @ self.weights[0]).square()

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        module = Call(forward, layer=nn.utils.weight_norm(nn.Linear(3, 3)), other=nn.Linear(3, 3))
    module.cache, module.listed, module.weights = {}, [module.layer], [module.other.weight]
    x = torch.randn(ROWS, 3)

    case = Case(module, {"x": x}, output="output").export(tmp_path)

    assert (module.cache, hasattr(module, "last")) == ({}, False)
    assert run(case.job(1, ROWS)).losses == pytest.approx([module(x).mean().item()])


class SecondLastLayer(nn.Module):
    def __init__(self):
        super().__init__()
        dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        self.bert = transformers.BertModel(transformers.BertConfig(**SMALL, **dropouts))

    def forward(self, input_ids):
        states = self.bert(input_ids, output_hidden_states=True).hidden_states
        return {"loss": states[-2][:, 0].square().mean()}


def test_hooks_that_a_first_call_installs_are_neither_doubled_nor_left(run, tmp_path):
    module = randomised(SecondLastLayer())
    case = Case(module, {"input_ids": random_ids(ROWS, 5)})
    want = case.train_eagerly(2, learning_rate=0.1)
    attributes = [dict(vars(part)) for part in module.modules()]
    weights = copy.deepcopy(module.state_dict())
    generators = torch.get_rng_state().tolist(), random.getstate()

    case.export(tmp_path)

    assert (torch.get_rng_state().tolist(), random.getstate()) == generators
    for part, before in zip(module.modules(), attributes, strict=True):
        assert vars(part).keys() == before.keys()
        assert all(vars(part)[name] is item for name, item in before.items())
        assert not part._forward_hooks
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    for ranks in (1, 2):
        assert_same_training(run(case.job(2, learning_rate=0.1), "--ranks", ranks), want)


def is_traced():
    return torch.compiler.is_compiling()


def is_number(size):
    return isinstance(size, int)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, x: x.flip(1) if is_traced() else x, r"x \[2, 3\]: in training, the output"),
        (lambda self, x: x if self.training or is_traced() else -x, "in evaluation, the output"),
        (lambda _, x: -x if is_number(x.shape[1]) and x.shape[1] > 4 else x, r"x \[3, 6\]"),
        (lambda _, x: -x if is_number(x.shape[0]) and x.shape[0] > 4 else x, r"x \[5, 2\]"),
        (lambda self, x: F.dropout(x, 0.5 if is_traced() else 0.1, self.training), "in training"),
        (lambda _, x: x if is_traced() else x[:, 1:], r"the shape \[2, 3\], not \[2, 2\]"),
        (lambda self, x: self.zero(x if is_traced() else -x), "where the module has"),
        (lambda self, x: x + 0 * self.steps.add_(1 if is_traced() else 2), "the buffer 'steps'"),
    ],
)
def test_program_that_differs_from_the_module_is_refused(forward, message):
    module = Call(forward, zero=nn.Linear(3, 3), steps=torch.tensor(0))
    nn.init.zeros_(module.zero.weight)
    with pytest.raises(gradmesh.ExportError, match="differs from the module.*" + message):
        gradmesh.export_torch(module, X)
    assert module.steps == 0


def on_meta(forward, folder, width):
    """The weights are in a sparse file, of which only the header is read."""
    header = {"layer.weight": {"dtype": "F32", "shape": [width] * 2}}
    header["layer.weight"]["data_offsets"] = [0, 4 * width**2]
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + 4 * width**2)
    module = Call(forward, layer=nn.Linear(width, width, bias=False, device="meta"))
    module.calls = 0
    return gradmesh.export_torch(module, torch.ones(2, width), weights=folder)


def test_module_without_values_is_compared_on_random_weights(tmp_path):
    with pytest.raises(gradmesh.ExportError, match="differs from the module"):
        on_meta(lambda self, x: self.layer(x if is_traced() else x.flip(1)), tmp_path, 512)


def test_module_that_is_too_large_is_compared_in_its_shapes_and_its_state(tmp_path):
    with pytest.warns(UserWarning, match="in its shapes but not in its values"):
        on_meta(lambda self, x: self.layer(x), tmp_path, 24_000)
    with pytest.raises(gradmesh.ExportError, match="has the shape"):
        on_meta(lambda self, x: self.layer(x)[:, is_traced() :], tmp_path, 24_000)
    with pytest.raises(gradmesh.ExportError, match=r"self\.calls"):
        on_meta(lambda self, x: self.layer(count_in_attribute(self, x)), tmp_path, 24_000)


def test_module_that_does_not_run_eagerly_is_said_not_to_be_compared():
    with pytest.warns(UserWarning, match="not compared.*ZeroDivisionError"):
        gradmesh.export_torch(Call(lambda _, x: x * (1 / is_traced())), X)


def test_dropout_that_would_act_in_evaluation_is_pointed_out():
    with pytest.warns(UserWarning, match="applies dropout in evaluation too"):
        gradmesh.export_torch(Call(lambda _, x: F.dropout(x, 0.5)), X)


def test_parameters_that_share_memory_are_tied_or_refused():
    module = Call(lambda self, x: self.b(self.a(x)), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    module.b.weight.data = module.a.weight.data

    variables = gradmesh.export_torch(module, X).program.variables

    assert {each.name: list(each.aliases) for each in variables} == {
        "a.weight": ["b.weight"],
        "a.bias": [],
        "b.bias": [],
    }
    module.b.weight.data = module.a.weight.data.T
    with pytest.raises(gradmesh.ExportError, match=r"'a.weight' and 'b.weight' share memory"):
        gradmesh.export_torch(module, X)


def test_hooks_keep_their_order():
    def forward(self, x):
        if not self.is_hooked:
            self.is_hooked = bool(self.layer.register_forward_hook(lambda *_: None))
        return self.layer(x)

    module = Call(forward, layer=nn.Identity(), is_hooked=False)
    module.layer.register_forward_hook(lambda _, args, y: y + 1)
    module.layer.register_forward_hook(lambda _, args, y: y * 2, prepend=True)

    gradmesh.export_torch(module, X)

    assert (len(module.layer._forward_hooks), module.layer(X)[0, 0]) == (2, 3)
