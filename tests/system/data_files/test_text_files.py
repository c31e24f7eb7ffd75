"""Encodings, decimal marks, headers and empty rows give the right value, or name the cause."""

import gzip
import json

import pandas as pd
import pytest
import yaml
from test_file_forms import write

from comparisons import assert_close
from harness import assert_mentions
from jobs import NUMBER
from probe import Probe

CATEGORY = {"category": {}}
ON_ONE_AND_TWO = pytest.mark.parametrize("ranks", [1, 2])
POLISH = "x,w\n1,Kraków\n2,Łódź\n"


def test_bytes_that_are_not_in_the_encoding_stop_the_job_at_their_line(run, tmp_path, subtests):
    many = "x,w\n" + "1,a\n" * 200_000
    cases = {
        "polish.csv": (POLISH.encode("cp1250"), 2, {}),
        "late.csv.gz": (gzip.compress((many + "2,é\n").encode("cp1252")), 200_002, {}),
        "unread.csv": (b"x,w\r1,a\r\xe9", 3, {"max_bad_rows": 9}),
        "rows.jsonl": ('{"x": 1}\n{"x": 2, "w": "é"}\n'.encode("cp1252"), 2, {}),
        "unmarked.csv": (POLISH.encode("utf-16le"), 1, {}),
        "stated.csv": (b"x,w\n" + b"1,a\n" * 99 + b"2,\x81 \n", 101, {"encoding": "shift_jis"}),
    }
    for name, (content, line, data) in cases.items():
        with subtests.test(name):
            write(tmp_path, {name: content})
            message = run.refused(Probe.job(tmp_path, {"x": NUMBER}, train=name, **data))
            assert_mentions(message, f"{name}:{line}:", "data.encoding")


@ON_ONE_AND_TWO
def test_a_stated_encoding_garbles_no_vocabulary_and_no_new_file(run, tmp_path, ranks):
    words = "Łódź\nKraków\n"
    files = {"old.csv": POLISH.encode("cp1250"), "new.csv": POLISH, "bom.csv": "\ufeff" + POLISH}
    write(tmp_path, files | {"old.txt": words.encode("cp1250"), "new.txt": words})
    write(tmp_path, {"damaged.csv": POLISH.encode() + b"3,\xff\n"})
    features = {
        name: {"category": {"vocabulary": f"{name}.txt"}, "column": "w"} for name in ("old", "new")
    }

    data = {"train": ["old.csv", "bom.csv"], "encoding": "windows-1250"}
    probe = Probe(run, features | {"w": CATEGORY}, "--ranks", ranks, **data)

    assert probe.vocabularies["w"][2:] == ["Kraków", "Łódź"]
    want = [{"old": 3, "new": 3, "w": 2}, {"old": 2, "new": 2, "w": 3}]
    assert probe.read(*files, options=["--ranks", ranks]) == want * 3
    assert_mentions(probe.refusal("damaged.csv"), "damaged.csv:4:", "data.encoding")


def test_new_needs_the_encoding_and_writes_it_into_the_job(run, tmp_path):
    write(tmp_path, {"a.csv": (POLISH + "1,Kraków\n2,Łódź\n").encode("cp1250")})
    command = ["new", "a.csv", "--label", "w"]

    assert_mentions(run.cli(*command, expect=2).stderr, "a.csv:2:", "data.encoding")
    run.cli(*command, "--set", "data.encoding=windows-1250")

    result = run(tmp_path / "job.yaml", "--set", "train.epochs=1")
    assert json.loads((result.directory / "vocabularies.json").read_text())["w"] == [
        "Kraków",
        "Łódź",
    ]


DOUBTFUL = {
    "tabs.tsv": "x\tw\n1.250\ta\n",
    "semicolons.csv": "x;w\n1.250;a\n",
    "alone.csv": "x\n1.250\n",
    "comma.csv": "x;w\n1250,000;a\n",
    "text.jsonl": '{"x": "1.250"}\n',
}


@ON_ONE_AND_TWO
@pytest.mark.parametrize("stated", [{}, {"decimal": ","}], ids=["found", "stated"])
def test_a_model_of_decimal_commas_reads_points_as_thousands(run, tmp_path, stated, ranks):
    write(tmp_path, DOUBTFUL | {"train.csv": "x;w\n0,5;a\n1.250;a\n2.000,5;a\n"})
    write(tmp_path, {"points.csv": "x;w\n1.250;a\n0.5;a\n", "number.jsonl": '{"x": 1.250}\n'})
    write(tmp_path, {"commas.csv": "x,w\n1.250,a\n", "other.csv": "x;y\n1.250;0.5\n"})
    options = ["--ranks", ranks]

    probe = Probe(run, {"x": NUMBER}, *options, train="train.csv", **stated)

    assert_close(probe.result.losses, [(0.5 + 1250 + 2000.5) / 3])
    assert probe.column("x", *DOUBTFUL, options=options) == [1250] * len(DOUBTFUL)
    assert_close(run.evaluate(probe.result, "--data", "tabs.tsv", *options)["loss"], 1250)
    assert probe.column("x", "points.csv", "number.jsonl") == [1.25, 0.5, 1.25]
    for name in ("commas.csv", "other.csv"):
        assert_mentions(probe.refusal(name), f"{name}:2", '"1.250"', "data.decimal")


@ON_ONE_AND_TWO
def test_a_warm_start_keeps_the_decimal_commas_of_its_model(run, tmp_path, ranks):
    write(tmp_path, {"train.csv": "x;w\n0,5;a\n", "later.tsv": "x\tw\n1.250\ta\n"})
    job = Probe.job(tmp_path, {"x": NUMBER}, train="later.tsv")
    job["model"]["weights"] = Probe(run, {"x": NUMBER}, train="train.csv").result.directory

    result = run(job, "--ranks", ranks)

    assert_close(result.losses, [1250])
    assert_close(run.evaluate(result, "--data", "later.tsv")["loss"], 1250)


@ON_ONE_AND_TWO
def test_the_files_of_a_job_settle_each_others_marks(run, tmp_path, ranks):
    write(tmp_path, DOUBTFUL | {"clear.csv": "x;w\n0,5;a\n", "beside.csv": "x;y\n1.250;0,5\n"})
    write(tmp_path, {"points.csv": "x,w\n0.5,a\n", "late.csv": "x\n" + "0\n" * 300_000 + "1.250\n"})

    def job(train, **data):
        return Probe.job(tmp_path, {"x": NUMBER}, train=train, **data)

    commas = run(job(["tabs.tsv", "clear.csv"], eval="alone.csv"), "--ranks", ranks)
    points = run(job("points.csv", eval="semicolons.csv"), "--ranks", ranks)

    assert_close([*commas.losses, commas.evaluation["loss"]], [1250.5 / 2, 1250])
    assert_close(points.evaluation["loss"], 1.25)
    assert_close(run(job("beside.csv"), "--ranks", ranks).losses, [1250])
    late = run.evaluate(commas, "--data", "late.csv", "--set", "train.batch_size=100000")
    assert_close(late["loss"] * 300_001, 1250)
    message = run.refused(job(["points.csv", "clear.csv", "tabs.tsv"]))
    assert_mentions(message, "tabs.tsv:2", "data.decimal")


@pytest.mark.parametrize("tags", [None, {"id": {}, "separator": ","}, CATEGORY])
def test_a_comma_that_may_be_in_a_list_is_no_decimal_mark(run, tmp_path, tags):
    files = {
        "tabs.tsv": "x\ttags\n1.250\t3,14\n2.375\t7,9\n",
        "commas.csv": 'x,tags\n1.250,"3,14"\n2.375,"7,9"\n',
    }
    features = {"x": NUMBER} | ({"tags": tags} if tags else {})

    probe = Probe(run, features, train=write(tmp_path, files))

    assert probe.column("x", *files) == [1.25, 2.375] * 2


def test_new_does_not_take_grouped_amounts_for_classes(run, tmp_path):
    write(tmp_path, {"a.csv": 'x,y\n1,"1,200.5"\n2,900\n4,"2,500.25"\n'})
    command = ["new", "a.csv", "--label", "y", "--out", "-"]

    assert_mentions(run.cli(*command, expect=2).stderr, '"1,200.5"', "data.thousands")
    spec = yaml.safe_load(run.cli(*command, "--set", 'data.thousands=","').stdout)
    assert spec["losses"][0]["loss"] == "mse"


LAYOUTS = {
    "spaces-and-tab.data": 'y   x  n\tw\n3.0   1.5   7\t"red car"\n6.0   2.5  12 \t van\t\n',
    "write-table.txt": '"x" "w"\n"1" 1.5 "red car"\n"2" 2.5 "van"\n',
    "write-table-named.csv": '"x","w"\n"Mazda RX4",1.5,"red car"\n"Fiat",2.5,"van"\n',
    "write-table-unquoted.tsv": "x\tw\nfirst\t1.5\tred car\nsecond\t2.5\tvan\n",
    "write-table-subset.csv": "x,w\n51,1.5,red car\n7,2.5,van\n",
    "write-csv.csv": '"","x","w"\n"1",1.5,"red car"\n"2",2.5,"van"\n',
    "write-csv2.csv": '"";"x";"w"\n"1";1,5;"red car"\n"2";2,5;"van"\n',
}


@ON_ONE_AND_TWO
def test_spaces_with_a_tab_and_row_names_give_the_clean_rows(run, tmp_path, ranks):
    names = write(tmp_path, LAYOUTS)
    write(
        tmp_path, {"split.csv": "x,w\n1,5,van\n2,5,van\n", "unquoted.csv": "x,w\n1,a, b\n2,c, d\n"}
    )
    write(tmp_path, {"quoted.csv": 'w,x\n"A",1,5\n"B",2,75\n'})

    probe = Probe(run, {"x": NUMBER, "w": CATEGORY}, "--ranks", ranks, train=names)

    assert probe.vocabularies["w"][2:] == ["red car", "van"]
    want = [{"x": 1.5, "w": 2}, {"x": 2.5, "w": 3}]
    assert probe.read(*names, options=["--ranks", ranks]) == want * len(names)
    for name in ("split.csv", "unquoted.csv", "quoted.csv"):
        assert_mentions(probe.refusal(name), f"{name}:2", "3 fields")


def test_row_names_before_an_empty_last_column_do_not_pass_for_a_column(run, tmp_path):
    files = {
        "named.csv": '"row","x","y"\n"1",50,\n"2",60,\n',
        "trailing-commas.csv": '"x","y"\n"50","1",\n"60","2",\n',
    }
    names = write(tmp_path, files)
    write(tmp_path, {"either.csv": '"x","y"\n"1",50,\n"2",60,\n'})

    probe = Probe(run, {"x": NUMBER}, train=names)

    assert probe.column("x", *names) == [50, 60] * 2
    assert_mentions(probe.refusal("either.csv"), "either.csv:1", "row name", "delimiter")


def test_row_names_beside_one_column_and_a_tab_with_no_header(run, tmp_path):
    write(tmp_path, {"one.txt": '"x"\n"1" 5\n"2" 7\n', "bare.data": '3.0   1.0\t"a b"\n6   2\tc\n'})

    assert run(Probe.job(tmp_path, {"x": NUMBER}, train="one.txt")).losses == [6]
    bare = Probe.job(tmp_path, {"x": NUMBER}, train="bare.data", columns=["y", "x", "w"])
    assert run(bare).losses == [1.5]


def test_new_finds_the_columns_of_these_layouts(run, tmp_path):
    for name in write(tmp_path, LAYOUTS):
        spec = yaml.safe_load(run.cli("new", name, "--label", "w", "--out", "-").stdout)
        columns = spec["data"]["features"]["numbers"]["columns"]
        assert columns == (["y", "x", "n"] if name.endswith(".data") else "x"), name


def test_a_header_of_several_rows_is_named_as_the_cause(run, tmp_path):
    sales = pd.DataFrame({"town": [*"aabbcc"], "year": [2020, 2021] * 3, "price": range(6)})
    grouped = sales.groupby("town").agg({"price": ["mean", "max"], "year": ["min"]})
    grouped.to_csv(tmp_path / "named.csv")
    grouped.to_csv(tmp_path / "bare.csv", index=False)
    grouped.reset_index(drop=True).to_csv(tmp_path / "numbered.csv", sep=";")
    sales.pivot(index="town", columns="year", values=["price"]).to_csv(tmp_path / "pivot.csv")

    for name in ("named.csv", "bare.csv", "numbered.csv", "pivot.csv"):
        for label in ("price", "year", "max"):
            message = run.cli("new", name, "--label", label, expect=2).stderr
            assert_mentions(message, f"{name}:", "the header has several rows")
    job = Probe.job(tmp_path, {"price": NUMBER}, train="named.csv")
    assert_mentions(run.refused(job), "the header has several rows")


@ON_ONE_AND_TWO
def test_every_row_gives_a_line_even_an_empty_one(run, tmp_path, ranks):
    files = {
        "table.csv": "x,w\n1,a\n,\n\n2,b\n",
        "table.tsv": "x\tw\n1\ta\n\t\n2\tb\n",
        "column.csv": "x\n1\n\n2\n\n\n",
        "quoted.csv": 'x\n1\n""\n2\n',
        "rows.jsonl": '{"x": 1}\n{}\n\n{"x": 2}\n',
    }
    names = [*write(tmp_path, files), "rows.parquet"]
    pd.DataFrame({"x": [1, None, 2]}).to_parquet(tmp_path / "rows.parquet")
    write(tmp_path, {"partly.csv": "x,w\n,a\n"})
    options = ["--ranks", ranks]
    strict = Probe(run, {"x": NUMBER}, train="table.csv")
    filling = Probe(run, {"x": {"number": {"missing": 9}}}, train="table.csv")

    # The evaluation comes first, so that its prepared rows are in the cache.
    assert_close(run.evaluate(filling.result, "--data", "table.csv")["loss"], 1.5)
    assert filling.column("x", "table.csv") == [1, 9, 2]
    assert filling.column("x", *names, options=options) == [1, 9, 2] * len(names)
    assert strict.read(*names, options=options) == [{"x": 1}, None, {"x": 2}] * len(names)
    warnings = run.cli("predict", strict.result.directory, "--data", "table.csv").stderr
    assert_mentions(warnings, "table.csv:3", "null")
    assert_mentions(strict.refusal("partly.csv"), "partly.csv:2")


def test_a_blank_line_is_a_vector_of_zeros_in_libsvm_without_labels(run, tmp_path):
    write(tmp_path, {"train.libsvm": "1 1:1\n\n1 2:1\n", "new.libsvm": "# new\n1:3\n\n2:4\n\n"})
    probe = Probe(run, {"features": {"sparse": {"size": 2}}}, train="train.libsvm")

    assert probe.column("features", "train.libsvm") == [[1, 0], [0, 1]]
    assert probe.column("features", "new.libsvm") == [[3, 0], [0, 0], [0, 4]]
