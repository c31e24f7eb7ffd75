"""A model that no one device holds is planned from the headers of its pretrained files."""

import json
import struct

import pytest
import torch

import gradmesh
from bench.encoders import encoder, encoder_job, synthetic_rows
from harness import GRADMESH

MODEL = "XLM-RoBERTa large"
LIMIT = 8_000_000_000


def write_hollow_weights(path, tensors):
    """Writes a safetensors file whose data is a hole, which takes no room on the disk."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 4 * tensor.numel()
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    return path


def test_xlm_roberta_large_is_planned_onto_eight_devices_of_8_gb(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADMESH_CACHE", sandbox.environment["GRADMESH_CACHE"])
    with torch.device("meta"):
        module = encoder(MODEL)
    weights = write_hollow_weights(tmp_path / "model.safetensors", module.state_dict())
    rows = synthetic_rows(MODEL, count=256, length=512)
    job = encoder_job(module.to_empty(device="cpu"), rows, batch_size=256, weights=weights).replace(
        train={"precision": "mixed_bfloat16"}, resources={"device": "cuda", "device_memory": LIMIT}
    )

    planned = gradmesh.check(job, ranks=8, program=GRADMESH).details

    ranks = planned.estimate.ranks
    parameters = sum(parameter.numel() for parameter in module.parameters())
    assert len(ranks) == 8
    assert max(rank.total for rank in ranks) <= LIMIT
    assert sum(rank.slots for rank in ranks) >= 8 * parameters
    # Each rank runs its 32 rows at once, whose activations would not fit if they were kept.
    assert planned.plan.recomputes
    assert planned.plan.micro_batch_rows == 0
    with pytest.raises(gradmesh.BadInputError, match="does not fit on 1 rank"):
        gradmesh.check(job, ranks=1, program=GRADMESH)
