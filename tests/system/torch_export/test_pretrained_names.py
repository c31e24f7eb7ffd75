"""Pretrained weights reach the variables that from_pretrained would give them to."""

from contextlib import ExitStack

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import gradmesh
from comparisons import assert_close
from export_models import Call
from gradmesh.staging.folder import StagingFolder
from gradmesh.staging.model import stage_model
from harness import assert_mentions
from inputs import write_jsonl, write_safetensors
from jobs import ID, NUMBER, layer, loss, make_job
from python_client import tiny_tokenizer

SIZES = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 12}
# Names do not depend on lengths, and an example of length 1 is the quickest to trace.
IDS = {"input_ids": torch.tensor([[3], [6]])}


def bert(kind=transformers.BertForSequenceClassification, **options):
    return kind(transformers.BertConfig(num_attention_heads=2, **SIZES | options))


def saved(module, path, rename=lambda key: key):
    """Gives every tensor values of its own, so that none can pass for another."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=0.3)
    save_file({rename(key): value.clone() for key, value in module.state_dict().items()}, path)
    return path


def legacy(key):
    return key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")


def start_of(exported):
    """Returns the initial values that a rank would load."""
    file = load_file(exported.pretrained)
    values = {}
    for variable in exported.program.variables:
        keys = [key for key in (variable.name, *variable.load_names) if key in file]
        if variable.name in exported.weights or keys:
            own = exported.weights.get(variable.name)
            values[variable.name] = file[keys[0]] if own is None else own
    return values


def still_job(folder, model):
    write_jsonl(folder / "train.jsonl", {"input_ids": IDS["input_ids"], "y": [0, 1]})
    crossentropy = loss("sparse_categorical_crossentropy", "logits", from_logits=True)
    job = make_job({"input_ids": ID, "y": ID}, [], [crossentropy])
    return job | {"model": model, "optimizer": {"sgd": {"learning_rate": 0}}}


class Adapted(nn.Module):
    def __init__(self, layer, name):
        super().__init__()
        self.name = name
        self.add_module(name, layer.requires_grad_(False))
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)

    def forward(self, x):
        return getattr(self, self.name)(x) + self.up(self.down(x))


class Wrapper(nn.Module):
    """Has one adapter with PEFT's name for the wrapped layer, and one with another."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 2)
        self.text = bert(transformers.BertModel)
        attention = self.text.encoder.layer[0].attention.self
        attention.query = Adapted(attention.query, "base_layer")
        attention.value = Adapted(attention.value, "inner")

    def forward(self, input_ids):
        return {"logits": self.head(self.text(input_ids).pooler_output)}


@pytest.mark.parametrize(("ranks", "in_job_file"), [(1, False), (2, True)])
def test_a_classifier_starts_from_a_base_model_with_old_names(run, tmp_path, ranks, in_job_file):
    base, module = bert(transformers.BertModel), bert()
    path = saved(base, tmp_path / "base.safetensors", legacy)
    model = gradmesh.export_torch(module, IDS, None if in_job_file else path).save(tmp_path / "x")
    if in_job_file:
        hidden = still_job(tmp_path, model | {"weights": [*model["weights"], path]})
        assert_mentions(run.refused(hidden), "model.weights", "base.safetensors", "put it first")
        model["weights"].insert(0, path)

    result = run(still_job(tmp_path, model), "--ranks", ranks)

    module.bert.load_state_dict(base.state_dict())
    assert_close(result.weights, dict(module.state_dict()), 0)


def test_a_wrapped_model_with_adapters_starts_from_a_model_with_a_head(run, tmp_path):
    old, module = bert(), Wrapper()
    path = saved(old, tmp_path / "old.safetensors")

    model = gradmesh.export_torch(module, IDS, path).save(tmp_path / "x")
    result = run(still_job(tmp_path, model), "--ranks", 2)

    def former(name):
        return name.replace("text.", "bert.").replace("base_layer.", "").replace("inner.", "")

    want = {n: old.state_dict().get(former(n), own) for n, own in module.state_dict().items()}
    assert_close(result.weights, want, 0)
    assert len(load_file(model["weights"][0])) == 2 + 4


def test_the_librarys_renamings_and_conversions_apply(tmp_path):
    config = transformers.NomicBertConfig(num_attention_heads=2, **SIZES)
    old = transformers.NomicBertModel(config)
    old.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    assert any("Wqkv" in key for key in load_file(path))

    exported = gradmesh.export_torch(transformers.NomicBertModel(config), IDS, path)

    torch.testing.assert_close(start_of(exported), dict(old.state_dict()), rtol=0, atol=0)


def test_a_weight_norm_takes_its_old_names(tmp_path):
    old = {"weight_g": torch.rand(2, 1), "weight_v": torch.rand(2, 3), "bias": torch.rand(2)}
    save_file(old, path := tmp_path / "old.safetensors")
    module = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))

    start = start_of(gradmesh.export_torch(module, torch.ones(2, 3), path))

    module.load_state_dict(old)
    torch.testing.assert_close(start, dict(module.state_dict()), rtol=0, atol=0)


def test_only_a_head_or_a_resized_table_may_have_another_size(tmp_path):
    old = bert(num_labels=3)
    path = saved(old, tmp_path / "old.safetensors")
    with pytest.raises(gradmesh.ExportError, match=r"word_embeddings.*\[9, 8\].*\[11, 8\]"):
        gradmesh.export_torch(bert(vocab_size=11), IDS, path)

    resized = bert(vocab_size=11)
    resized.bert.embeddings.word_embeddings.weight.data[:9] = old.get_input_embeddings().weight
    written = gradmesh.export_torch(resized, IDS, path).weights

    table = "bert.embeddings.word_embeddings.weight"
    assert sorted(written) == [table, "classifier.bias", "classifier.weight"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_larger_table_takes_the_rows_of_a_run_by_word(run, tmp_path, ranks):
    def job(words, weights):
        module = nn.Sequential(nn.Embedding(2 + len(set(words)), 2), nn.Linear(2, 1))
        model = gradmesh.export_torch(module, torch.tensor([0, 1]), weights)
        rows = write_jsonl(tmp_path / "train.jsonl", {"input": list(words)})
        features = {"input": {"category": {}} | {"from_model": False}}
        return make_job(features, [], [{"output": "output"}], data={"train": rows}) | {
            "model": model.save(tmp_path / words),
            "optimizer": {"sgd": {"learning_rate": 0}},
        }

    first = run(job("aab", None))
    later = run(job("cccbba", first.directory), "--ranks", ranks)

    assert_close(later.weights["0.weight"][[4, 3]], first.weights["0.weight"][[2, 3]], 0)


def test_attachments_hold_no_local_path(tmp_path):
    bert(transformers.BertModel).save_pretrained(tmp_path)
    pair = transformers.EncoderDecoderModel.from_encoder_decoder_pretrained(tmp_path, tmp_path)
    exported = gradmesh.export_torch(pair, IDS | {"decoder_input_ids": IDS["input_ids"].clone()})
    tokenizer = tiny_tokenizer(cache_dir=str(tmp_path), merges_file=str(tmp_path / "merges.txt"))

    with ExitStack() as held:
        section = stage_model(exported, [tokenizer], StagingFolder(tmp_path / "staged", held))

    assert [f.name for f in section["attachments"] if str(tmp_path) in f.read_text()] == []
    folder = section["attachments"][0].parent
    assert transformers.AutoConfig.from_pretrained(folder).decoder.hidden_size == 8


@pytest.mark.parametrize("part", ["", "encoder.", "word_"], ids=["all", "layers", "table"])
def test_a_body_with_other_names_is_refused(tmp_path, part):
    path = saved(bert(), tmp_path / "old.safetensors", lambda key: key.replace(part, "my_", 1))
    with pytest.raises(
        gradmesh.ExportError, match=r"backbone of the module.*no variable takes.*my_"
    ):
        gradmesh.export_torch(bert(), IDS, path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_strict_false_allows_a_new_head_but_no_new_body(run, tmp_path, ranks):
    write_jsonl(tmp_path / "train.jsonl", {"x": [0, 1], "y": [1, 2]})
    old = {"table/embeddings": [[1], [2]], "out/kernel": [[3]], "out/bias": [4]}
    path = write_safetensors(tmp_path / "old.safetensors", old)

    def job(table, head):
        layers = [
            layer("embedding", table, "x", output_dim=1),
            layer("dense", head, table, units=1),
        ]
        model = {"weights": path, "strict": False}
        job = make_job({"x": ID, "y": NUMBER}, layers, [loss("mse", head)], model=model)
        return job | {"optimizer": {"sgd": {"learning_rate": 0}}, "resources": {"ranks": ranks}}

    assert_close(run(job("table", "new")).weights["table/embeddings"], [[1], [2]], 0)
    for head in ("out", "new"):
        assert_mentions(
            run.refused(job("words", head)), "model.weights", "body", "words/embeddings"
        )


@pytest.mark.parametrize("source", ["student", "later"])
def test_a_loaded_teacher_keeps_its_values(tmp_path, source):
    for name in ("student", "teacher", "later"):
        bert(transformers.BertModel).save_pretrained(tmp_path / name)
    student, teacher = (
        transformers.BertModel.from_pretrained(tmp_path / name) for name in ("student", "teacher")
    )
    module = Call(
        lambda self, x: self.student(x)[0] - self.teacher(x)[0],
        student=student,
        teacher=teacher.requires_grad_(False),
    )

    path = tmp_path / source / "model.safetensors"
    start = start_of(gradmesh.export_torch(module, IDS["input_ids"], weights=path))
    unweighted = gradmesh.export_torch(module, IDS["input_ids"]).program

    key = "embeddings.word_embeddings.weight"
    for part, folder in {"student": source, "teacher": "teacher"}.items():
        assert start[f"{part}.{key}"].equal(load_file(tmp_path / folder / "model.safetensors")[key])
    assert [each.name for each in unweighted.variables if key in each.load_names] == [
        f"student.{key}"
    ]


def test_a_frozen_copy_that_was_loaded_from_the_same_files_reads_them_too(tmp_path):
    bert(transformers.BertModel).save_pretrained(tmp_path)
    policy, reference = (transformers.BertModel.from_pretrained(tmp_path) for _ in range(2))
    module = Call(
        lambda self, x: self.policy(x)[0] - self.reference(x)[0],
        policy=policy,
        reference=reference.requires_grad_(False),
    )

    assert not gradmesh.export_torch(module, IDS["input_ids"], weights=tmp_path).weights


def test_a_new_layer_before_a_model_is_not_taken_for_its_dropped_pooler(run, tmp_path):
    bert().save_pretrained(tmp_path / "saved")
    config = transformers.BertConfig(num_attention_heads=2, **SIZES)
    module = Call(
        lambda self, x: self.text(inputs_embeds=self.before(x))[0],
        before=nn.Linear(8, 8),
        text=transformers.BertModel(config, add_pooling_layer=False),
    )

    exported = gradmesh.export_torch(module, torch.ones(2, 1, 8), weights=tmp_path / "saved")

    assert sorted(exported.weights) == ["before.bias", "before.weight"]
    write_jsonl(tmp_path / "train.jsonl", {"x": torch.ones(2, 1, 8)})
    job = make_job({"x": NUMBER}, [], [{"output": "output"}])
    run(job | {"model": exported.save(tmp_path / "exported")})


def two_layers():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("prefix", ["", "module.body."])
def test_a_plain_module_takes_names_with_a_prefix_more_or_less(run, tmp_path, ranks, prefix):
    trained, x = two_layers(), torch.ones(2, 4)
    path = saved(trained, tmp_path / "trained.safetensors", lambda key: prefix + key)
    module = Call(lambda self, x: self.head(self.body(x)), body=two_layers(), head=nn.Linear(8, 1))
    write_jsonl(tmp_path / "train.jsonl", {"x": x})
    model = gradmesh.export_torch(module, x, weights=path).save(tmp_path / "exported")

    job = make_job({"x": NUMBER}, [], [{"output": "output"}]) | {"model": model}

    assert_close(run(job, f"--ranks={ranks}").losses, [module.head(trained(x)).mean().item()])


def test_names_that_fit_two_plain_modules_are_refused(tmp_path):
    path = saved(two_layers(), tmp_path / "trained.safetensors")
    module = Call(lambda self, x: self.a(x) + self.b(x), a=two_layers(), b=two_layers())

    with pytest.raises(gradmesh.ExportError, match="would start without"):
        gradmesh.export_torch(module, torch.ones(2, 4), weights=path)
