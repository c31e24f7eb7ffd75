"""Random changes to images are torchvision's, and depend only on the seed, epoch and row."""

import itertools

import numpy as np
import pytest
from PIL import Image

from comparisons import assert_same_training
from harness import assert_mentions
from inputs import write_safetensors
from jobs import layer, make_job, split
from media_files import class_folders, classifier, encoded, picture

EVERYTHING = {"crop": 0.3, "shift": 0.2, "flip": True, "flip_vertical": True, "hue": 0.1}
EVERYTHING |= {"brightness": 0.3, "contrast": 0.3, "saturation": 0.3}
DRAWS = 40


def seen_in_training(run, tmp_path, image, changes, size):
    """Returns {change: the pixels that each step saw}, for rows that all have the same image.

    Each step has a row of its own in a table, whose gradient is that step's image.
    """
    (tmp_path / "a.png").write_bytes(encoded(image))
    features, layers = {}, []
    for name, augment in changes.items():
        features[name] = {
            "image": {"size": size, "rescale": 1, "augment": augment},
            "column": "image",
        }
    features["row"] = {"id": {}}
    (tmp_path / "rows.csv").write_text(
        "image,row\n" + "".join(f"a.png,{i}\n" for i in range(DRAWS))
    )
    count = size[0] * size[1] * 3
    for name in changes:
        layers += [
            layer("flatten", f"{name}_flat", name),
            layer(
                "embedding", f"{name}_seen", "row", output_dim=count, embeddings_initializer="zeros"
            ),
            layer("dot", f"{name}_dot", f"{name}_flat", f"{name}_seen", axes=1),
        ]
    losses = [{"output": f"{name}_dot"} for name in changes]
    optimizer = {"sgd": {"learning_rate": 1}}
    job = make_job(
        features,
        layers,
        losses,
        data={"train": "rows.csv"},
        optimizer=optimizer,
        train={"batch_size": 1},
    )
    weights = run(job).weights
    return {name: -weights[f"{name}_seen/embeddings"].reshape(-1, *size, 3) for name in changes}


def nearest(pixels, candidates, tolerance):
    """Returns the key of the candidate that the pixels are."""
    distances = {
        key: np.abs(pixels - np.asarray(each, float)).max() for key, each in candidates.items()
    }
    key = min(distances, key=distances.get)
    assert distances[key] <= tolerance
    return key


def test_each_change_is_one_of_torchvisions_within_its_limits(run, tmp_path):
    from torchvision.transforms import functional

    image = picture(0, 6, 8)
    changes = {name: {name: 0.4} for name in ("brightness", "contrast", "saturation", "shift")}
    changes |= {"hue": {"hue": 0.2}, "crop": {"crop": [0.3, 0.7], "ratio": [0.5, 2]}}
    changes["flips"] = {"flip": True, "flip_vertical": True}
    seen = seen_in_training(run, tmp_path, image, changes, [6, 8])

    def drawn(name, candidates, tolerance=0):
        return [nearest(pixels, candidates, tolerance) for pixels in seen[name]]

    pixels = np.asarray(image)
    flips = {(y, x): pixels[::y, ::x] for y in (1, -1) for x in (1, -1)}
    assert set(drawn("flips", flips)) == set(flips)
    offsets = itertools.product(range(-2, 3), range(-3, 4))
    shifts = drawn("shift", {(y, x): image.crop((x, y, x + 8, y + 6)) for y, x in offsets})
    assert [sorted({shift[axis] for shift in shifts}) for axis in (0, 1)] == [
        [-2, -1, 0, 1, 2],
        [-3, -2, -1, 0, 1, 2, 3],
    ]
    spans = itertools.product(
        itertools.combinations(range(7), 2), itertools.combinations(range(9), 2)
    )
    boxes = [(left, top, right, bottom) for (top, bottom), (left, right) in spans]
    crops = drawn("crop", {box: image.crop(box).resize((8, 6), Image.BILINEAR) for box in boxes})
    areas = [(right - left) * (bottom - top) / 48 for left, top, right, bottom in crops]
    assert 0.24 < min(areas) < 0.4 < 0.6 < max(areas) < 0.8
    assert len(set(crops)) > DRAWS / 2
    # On a tensor of floats torchvision does not round, so only our rounding remains.
    tensor = functional.to_tensor(image)
    for name, middle, limit in [
        *((n, 1, 0.4) for n in ("brightness", "contrast", "saturation")),
        ("hue", 0, 0.2),
    ]:
        adjust = getattr(functional, f"adjust_{name}")
        amounts = np.linspace(middle - limit, middle + limit, 401)
        found = drawn(
            name, {a: 255 * adjust(tensor, a).permute(1, 2, 0).numpy() for a in amounts}, 1
        )
        assert min(found) < middle - limit / 2 < middle + limit / 2 < max(found), name


@pytest.fixture
def job(tmp_path):
    job = classifier(class_folders(tmp_path / "pets"), {"size": 6, "augment": EVERYTHING})
    job["data"]["eval"] = "pets"
    return job | {"train": {"batch_size": 5, "epochs": 4}}


def test_any_mesh_and_a_resumed_job_see_the_same_images(run, job, tmp_path):
    whole = run(job)
    layout = split({"hidden/kernel": ["unsharded", "model"], "out/kernel": ["model", "unsharded"]})
    spread = run(
        job | {"layout": layout}, "--mesh", "data=2,model=2", "--set", "train.micro_batch_size=1"
    )
    assert_same_training(spread, whole)

    first = run(job | {"train": {"batch_size": 5, "steps": 4}}, "--set", "resources.threads=3")
    stopped = run(job | {"train": {"batch_size": 5, "steps": 4}})
    assert_same_training(first, stopped)
    resumed = run(job, "--resume", out=stopped.directory)
    assert resumed.losses == whole.losses
    assert all(np.array_equal(resumed.weights[name], w) for name, w in whole.weights.items())

    (tmp_path / "pets/cat/3.jpg").write_bytes(encoded(picture(9), "JPEG"))
    assert run(job).losses != whole.losses
    changed = run.refused(job, "--resume", "--set", "train.epochs=5", out=stopped.directory)
    assert_mentions(changed, "pets has other contents")


def test_the_seed_and_the_epoch_change_the_draws_and_evaluation_has_none(run, job, tmp_path):
    weights = {"hidden/kernel": np.sin(np.arange(108 * 4)).reshape(108, 4), "hidden/bias": [0] * 4}
    weights |= {"out/kernel": np.arange(8).reshape(4, 2) % 3, "out/bias": [0, 0]}
    job["model"]["weights"] = write_safetensors(tmp_path / "fixed.safetensors", weights)
    job["data"]["shuffle"] = False
    job |= {"optimizer": {"sgd": {"learning_rate": 0}}, "train": {"batch_size": 12, "epochs": 3}}
    one, other = run(job), run(job | {"seed": 1})
    assert len({*one.losses, *other.losses}) == 6

    job["data"]["features"]["x"]["image"].pop("augment")
    plain = run(job)
    assert one.evaluation == other.evaluation == plain.evaluation
    assert run.evaluate(one, "--data", "pets")["loss"] == pytest.approx(plain.losses[0], rel=1e-6)
