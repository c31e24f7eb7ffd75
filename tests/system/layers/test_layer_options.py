"""Options that do not suit a layer's input are refused with the layer's name and the cause."""

import numpy as np
import pytest

import gradmesh
from harness import assert_mentions
from jobs import ID, NUMBER, layer, loss, make_job
from python_client import home  # noqa: F401

TABLE = {"x": np.ones((2, 4, 3)), "ids": [[1, 2], [3, 0]], "y": [1.0, 2.0]}


def operation(function, *inputs, **options):
    return layer("operation", "odd", "x", *inputs, function=function, **options)


CASES = [
    ([layer("slice", "odd", "x", index="0")], "must keep all the rows"),
    ([layer("slice", "odd", "x", index=":, 1:2:0")], 'the item "1:2:0"'),
    ([layer("slice", "odd", "x", index=":, 4")], "selects nothing"),
    ([layer("slice", "odd", "x", index=":, 0, 0, 0")], "too many items"),
    ([operation("multiplied", x2=2)], '"multiply"'),
    ([operation("add")], "it takes 2 inputs, but has 1"),
    ([operation("add", "ids")], "equally many dimensions"),
    ([operation("add", x2=[1, 2])], "an operand with shape [2] do not fit"),
    ([operation("sum", axis=0)], "axis 0 holds the rows"),
    ([operation("log", x1=2)], "takes no constants"),
    ([layer("normalization", "odd", "x", mean=[1, 2], variance=1)], "its mean has 2 values"),
    ([layer("normalization", "odd", "x")], "so the model needs weights"),
    ([layer("discretization", "odd", "x", bin_boundaries=[2, 1])], "in increasing order"),
    ([layer("category_encoding", "odd", "ids", num_tokens=3)], "only ids from 0 to 2"),
    ([layer("permute", "odd", "x", dims=[1, 1])], "each axis from 1 to 2"),
    (
        [
            layer("slice", "first", "ids", index=":, 0"),
            layer("embedding", "odd", "first", output_dim=2),
        ],
        "state input_dim",
    ),
]


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize(("layers", "words"), CASES, ids=[case[1] for case in CASES])
def test_options_that_do_not_fit_are_refused(layers, words):
    head = [layer("flatten", "flat", "odd"), layer("dense", "out", "flat", units=1)]
    features = {"x": NUMBER, "ids": ID, "y": NUMBER}
    job = make_job(features, layers + head, [loss("mse", "out")], data={"train": TABLE})

    with pytest.raises(gradmesh.BadInputError) as caught:
        gradmesh.run(gradmesh.Job(**job), progress=False)

    assert_mentions(str(caught.value), '"odd', words)
