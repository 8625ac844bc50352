import secrets

import fsspec
import pytest

from tests.helpers.s3 import KEY, SECRET, Minio, find_minio


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if find_minio() is None:
        pytest.skip("needs the minio server, which `make test` installs if micromamba is there")
    server = Minio(tmp_path_factory.mktemp("minio"))
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URL of an empty bucket."""
    once = {"retries": {"total_max_attempts": 1}, "proxies": {}}
    settings = {"key": KEY, "secret": SECRET, "endpoint_url": minio.endpoint, "config_kwargs": once}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "retries", 1)
    name = secrets.token_hex(6)
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["home", "file", "memory", "s3"])
def place(request, tmp_path, monkeypatch):
    """An empty folder under each kind of name. Nothing may appear in the working directory."""
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    if request.param == "s3":
        yield request.getfixturevalue("bucket") + "/my place"
    else:
        memory = f"memory://{secrets.token_hex(6)}"
        yield {"home": "~/my place", "file": f"file://{tmp_path}/a", "memory": memory}[
            request.param
        ]
    assert not list(working.iterdir())
