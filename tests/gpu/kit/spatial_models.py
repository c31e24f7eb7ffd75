"""Modules with the operators whose backward pass LibTorch cannot repeat bit for bit on a GPU."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from export_models import ROWS, Case

# Each entry has the sizes of one channel, and the operator. Few sizes divide evenly, so
# windows overlap and several gradients meet in one element.
OPERATORS = {
    "adaptive_avg_pool1d": ([11], partial(F.adaptive_avg_pool1d, output_size=4)),
    "adaptive_avg_pool2d": ([7, 5], partial(F.adaptive_avg_pool2d, output_size=(3, 7))),
    "adaptive_avg_pool3d": ([5, 4, 5], partial(F.adaptive_avg_pool3d, output_size=(2, 3, 3))),
    "adaptive_max_pool1d": ([11], partial(F.adaptive_max_pool1d, output_size=4)),
    "adaptive_max_pool2d": ([7, 5], partial(F.adaptive_max_pool2d, output_size=(3, 2))),
    "avg_pool3d": ([5, 4, 5], partial(F.avg_pool3d, kernel_size=3, stride=2, padding=1)),
    "max_pool3d": ([5, 4, 5], partial(F.max_pool3d, kernel_size=3, stride=2, padding=1)),
    "linear": ([5], partial(F.interpolate, size=12, mode="linear")),
    "bilinear": ([4, 5], partial(F.interpolate, size=(9, 7), mode="bilinear", align_corners=True)),
    "bicubic": ([4, 5], partial(F.interpolate, scale_factor=2, mode="bicubic")),
    "nearest": ([4, 5], partial(F.interpolate, scale_factor=2)),
    "reflect2d_overlapping": ([3, 3], partial(F.pad, pad=[1, 1, 1, 1], mode="reflect")),
    "reflect2d_cropped": ([4, 5], partial(F.pad, pad=[-1, 2, 1, -1], mode="reflect")),
    **{
        f"{mode}{len(sizes)}d": (sizes, partial(F.pad, pad=[2, 1] * len(sizes), mode=mode))
        for mode in ("replicate", "reflect")
        for sizes in ([5], [4, 5], [3, 4, 3])
    },
}


class Branch(nn.Module):
    """The gradient of `before` is the operator's backward pass, and that of `after` its result."""

    def __init__(self, sizes, operator):
        super().__init__()
        self.operator = operator
        self.before = nn.Parameter(torch.randn(2, *sizes))
        self.after = nn.Parameter(torch.randn_like(operator(self.before[None])[0]))

    def forward(self, x):
        scaled = self.before * x.view(-1, *[1] * self.before.dim())
        return (self.operator(scaled) * self.after).flatten(1).mean(1)


class Operators(nn.ModuleDict):
    """Each operator has its own output and weights, and the output `loss` is the sum of all."""

    def forward(self, x):
        outputs = {name: branch(x) for name, branch in self.items()}
        return outputs | {"loss": sum(outputs.values())}


def operators():
    module = Operators({name: Branch(*parts) for name, parts in OPERATORS.items()})
    return Case(module, {"x": torch.randn(ROWS, 1)})


def convolution(inputs, outputs, padding_mode):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode=padding_mode), nn.GELU()
    )


class UNet(nn.Module):
    """The network marks pixels as a U-Net does, and classifies images with a VGG's head."""

    def __init__(self):
        super().__init__()
        self.down = convolution(3, 8, "reflect")
        self.bottom = nn.Sequential(nn.MaxPool2d(2), convolution(8, 16, "replicate"))
        self.widen = nn.Upsample(scale_factor=2, mode="bilinear")
        self.up = nn.Sequential(convolution(24, 8, "zeros"), nn.Conv2d(8, 2, 1))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, 3))

    def forward(self, images, marks, labels):
        fine = self.down(images)
        coarse = self.bottom(fine)
        scores = self.up(torch.cat([fine, self.widen(coarse)], dim=1))
        by_pixel = F.cross_entropy(scores, marks, reduction="none").mean((1, 2))
        return {"loss": by_pixel + F.cross_entropy(self.head(coarse), labels, reduction="none")}


def unet():
    images = torch.randn(ROWS, 3, 12, 12)
    marks, labels = (images[:, 0] > 0).long(), torch.randint(3, [ROWS])
    return Case(UNet(), {"images": images, "marks": marks, "labels": labels})
