"""Store a release's public surface, and a run from each front end, for `tests/released`.

    python tools/store_release.py tests/fixtures/released/<version>

Run it once, with the release's own torchport on the path.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import save_file

sys.path.append(str(Path(__file__).parents[1]))

from tests.contract.entry import STEPS, all_entries
from tests.released import runs, surface


def store_surface(path: Path) -> None:
    described = {
        "modules": {name: surface.describe_module(name) for name in surface.MODULES},
        "commands": {name: surface.describe_command(name) for name in surface.COMMANDS},
        "state_keys": surface.state_keys(),
    }
    path.write_text(json.dumps(described, separators=(",", ":")).replace("},", "},\n") + "\n")


def store_runs(folder: Path) -> None:
    for entry in all_entries():
        own = folder / entry.name
        runs.with_engine(entry, own / "model_dir", runs.STOPPED_AT)
        runs.with_trainer(entry, runs.STOPPED_AT, save_to=own / "trainer.ckpt")
        for events in own.rglob("events.out.*"):  # their names hold the host's
            events.unlink()
        save_file(runs.with_engine(entry, None, STEPS), own / "engine.safetensors")
        save_file(runs.with_trainer(entry, STEPS), own / "trainer.safetensors")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    store_surface(target / "surface.json")
    with tempfile.TemporaryDirectory() as scratch:
        store_runs(Path(scratch))
        shutil.make_archive(str(target / "runs"), "xztar", scratch, owner="root", group="root")
