"""Models exported from PyTorch train in gradmesh as they do in eager PyTorch, on any mesh."""

import copy
import re

import pytest
import safetensors.torch
import torch
import transformers

from comparisons import assert_close, assert_same_training
from export_models import MESH, ROWS, assert_gradients, dlrm, gpt2, llama, lstm, resnet, xlm_roberta

RATE = 1024
SGD = {"learning_rate": 0.02, "momentum": 0.9}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=[xlm_roberta, gpt2, llama, resnet, lstm, dlrm])
def case(request, tmp_path_factory):
    torch.manual_seed(0)
    return request.param().export(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("rows", "mesh"), [(6, ()), (3, MESH)], ids=["one rank", "few rows"])
def test_loss_and_gradients_are_pytorchs(run, case, rows, mesh):
    job = case.job(1, rows, is_split=bool(mesh), learning_rate=RATE)
    del job["data"]["eval"], job["eval"]
    want = case.train_eagerly(1, rows, learning_rate=RATE)

    result = run(job, *mesh)

    assert_close(result.losses, want.losses, 1e-5)
    assert_gradients(result, case, want, RATE)


@pytest.mark.parametrize("mesh", [(), MESH], ids=["one rank", "mesh"])
def test_ten_steps_follow_pytorch(run, case, mesh):
    result = run(case.job(10, is_split=bool(mesh), **SGD), *mesh)

    assert_same_training(result, case.train_eagerly(10, **SGD))
    for use, patterns in case.splits.items() if mesh else ():
        for pattern in patterns:
            uses = {used for name, used in result.uses.items() if re.fullmatch(pattern, name)}
            assert uses == {use}, pattern

    loaded = copy.deepcopy(case.module).eval()
    loaded.load_state_dict(safetensors.torch.load_file(result.model_path), strict=True)
    assert_close(case.loss(loaded, slice(ROWS)).item(), result.evaluation["loss"])
    if isinstance(loaded, transformers.PreTrainedModel):
        loaded = type(loaded).from_pretrained(result.directory)
        assert_close(case.loss(loaded, slice(ROWS)).item(), result.evaluation["loss"])


@pytest.mark.parametrize("where", ["hidden_dropout", "attention_dropout"])
def test_dropout_acts_in_training_only_and_alike_on_any_mesh(run, tmp_path, where):
    case = xlm_roberta(**{where: 0.5}).export(tmp_path)
    in_parts = case.job(3, is_split=True, **SGD)
    in_parts["train"]["micro_batch_size"] = 1

    result = run(case.job(3, **SGD))

    assert abs(result.losses[0] - case.loss(case.module, slice(6)).item()) > 1e-3
    case.module.load_state_dict(safetensors.torch.load_file(result.model_path))
    assert_close(result.evaluation["loss"], case.loss(case.module, slice(ROWS)).item(), 1e-5)
    assert_same_training(run(in_parts, *MESH), result)


def test_ranks_read_pretrained_bfloat16_shards_for_a_model_on_the_meta_device(run, tmp_path):
    case = llama()
    real = case.module
    copy.deepcopy(real).bfloat16().save_pretrained(tmp_path / "pretrained", max_shard_size=4000)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path / "pretrained")
        case.module = transformers.AutoModelForCausalLM.from_config(config)
    assert case.module.dtype == torch.bfloat16
    case.export(tmp_path / "model", weights=tmp_path / "pretrained")
    case.module = real
    for parameter in real.parameters():
        parameter.data = parameter.data.bfloat16().float()

    result = run(case.job(2, is_split=True, **SGD), *MESH)

    assert (tmp_path / "pretrained/model.safetensors.index.json").exists()
    assert case.model["weights"] == [str(tmp_path / "pretrained")]
    assert_same_training(result, case.train_eagerly(2, **SGD))
    assert (
        transformers.AutoModelForCausalLM.from_pretrained(result.directory).dtype == torch.float32
    )
