"""Images and sounds reach an exported model from folders, files and memory."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import gradmesh
from comparisons import assert_close
from inputs import write_csv
from media_files import class_folders, encoded, picture, sound_file, tone, write_files
from python_client import home, tiny_tokenizer  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(4, 2)

    def forward(self, pixel_values, labels):
        logits = self.head(self.conv(pixel_values).tanh().mean((2, 3)))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def losses_in_pytorch(module, steps, *inputs):
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.5), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := module(*inputs)["loss"]).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def job_of(model, rows, **data):
    optimizer = {"sgd": {"learning_rate": 0.5}}
    return gradmesh.Job(
        model=model,
        data=data,
        losses={"output": "loss"},
        optimizer=optimizer,
        train={"batch_size": rows, "steps": 3},
    )


def losses_of(result):
    lines = (result.directory / "metrics.jsonl").read_text().splitlines()
    return [record["loss"] for record in map(json.loads, lines) if "loss" in record]


def test_a_folder_or_a_table_of_images_trains_as_in_pytorch(tmp_path):
    from torchvision import datasets, transforms
    from transformers import ViTImageProcessorPil

    pets = class_folders(tmp_path / "pets", 3)
    example = {"pixel_values": torch.zeros(2, 3, 6, 8), "labels": torch.tensor([0, 1])}
    model = gradmesh.export_torch(Classifier(), example)
    folder = datasets.ImageFolder(
        pets, transforms.Compose([transforms.Resize((6, 8)), transforms.ToTensor()])
    )
    pixels, labels = torch.stack([x for x, _ in folder]), torch.tensor(folder.targets)

    result = gradmesh.run(job_of(model, 6, train="pets"), ranks=2)
    want = losses_in_pytorch(Classifier(), 3, pixels, labels)
    assert_close(losses_of(result), want)
    assert result.vocabularies["labels"] == ["cat", "dog"]

    paths = [Path(path) for path, _ in folder.samples]
    images = [Image.open(path) for path in paths]
    cells = [
        str(paths[0].relative_to(tmp_path)),
        paths[1],
        paths[2].read_bytes(),
        images[3],
        np.asarray(images[4]),
        {"bytes": paths[5].read_bytes(), "path": None},
    ]
    table = pd.DataFrame({"image": pd.Series(cells, dtype=object), "labels": folder.targets})
    assert_close(losses_of(gradmesh.run(job_of(model, 6, train=table))), want)

    processor = ViTImageProcessorPil(size={"height": 7, "width": 5})
    features = {"pixel_values": {"image": {"processor": processor}, "column": "image"}}
    result = gradmesh.run(job_of(model, 6, train=table, features=features))
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    assert_close(losses_of(result), losses_in_pytorch(Classifier(), 3, pixels, labels))
    assert ViTImageProcessorPil.from_pretrained(result.directory).to_dict() == processor.to_dict()

    table = {"image": [images[0], np.zeros((4, 4, 3))], "labels": [0, 1]}
    with pytest.raises(gradmesh.BadInputError, match=r'row 1: column "image": .* float64'):
        gradmesh.run(job_of(model, 2, train=table))
    features["pixel_values"]["image"]["processor"] = 224
    with pytest.raises(gradmesh.BadInputError, match=r"pixel_values: a processor is .* found int"):
        gradmesh.run(job_of(model, 2, train=table, features=features))


class Listener(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain = torch.nn.Parameter(torch.tensor(0.7))

    def forward(self, input_values, attention_mask):
        energy = ((self.gain * input_values).tanh() + 1) * attention_mask
        return {"loss": (energy.sum(1) / attention_mask.sum(1)).square().mean()}


def test_sounds_in_memory_get_the_samples_and_the_mask_of_their_extractor(tmp_path):
    from transformers import Wav2Vec2FeatureExtractor

    extractor = Wav2Vec2FeatureExtractor(return_attention_mask=True)
    sounds = [tone(i, 40 + 13 * i, 16000).astype("f4") ** 3 for i in range(3)]
    (tmp_path / "a.wav").write_bytes(sound_file(sounds[0], 16000, subtype="FLOAT"))
    cells = [
        "a.wav",
        sound_file(sounds[1], 16000, subtype="FLOAT"),
        {"array": sounds[2], "sampling_rate": 16000},
    ]
    batch = extractor(sounds, sampling_rate=16000, padding=True, return_tensors="pt")
    model = gradmesh.export_torch(Listener(), dict(batch))
    features = {"input_values": {"audio": {"processor": extractor}, "column": "audio"}}

    result = gradmesh.run(job_of(model, 3, train={"audio": cells}, features=features), ranks=2)
    want = losses_in_pytorch(Listener(), 3, batch["input_values"], batch["attention_mask"])
    assert_close(losses_of(result), want)


def captions_job(train):
    layers = [
        {"name": "flat", "inputs": "photo", "flatten": {}},
        {"name": "words", "inputs": "input_ids", "embedding": {"input_dim": 20, "output_dim": 2}},
        {"name": "mean", "global_average_pooling1d": {}},
        {"name": "both", "inputs": ["flat", "mean"], "concatenate": {}},
        {"name": "out", "dense": {"units": 1}},
    ]
    features = {
        "photo": {"image": {"size": 2}},
        "text": gradmesh.Tokens(tiny_tokenizer()),
        "y": "number",
    }
    return gradmesh.Job(
        data={"train": train, "features": features},
        model={"layers": layers},
        losses={"label": "y", "loss": "mse"},
        optimizer={"sgd": {"learning_rate": 0.1}},
        train={"batch_size": 2, "steps": 3},
    )


def test_paths_beside_tokenized_text_start_at_their_file_and_are_uploaded(tmp_path, cluster):
    files = [encoded(picture(i)) for i in range(3)]
    write_files(tmp_path / "set", {f"photos/{i}.png": file for i, file in enumerate(files)})
    columns = {"text": ["good film", "bad", "a film"], "y": [1, 2, 3]}
    write_csv(
        tmp_path / "set/captions.csv", columns | {"photo": [f"photos/{i}.png" for i in range(3)]}
    )
    want = losses_of(gradmesh.run(captions_job(columns | {"photo": files})))

    (tmp_path / "root").mkdir()
    cluster.start(workers=1, options=["--allow-root", tmp_path / "root"])
    with gradmesh.Client(cluster.address) as client:
        job_id = client.submit(captions_job("set/captions.csv"))
        client.wait(job_id)
    assert cluster.output(job_id).losses == want
