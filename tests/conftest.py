import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

# Tests run side by side and start processes of their own; spinning thread pools would starve them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Unless told what TPU there is, torch-xla asks a metadata server whenever a Trainer is made.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v4-8")
# Nor may an S3 client ask one for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# The XLA tests compile hundreds of tiny graphs, and run each only a few times.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and find_spec("torch_xla") is None:
        pytest.skip("needs torch-xla: run `make test-xla`")
    if item.get_closest_marker("gpu") and item.config.getoption("markexpr") != "gpu":
        pytest.skip("needs a GPU: run `make test-gpu`")


@pytest.fixture(autouse=True)
def _seeded():
    """Makes a test's random weights the same, whichever tests ran before it."""
    import torch  # only once the variables above are set

    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the indexes of TFRecord files out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def fixtures():
    """The folder of files that `tools/record` recorded from TensorFlow."""
    return Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session")
def shared():
    """Other people's checkpoints, recipes and runs, which are not part of the project."""
    folder = os.environ.get("TORCHPORT_SHARED")
    if not folder:
        pytest.skip("set TORCHPORT_SHARED to the folder of public checkpoints and recipes")
    return Path(folder)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a `torchport` command in this process, and return (status, stdout, stderr)."""
    from torchport.cli import main

    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*args):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    yield run
    for name in ("model", "training"):  # of a translated folder
        sys.modules.pop(name, None)
