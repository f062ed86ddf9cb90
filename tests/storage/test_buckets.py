import gzip
import os
import sys
import threading
import uuid
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import keras
import numpy as np
import pytest

import tfpipe
from tests import buckets
from tests.images.common import SIZED, as_folders, as_records, as_tars, photos
from tests.support import PYTHON, ROOT, column, mpirun, require_ranks, run, shared, wait_for
from tfpipe import DataError, UsageError, chexnet, chunks
from tfpipe.chunks import queues
from tfpipe.imaging import stores
from tfpipe.records.framing import frame
from tfpipe.storage import buckets as clients

pytestmark = pytest.mark.system

EXAMPLES = [{"n": n, "x": np.full((64, 64), n, np.float32), "name": f"é{n}"} for n in range(60)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with buckets.seaweedfs(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def proxy(server, monkeypatch):
    with buckets.Proxy(server[0]) as proxy:
        for name in [n for n in os.environ if n.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
            monkeypatch.delenv(name)
        for name, value in buckets.variables(proxy.url).items():
            monkeypatch.setenv(name, value)
        yield proxy
        proxy.shutdown()


@pytest.fixture
def upload(server, proxy):
    """Copies a folder with another client, the indexes first, and returns its URL."""

    def copy(folder, bucket="scans", name=None):
        name = name or uuid.uuid4().hex
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            key = f"{name}/{path.relative_to(folder)}"
            server[1].put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        return f"s3://{bucket}/{name}"

    return copy


@pytest.fixture
def local(tmp_path):
    tfpipe.write_records(EXAMPLES, tmp_path / "local/train", shards=4)
    return tmp_path / "local"


def load(folder, **options):
    return tfpipe.from_records(f"{folder}/train-*", "auto", global_batch_size=8, **options)


def assert_same(data, expected):
    assert data.fingerprint == expected.fingerprint
    np.testing.assert_equal(list(data.batches(2)), list(expected.batches(2)))


@pytest.mark.parametrize("name", ["plain", "run [2] 50% é+#?"])
def test_a_bucket_gives_the_folders_batches(upload, local, proxy, name):
    assert_same(load(upload(local, name=name)), load(local))
    reads = [span for verb, path, span in proxy.requests if verb == "GET" and "?" not in path]
    assert reads and all(reads)


def test_texts_and_tokens_in_a_bucket(upload, tmp_path):
    import datasets
    import pyarrow as pa
    import pyarrow.parquet

    texts = {"text": [f"text {n}" for n in range(20)], "label": ["a", "b"] * 10}
    rows = "".join(f"{text},{label}\n" for text, label in zip(*texts.values(), strict=True))
    folder = tmp_path / "local"
    datasets.Dataset.from_dict(texts).save_to_disk(folder / "saved")
    pyarrow.parquet.write_table(pa.table(texts), folder / "t-0.parquet")
    (folder / "t-1.csv.zst").write_bytes(pa.compress(f"text,label\n{rows}".encode(), "zstd", True))
    (folder / "ids").mkdir()
    for number in range(2):
        np.save(folder / f"ids/{number}.npy", np.arange(100) + number)
    url = upload(folder)
    for name in ("saved", "t-*", "t-1.csv.zst"):
        options = {"tokenizer": str.encode, "tokenizer_key": "bytes", "global_batch_size": 8}
        assert_same(*(tfpipe.from_text(f"{at}/{name}", **options) for at in (url, folder)))
    assert_same(*(tfpipe.from_tokens(f"{at}/ids", 8, global_batch_size=4) for at in (url, folder)))
    with pytest.raises(tfpipe.DataError, match="No file matches"):
        tfpipe.from_text(f"{url}/none.csv", **options)


@pytest.mark.parametrize("shrink", [None, 30])
@pytest.mark.parametrize("write", [as_tars, as_records])
def test_photographs_in_a_bucket(upload, tmp_path, write, shrink):
    def images(path):
        return tfpipe.from_images(path, global_batch_size=4, shrink=shrink).transform(*SIZED)

    pattern = write(tmp_path / "data", photos())
    url = upload(tmp_path / "data")
    assert_same(images(pattern.replace(str(tmp_path / "data"), url)), images(pattern))
    assert_same(images(url), images(pattern))


def test_a_tfds_folder_in_a_bucket(upload):
    options = {"split": "test", "channels": 1, "global_batch_size": 5000}
    folders = upload(shared("tfds/mnist")), shared("tfds/mnist")
    assert_same(*(tfpipe.from_images(folder, **options) for folder in folders))


def test_class_folders_in_a_bucket_are_refused(upload, tmp_path):
    with pytest.raises(DataError, match="no tars or TFRecords, which a bucket"):
        tfpipe.from_images(upload(as_folders(tmp_path / "data", photos())), global_batch_size=4)


def test_another_writers_shards_are_indexed_once(upload, local, proxy, tmp_path):
    (tmp_path / "other").mkdir()
    for number, path in enumerate(sorted(local.glob("train-*"))):
        pack = gzip.compress if number % 2 else bytes
        (tmp_path / "other" / path.name).write_bytes(pack(path.read_bytes()))
    url = upload(tmp_path / "other")
    assert_same(load(url), load(tmp_path / "other"))
    proxy.requests.clear()
    assert tfpipe.from_records(f"{url}/train-*", global_batch_size=8).num_examples == 60
    assert not [span for _, _, span in proxy.requests if span]


@pytest.mark.parametrize("fault", ["503", "drop", "cut"])
def test_faults_are_retried(proxy, local, fault):
    proxy.fault = lambda number: fault if number % 4 == 0 else None
    tfpipe.write_records(EXAMPLES, f"s3://scans/{fault}/train", shards=4)
    assert_same(load(f"s3://scans/{fault}"), load(local))
    assert len(proxy.requests) > 40


def test_a_server_that_stays_down(upload, local, proxy, monkeypatch):
    monkeypatch.setitem(clients.RETRIES, "max_retries", 1)
    data = load(upload(local))
    proxy.fault = lambda number: "503"
    with pytest.raises(DataError, match=r"Can't read s3://scans/\w+/train-0000.*503"):
        list(data.batches())


def test_listings_are_paged(server, proxy):
    for number in range(1100):
        server[1].put_object(Bucket="scans", Key=f"paged/s-{number:04}", Body=frame(b"%d" % number))
    proxy.fault = lambda number: "cut" if number == 2 else None
    data = tfpipe.from_records("s3://scans/paged/s-*", global_batch_size=100, shuffle=False)
    assert list(map(int, column(list(data.batches()), "record"))) == list(range(1100))
    assert "list-type" in proxy.requests[1][1]
    assert any("continuation-token" in path for _, path, _ in proxy.requests)


def test_staged_shards_are_read_without_the_bucket(upload, local, proxy, tmp_path):
    url = upload(local)
    next((first := load(url, stage=tmp_path / "disk")).batches())
    wait_for(first.source.store.stage.ready.all)
    proxy.requests.clear()
    data = load(url, stage=tmp_path / "disk")
    assert not [path for _, path, span in proxy.requests if span and "/train-0" in path]
    proxy.requests.clear()
    assert_same(data, load(local))
    assert not proxy.requests


def test_missing_replaced_and_refused(server, upload, local, monkeypatch):
    url = upload(local, name="faults")
    running, key = load(url), "faults/train-00001-of-00004"
    server[1].put_object(Bucket="scans", Key=key, Body=(local / key[7:]).read_bytes()[::-1])
    with pytest.raises(DataError, match=f"{key} changed while it was in use"):
        list(running.batches())
    server[1].delete_object(Bucket="scans", Key=key)
    with pytest.raises(DataError, match=f"{key} (changed|was deleted)"):
        list(running.batches())
    with pytest.raises(DataError, match=f"(?s)1 of 4 shards are missing.*{key}"):
        load(url)
    for nowhere in ("s3://scans/nothing", "s3://nothing"):
        with pytest.raises(DataError, match=nowhere):
            load(nowhere)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    for attempt in (load, chexnet.manifest, lambda url: tfpipe.write_records(EXAMPLES, f"{url}/x")):
        with pytest.raises(DataError, match=r"s3://scans/faults.*AWS_SECRET_ACCESS_KEY") as error:
            attempt(url)
        assert "wrong-secret" not in str(error.value)


def test_written_shards_are_the_local_ones(server, proxy, local):
    names = tfpipe.write_records(EXAMPLES, "s3://scans/written/train", shards=4)
    assert names == [f"s3://scans/written/train-0000{n}-of-00004" for n in range(4)]
    with pytest.raises(UsageError, match="overwrite=True"):
        tfpipe.write_records(EXAMPLES[1:], "s3://scans/written/train", shards=4)
    tfpipe.write_records(iter(EXAMPLES), "s3://scans/written/train", shards=4, overwrite=True)
    listed = server[1].list_objects_v2(Bucket="scans", Prefix="written/")["Contents"]
    files = {str(p.relative_to(local)): p for p in local.rglob("*") if p.is_file()}
    assert [item["Key"] for item in listed] == [f"written/{name}" for name in sorted(files)]
    for name in (name for name in files if not name.endswith(".npz")):
        stored = server[1].get_object(Bucket="scans", Key=f"written/{name}")["Body"].read()
        assert stored == files[name].read_bytes()
    with pytest.raises(UsageError, match="must end in a name"):
        tfpipe.write_records(EXAMPLES, "s3://scans")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clients_read_ranges(upload, local, scheme):
    """Unsigned, and of named files: only there do their requests equal S3's."""
    url = upload(local, "public").replace("s3", scheme, 1)
    names = [f"{url}/{path.name}" for path in sorted(local.glob("train-*"))]
    assert_same(tfpipe.from_records(names, "auto", global_batch_size=8), load(local))


def test_the_missing_extra_is_named(proxy, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(UsageError, match=r"pip install 'tfpipe\[buckets\]'"):
        load("s3://scans/data")


def test_convert_and_inspect(cli, phantoms, converted, proxy, tmp_path):
    manifest = chexnet.convert(*phantoms, "s3://scans/converted", size=32, shards=3)
    assert manifest == chexnet.manifest(converted) == chexnet.manifest(Path("s3://scans/converted"))
    for path, count in (("", 120), ("/", 120), ("/train-*", 84)):
        printed = cli("inspect", f"s3://scans/converted{path}", "--out", tmp_path / "sheet.png")
        assert f"{count} records" in printed


def test_chexnet_on_two_ranks_reaches_the_folders_weights(upload, converted, proxy, tmp_path):
    require_ranks("horovod")
    weights = []
    for number, data in enumerate([converted, upload(converted)]):
        proxy.fault = lambda number: {0: "503", 10: "cut"}.get(number % 20)
        command = [PYTHON, ROOT / "scripts/train.py", "--data", data, "--model", "small"]
        command += ["--out", tmp_path / str(number), "--epochs", 2, "--global-batch-size", 16]
        run([*mpirun(2, "--map-by", "socket"), *command, "--backend", "horovod"])
        weights.append(keras.saving.load_model(tmp_path / f"{number}/model.keras").get_weights())
    np.testing.assert_equal(*weights)
    assert len(proxy.requests) > 50


def test_scans_in_a_bucket_take_the_variables_that_records_do(upload, proxy, tmp_path):
    spec = stores._in_bucket("s3://scans/a.zarr/")
    assert (spec["endpoint"], spec["aws_region"]) == (proxy.url, "us-east-1")  # before any request
    voxels = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    chunks.save(chunks.open_volume(voxels), tmp_path / "a.zarr")
    code = """
import sys, tfpipe
from tfpipe import chunks
if len(sys.argv) > 2:
    chunks.save(chunks.open_volume(sys.argv[1]), sys.argv[2])
data = tfpipe.from_volumes({"P": {"image": sys.argv[-1]}}, global_batch_size=4)
print("sum", next(data.batches())["image"].sum())
"""
    # In processes of their own, since TensorStore keeps the first credentials that it finds.
    private, public = (f"{upload(tmp_path, bucket)}/a.zarr" for bucket in ("scans", "public"))
    assert "sum 7140" in run([PYTHON, "-c", code, private, f"{private}-copy.zarr"], timeout=60)
    unsigned = {"AWS_SKIP_SIGNATURE": "true", "AWS_SECRET_ACCESS_KEY": "wrong"}
    assert "sum 7140" in run([PYTHON, "-c", code, public], env=unsigned, timeout=60)
    with pytest.raises(UsageError, match="not from az://"):
        chunks.open_volume("az://scans/a.zarr")


@pytest.mark.parametrize(
    ("path", "region"),
    [
        ("https://sqs.eu-north-1.amazonaws.com/1/q", "eu-north-1"),
        ("https://sqs-fips.us-gov-west-1.amazonaws.com/1/q", "us-gov-west-1"),
        ("https://ap-south-1.queue.amazonaws.com/1/q", "ap-south-1"),
        ("https://vpce-1-a.sqs.cn-north-1.vpce.amazonaws.com.cn/1/q", "cn-north-1"),
        ("http://127.0.0.1:1/1/q", "us-east-1"),
    ],
)
def test_a_queues_url_gives_its_region(proxy, path, region):
    assert queues.open_queue(path).client.meta.region_name == region  # it sends nothing yet


@pytest.mark.parametrize("finishes", [True, False])
def test_azures_source_stays_until_its_copy_is_done(proxy, monkeypatch, finishes):
    """A stand-in for Azure, whose pending copy is a blob without bytes."""
    events = []

    class Azure(BaseHTTPRequestHandler):
        def answer(self):
            events.append(f"{self.command} {self.path.rpartition('/')[2]}")
            pending = "target" in self.path and not (finishes and events.count("HEAD target") > 2)
            self.send_response(200 if self.command == "HEAD" else 202)
            self.send_header("Content-Length", 9 * (self.command == "HEAD" and not pending))
            self.send_header("x-ms-copy-status", "pending" if pending else "success")
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", self.date_time_string())
            self.end_headers()

        do_HEAD = do_PUT = do_DELETE = answer
        log_message = print

    monkeypatch.setattr(clients, "_COPY_SECONDS", 30 if finishes else 0.3)
    monkeypatch.setattr(clients, "remove", lambda url: events.append(f"DELETE {url}"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Azure) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        with nullcontext() if finishes else pytest.raises(DataError, match="hasn't finished"):
            clients.move("az://scans/source", "az://scans/target")
        server.shutdown()
    if finishes:
        assert events[1:] == ["PUT target", *["HEAD target"] * 3, "DELETE az://scans/source"]
    else:
        assert "PUT target" in events and not any("DELETE" in event for event in events)
