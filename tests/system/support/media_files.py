"""Writes small image and sound files, and jobs that classify them."""

import io

import numpy as np
from PIL import Image

from jobs import layer, loss, make_job


def picture(seed, height=12, width=17, channels=3):
    """Returns noise on a gradient, in which any shift, flip or swap of channels shows."""
    random = np.random.default_rng(seed)
    slope = np.linspace(0, 120, height * width).reshape(height, width, 1)
    return Image.fromarray(
        (slope + random.integers(135, size=(height, width, channels))).astype("u1")
    )


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def write_files(folder, files):
    """Writes {relative path: bytes}, and returns the folder."""
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def class_folders(folder, per_class=6):
    """Writes dark cats and bright dogs, of several sizes."""
    files = {}
    for i in range(per_class):
        for name, light in (("cat", 0.3), ("dog", 1.0)):
            image = picture([i, len(files)], 10 + i % 3, 14 - i % 4).point(lambda v, k=light: v * k)
            files[f"{name}/{i}.jpg"] = encoded(image, "JPEG")
    return write_files(folder, files)


def classifier(rows, image=None, column="image", **sections):
    """Returns a job with a smooth model, whose second layer can be tensor-parallel."""
    features = {"x": {"image": image or {"size": 6}, "column": column}, "label": {"label": {}}}
    layers = [
        layer("flatten", "flat", "x"),
        layer("dense", "hidden", "flat", units=4, activation="tanh"),
        layer("dense", "out", "hidden", units=2, activation="softmax"),
    ]
    losses = [loss("sparse_categorical_crossentropy", "out", "label")]
    sections = {"train": {"batch_size": 5, "epochs": 2}} | sections
    return make_job(
        features, layers, losses, data={"train": str(rows), "shuffle": True}, **sections
    )


def tone(seed, count, rate):
    """Returns two tones and some noise, well within the range of a file."""
    random = np.random.default_rng(seed)
    times = np.arange(count) / rate
    low, high = random.uniform(200, 900, 2)
    waves = 0.4 * np.sin(2 * np.pi * low * times) + 0.2 * np.sin(2 * np.pi * high * times)
    return waves + 0.02 * random.standard_normal(count) + 0.05


def sound_file(samples, rate, form="WAV", subtype="PCM_16"):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=form, subtype=subtype)
    return file.getvalue()
