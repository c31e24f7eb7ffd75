"""Files as people save them give what a clean one does, or a message that names the cause."""

import csv
import gzip
import io
import json
import os
import struct
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from comparisons import assert_close
from harness import assert_mentions
from jobs import ID, NUMBER
from probe import Probe

FEATURES = {
    "code": {"category": {}},
    "town": {"category": {}},
    "unit_price": NUMBER,
    "count": ID,
    "note": {"text": {"split": "characters"}},
}
NAMES = list(FEATURES)
ROWS = [
    ["007", "São Paulo", 1.5, 3, 'say "hi", twice'],
    ["7", "Zürich", -0.25, 10, "two\nlines; a|b"],
    ["0070", "Oslo", 1200.125, 0, "5 €"],
    ["7", "Zürich", 2.0, 7, "x::y"],
]


def table(rows=ROWS, names=NAMES, delimiter=",", **options):
    """Returns the rows as text with any delimiter, quoted where needed."""
    lines = []
    for row in [names, *rows] if names else rows:
        cells = []
        for cell in map(str, row):
            is_plain = not any(sign in cell for sign in (delimiter, '"', "\n"))
            is_plain &= not options.get("quote_all")
            cells.append(cell if is_plain else '"' + cell.replace('"', '""') + '"')
        lines.append(delimiter.join(cells) + options.get("end", "") + "\n")
    return "".join(lines)


def json_lines(rows=ROWS, names=NAMES, **options):
    objects = (dict(zip(names, row, strict=True)) for row in rows)
    return "".join(json.dumps(each, **{"ensure_ascii": False} | options) + "\n" for each in objects)


def with_commas(rows=ROWS):
    return [[*row[:2], str(row[2]).replace(".", ","), *row[3:]] for row in rows]


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def text_forms(text, suffix):
    """Returns {name: content} for the text in many encodings, line ends and compressions."""
    lines = text.splitlines(keepends=True)
    forms = {
        "clean": text,
        "bom": "\ufeff" + text,
        "crlf": text.replace("\n", "\r\n"),
        "cr": text.replace("\n", "\r"),
        "crcrlf": text.replace("\n", "\r\r\n"),
        "mixed-ends": lines[0][:-1] + "\r\n" + lines[1][:-1] + "\r" + "".join(lines[2:]),
        "no-last-end": text[:-1],
        "dos-end": text + "\x1a",
        "blank-lines": "\n \n" + lines[0] + "\n\t\n" + "".join(lines[1:]) + "\n\n",
        "decomposed": unicodedata.normalize("NFD", text),
        "utf-16": text.replace("\n", "\r\n").encode("utf-16"),
        "utf-16be": ("\ufeff" + text).encode("utf-16be"),
        "utf-32": text.encode("utf-32"),
    }
    packed = gzip.compress(text.encode())
    return {f"{name}.{suffix}": content for name, content in forms.items()} | {
        f"packed.{suffix}.gz": packed,
        f"packed.{suffix}.zst": zstd(text.encode()),
        f"packed-unsaid.{suffix}": packed,
        f"unpacked.{suffix}.gz": text,
        f"in-two.{suffix}.gz": b"".join(gzip.compress(p.encode()) for p in (text[:9], text[9:])),
        f"packed-utf-16.{suffix}.gz": gzip.compress(text.encode("utf-16")),
        f"{suffix}-with-no-suffix": text,
    }


LOUD_NAMES = [" CODE", "Town\u00a0", "Unit Price", "Count ", "NOTE"]
REVERSED = [row[::-1] for row in ROWS], NAMES[::-1]
TABLES = {
    **text_forms(table(), "csv"),
    **text_forms(table(delimiter="\t"), "tsv"),
    **text_forms(json_lines(), "jsonl"),
    **{f"delimiter-{i}.csv": table(delimiter=d) for i, d in enumerate(";|^ \x01")},
    **{f"wide-{i}.txt": table(delimiter=d) for i, d in enumerate(["::", "||", "<>", "~|~"])},
    "tabs-in.csv": table(delimiter="\t"),
    "spaced.csv": table(delimiter=" , ", quote_all=True),
    "all-quoted.csv": table(quote_all=True),
    "decimal-commas.csv": table(with_commas(), delimiter=";"),
    "decimal-commas.tsv": table(with_commas(), delimiter="\t"),
    "quoted-decimal-commas.csv": table(with_commas()),
    "excel.csv": "\ufeffsep=;\n" + table(with_commas(), delimiter=";"),
    "title.csv": 'Prices by town, "2024\n\nExported on Monday\n' + table(),
    "title-in-cells.csv": "Prices,,,,\n,,,,\n" + table(),
    "comments.csv": "# code town unit_price count note\n# " + table(),
    "loud-header.csv": table(names=LOUD_NAMES),
    "other-order.csv": table(*REVERSED),
    "more-columns.csv": table([[i, *row, ""] for i, row in enumerate(ROWS)], ["", *NAMES, "x"]),
    "last-delimiter.csv": table(end=","),
    "last-delimiter-in-rows.csv": table([]) + table(names=None, end=","),
    "last-delimiter-in-header.csv": table([], end=",") + table(names=None),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "other-numbers.csv": table(
        [[*r[:2], f"{r[2]:+E}".replace("-2", "\u22122"), f"00{r[3]}.0", r[4]] for r in ROWS]
    ),
    "loud-keys.jsonl": json_lines(names=LOUD_NAMES),
    "other-keys-later.jsonl": json_lines(ROWS[:2]) + json_lines(ROWS[2:], LOUD_NAMES),
    "other-order.jsonl": json_lines(*REVERSED),
    "escaped.jsonl": json_lines(ensure_ascii=True, separators=(",", ":")),
    "all-text.jsonl": json_lines([list(map(str, row)) for row in ROWS]),
    "numbers-among-text.jsonl": json_lines().replace('"7"', "7"),
    "more-keys.jsonl": json_lines([[*r, {"a": [float("nan")]}] for r in ROWS], [*NAMES, "x"]),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(files)


@pytest.fixture
def probe(run, tmp_path):
    write(tmp_path, {"train.csv": table()})
    return Probe(run, FEATURES, train="train.csv")


def assert_all_read_as(probe, names, want):
    rows = probe.read(*names)
    got = {name: rows[i * len(want) : (i + 1) * len(want)] for i, name in enumerate(names)}
    assert got == dict.fromkeys(names, want)
    assert len(rows) == len(names) * len(want)


def expected(probe, rows=ROWS):
    """Computes the rows from the vocabularies alone, so that the clean file is checked too."""
    ids = probe.vocabularies
    return [
        {
            "code": ids["code"].index(code),
            "town": ids["town"].index(town),
            "unit_price": price,
            "count": count,
            "note": [ids["note"].index(letter) for letter in note],
        }
        for code, town, price, count, note in rows
    ]


def test_every_form_of_a_table_gives_the_clean_rows(probe, tmp_path):
    assert_all_read_as(probe, write(tmp_path, TABLES), expected(probe))


def test_every_form_of_a_table_trains_as_the_clean_one(run, tmp_path):
    blank_rows = table([[""] * 5, *ROWS[:2], [" "] * 5, *ROWS[2:], [""] * 5])
    names = write(tmp_path, TABLES | {"blank-rows.csv": blank_rows})

    forms, clean = (
        Probe(run, FEATURES, train=each) for each in (names, ["clean.csv"] * len(names))
    )

    assert forms.vocabularies == clean.vocabularies
    assert forms.result.losses == clean.result.losses


def test_parquet_and_npz_give_the_clean_rows(probe, tmp_path):
    frame = pd.DataFrame(ROWS, columns=NAMES)
    frame.to_parquet(tmp_path / "plain.parquet")
    frame[NAMES[::-1]].to_parquet(tmp_path / "groups.pq", row_group_size=3, compression="zstd")
    narrow = frame.astype({"town": "category", "unit_price": "float32", "count": "uint64"})
    narrow.set_axis(LOUD_NAMES, axis=1).to_parquet(tmp_path / "narrow.parquet")
    arrays = {name: np.array(frame[name].tolist()) for name in NAMES}
    np.savez(tmp_path / "plain.npz", unused=np.zeros(9), **arrays)
    swapped = {name: a.astype(a.dtype.newbyteorder(">")) for name, a in arrays.items()}
    np.savez_compressed(tmp_path / "packed.npz", **swapped | {"count": np.int8(arrays["count"])})

    names = ["plain.parquet", "groups.pq", "narrow.parquet", "plain.npz", "packed.npz"]
    assert_all_read_as(probe, names, expected(probe))


def test_arrays_keep_their_shape_in_either_order(run, tmp_path):
    # The array fills more than one block.
    images = np.arange(6 * 12_000, dtype=np.float32).reshape(-1, 2, 3)
    np.savez(tmp_path / "rows.npz", x=images)
    np.savez(tmp_path / "columns.npz", x=np.asfortranarray(images))
    pq.write_table(pa.table({"x": images.tolist()}), tmp_path / "lists.parquet")

    probe = Probe(run, {"x": NUMBER}, train="rows.npz")

    assert probe.column("x", "rows.npz", "columns.npz", "lists.parquet") == images.tolist() * 3


SPARSE = "+1 1:0.5 3:2\n-1\n2.5 2:-1 8:1e-1\n"
LIBSVM = text_forms(SPARSE, "libsvm") | {
    "comments.svm": "# made by café\n" + SPARSE.replace("\n", " # 9:9\n"),
    "queries.txt": "# ranks\n+1 qid:4 1:0.5 3:2\n-1 qid:4\n2.5 qid:5 2:-1 8:1e-1\n",
    "spaces.libsvm": "  " + SPARSE.replace(" ", " \t ").replace("\n", " \n"),
    "unsorted.libsvm": "1.0 03:2 1:.5\n-1.0\n25e-1 8:+0.1 2:-1\n",
}


def test_every_form_of_libsvm_gives_the_clean_rows(run, tmp_path):
    names = write(tmp_path, LIBSVM)
    probe = Probe(run, {"features": {"sparse": {}}, "label": NUMBER}, train=names)
    vectors = [[0.5, 0, 2, 0, 0, 0, 0, 0], [0] * 8, [0, -1, 0, 0, 0, 0, 0, 0.1]]

    want = [{"features": v, "label": y} for v, y in zip(vectors, [1, -1, 2.5], strict=True)]
    assert_all_read_as(probe, names, want)


def test_quoted_line_ends_and_letters_may_fall_anywhere_in_a_large_file(run, tmp_path):
    # Rows of many lengths, so that the edges of blocks fall in all parts of one.
    rows = [
        [i, "é\n" * (i % 7) + '"' * (i % 3) + "z", "\n".join("ü" * (i % 90))] for i in range(30_000)
    ]
    text = table(rows, ["n", "word", "unused"]).replace("\n", "\r\n")
    late = "n,word\n" + "1,z\n" * 300_000 + '2,"é\nz"\n'
    forms = {"a.csv": text, "b.csv": text.encode("utf-16"), "c.csv": text.encode("cp1252")}
    write(tmp_path, forms | {"late.csv": late.encode("cp1252"), "bad.csv": text + "x,z,\n"})
    probe = Probe(run, {"n": NUMBER, "word": {"category": {}}}, train="c.csv", encoding="cp1252")
    ids = {word: i for i, word in enumerate(probe.vocabularies["word"])}

    assert_all_read_as(probe, list(forms), [{"n": n, "word": ids[word]} for n, word, _ in rows])
    assert probe.read("late.csv")[-1] == {"n": 2, "word": ids["é\nz"]}
    assert_mentions(probe.refusal("bad.csv"), f"bad.csv:{text.count(chr(10)) + 1}:")


def npz(**arrays):
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def zipped(name, content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(name, content)
    return archive.getvalue()


def npy_claiming(shape):
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': {shape}, }}".encode()
    return zipped("x.npy", b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header)


CYRILLIC = "x,w\n1,a\n2,Москва\n".encode("cp1251")
STRAY_QUOTES = 'x\tw\n1\t"a\n2\tb"\n'
# The contents, parts of the message, and perhaps an option with the values of x that it gives.
UNCLEAR = {
    "comma.csv": ("x;w\n1,234;a\n", ['"1,234"', "data.decimal"], 'decimal=","', [1.234]),
    "point.csv": ("x;w\n1.234;a\n", ['"1.234"', "data.thousands"], "thousands=.", [1234]),
    "grouped.csv": (
        'x,w\n0.5,a\n"1,234.5",b\n',
        [":3", '"1,234.5"', "data.thousands"],
        'thousands=","',
        [0.5, 1234.5],
    ),
    "both-marks.csv": ("x;w\n1,5;a\n2.5;a\n", [":2", '"1,5"', "data.decimal"]),
    "late-comma.csv": ("x;w\n" + "1;a\n" * 300_000 + "1,5;a\n", [":300002", "data.decimal"]),
    "late-point.csv": ("x;w\n" + "1;a\n" * 300_000 + "1.250;a\n", [":300002", "data.decimal"]),
    "cyrillic.csv": (CYRILLIC, [":3", "data.encoding"], "encoding=windows-1251", [1, 2]),
    "two-encodings.csv": (b"x,w\n1,\xc3\xa9\n2,\xe9\n", [":3", "data.encoding"]),
    "half-a-character.csv": ("x,w\n1,a\n".encode("utf-16") + b"\x00\xd8", [":3", "UTF-16"]),
    "sorted.csv": ("1,a\nx,w\n2,b\n", [":1", "data.skip_lines"], "skip_lines=1", [2]),
    "no-header.csv": ("1,a\n2,b\n", [":1", "data.columns"], "columns=[x,w]", [1, 2]),
    "twice.csv": ("X,w, x_\n1,a,2\n", [":1", "2 columns", '"x"']),
    "stray-quotes.tsv": (STRAY_QUOTES, [":2", "data.quoted"], "quoted=false", [1, 2]),
    "open-quote.csv": ('x,w\n1,a\n2,"b\n3,c\n', [":3", "not closed", "data.quoted"]),
    "unquoted-comma.csv": ("x,w\n1,a\n2,b,c\n", [":3", "3 fields"]),
    "total.csv": ("x,w\n1,a\nTotal,\n", [":3", '"x"', '"Total"']),
    "empty.csv": ("\n", ["empty"]),
    "cut.csv.gz": (gzip.compress(b"x,w\n" + b"1,a\n" * 99)[:-9], ["cannot read on"]),
    "list.json": ('[{"x": 1, "w": "a"}]', ["one JSON list"]),
    "pretty.json": ('{\n "x": 1,\n "w": "a"\n}', [":1", "one valid JSON object"]),
    "key-twice.jsonl": ('{"x": 1, "w": "a", "x": 2}', [":1", "twice"]),
    "list-for-value.jsonl": ('{"x": 1, "w": "a"}\n{"x": [1], "w": "a"}', [":2", '"x"', "a list"]),
    "picture.png": (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR" + bytes(99), ["not text"]),
    "sheet.xlsx": (zipped("xl/workbook.xml", ""), ["spreadsheet", "CSV"]),
    "cut.parquet": (b"PAR1\x15\x04", ["Parquet"]),
    "pickled.npz": (npz(x=np.array([1, None]), w=["a", "b"]), ['"x"', "pickled"]),
    "uneven.npz": (npz(x=[1, 2], w=["a"]), ['"w"', '"x"', "2 rows"]),
    "bad-cell.npz": (npz(x=[1, np.inf], w=["a", "b"]), ["row 2", '"x"', "inf"]),
}


def test_an_unclear_file_is_refused_with_its_cause_and_what_settles_it(run, tmp_path, subtests):
    write(tmp_path, {"train.csv": "x,w\n1,a\n"} | {name: case[0] for name, case in UNCLEAR.items()})
    probe = Probe(run, {"x": NUMBER, "w": {"category": {}}}, train="train.csv")

    for name, (_, parts, *remedy) in UNCLEAR.items():
        with subtests.test(name):
            assert_mentions(probe.refusal(name), name, *parts)
            if remedy:
                option, values = remedy
                assert_close(probe.column("x", name, options=["--set", f"data.{option}"]), values)


def test_a_file_with_no_header_needs_one_delimiter_that_fits(run, tmp_path):
    write(tmp_path, {"either.txt": "1,5;2\n", "timed.txt": "12:30,2\n", "aligned.txt": " a   2\n"})
    features = {"x": NUMBER}

    def job(name, **data):
        return Probe.job(tmp_path, features, train=name, columns=["w", "x"], **data)

    assert_mentions(run.refused(job("either.txt")), '","', '";"', "data.delimiter")
    assert run(job("either.txt", delimiter=";")).losses == [2]
    assert run(job(["timed.txt", "aligned.txt"])).losses == [2]


def test_one_column_is_found_below_a_title_and_between_repeated_headers(run, tmp_path):
    files = {
        "clean.csv": "town\nOslo\nBern\n",
        "title.csv": "Town\ntown,size\nOslo,1\nBern,2\n",
        "title-in-cells.csv": "Town,,\nsize,town,age\n1,Oslo,3\n2,Bern,4\n",
        "joined.csv": "town,size\nOslo,1\ntown,size\nBern,2\n",
    }
    names = write(tmp_path, files)
    write(tmp_path, {"lines.txt": 'town\n"Oslo\nBern"\n'})
    probe = Probe(run, {"town": {"category": {}}}, train="clean.csv")

    assert_all_read_as(probe, names, [{"town": 3}, {"town": 2}])
    assert_mentions(probe.refusal("lines.txt"), "lines.txt:2", "data.quoted")


def test_the_marks_of_training_never_change_a_number_that_is_written_otherwise(run, tmp_path):
    files = {
        "train.csv": "x;w\n1.234,5;a\n",
        "alike.csv": "x;w\n1.234;a\n",
        "points.csv": "x;w\n1.234;a\n0.5;a\n",
        "commas.csv": "x,w\n1.234,a\n",
    }
    write(tmp_path, files)
    probe = Probe(run, {"x": NUMBER}, train="train.csv", thousands=".", delimiter=";")
    as_points = ["--set", 'data.decimal="."']

    assert_close(probe.column("x", "alike.csv", "points.csv"), [1234, 1.234, 0.5])
    assert_mentions(probe.refusal("commas.csv"), '"1.234"', "data.decimal")
    assert_close(probe.column("x", "alike.csv", "commas.csv", options=as_points), [1.234] * 2)
    assert_close(run.predict(probe.result, "--input", "x=1.234")[0]["x_"], 1.234)


def test_a_stated_option_outlasts_those_of_training(run, tmp_path):
    write(tmp_path, {"train.csv": "1;a\n", "new.csv": "9,9\nx,w\n2,a\n"})
    probe = Probe(run, {"x": NUMBER}, train="train.csv", columns=["x", "w"], delimiter=";")

    assert probe.column("x", "new.csv", options=["--set", "data.skip_lines=1"]) == [2]


def test_libsvm_from_zero_is_refused_unless_the_feature_says_so(run, tmp_path):
    write(tmp_path, {"a.libsvm": "1 0:2 7:3\n"})

    message = run.refused(Probe.job(tmp_path, {"features": {"sparse": {}}}, train="a.libsvm"))
    probe = Probe(run, {"features": {"sparse": {"first_index": 0}}}, train="a.libsvm")

    assert_mentions(message, "a.libsvm:1", "index 0", "first_index")
    assert probe.column("features", "a.libsvm") == [[2, 0, 0, 0, 0, 0, 0, 3]]


def repeated(piece, megabytes, start=b""):
    """A small file that unpacks to a large one."""
    return gzip.compress(start) + gzip.compress(piece * (1_000_000 // len(piece))) * megabytes


BEYOND_LIMITS = {
    "line.csv.gz": (repeated(b"1", 3000, b"x\n"), [":2", "limit of 64"]),
    "quote.csv.gz": (repeated(b"1\n", 3000, b'x\n"'), [":2", "not closed within 64"]),
    "columns.csv.gz": (repeated(b",", 20, b"x"), [":1", "100,000"]),
    "line.libsvm.gz": (repeated(b"1:1 ", 3000), [":1", "limit of 64"]),
    "nesting.jsonl.gz": (repeated(b"[", 50, b'{"x": '), [":1", "nested deeper"]),
    "rows.npz": (npy_claiming((10**15,)), ["cut short"]),
    "row.npz": (npy_claiming((1, 10**6, 10**6)), ["a row has 1 to"]),
}


def test_what_is_beyond_the_limits_is_refused_in_little_memory(run, tmp_path, subtests):
    write(tmp_path, {name: content for name, (content, _) in BEYOND_LIMITS.items()})

    for name, (_, parts) in BEYOND_LIMITS.items():
        with subtests.test(name):
            features = {"label" if "libsvm" in name else "x": NUMBER}
            job = Probe.job(tmp_path, features, train=name) | {"resources": {"threads": 2}}
            capped = ["prlimit", f"--data={1_000_000_000}"]
            message = run.cli("check", run.sandbox.job_file(job), expect=2, shell=capped).stderr
            assert_mentions(message, name, *parts)


def test_a_job_file_may_be_saved_as_people_do(run, tmp_path):
    text = (
        "name: café\ndata: {train: a.csv, features: {x: number}}\n"
        "model:\n  layers: {inputs: x, dense: {units: 1}}\nlosses: {label: x, loss: mse}\n"
        "optimizer:\n  sgd: {learning_rate: 1e-5}\ntrain: {steps: 1_000}\n"
    )
    forms = {n: c for n, c in text_forms(text, "yaml").items() if n.endswith(".yaml")}
    write(tmp_path, forms | {"windows-1252.yaml": text.encode("cp1252")})
    for name in ("packed-unsaid", "decomposed", "dos-end"):
        del forms[f"{name}.yaml"]

    specs = {name: json.loads(run.check(tmp_path / name, "--print-spec").stdout) for name in forms}

    assert specs == dict.fromkeys(forms, specs["clean.yaml"])
    assert specs["clean.yaml"]["optimizer"]["sgd"]["learning_rate"] == 1e-5
    assert specs["clean.yaml"]["train"]["steps"] == 1000
    assert_mentions(run.refused(tmp_path / "windows-1252.yaml"), "1252.yaml:1", "UTF-8")


def public_files(pattern):
    paths = sorted(Path(os.environ.get("GRADMESH_DATA", "/nowhere"), "formats").glob(pattern))
    if not paths:
        pytest.skip("GRADMESH_DATA does not name a folder with the public samples of formats")
    return paths


def test_public_samples_of_csv(run):
    for path in public_files("csv/csvs/*.csv"):
        want = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_text())
        names = next(csv.reader(path.read_text().splitlines()))
        probe = Probe(run, {name: {"category": {}} for name in names}, train=path)

        rows = [
            {k: probe.vocabularies[k][id_] for k, id_ in row.items()} for row in probe.read(path)
        ]
        assert rows == want, path


def test_public_samples_of_parquet(run):
    def kind_of(type_):
        if pa.types.is_list(type_) or pa.types.is_binary(type_) or pa.types.is_timestamp(type_):
            return {"category": {}}
        return {"number": {"missing": -1}}

    def as_text(cell):
        if isinstance(cell, list):
            return [as_text(item) for item in cell]
        return cell.decode() if isinstance(cell, bytes) else "" if cell is None else str(cell)

    for path in public_files("parquet/*.parquet"):
        want = pq.read_table(path)
        probe = Probe(run, {field.name: kind_of(field.type) for field in want.schema}, train=path)
        rows = probe.read(path)

        for name, cells in want.to_pydict().items():
            got = [row[name] for row in rows]
            if name not in probe.vocabularies:
                assert_close(got, [-1 if c is None else c for c in cells], 1e-6, f"{path} {name}")
                continue
            words = np.array(probe.vocabularies[name], object)
            got = [np.atleast_1d(words[ids]).tolist() for ids in got]
            got = [[word.removesuffix(".000000000") for word in row] for row in got]
            assert got == [np.atleast_1d(as_text(cell)).tolist() for cell in cells], (path, name)
