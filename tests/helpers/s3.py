"""A real S3 server on loopback."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

KEY, SECRET = "torchport", "torchport-tests"


def find_minio():
    home = Path(os.environ.get("TORCHPORT_ENVS", "~/.cache/torchport")).expanduser()
    return shutil.which("minio", path=f"{home / 'minio' / 'bin'}{os.pathsep}{os.environ['PATH']}")


class Minio:
    def __init__(self, folder):
        self.folder = folder
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def start(self):
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self.folder)}
        off = dict.fromkeys(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off")
        address = f"127.0.0.1:{self.port}"
        command = [find_minio(), "server", "--quiet", "--address", address, self.folder / "data"]
        self.process = subprocess.Popen(
            command, env=settings | off, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while not self._is_ready():
            assert self.process.poll() is None, "minio did not start"
            time.sleep(0.05)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        try:
            with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
                connection.request("GET", "/minio/health/ready")
                answer = connection.getresponse()
                return answer.status == 200 and not answer.getheader("x-minio-server-status")
        except OSError:
            return False
