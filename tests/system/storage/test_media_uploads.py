"""Images reach a cluster in packs or from a bucket, and a table names only what a job may read."""

import pytest

import gradmesh
from harness import assert_mentions
from inputs import write_csv
from media_files import class_folders, classifier, encoded, picture, write_files
from outputs import Output
from python_client import home  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def pets(tmp_path):
    """Writes a folder of images, and beside it a table that names them in the same order."""
    folder = class_folders(tmp_path / "laptop/pets")
    (folder / "dog/5.jpg").rename(folder / "dog/_DSC5.jpg")
    names = sorted(path.relative_to(folder.parent) for path in folder.glob("*/*"))
    write_csv(folder.with_suffix(".csv"), {"image": names, "label": [n.parent.name for n in names]})
    return folder


def uploads(cluster):
    return sorted(cluster.storage.glob("uploads/*/*"))


def test_both_clients_upload_folders_and_the_files_of_tables_in_the_same_packs(
    cluster, run, pets, tmp_path
):
    want = run(classifier(pets))
    (tmp_path / "root").mkdir()
    cluster.start(workers=1, options=["--allow-root", tmp_path / "root"])
    sources = [pets, pets.with_suffix(".csv"), f"{pets}/*/*.jpg"]
    for source in sources:
        assert cluster.output(cluster.submit(classifier(source), "--wait")).losses == want.losses
    # Each source has one file by itself, and one pack. The glob has those of the folder.
    sent = uploads(cluster)
    assert len(sent) == 4

    with gradmesh.Client(cluster.address) as client:
        for source in sources:
            job_id = client.submit(gradmesh.Job(**classifier(source)))
            client.wait(job_id)
            assert cluster.output(job_id).losses == want.losses
    assert uploads(cluster) == sent
    on_cluster = cluster.cli("predict", want.directory, "--data", pets, "--on-cluster").stdout
    assert on_cluster == run.cli("predict", want.directory, "--data", pets).stdout


def test_a_folder_may_have_more_files_than_a_job_may_have_uploads(cluster, tmp_path):
    dots = [encoded(picture(i, 1, 1)) for i in range(2)]
    write_files(tmp_path / "dots", {f"{i % 2}/{i}.png": dots[i % 2] for i in range(10_100)})
    cluster.start(workers=1)
    job = classifier("dots", {"size": 1}, train={"batch_size": 10_100})
    output = cluster.output(cluster.submit(job, "--upload", "--wait"))
    assert output.rows_by_rank == [10_100]
    assert 3 < len(uploads(cluster)) < 30


def test_a_table_cannot_name_what_its_account_may_not_read_or_upload(cluster, pets, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    cluster.start(workers=1, options=["--allow-root", root])

    def failure(table, path):
        write_csv(table, {"image": [path], "label": ["cat"]})
        submit = cluster.start_cli("submit", cluster.sandbox.job_file(classifier(table)), "--wait")
        assert submit.wait() != 0
        return submit.stderr

    (root / "link.jpg").symlink_to(pets / "cat/0.jpg")
    for path in (pets / "cat/0.jpg", "../laptop/pets/cat/0.jpg", "link.jpg"):
        assert_mentions(failure(root / "rows.csv", path), "rows.csv:2", "leads outside the folders")
    assert uploads(cluster) == []
    (tmp_path / "private.key").write_text("not an image")
    assert "leads outside the folders" in failure(tmp_path / "rows.csv", "private.key")
    assert [path.read_text() for path in uploads(cluster)] == [(tmp_path / "rows.csv").read_text()]


def test_images_and_their_cache_may_be_in_a_bucket(cluster, bucket, run, pets, tmp_path):
    want = run(classifier(pets)).losses
    for path in [*pets.glob("*/*"), pets.with_suffix(".csv")]:
        bucket.write(f"data/{path.relative_to(pets.parent)}", path.read_bytes())
    cluster.storage = bucket / "storage"
    cluster.start(workers=1, options=["--database", tmp_path / "db"])
    for source in (bucket / "data/pets", bucket / "data/pets.csv", pets):
        job_id = cluster.submit(classifier(source), "--wait")
        folder = bucket.download(f"storage/jobs/{job_id}", tmp_path / f"job-{job_id}")
        assert Output(folder).losses == want
