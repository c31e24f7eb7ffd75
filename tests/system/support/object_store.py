"""A real S3 server for the tests, and access to its buckets that does not go through gradmesh."""

import os
import signal
import subprocess
from functools import cached_property
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from harness import reserved_port, wait_for

ACCESS_KEY = "AKIAGRADMESHTESTKEY0"
SECRET_KEY = "a-secret-that-no-log-may-show"
# This port is bound but takes no connections, for as long as the tests run.
CLOSED_PORT = reserved_port()


def settings_for(endpoint):
    """Returns the variables with which the AWS SDK calls this endpoint and nothing else."""
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return {
        "no_proxy": ",".join(filter(None, [unproxied, urlsplit(endpoint).hostname])),
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def without_any_store():
    return settings_for(f"http://127.0.0.1:{CLOSED_PORT.getsockname()[1]}")


def arrow_files():
    # Only tests with a bucket should pay for this import, and the GPU kit's host may lack it.
    from pyarrow import fs

    return fs


class ObjectStore:
    """Runs MinIO on loopback. A restart keeps the address and the objects."""

    def __init__(self, directory):
        self.directory = directory
        self.unfinished_uploads = directory / "objects/.minio.sys/multipart"
        self._port = reserved_port()
        self.address = f"127.0.0.1:{self._port.getsockname()[1]}"
        self.environment = settings_for(f"http://{self.address}")
        self._numbers = count(1)
        self._shell = ()
        self._server = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._port.close()

    @cached_property
    def files(self):
        return arrow_files().S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region="us-east-1",
            endpoint_override=self.environment["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )

    def move_to_host(self, shell, host):
        """Restarts the server on a host of a Network, under TLS, and returns its certificate.

        The test's own process can then no longer reach it.
        """
        self.stop()
        (folder := self.directory / ".minio/certs").mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [
                *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=store"),
                *("-addext", f"subjectAltName=IP:{host}"),
                *("-keyout", folder / "private.key", "-out", folder / "public.crt"),
            ],
            check=True,
            capture_output=True,
        )
        self._shell, self.address = shell, f"{host}:9000"
        self.environment = settings_for(f"https://{self.address}")
        self.start()
        return folder / "public.crt"

    def start(self):
        program = Path(os.environ["GRADMESH_DEPLOY_TOOLS"]) / "minio"
        log = self.directory / "server.log"
        with log.open("w") as output:
            self._server = subprocess.Popen(
                [*self._shell, program, "server", "objects", "--address", self.address],
                cwd=self.directory,
                env={
                    "PATH": os.defpath,
                    "HOME": str(self.directory),
                    "MINIO_ROOT_USER": ACCESS_KEY,
                    "MINIO_ROOT_PASSWORD": SECRET_KEY,
                    "MINIO_BROWSER": "off",
                    # These two save processor time.
                    "MINIO_SCANNER_SPEED": "slowest",
                    "GOGC": "400",
                    # The server would otherwise ask its makers for a newer release.
                    "MINIO_UPDATE": "off",
                    # This lets it use a folder on the disk of the operating system.
                    "MINIO_CI_CD": "on",
                },
                stdout=output,
                stderr=output,
            )

        def is_ready():
            assert self._server.poll() is None, log.read_text()
            return "API: " in log.read_text()

        wait_for(is_ready, "the object store to start")

    def stop(self):
        self._server.send_signal(signal.SIGKILL)
        self._server.wait()

    def new_bucket(self):
        name = f"bucket-{next(self._numbers)}"
        self.files.create_dir(name)
        return Bucket(self.files, name)


class Bucket:
    """One bucket. `bucket / key` is the URL of a key."""

    def __init__(self, files, name):
        self.files, self.name = files, name

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def write(self, key, contents):
        """Stores bytes or the file at a Path, and returns the object's URL."""
        with self.files.open_output_stream(f"{self.name}/{key}", compression=None) as stream:
            stream.write(contents.read_bytes() if isinstance(contents, Path) else contents)
        return self / key

    def read(self, key):
        with self.files.open_input_file(f"{self.name}/{key}") as stream:
            return stream.read()

    def remove(self, key):
        self.files.delete_file(f"{self.name}/{key}")

    def keys(self, folder=""):
        """Returns the keys of all objects in a folder, sorted."""
        path = f"{self.name}/{folder}"
        selector = arrow_files().FileSelector(path, allow_not_found=True, recursive=True)
        found = [info for info in self.files.get_file_info(selector) if info.is_file]
        return sorted(info.path.removeprefix(f"{self.name}/") for info in found)

    def download(self, folder, target):
        """Copies a folder of the bucket to the Path `target`, and returns that."""
        for key in self.keys(folder):
            path = target / Path(key).relative_to(folder)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.read(key))
        return target
