"""Provides the fixtures, jobs and tokenizer that the tests of the Python client share."""

import sys
import textwrap
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest

import gradmesh
from harness import GRADMESH, ROOT

WORDS = ["good", "fine", "bad", "poor", "film", "a", "very"]


@pytest.fixture
def home(sandbox, monkeypatch):
    """Makes the test's own process a user of the sandbox, and returns its working folder."""
    sandbox.environment |= {
        "GRADMESH": str(GRADMESH),
        "XDG_CACHE_HOME": str(sandbox.directory / "user-cache"),
        "PYTHONPATH": f"{ROOT / 'client/python'}:{ROOT / 'tests/system/support'}",
    }
    for name in ("COORDINATOR", "CONFIG", "CA", "TOKEN"):
        monkeypatch.delenv(f"GRADMESH_{name}", raising=False)
    for name, value in sandbox.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(sandbox.directory)
    return sandbox.directory


def staged_entries(home):
    return sorted(path.name.split("-")[0] for path in home.glob("user-cache/gradmesh/staged/*"))


def start_python(sandbox, code):
    return sandbox.start(sys.executable, "-c", textwrap.dedent(code))


def line_table():
    x = np.array([-2, -1, 1, 2], np.float32)
    return {"x": x, "y": 2 * x + 1}


def line_in_memory(steps=5):
    """Returns the job `jobs.line_job`, with its points in memory."""
    return gradmesh.Job(
        name="line",
        data={
            "train": line_table(),
            "eval": line_table(),
            "shuffle": False,
            "features": {"x": "number"},
        },
        model={"layers": {"name": "line", "inputs": "x", "dense": {"units": 1}}},
        losses={"label": "y", "loss": "mse", "metrics": "rmse"},
        optimizer={"sgd": {"learning_rate": 0.1}},
        train={"batch_size": 4, "steps": steps},
        eval={"every_steps": 100},
    )


def staged(job, folder):
    """Returns the job file that the engine would get, and the rows of its first training file."""
    from gradmesh.staging import stage
    from gradmesh.staging.folder import StagingFolder
    from gradmesh.staging.rows_file import read_blocks

    with ExitStack() as held:
        staging = StagingFolder(folder / "staging", held)
        sections = stage(job, staging, folder / "job.json").sections()
    blocks = read_blocks(folder / sections["data"]["train"][0])
    return sections, [row for block in blocks for row in pa.table(block.columns).to_pylist()]


def tiny_tokenizer(**options):
    """The pad id is 3, so that padding with 0 would show."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: i for i, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A", pair="[CLS] $A [SEP]:1 $B:1", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    defaults = {"pad_token": "[PAD]", "model_input_names": ["input_ids", "attention_mask"]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **defaults | options)
