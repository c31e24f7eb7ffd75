"""Fine-tunes a pretrained ResNet-18 on a folder of image files, with random crops and colours."""

import timm
import torch

import gradmesh

net = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10)
image = {"processor": net, "size": 64, "augment": {"crop": 0.7, "brightness": 0.2}}
folders = {"train": "examples/data/images/train", "eval": "examples/data/images/test"}
job = gradmesh.Job(
    model=gradmesh.export_torch(net, torch.zeros(2, 3, 64, 64)),
    data={**folders, "features": {"x": {"image": image}}},
    losses={"label": "label", "loss": "sparse_categorical_crossentropy", "metrics": "accuracy"},
    optimizer={"convention": "torch", "adamw": {"learning_rate": 1e-3}},
    train={"batch_size": 32, "epochs": 3},
)
print(gradmesh.run(job, ranks=2, out="runs/images").evaluation)
