"""A real S3 server on loopback, behind a proxy that can spoil its answers."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support import ROOT, kill_tree, require, wait_for

KEY, SECRET = "dummy-key", "dummy-secret"


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


@contextmanager
def seaweedfs(folder):
    """Yields its port, and a client that is independent of ours. The bucket is `scans`."""
    weed = shutil.which("weed", path=f"{ROOT}/.venv/seaweedfs/bin:{os.environ['PATH']}")
    require(weed, "SeaweedFS: run scripts/conda-install .venv/seaweedfs seaweedfs")
    user = {"name": "user", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    anybody = {"name": "anonymous", "actions": ["Read:public", "List:public"]}
    users = [user | {"actions": ["Admin", "Read", "Write", "List"]}, anybody]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    names = [
        f"{p}.port{grpc}" for p in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    command = [weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/users.json"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    command += ["-master.peers=none", "-volume.minFreeSpace=10MiB"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    client = boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{ports[0]}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}),
    )

    def ready():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(BotoCoreError, ClientError):
            return client.create_bucket(Bucket="scans")

    with open(folder / "log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        wait_for(ready)
        client.create_bucket(Bucket="public")
        yield ports[0], client
    finally:
        kill_tree(server.pid)
        server.wait()


class Proxy(ThreadingHTTPServer):
    """
    Attributes:
        requests: The method, path and range of each so far.
        fault: Takes a request's number, and gives "503", "drop", "cut" or None.
    """

    request_queue_size = 1024

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target, self.requests, self.fault = target, [], lambda number: None
        self.lock, self.url = threading.Lock(), f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()


class _Forward(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self.server.requests.append((self.command, self.path, self.headers.get("Range")))
            fault = self.server.fault(len(self.server.requests))
        self.close_connection = bool(fault)
        if fault == "503":
            self.send_error(503)
        if fault in ("503", "drop"):
            return
        onward = http.client.HTTPConnection("127.0.0.1", self.server.target)
        onward.request(self.command, self.path, body, dict(self.headers))
        answer = onward.getresponse()
        data = answer.read()
        onward.close()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        if answer.getheader("Content-Length") is None:
            self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


def variables(url):
    """Dummy credentials, and no way to a metadata server."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": url,
        "GOOGLE_BASE_URL": url,
        "GOOGLE_SKIP_SIGNATURE": "true",
        "GCE_METADATA_HOST": url.removeprefix("http://"),
        "GCE_METADATA_IP": url.removeprefix("http://"),
        "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
        "AZURE_STORAGE_ENDPOINT": url,
        "AZURE_SKIP_SIGNATURE": "true",
        "AZURE_MSI_ENDPOINT": url,
    }
