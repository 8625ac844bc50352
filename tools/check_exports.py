"""Export every recorded model's translation to ONNX, and compare it with TensorFlow's outputs.

    python tools/check_exports.py [FOLDER...]

By default it takes the project's own models, and the TensorFlow 1 graphs in $TORCHPORT_SHARED.
"""

import json
import os
import sys
import tempfile
from pathlib import Path


def main(folders: list[Path]) -> int:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.helpers.archives import unpacked
    from tests.helpers.translations import MODELS, compare_export

    if not folders:
        shared = os.environ.get("TORCHPORT_SHARED")
        cases = sorted(Path(shared, "graphs").glob("*/case.json")) if shared else []
        folders = [x.parent for x in cases if json.loads(x.read_text())["tensorflow"] == 1]
        folders += sorted(unpacked(MODELS).iterdir())
    faults = 0
    for folder in folders:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                compare_export(folder, Path(scratch))
            except Exception as error:
                faults += 1
                print(f"{folder.name}: {' '.join(str(error).split())[:400]}", flush=True)
    print(f"{len(folders)} models, {faults} of them refused or different")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
