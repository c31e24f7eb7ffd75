"""An image feature gives the pixels of Pillow, torchvision, transformers and timm."""

import io
import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from comparisons import assert_close
from harness import assert_mentions
from inputs import write_csv
from media_files import class_folders, classifier, encoded, picture, write_files
from probe import Probe


def image_feature(**options):
    return {"image": options, "column": "image"}


def png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def raw_png(height, width, depth, interlaced, rows):
    """Returns an RGB file with what Pillow cannot write: 16 bits, or interlacing."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, interlaced)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = [(b"IHDR", header), (b"IDAT", data), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def turned(form, orientation, **options):
    """Returns a file that has 12 rows and 17 columns once it is upright."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    size = (17, 12) if orientation >= 5 else (12, 17)
    return encoded(picture(orientation, *size), form, exif=exif, **options)


def files_of_every_form():
    rgb, rgba = picture(0), picture(1, channels=4)
    pixels = np.asarray(rgb)
    adam7 = [
        (0, 0, 8, 8),
        (0, 4, 8, 8),
        (4, 0, 8, 4),
        (0, 2, 4, 4),
        (2, 0, 4, 2),
        (0, 1, 2, 2),
        (1, 0, 2, 1),
    ]
    passes = [row for y, x, down, across in adam7 for row in pixels[y::down, x::across]]
    jpeg = encoded(rgb, "JPEG")
    return {
        "plain.jpg": jpeg,
        "_DSC0001.JPG": jpeg,
        "progressive.JPG": encoded(rgb, "JPEG", progressive=True),
        "grey.jpeg": encoded(rgb.convert("L"), "JPEG"),
        "cmyk.jpg": encoded(Image.frombytes("CMYK", rgba.size, rgba.tobytes()), "JPEG"),
        "stray bytes.jpg": jpeg.replace(b"\xff\xda", b"\0\0\xff\xda", 1) + b"a video follows",
        "really a png.jpg": encoded(rgb),
        "no extension": jpeg,
        "alpha.png": encoded(rgba),
        "grey alpha.png": encoded(rgba.convert("LA")),
        "bits.png": encoded(rgb.convert("1")),
        "palette.png": encoded(rgb.quantize(7), transparency=2),
        "deep.png": raw_png(12, 17, 16, 0, (pixels.astype("u2") * 256 + 200).astype(">u2")),
        "interlaced.png": raw_png(12, 17, 8, 1, passes),
        "lossy.webp": encoded(rgb, "WEBP"),
        "lossless.webp": encoded(rgba, "WEBP", lossless=True),
        "animated.webp": encoded(rgb, "WEBP", save_all=True, append_images=[picture(2)]),
        "turned.png": turned("PNG", 6),
        "turned.webp": turned("WEBP", 8),
    } | {f"turned é {n}.jpg": turned("JPEG", n) for n in range(1, 9)}


def test_every_form_of_file_gives_the_pixels_of_pillow(run, tmp_path):
    files = files_of_every_form()
    junk = {
        "Thumbs.db": b"\xd0\xcf",
        "._plain.jpg": b"\0\5",
        "LICENSE.txt": b"free",
        ".git/a.png": b"",
        "_thumbnails/a.png": b"",
    }
    folder = write_files(tmp_path / "photos", files | junk)
    # Pillow would clip the 16 bits of a grey image to 255.
    deep = np.asarray(picture(3).convert("L"))
    (folder / "deep grey.png").write_bytes(encoded(Image.fromarray(deep.astype("u2") * 257)))
    features = {
        "rgb": image_feature(rescale=1),
        "gray": image_feature(rescale=1, color="gray"),
        "white": image_feature(rescale=1, background="white"),
    }
    probe = Probe(run, features, train="photos")
    assert_mentions(probe.result.stderr, "left out 1 file with no image", "LICENSE.txt")

    rows = {row["file"].removeprefix(f"{folder}/"): row for row in probe.read(folder)}
    assert list(rows) == sorted([*files, "deep grey.png"])
    assert np.array_equal(np.squeeze(rows["deep grey.png"]["gray"]), deep)
    for name, contents in files.items():
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(contents)))
        rgb = image.convert("RGB")
        on_white = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
        assert np.array_equal(rows[name]["rgb"], rgb), name
        assert np.array_equal(np.squeeze(rows[name]["gray"]), rgb.convert("L")), name
        assert np.array_equal(rows[name]["white"], on_white.convert("RGB")), name


def photos_of_many_sizes(folder):
    sizes = [(5, 7), (12, 12), (31, 20), (23, 58), (15, 18), (150, 97)]
    images = [picture(i, *size) for i, size in enumerate(sizes)]
    return write_files(folder, {f"{i}.png": encoded(x) for i, x in enumerate(images)}), images


def test_resizing_and_cropping_match_torchvision_bit_for_bit(run, tmp_path):
    from torchvision.transforms import CenterCrop, Compose, InterpolationMode, Resize

    folder, images = photos_of_many_sizes(tmp_path / "photos")
    features, transforms = {}, {}
    for name in ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"):
        features[name] = image_feature(size=[9, 12], interpolation=name, rescale=1)
        transforms[name] = Resize((9, 12), InterpolationMode(name))
    features["cropped"] = image_feature(resize=11, size=8, rescale=1)
    transforms["cropped"] = Compose([Resize(11), CenterCrop(8)])
    features["padded"] = image_feature(resize=0, size=[10, 14], rescale=1)
    transforms["padded"] = CenterCrop((10, 14))

    for row, image in zip(Probe(run, features, train="photos").read(folder), images, strict=True):
        for name, transform in transforms.items():
            assert np.array_equal(row[name], transform(image)), (name, image.size)


def test_processors_give_what_they_give_in_python_and_are_saved_with_the_model(run, tmp_path):
    import timm.data
    import transformers as hf

    folder, images = photos_of_many_sizes(tmp_path / "photos")
    square, short = {"height": 10, "width": 10}, {"shortest_edge": 13}
    processors = {
        "vit": hf.ViTImageProcessorPil(size={"height": 8, "width": 11}),
        "clip": hf.CLIPImageProcessorPil(size=short, crop_size=square),
        "deit": hf.DeiTImageProcessorPil(size={"height": 13, "width": 15}, crop_size=square),
        "convnext": hf.ConvNextImageProcessorPil(size=short),
        "poolformer": hf.PoolFormerImageProcessorPil(size=short, crop_size=square),
        "levit": hf.LevitImageProcessorPil(size=short, crop_size=square),
        "mobilevit": hf.MobileViTImageProcessorPil(size=short, crop_size=square),
        "efficientnet": hf.EfficientNetImageProcessorPil(size=square, rescale_offset=True),
    }
    for name, processor in processors.items():
        processor.save_pretrained(tmp_path / name)
    old = {
        "feature_extractor_type": "CLIPFeatureExtractor",
        "size": 13,
        "crop_size": 10,
        "resample": 3,
    }
    old |= {"do_center_crop": True, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    write_files(tmp_path, {"old/preprocessor_config.json": json.dumps(old).encode()})
    processors["old"] = hf.CLIPImageProcessorPil.from_pretrained(tmp_path / "old")
    features = {name: image_feature(processor=name, channels="first") for name in processors}
    config = {"input_size": [3, 10, 10], "interpolation": "bicubic", "crop_pct": 0.75}
    config |= {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    (tmp_path / "timm.json").write_text(json.dumps({"pretrained_cfg": config}))
    features["timm"] = image_feature(processor="timm.json", channels="first")
    # Another size keeps the share of the image that the crop takes.
    features["halved"] = image_feature(processor="timm.json", channels="first", size=20)

    probe = Probe(run, features, train="photos")
    (tmp_path / "timm.json").unlink()
    assert (
        json.loads((probe.result.directory / "timm.json").read_text())["pretrained_cfg"] == config
    )
    assert (
        hf.CLIPImageProcessorPil.from_pretrained(probe.result.directory).size
        == processors["clip"].size
    )
    for row, image in zip(probe.read(folder), images, strict=True):
        want = {name: each(image)["pixel_values"][0] for name, each in processors.items()}
        want["timm"] = timm.data.create_transform(**config)(image).numpy()
        want["halved"] = timm.data.create_transform(**config | {"input_size": 20})(image).numpy()
        assert_close({name: np.array(row[name]) for name in want}, want, 1e-6)


def test_what_a_processor_or_the_options_cannot_give_is_refused_by_name(run, tmp_path):
    class_folders(tmp_path / "pets")
    plain = {"size": {"height": 4, "width": 4}, "resample": 2, "do_normalize": False}

    def refusal(changes):
        (tmp_path / "processor.json").write_text(json.dumps(plain | changes))
        return run.refused(classifier("pets", {"processor": "processor.json"}))

    assert_mentions(refusal({"do_pad": True}), "processor.json", '"do_pad": true')
    assert_mentions(refusal({"size": {"shortest_edge": 8, "longest_edge": 9}}), "longest_edge")
    assert_mentions(refusal({"size": {"shortest_edge": 8}}), "many sizes", '"size"')
    assert_mentions(refusal({"image_processor_type": "PerceiverImageProcessor"}), "Perceiver")
    assert_mentions(refusal({"do_normalize": True}), '"image_mean"', "save_pretrained")
    assert_mentions(refusal({"resample": "cubic"}), "wrong type")
    many_sizes = run.refused(classifier("pets", {"rescale": 1}), "--set", "data.max_bad_rows=99")
    assert_mentions(many_sizes, "row 2", "13 x 11 pixels", '"size"')
    assert_mentions(run.refused(classifier("pets", {"size": 4, "mean": [1, 2]})), "3 channels")


def test_a_broken_or_huge_image_is_a_bad_row(run, tmp_path):
    big = picture(0, 40, 50)
    jpeg, png, webp = (encoded(big, form) for form in ("JPEG", "PNG", "WEBP"))
    bad = {
        "short.jpg": (jpeg[: len(jpeg) * 3 // 4], "JPEG file is broken: it is cut short"),
        "short.png": (png[: len(png) // 2], "PNG file is broken: it is cut short"),
        "short.webp": (webp[: len(webp) // 2], "WebP file is broken or cut short"),
        "flipped.png": (png[:200] + bytes([png[200] ^ 1]) + png[201:], "PNG file is broken"),
        "empty.jpg": (b"", "the file is empty"),
        "page.jpg": (b"<html>Not found</html>", "no JPEG, PNG or WebP"),
        "other.gif": (encoded(big, "GIF"), "this is GIF"),
        # The file has no pixels, so only a check before decoding can give this message.
        "huge.png": (
            raw_png(60_000, 60_000, 8, 0, []),
            "60000 x 60000 pixels, but the feature's max_pixels is 64,000,000",
        ),
    }
    files = {name: contents for name, (contents, _) in bad.items()}
    folder = write_files(tmp_path / "photos", files | {"a.png": png, "z.jpg": jpeg})
    (folder / "link.jpg").symlink_to("nowhere")
    probe = Probe(run, {"x": image_feature(size=2)}, train="photos", max_bad_rows=9)
    assert "left out 9 bad rows" in probe.result.stderr
    for name, (_, cause) in bad.items():
        assert_mentions(probe.refusal(folder / name), name, cause)
    rows = probe.read(folder, options=["--set", "data.max_bad_rows=9"])
    assert [row and row["file"] for row in rows] == [
        f"{folder}/a.png",
        *[None] * 9,
        f"{folder}/z.jpg",
    ]
    limit = ["--set", "data.features.x.image.max_pixels=1999"]
    assert_mentions(probe.refusal(folder / "a.png", options=limit), "50 x 40 pixels", "1,999")


def test_paths_and_bytes_in_tables_give_the_rows_of_the_folder(run, tmp_path):
    # Neither the white space at a file's end nor a table's several blocks may be lost.
    files = [encoded(picture(i), "JPEG") + b"\n " for i in range(40)]
    names = [f"photos/{i:02}.jpg" for i in range(40)]
    folder = write_files(tmp_path / "set", dict(zip(names, files, strict=True)))
    write_csv(folder / "windows.csv", {"image": [name.replace("/", "\\") for name in names]})
    (folder / "lists").mkdir()
    write_csv(folder / "lists/up.csv", {"image": [f"../{name}" for name in names]})
    pq.write_table(pa.table({"image": files}), folder / "bytes.parquet")
    structs = [
        {"bytes": file if i % 2 else None, "path": "gone.jpg" if i % 2 else names[i]}
        for i, file in enumerate(files)
    ]
    pq.write_table(pa.table({"image": structs}), folder / "datasets.parquet")

    probe = Probe(run, {"x": image_feature(size=3)}, train="set/lists/up.csv")
    tables = [
        folder / name
        for name in ("windows.csv", "lists/up.csv", "bytes.parquet", "datasets.parquet")
    ]
    rows = probe.column("x", folder / "photos", *tables)
    assert rows == rows[:40] * 5
    assert len({str(row) for row in rows}) == 40
    assert run.predict(probe.result, "--input", f"image=set/{names[7]}") == [{"x_": rows[7]}]
    write_csv(folder / "photos/metadata.csv", {"image": ["05.jpg", "03.jpg"]})
    assert probe.column("x", folder / "photos") == [rows[5], rows[3]]
    write_csv(folder / "lost.csv", {"image": [names[0], "photos/lost.jpg"]})
    assert_mentions(probe.refusal(folder / "lost.csv"), "lost.csv:3", "set/photos/lost.jpg")

    (entry,) = [path for path in tmp_path.glob("cache/*") if not list(path.glob("*.names"))]
    assert sum(path.stat().st_size for path in entry.glob("*.values")) == sum(map(len, files))


def test_subfolders_are_the_classes_unless_they_cannot_be_meant_so(run, tmp_path):
    pets = class_folders(tmp_path / "archive/pets")
    (pets / "dog/puppies").mkdir()
    (pets / "dog/1.jpg").rename(pets / "dog/puppies/1.JPG")
    result = run(classifier("archive", train={"batch_size": 4, "epochs": 30}))
    assert json.loads((result.directory / "vocabularies.json").read_text()) == {
        "label": ["cat", "dog"]
    }
    predicted = run.predict(result, "--data", pets)
    assert [row["out"]["class"] for row in predicted] == ["cat"] * 6 + ["dog"] * 6
    assert run.evaluate(result, "--data", f"{pets}/dog/*.jpg")["loss"] < 0.3

    assert_mentions(run.refused(classifier(pets / "cat")), '"cat"', "only one class")
    (pets / "cover.png").write_bytes(encoded(picture(0)))
    assert_mentions(run.refused(classifier(pets)), "cover.png is in no class's subfolder")
    for split in ("train", "val"):
        class_folders(tmp_path / "splits" / split, 1)
    assert_mentions(run.refused(classifier("splits")), "train and val", "data.eval")


def test_new_writes_a_job_that_learns_from_a_folder_or_a_table_of_images(run, tmp_path):
    pets = class_folders(tmp_path / "pets")
    names = sorted(path.relative_to(tmp_path) for path in pets.glob("*/*"))
    write_csv(tmp_path / "pets.csv", {"photo": names, "kind": [name.parent.name for name in names]})
    of_table = run.cli("new", "pets.csv", "--label", "kind", "--out", "-").stdout
    assert "photo: {image: {size: [12, 14], color: rgb" in of_table
    run.cli("new", "pets/")
    run.cli("run", "job.yaml", "--out", "model", "--set", "train.epochs=25")
    assert run.evaluate(tmp_path / "model", "--data", pets)["accuracy"] == 1
