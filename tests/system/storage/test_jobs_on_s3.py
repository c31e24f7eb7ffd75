"""A cluster keeps all of its storage in a bucket."""

import json
import re

from outputs import Output
from recovery import assert_same_bits, sturdy_job


def test_a_job_in_a_bucket_resumes_past_damage_and_leaves_only_what_is_committed(
    cluster, bucket, run, tmp_path
):
    job = sturdy_job(tmp_path, steps=250, checkpoint={"keep": 2})
    on_a_disk = run(job, "--set", "train.steps=260")
    url = bucket.write("data/pairs.jsonl", job["data"]["train"])
    job["data"] |= {"train": bucket / "data/*.jsonl", "eval": url}
    cluster.storage = bucket / "storage"
    cluster.start(options=["--database", tmp_path / "db"])
    first = f"storage/jobs/{cluster.submit(job, '--wait')}"

    kept = bucket.keys(f"{first}/checkpoints")
    manifests = [key for key in kept if key.endswith("/manifest.json")]
    listed = [
        key.replace("manifest.json", file["name"])
        for key in manifests
        for file in json.loads(bucket.read(key))["manifest"]["files"]
    ]
    assert [int(re.search(r"step-(\d+)", key)[1]) for key in manifests] == [200, 250]
    assert sorted(listed + manifests) == kept
    assert all(key.endswith(".log") for key in bucket.keys(f"{first}/attempts"))

    shard = f"{first}/checkpoints/step-000000250/attempt-2/rank-1.safetensors"
    bucket.write(shard, bucket.read(shard)[:-8] + bytes(8))
    cluster.cli("submit", "--resume", 1, "--set", "train.steps=260", "--wait")

    resumed = Output(bucket.download("storage/jobs/2", tmp_path / "resumed"))
    assert "goes on from step 200" in (resumed.directory / "job.log").read_text()
    assert_same_bits(resumed, on_a_disk)
