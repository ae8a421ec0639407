"""Buckets, against a local S3 server with dummy credentials."""

import os
import subprocess
import sys

import numpy as np
import pytest
import s3fs
from moto.server import ThreadedMotoServer

import toolkit
from toolkit.summary._storage import _event_files

from .reading import scalars


@pytest.fixture
def s3(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": endpoint,
        "S3_ENDPOINT": endpoint,
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    yield s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
    server.stop()


def test_a_run_in_a_bucket(s3, tmp_path, monkeypatch):
    with pytest.raises(toolkit.ToolkitError, match="Cannot write summaries to s3://logs/run"):
        toolkit.SummaryWriter("s3://logs/run")
    s3.mkdir("logs")
    monkeypatch.setattr(_event_files, "_PART_BYTES", 100)
    with toolkit.SummaryWriter("s3://logs/run/") as writer:
        writer.add_embedding(np.eye(2), ["a", "b"])
        for step in range(6):
            writer.add_scalar("x", step, step)
            writer.flush()
        s3.get("logs/run/", f"{tmp_path}/", recursive=True)
    assert len(list(tmp_path.glob("events.*"))) > 1
    assert scalars(tmp_path) == {"x": [(step, step) for step in range(6)]}
    assert (tmp_path / "00000/default/metadata.tsv").read_text() == "a\nb\n"


def test_the_end_of_the_process_uploads(s3, tmp_path):
    s3.mkdir("exits")
    script = "import toolkit; toolkit.SummaryWriter('s3://exits/run').add_scalar('x', 1, 0)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    s3.get("exits/run/", f"{tmp_path}/", recursive=True)
    assert scalars(tmp_path) == {"x": [(0, 1)]}


def test_an_unknown_scheme_is_no_local_directory():
    with pytest.raises(toolkit.ToolkitError, match="Cannot open nowhere://x"):
        toolkit.SummaryWriter("nowhere://x")
