"""The gRPC API of a coordinator with TLS and accounts, as any client sees it."""

import hashlib
import json
import re
import shutil
import signal
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import pytest
from google.protobuf import json_format
from google.protobuf.message_factory import GetMessageClass

from clusters import Cluster
from gradmesh.v1 import cluster_pb2, coordinator_pb2
from harness import DEADLINE_SECONDS, Sandbox, assert_mentions
from jobs import line_job

Code = grpc.StatusCode
SERVICES = [
    coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"],
    cluster_pb2.DESCRIPTOR.services_by_name["Cluster"],
]
METHODS = {method.name: method for service in SERVICES for method in service.methods}
# A new method fails its test until it is listed here.
ROLES = {
    name: roles
    for roles, names in {
        ("user", "admin"): """GetCluster UploadChunk SubmitJob GetJob WatchJob ListJobs ReadLog
            ReadJobFile CancelJob PauseJob ResumeJob CheckpointJob ShareJob DeleteJob
            ListWorkers""",
        ("admin",): "DrainWorker BackUpDatabase ListAccounts UpdateAccount CreateToken RevokeToken",
        ("worker",): "Report AwaitAssignments GetTask",
    }.items()
    for name in names.split()
}
QUEUE_LIMIT = 6
UPLOAD_LIMIT = 5_500_000
LIMITS = ("--queue-limit", QUEUE_LIMIT, "--upload-limit", UPLOAD_LIMIT)
LARGEST_PIECE = 2 << 20


class Caller:
    """Calls methods by name, with the fields of their requests as keywords."""

    def __init__(self, channel, token, name=None):
        self.channel, self.token, self.name = channel, token, name

    def start(self, method_name, /, **fields):
        """Returns the answer, or the stream of them."""
        method = METHODS[method_name]
        request, answer = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        path = f"/{method.containing_service.full_name}/{method_name}"
        return kind(path, request.SerializeToString, answer.FromString)(
            request(**fields),
            metadata=[("authorization", f"Bearer {self.token}")] if self.token else [],
            timeout=DEADLINE_SECONDS,
            wait_for_ready=True,
        )

    def __call__(self, method_name, /, **fields):
        """Returns the first answer."""
        answer = self.start(method_name, **fields)
        return next(answer) if METHODS[method_name].server_streaming else answer

    def code(self, method_name, /, **fields):
        try:
            self(method_name, **fields)
        except grpc.RpcError as error:
            return error.code()
        return Code.OK

    def refused(self, code, method_name, /, **fields):
        """Returns the message."""
        with pytest.raises(grpc.RpcError) as caught:
            self(method_name, **fields)
        assert caught.value.code() == code, caught.value.details()
        return caught.value.details()

    def pages(self, method_name, field, /, **fields):
        pages, token = [], ""
        while token or not pages:
            answer = self(method_name, page_token=token, **fields)
            pages.append(list(getattr(answer, field)))
            token = answer.next_page_token
        return pages

    def upload(self, content, **fields):
        """Uploads the content as one chunk, unless `fields` say otherwise."""
        answer = self("UploadChunk", **whole(content) | fields)
        return answer.received, answer.is_complete


class Service:
    """A secure cluster whose jobs may read the folder `data`."""

    def __init__(self, cluster, workers, options=()):
        self.cluster = cluster
        self.data = cluster.sandbox.directory / "data"
        self.data.mkdir()
        cluster.secure("--allow-root", self.data).start(workers, options=options)
        self.ca = cluster.secrets / "admin/ca.pem"
        self.channel = grpc.secure_channel(
            cluster.address,
            grpc.ssl_channel_credentials(self.ca.read_bytes()),
            [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)],
        )
        self.admin = Caller(self.channel, (cluster.secrets / "admin/token").read_text().strip())
        self._numbers = count(1)

    def new_account(self, role="user"):
        name = f"{role}-{next(self._numbers)}"
        self.admin("UpdateAccount", account={"name": name, "role": role})
        return Caller(self.channel, self.admin("CreateToken", account=name).token, name)

    def job(self, **sections):
        """Returns a JobText."""
        text = json.dumps(line_job(self.data, 3) | sections, default=str)
        return {"text": text, "path": str(self.data / "job.json")}


def whole(content):
    return {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content), "data": content}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A shared coordinator with no workers, so jobs stay queued. Each test has its own accounts."""
    with TemporaryDirectory() as temporary:
        cluster = Cluster(Sandbox(tmp_path_factory.mktemp("api"), Path(temporary)))
        try:
            service = Service(cluster, workers=0, options=LIMITS)
            with service.channel:
                yield service
        finally:
            cluster.stop()
            cluster.sandbox.assert_no_process_left()


@pytest.fixture
def user(service):
    return service.new_account()


@pytest.fixture(scope="module")
def by_role(service):
    return {role: service.new_account(role) for role in ("user", "admin", "worker")}


@pytest.fixture(scope="module")
def strangers(service, by_role):
    tokens = {"none": None, "wrong": "wrong"}
    for role, caller in by_role.items():
        tokens[f"altered {role}"] = caller.token[:-1] + "01"[caller.token[-1] == "0"]
        tokens[f"shortened {role}"] = caller.token[:-1]
        made = service.admin("CreateToken", account=caller.name)
        service.admin("RevokeToken", id=made.id)
        tokens[f"revoked {role}"] = made.token
    return {kind: Caller(service.channel, token) for kind, token in tokens.items()}


@pytest.mark.parametrize("method", METHODS)
def test_a_method_needs_a_valid_token(method, strangers):
    codes = {kind: caller.code(method) for kind, caller in strangers.items()}

    assert codes == dict.fromkeys(strangers, Code.UNAUTHENTICATED)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_serves_only_its_roles(method, by_role):
    served = {Code.OK, Code.INVALID_ARGUMENT, Code.NOT_FOUND, Code.FAILED_PRECONDITION}
    for role, caller in by_role.items():
        expected = served if role in ROLES[method] else {Code.PERMISSION_DENIED}
        assert caller.code(method) in expected, role


def test_revoking_a_token_ends_its_open_stream(service, user):
    made = service.admin("CreateToken", account=user.name)
    job_id = user("SubmitJob", file=service.job()).id
    stream = Caller(service.channel, made.token).start("WatchJob", id=job_id)
    assert next(stream).id == job_id

    service.admin("RevokeToken", id=made.id)

    with pytest.raises(grpc.RpcError) as caught:
        list(stream)
    assert caught.value.code() == Code.UNAUTHENTICATED
    assert user("GetJob", id=job_id).owner == user.name
    assert made.token not in service.cluster.coordinator.stderr


def grpcurl(service, *words, token=None, request=None):
    """Returns its output."""
    options = ["-cacert", service.ca]
    if token:
        options += ["-expand-headers", "-H", "authorization: Bearer ${TOKEN}"]
    if request is not None:
        options += ["-d", json.dumps(request)]
    process = service.cluster.sandbox.start(
        shutil.which("grpcurl"),
        *(*options, service.cluster.address, *words),
        env={"TOKEN": token or ""},
    )
    assert process.wait() == 0, process.stderr
    return process.stdout


def test_health_and_reflection_need_no_token(service):
    check_health = service.channel.unary_unary("/grpc.health.v1.Health/Check")
    serving = b"\x08\x01"

    assert check_health(b"", timeout=DEADLINE_SECONDS, wait_for_ready=True) == serving
    assert "gradmesh.v1.Coordinator" in grpcurl(service, "list").split()
    assert_mentions(grpcurl(service, "describe", "gradmesh.v1.Coordinator"), "rpc SubmitJob")


def test_reflection_describes_the_health_service(service):
    assert json.loads(grpcurl(service, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_grpcurl_submits_and_follows_a_job(cluster):
    service = Service(cluster, workers=1)
    with service.channel:
        token = service.new_account().token

    def call(method, **request):
        return grpcurl(service, f"gradmesh.v1.Coordinator/{method}", token=token, request=request)

    job = json.loads(call("SubmitJob", file=service.job()))
    stream = call("WatchJob", id=job["id"])

    news = json.loads("[" + stream.replace("\n}\n{", "\n},\n{") + "]")
    last = json_format.ParseDict(news[-1], coordinator_pb2.Job())
    assert (last.state, last.progress.last_step.step) == (last.SUCCEEDED, 3), last.failure


def test_jobs_come_in_pages_newest_first_and_filtered(service, user):
    labels = [{"team": "a"}, {"team": "b"}, {}, {"team": "a", "size": "s"}, {"team": "a"}]
    ids = [user("SubmitJob", file=service.job(labels=each)).id for each in labels]
    others = service.new_account()("SubmitJob", file=service.job(labels={"team": "a"})).id
    user("CancelJob", id=ids[3])

    def pages(**filters):
        found = user.pages("ListJobs", "jobs", page_size=2, owner=user.name, **filters)
        return [[ids.index(job.id) for job in page] for page in found]

    assert pages() == [[4, 3], [2, 1], [0]]
    assert pages(labels={"team": "a"}) == [[4, 3], [0]]
    assert pages(labels={"team": ""}) == [[4, 3], [1, 0]]
    assert pages(labels={"team": "a", "size": "s"}) == [[3]]
    assert pages(labels={"team": "a"}, states=["QUEUED", "PAUSED"]) == [[4, 0]]
    assert pages(states=["FAILED"]) == [[]]
    first = user("ListJobs", page_size=3)
    user("SubmitJob", file=service.job())
    second = user("ListJobs", page_size=3, page_token=first.next_page_token)
    assert [job.id for job in (*first.jobs, *second.jobs)] == [others, *reversed(ids)]


def test_workers_come_in_pages_by_name(cluster):
    service = Service(cluster, workers=0)
    for name in "bca":
        cluster.add_worker(name)

    with service.channel:
        pages = service.new_account().pages("ListWorkers", "workers", page_size=2)

    assert [[worker.name for worker in page] for page in pages] == [["a", "b"], ["c"]]


def test_accounts_come_in_pages_without_their_secrets(service, by_role):
    [everyone] = service.admin.pages("ListAccounts", "accounts")
    pages = service.admin.pages("ListAccounts", "accounts", page_size=2)

    assert pages == [everyone[start : start + 2] for start in range(0, len(everyone), 2)]
    assert {caller.name for caller in by_role.values()} < {account.name for account in everyone}
    assert {token.sha256 for account in everyone for token in account.tokens} == {""}


@pytest.mark.parametrize("method", ["ListJobs", "ListWorkers", "ListAccounts"])
def test_a_bad_page_token_is_refused(method, service):
    message = service.admin.refused(Code.INVALID_ARGUMENT, method, page_token="no such page")

    assert "page_token" in message


def test_a_request_id_makes_one_job_for_each_account(service, user):
    request = {"file": service.job(), "request_id": "once"}
    job_id = user("SubmitJob", **request).id

    assert user("SubmitJob", **request).id == job_id
    service.cluster.coordinator.stop(signal.SIGKILL)
    service.cluster.start_coordinator(*LIMITS)
    assert user("SubmitJob", **request).id == job_id
    assert service.new_account()("SubmitJob", **request).id != job_id
    assert [job.id for job in user("ListJobs", owner=user.name).jobs] == [job_id]
    too_long = request | {"request_id": "x" * 129}
    assert "128 bytes" in user.refused(Code.INVALID_ARGUMENT, "SubmitJob", **too_long)


def test_an_upload_goes_on_where_it_was_and_ignores_pieces_out_of_place(user):
    content = b"0123456789"

    assert user.upload(content, data=b"") == (0, False)
    assert user.upload(content, data=content[:4]) == (4, False)
    assert user.upload(content, data=content[:4]) == (4, False)
    assert user.upload(content, data=content[6:], offset=6) == (4, False)
    assert user.upload(content, data=b"") == (4, False)
    assert user.upload(content, data=content[4:], offset=4) == (10, True)
    assert user.upload(content, data=b"") == (10, True)
    assert user.upload(b"") == (0, True)


def test_an_upload_with_the_wrong_digest_is_dropped(user):
    user.refused(Code.DATA_LOSS, "UploadChunk", **whole(b"right") | {"data": b"wrong"})

    assert user.upload(b"right", data=b"") == (0, False)
    assert user.upload(b"right") == (5, True)


@pytest.mark.parametrize("digest", ["", "../x", "../" + "a" * 61, "A" * 64, "a" * 63, "a" * 65])
def test_a_malformed_digest_is_refused(digest, service, user):
    piece = whole(b"x") | {"sha256": digest}
    uploads = {str(service.data / "line.csv"): digest}

    assert "SHA-256" in user.refused(Code.INVALID_ARGUMENT, "UploadChunk", **piece)
    user.refused(Code.INVALID_ARGUMENT, "SubmitJob", file=service.job(), uploads=uploads)


def test_a_piece_must_fit_the_limit_and_its_file(user):
    content = bytes(LARGEST_PIECE + 1)

    assert "2,097,152" in user.refused(Code.INVALID_ARGUMENT, "UploadChunk", **whole(content))
    user.refused(Code.INVALID_ARGUMENT, "UploadChunk", **whole(b"long") | {"size": 3})
    user.refused(Code.INVALID_ARGUMENT, "UploadChunk", **whole(b"") | {"size": -1})
    assert user.upload(content, data=content[:-1]) == (LARGEST_PIECE, False)


def test_an_account_uploads_up_to_its_limit_and_small_files_count_as_a_megabyte(service, user):
    too_large = whole(b"x") | {"size": UPLOAD_LIMIT + 1}
    assert "limit" in user.refused(Code.RESOURCE_EXHAUSTED, "UploadChunk", **too_large)
    for number in range(5):
        assert user.upload(bytes([number])) == (1, True)

    assert "limit" in user.refused(Code.RESOURCE_EXHAUSTED, "UploadChunk", **whole(b"sixth"))
    assert user.upload(bytes([0])) == (1, True)
    assert service.new_account().upload(b"sixth") == (5, True)


def test_the_upload_of_another_account_is_as_good_as_absent(service, user):
    content, other = b"x,y\n1,3\n", service.new_account()
    path = str(service.cluster.sandbox.directory / "laptop/points.csv")
    job = service.job(data=line_job(service.data, 3)["data"] | {"train": path})
    request = {"file": job, "uploads": {path: whole(content)["sha256"]}}
    absent = other.refused(Code.FAILED_PRECONDITION, "SubmitJob", **request)

    user.upload(content)

    assert other.refused(Code.FAILED_PRECONDITION, "SubmitJob", **request) == absent
    assert other.upload(content, data=b"") == (0, False)
    assert user("SubmitJob", **request).owner == user.name
    assert path in user.refused(Code.PERMISSION_DENIED, "SubmitJob", file=job)


def nested_layer(depth):
    kind = {"dense": {"units": 1}}
    for _ in range(depth):
        kind = {"time_distributed": kind}
    return {"name": "line", "inputs": ["x"], **kind}


def dense_layers(number):
    layers = [{"inputs": ["x"], "dense": {"units": 1}} for _ in range(number)]
    return [*layers[1:], layers[0] | {"name": "line"}]


def many_labels(number):
    return {f"label{i}": "x" for i in range(number)}


EXCESSES = {
    "size": ({"name": "x" * 1_100_000}, "1.0 MB|1,000,000"),
    "nesting": ({"model": {"layers": [nested_layer(40)]}}, "32"),
    "layers": ({"model": {"layers": dense_layers(2001)}}, "2,000"),
    "labels": ({"labels": many_labels(33)}, "32"),
}


@pytest.mark.parametrize("form", ["file", "spec"])
@pytest.mark.parametrize("excess", EXCESSES)
def test_a_job_beyond_a_limit_is_refused_at_once(excess, form, service, user):
    sections, limit = EXCESSES[excess]
    job = service.job(**sections)
    if form == "spec":
        job = user("SubmitJob", file=service.job()).spec
        for name in sections:
            job.ClearField(name)
        json_format.ParseDict(sections, job)

    start = time.monotonic()
    message = user.refused(Code.INVALID_ARGUMENT, "SubmitJob", **{form: job})

    assert time.monotonic() - start < 5
    assert re.search(limit, message), message
    assert len(message) < 1000


def test_a_job_at_the_limits_is_taken(service, user):
    job = service.job(labels=many_labels(32), model={"layers": dense_layers(2000)})

    assert len(user("SubmitJob", file=job).labels) == 32


def test_an_account_has_a_limit_on_jobs_that_have_not_ended(service, user):
    job = service.job()
    ids = [user("SubmitJob", file=job, request_id=str(i)).id for i in range(QUEUE_LIMIT)]

    assert str(QUEUE_LIMIT) in user.refused(Code.RESOURCE_EXHAUSTED, "SubmitJob", file=job)
    assert user("SubmitJob", file=job, request_id="0").id == ids[0]
    service.new_account()("SubmitJob", file=job)
    user("CancelJob", id=ids[0])
    user("SubmitJob", file=job)
