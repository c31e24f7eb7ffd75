"""Follows the recipe of train.py in plain PyTorch, with torchvision's transforms."""

import timm
import torch
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from examples.images.make_data import FOLDER

SIZE = 64


def main() -> None:
    torch.manual_seed(0)
    net = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10)
    config = resolve_data_config({"img_size": SIZE}, model=net)
    evaluating = create_transform(**config)
    bicubic = transforms.InterpolationMode.BICUBIC
    changes = [
        transforms.RandomResizedCrop(SIZE, (0.7, 1), interpolation=bicubic),
        transforms.ColorJitter(brightness=0.2),
        transforms.ToTensor(),
        transforms.Normalize(config["mean"], config["std"]),
    ]
    train = DataLoader(ImageFolder(FOLDER / "train", transforms.Compose(changes)), 32, shuffle=True)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
    for _ in range(3):
        for images, labels in train:
            torch.autograd.backward(cross_entropy(net(images), labels))
            optimizer.step()
            optimizer.zero_grad()
    test = ImageFolder(FOLDER / "test", evaluating)
    images, labels = next(iter(DataLoader(test, len(test))))
    with torch.no_grad():
        logits = net.eval()(images)
    accuracy = (logits.argmax(1) == labels).float().mean()
    print(f"loss {cross_entropy(logits, labels):.4f}, accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
