"""A cluster keeps all of its storage in a bucket."""

from harness import Output
from recovery import sturdy_job


def test_a_job_trains_from_a_bucket_into_a_bucket(cluster, bucket, tmp_path):
    job = sturdy_job(tmp_path, steps=450)
    url = bucket.write("data/pairs.jsonl", job["data"]["train"])
    job["data"] |= {"train": bucket / "data/*.jsonl", "eval": url}
    cluster.storage = bucket / "storage"
    cluster.start(options=["--database", tmp_path / "db", "--cache", tmp_path / "cache"])
    job_id = cluster.submit(job, "--wait")
    print(bucket.keys("storage"))
    got = Output(bucket.download(f"storage/jobs/{job_id}", tmp_path / "got"))
    print((got.directory / "job.log").read_text())
    assert len(got.steps) == 450
    assert got.weights
