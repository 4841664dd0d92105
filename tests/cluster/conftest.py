import os
import secrets

import pytest

from tests.cluster.programs import Server, free_ports, require
from tests.processes import in_child


def client():
    import s3fs

    return s3fs.S3FileSystem(skip_instance_cache=True)


def make_bucket(name):
    """It answers before it can store."""
    if not client().exists(name):
        client().mkdir(name)
    client().pipe_file(f"{name}/probe", b"x" * 100_000)
    return True


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """SeaweedFS, as the S3 that the environment names. Use it in child processes: its client cannot fork."""
    require("weed")
    home, ports = tmp_path_factory.mktemp("seaweed"), free_ports(8)
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    command = ["weed", "server", f"-dir={home}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += [
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        "-volume.max=40",
        "-master.volumeSizeLimitMB=256",
    ]
    command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "RCLONE_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        with Server(command, home, lambda: in_child(make_bucket, "runs")) as server:
            yield server


@pytest.fixture
def url(seaweed):
    return f"s3://runs/{secrets.token_hex(4)}/my run é"
