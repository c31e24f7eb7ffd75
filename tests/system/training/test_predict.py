"""A trained model predicts on raw rows, is evaluated on them, and starts another job."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from comparisons import assert_close
from harness import assert_mentions
from inputs import write_csv, write_jsonl
from jobs import ID, NUMBER, layer, loss, make_job, reuse
from outputs import Output

KINDS = ["cat", "dog", 'ee"l']


def animals(count, seed):
    random = np.random.default_rng(seed)
    size = random.normal(5000, 1000, count).round(1)
    return {
        "town": random.choice(["007", "7", "Oslo"], count).tolist(),
        "size": size.tolist(),
        "kind": random.choice(KINDS, count).tolist(),
        "tame": random.choice(["no", "yes"], count).tolist(),
        "price": (3 * size + 20_000).tolist(),
    }


def animal_job(path, **model):
    scaled = {"number": {"scale": "standard"}}
    classes = {"label": {}}
    return make_job(
        {
            "town": {"category": {}},
            "size": scaled,
            "kind": classes,
            "tame": classes,
            "price": scaled,
        },
        [
            layer("embedding", "towns", "town", output_dim=2),
            layer("concatenate", "joined", "towns", "size"),
            layer("dense", "kinds", "joined", units=3, kernel_regularizer={"l2": 0.1}),
            layer("dense", "is_tame", "joined", units=1, activation="sigmoid"),
            layer("dense", "cost", "joined", units=1),
        ],
        [
            loss("sparse_categorical_crossentropy", "kinds", "kind", from_logits=True),
            loss("binary_crossentropy", "is_tame", "tame", metrics="accuracy"),
            loss("mse", "cost", "price", metrics="rmse"),
        ],
        data={"train": path, "eval": path},
        model=model,
        train={"batch_size": 7},
    )


def by_hand(result, trained, rows):
    """Computes the predictions in NumPy, with the vocabulary and statistics of `trained`."""
    weights = result.weights
    towns = json.loads((result.directory / "vocabularies.json").read_text())["town"]
    ids = [towns.index(town) if town in towns else 1 for town in rows["town"]]
    size = (np.array(rows["size"]) - np.mean(trained["size"])) / np.std(trained["size"])
    joined = np.column_stack([weights["towns/embeddings"][ids], size])
    kinds, tame, cost = (
        joined @ weights[f"{name}/kernel"] + weights[f"{name}/bias"]
        for name in ("kinds", "is_tame", "cost")
    )
    return {
        "kinds": np.exp(kinds) / np.exp(kinds).sum(axis=1, keepdims=True),
        "tame": 1 / (1 + np.exp(-tame[:, 0])),
        "cost": cost[:, 0] * np.std(trained["price"]) + np.mean(trained["price"]),
    }


def as_arrays(predictions):
    for row in predictions:
        for output in (row["kinds"], row["is_tame"]):
            chances = output["probabilities"]
            assert output["class"] == next(iter(chances))
            assert list(chances.values()) == sorted(chances.values(), reverse=True)
    return {
        "kinds": [[row["kinds"]["probabilities"][kind] for kind in KINDS] for row in predictions],
        "tame": [row["is_tame"]["probabilities"]["yes"] for row in predictions],
        "cost": [row["cost"] for row in predictions],
    }


@pytest.fixture
def trained(tmp_path):
    rows = animals(40, seed=0)
    write_jsonl(tmp_path / "train.jsonl", rows)
    return rows


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared") / "animals"


@pytest.fixture
def result(run, trained, shared_folder, tmp_path):
    """Gives each test its own copy of a run of `animal_job`, which only the first one trains."""
    if not shared_folder.exists():
        shutil.copytree(run(animal_job("train.jsonl")).directory, shared_folder)
    return Output(shutil.copytree(shared_folder, tmp_path / "animals"))


def test_a_moved_model_predicts_raw_rows_in_order_on_any_mesh(run, trained, tmp_path):
    result = run(animal_job("train.jsonl"))
    # These are more rows than `predict` groups by length at once.
    rows = animals(9000, seed=1)
    rows["town"][3] = "new"
    write_csv(tmp_path / "new.csv", {"Size": rows["size"], "town": rows["town"]})
    want = by_hand(result, trained, rows)
    moved = tmp_path / "elsewhere"
    moved.mkdir()
    for name in ("model.json", "model.safetensors", "program.gmp", "vocabularies.json"):
        shutil.move(result.directory / name, moved)
    for path in (result.directory, tmp_path / "cache"):
        shutil.rmtree(path)
    (tmp_path / "train.jsonl").unlink()
    split = ["--set", 'layout.map={match: ".*/(kernel|embeddings)", dims: [model, unsharded]}']

    for options in ([], ["--mesh", "data=2,model=2", "--set", "train.batch_size=999", *split]):
        assert_close(as_arrays(run.predict(moved, "--data", "new.csv", *options)), want)


def test_rows_can_be_typed_or_piped(run, result, trained, tmp_path):
    rows = {"town": ["007", "a=b"], "size": [4000, 6000.5]}
    typed = ["--input=town=007", "--input=size=4000", "--input=size=6000.5", "--input=town=a=b"]

    with write_csv(tmp_path / "piped", rows).open() as file:
        piped = run.predict(result, "--data", "-", "--ranks", 3, stdin=file)
    with subprocess.Popen(["cat", tmp_path / "piped"], stdout=subprocess.PIPE) as cat:
        assert_close(
            as_arrays(run.predict(result, "--data", "/dev/stdin", stdin=cat.stdout)),
            as_arrays(piped),
        )
    first = run.predict(result, *typed, "--top", 1)[0]

    assert_close(as_arrays(piped), by_hand(result, trained, rows))
    assert_close(as_arrays(run.predict(result, *typed)), as_arrays(piped))
    assert list(first["kinds"]["probabilities"]) == [piped[0]["kinds"]["class"]]
    lacking = run.cli("predict", result.directory, "--input=town=7", expect=2)
    assert_mentions(lacking.stderr, 'no column "size"')


def test_eval_gives_the_evaluation_of_training_in_the_units_of_the_file(
    run, result, trained, tmp_path
):
    scores = run.evaluate(result, "--data", "train.jsonl", "--ranks", 2)

    assert_close(scores, result.evaluation)
    errors = by_hand(result, trained, trained)["cost"] - trained["price"]
    assert_close(scores["cost_rmse"], np.sqrt(np.mean(errors**2)))
    write_jsonl(tmp_path / "other.jsonl", trained | {"kind": ["cot", *trained["kind"][1:]]})
    refusal = run.cli("eval", result.directory, "--data", "other.jsonl", expect=2).stderr
    assert_mentions(refusal, "other.jsonl:1", '"cot"', '"cat"')


def test_new_files_are_read_like_those_of_training_or_on_their_own_terms(run, tmp_path):
    (tmp_path / "train.dat").write_bytes("é::1.000::1\nb::2.000,5::3\n".encode("cp1252"))
    (tmp_path / "own.csv").write_text("x,w\n1000,é\n2000.5,b\n")
    job = make_job(
        {"w": {"category": {}}, "x": {"number": {"scale": "standard"}}, "y": NUMBER},
        [
            layer("embedding", "words", "w", output_dim=1),
            layer("add", "sum", "words", "x"),
        ],
        [loss("mse", "sum")],
        data={"train": "train.dat", "columns": [*"wxy"], "thousands": ".", "encoding": "cp1252"},
    )
    result = run(job)

    alike, own = (run.predict(result, "--data", name) for name in ("train.dat", "own.csv"))

    table = result.weights["words/embeddings"][:, 0]
    assert_close([row["sum"] for row in alike], [table[3] - 1, table[2] + 1])
    assert own == alike


def test_a_prediction_does_not_depend_on_other_rows_even_without_a_mask(run, tmp_path):
    lists = [[1], [2, 3, 4, 1], [4, 4], [3]]
    write_jsonl(tmp_path / "train.jsonl", {"ids": lists, "y": [0, 1, 0, 1]})
    job = make_job(
        {"ids": ID, "y": NUMBER},
        [
            layer("embedding", "table", "ids", output_dim=1),
            layer("position_embedding", "places", "table"),
            layer("add", "sum", "table", "places"),
            layer("global_average_pooling1d", "mean"),
        ],
        [loss("mse", "mean")],
    )
    result = run(job)

    rows = run.predict(result, "--data", "train.jsonl", "--ranks", 2)

    table, places = (result.weights[f"{name}/embeddings"][:, 0] for name in ("table", "places"))
    assert_close(
        [row["mean"] for row in rows], [np.mean(table[i] + places[: len(i)]) for i in lists]
    )


def test_libsvm_needs_no_labels_and_may_have_new_indices(run, tmp_path):
    (tmp_path / "train.libsvm").write_text("+1 1:1 3:2\n-1 2:1\n")
    (tmp_path / "new.libsvm").write_text("3:1 9:5\n2:2\n")
    job = make_job(
        {"features": {"sparse": {}}, "label": NUMBER},
        [layer("dense", "p", "features", units=1, use_bias=False)],
        [loss("binary_crossentropy", "p", "label", from_logits=True)],
        data={"train": "train.libsvm"},
    )
    result = run(job)

    process = run.cli("predict", result.directory, "--data", "new.libsvm")

    logits = result.weights["p/kernel"][[2, 1], 0] * [1, 2]
    got = [json.loads(line)["p"] for line in process.stdout.splitlines()]
    assert_close(got, 1 / (1 + np.exp(-logits)))
    assert_mentions(process.stderr, "left out 1 value", "3 indices")


def test_a_model_that_does_not_fit_one_rank_gets_several(run, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", {"id": [0, 999_999, 5], "y": [1, 2, 3]})
    job = make_job(
        {"id": ID, "y": NUMBER},
        [layer("embedding", "table", "id", output_dim=8), layer("dense", "out", units=1)],
        [loss("mse", "out")],
        checkpoint={"enabled": False},
    )
    result = run(job)
    arguments = ["predict", result.directory, "--data", "train.jsonl"]
    small = ["--set", "resources.host_memory=20MB"]

    spread = run.cli(*arguments, *small)

    assert_mentions(spread.stderr, "trying again with 2 ranks")
    got, want = (
        [json.loads(line)["out"] for line in p.stdout.splitlines()]
        for p in (spread, run.cli(*arguments))
    )
    assert_close(got, want)
    assert_mentions(run.cli(*arguments, *small, "--ranks", 1, expect=2).stderr, "does not fit")


def test_a_cluster_predicts_with_a_model_that_it_cannot_see(
    run, result, cluster, trained, tmp_path
):
    local = run(animal_job("train.jsonl", weights=result.directory))
    cluster.secure().start(workers=2)

    remote = cluster.cli(
        "predict", result.directory, "--data", "train.jsonl", "--on-cluster", "--ranks", 2
    )
    later = cluster.submit(animal_job("train.jsonl", weights=result.directory), "--wait")

    rows = [json.loads(line) for line in remote.stdout.splitlines()]
    assert_close(as_arrays(rows), by_hand(result, trained, trained))
    assert_close(cluster.output(later).losses, local.losses)


def test_ranks_on_gpus_predict_the_same(run, result, sandbox, trained):
    sandbox.use_gpu_doubles(2)

    rows = run.predict(result, "--data", "train.jsonl", "--ranks", 2, "--set=resources.device=cuda")

    assert_close(as_arrays(rows), by_hand(result, trained, trained))


def test_a_folder_that_is_no_whole_model_is_refused(run, result, tmp_path):
    folder = result.directory
    manifest = json.loads((folder / "model.json").read_text())

    for name, content, parts in [
        ("vocabularies.json", '{"town": ["", ""]}', ["vocabularies.json", "words"]),
        ("program.gmp", "\x08\x09", ["program.gmp", "version 9"]),
        ("model.json", json.dumps(manifest | {"version": 9, "new": 1}), ["version 9", "newer"]),
        ("model.json", "{", ["model.json", "damaged"]),
    ]:
        before = (folder / name).read_bytes()
        (folder / name).write_text(content)
        assert_mentions(run.cli("predict", folder, "--data=train.jsonl", expect=2).stderr, *parts)
        (folder / name).write_bytes(before)
    assert "no trained model" in run.cli("eval", tmp_path, "--data=train.jsonl", expect=2).stderr


def test_a_job_that_starts_from_a_model_keeps_its_vocabularies_and_statistics(
    run, result, trained, tmp_path
):
    rows = animals(6, seed=2) | {"town": ["Oslo"] * 5 + ["new"], "kind": ["dog"] * 6}
    path = write_csv(tmp_path / "later.csv", rows)
    still = ["--set", "optimizer.sgd.learning_rate=0"]

    for weights in (result.directory, result.model_path):
        second = run(animal_job(path, weights=weights), *still)
        assert_close(as_arrays(run.predict(second, "--data", path)), by_hand(result, trained, rows))

    job = animal_job(path, weights=result.directory)
    write_csv(path, rows | {"kind": ["ant"] * 6})
    assert_mentions(run.refused(job), "later.csv:2", '"ant"', "classes of the model")


def test_a_job_that_starts_from_a_model_is_told_what_it_does_not_keep(run, result):
    job = animal_job("train.jsonl", weights=result.directory)
    features = job["data"]["features"]
    assert "warning" not in run.check(job).stdout

    features["bulk"] = features["size"] | {"column": "size"}
    features["size"] = features["size"] | {"columns": ["price"]}
    features["price"] = {"number": {"scale": "min_max"}, "from_model": False}
    warnings = run.check(job).stdout.partition("warning")[2]

    assert_mentions(warnings, '"size" differs')
    assert '"price"' not in warnings
    del features["size"]
    job["model"]["layers"][1]["inputs"] = ["towns", "bulk"]
    assert_mentions(run.check(job).stdout, 'no feature is named "size"')


def mirror_job(attends):
    """Learns to write words backwards."""
    letters = {"split": "characters", "vocabulary_of": "word"}
    ending = [layer("lstm", "decoder", "seen", units=48, return_sequences=True)]
    ending[0]["initial_state"] = ["encoder.h", "encoder.c"]
    if attends:
        ending += [
            layer("multi_head_attention", "looked", "decoder", "encoder", num_heads=1, key_dim=8),
            layer("add", "both", "decoder", "looked"),
        ]
    return make_job(
        {
            "word": {"text": {"split": "characters"}},
            "mirror": {"text": letters | {"end": True} | ({"length": 6} if attends else {})},
            "before": {"shifted": {"of": "mirror"}},
        },
        [
            layer("embedding", "letters", "word", output_dim=16, mask_zero=True),
            layer("lstm", "encoder", units=48, return_sequences=True, return_state=True),
            reuse("letters", "seen", "before"),
            *ending,
            layer("dense", "next", units=8),
        ],
        [loss("sparse_categorical_crossentropy", "next", "mirror", from_logits=True)],
        data={"train": "words.csv", "shuffle": True},
        optimizer={"adam": {"learning_rate": 0.02}},
        train={"batch_size": 16, "steps": 300},
    )


@pytest.mark.parametrize("attends", [False, True], ids=["states", "attention and a fixed length"])
def test_a_decoder_generates_from_its_start_to_its_end(run, sandbox, tmp_path, attends):
    words = ["a", "é", "ab", "bé", "abc", "cab", "éca", "abcé", "écba", "bbaa"]
    mirrors = [word[::-1] for word in words]
    write_csv(tmp_path / "words.csv", {"word": words, "mirror": mirrors})
    write_csv(tmp_path / "bare.csv", {"word": words})
    write_csv(tmp_path / "wrong.csv", {"word": words, "mirror": ["aa", "", "b?", *mirrors[3:]]})
    result = run(mirror_job(attends))

    def generated(*options):
        return [
            row["next"] for row in run.predict(result, "--data=bare.csv", "--generate", *options)
        ]

    assert generated() == mirrors
    assert generated("--mesh", "data=3", "--max-tokens", 2) == [text[:2] for text in mirrors]
    scores = run.evaluate(result, "--data=wrong.csv", "--generate", "--ranks", 2)
    assert scores["exact_match"] == 0.7
    assert_mentions(
        run.cli("predict", result.directory, "--data=bare.csv", expect=2).stderr, '"mirror"'
    )
    sandbox.use_gpu_doubles(2)
    assert generated("--ranks", 2, "--set=resources.device=cuda") == mirrors


def test_only_a_decoder_generates(run, result):
    refusal = run.cli("predict", result.directory, "--data=train.jsonl", "--generate", expect=2)

    assert_mentions(refusal.stderr, "to generate", "shifted")
