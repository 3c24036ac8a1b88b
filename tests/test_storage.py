import logging
import time
import uuid
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

import rayexp
from rayexp import storage
from rayexp.runs import Run
from tests.support import SMALL, SMALL_ANALYSES, SMALL_NETWORK, same_weights, tracked_runs

QUICK = SMALL["es"] | {"workers": 0, "stop.iterations": 2}


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            patch.setenv(name, "for-tests")
        (client := boto3.client("s3")).create_bucket(Bucket="bucket")
        yield client
    server.stop()


@pytest.fixture
def uri(s3):
    return f"s3://bucket/{uuid.uuid4().hex}"


def keys(s3, uri):
    listed = s3.list_objects_v2(Bucket="bucket", Prefix=(prefix := f"{uri.split('/', 3)[3]}/"))
    names = (entry["Key"].removeprefix(prefix) for entry in listed.get("Contents", ()))
    return {name for name in names if name and not name.endswith("/")}


def test_a_stored_run_resumes_and_is_analysed_as_a_local_one_is(s3, uri, monkeypatch):
    local = rayexp.train("maze-es-gru", QUICK | {"stop.iterations": 4})
    monkeypatch.setenv("RAYEXP_RUNS", uri)
    first = rayexp.train("maze-es-gru", QUICK)
    stored = rayexp.train("maze-es-gru", QUICK | {"stop.iterations": 4}, resume=True)
    assert stored == first
    assert same_weights(rayexp.load_policy(str(stored)), rayexp.load_policy(local))

    sizes = SMALL_ANALYSES | {"levels": 8, "env.size": 3, "probe.levels": 1}
    only = "cycles,probe,emergence"
    found = [rayexp.analyze(run, None, sizes, only=only) for run in (local, stored)]
    assert found[0] == found[1] == rayexp.analyze(stored, None, sizes, only=only, resume=True)
    files = {str(path.relative_to(local)) for path in local.path.rglob("[!.]*") if path.is_file()}
    assert keys(s3, str(stored)) == files
    assert tracked_runs()[stored.path.name].data.tags["run_dir"] == str(stored)


def test_a_network_is_stored_too(uri):
    trained = rayexp.can.train("ring-published", SMALL_NETWORK, out=uri)
    assert trained.report == f"{uri}/report.html"
    assert rayexp.can.load_network(trained).matrices()


def test_a_checkpoint_whose_upload_was_cut_short_is_passed_over(s3, uri):
    whole = rayexp.load_policy(rayexp.train("maze-es-gru", QUICK, out=uri))
    s3.delete_object(Bucket="bucket", Key=f"{uri.split('/')[3]}/checkpoints/000002/state.json")
    assert Run.open(uri).iterations == 1
    assert same_weights(rayexp.load_policy(rayexp.train(uri, resume=True)), whole)


def test_one_writer_at_a_time_and_a_dead_ones_lock_runs_out(s3, uri, monkeypatch):
    monkeypatch.setattr(storage, "LEASE_SECONDS", 2)
    monkeypatch.setattr(storage, "RENEW_SECONDS", 0.3)
    Path("note").write_text("mine")
    first, second = storage.Store(uri), storage.Store(uri)
    with first.locked():
        with pytest.raises(BlockingIOError), second.locked():
            pass
        first._claim._released.set()  # as if its machine had gone to sleep
        began = time.monotonic()
        with second.locked():
            assert time.monotonic() - began > 1
            first._claim._released.clear()
            with pytest.raises(OSError, match="taken over"), first.sending(Path(), ["note"]):
                pass
    assert keys(s3, uri) == set()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("s3://me:hush@bucket/run", "Give credentials"),
        ("ftp://host/run", "neither a path"),
        ("s3://bucket/../run", "neither a path"),
        ("s3://absent/run", "Can't write s3://absent/run"),
        ("s3://bucket/full", "not an empty folder"),
    ],
)
def test_a_bad_uri_is_refused(s3, out, message):
    s3.put_object(Bucket="bucket", Key="full/mine.txt", Body=b"mine")
    with pytest.raises(rayexp.InputError, match=message) as refusal:
        rayexp.train("maze-es-gru", QUICK, out=out)
    assert "hush" not in str(refusal.value)
    assert not list(Path().iterdir())
