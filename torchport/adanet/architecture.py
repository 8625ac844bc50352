"""`architecture-N.json`: which subnetworks make up the winner of iteration N."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torchport_compat.documents import read_settings
from torchport_compat.errors import CheckpointError
from torchport_compat.files import write_text

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Architecture:
    """An iteration's winner.

    Attributes:
        subnetworks: Each member's iteration number and builder name.
        global_step: The step at which the iteration ended.
        replay_indices: For each iteration so far, the winner's index among the candidates.
    """

    ensemble_candidate_name: str
    ensembler_name: str
    subnetworks: tuple[tuple[int, str], ...]
    global_step: int
    replay_indices: tuple[int, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "ensemble_candidate_name": self.ensemble_candidate_name,
            "ensembler_name": self.ensembler_name,
            "global_step": self.global_step,
            "replay_indices": list(self.replay_indices),
            "subnetworks": [
                {"builder_name": name, "iteration_number": number}
                for number, name in self.subnetworks
            ],
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], source: object) -> Self:
        """Read our form or the original's, which lacks only the version."""
        try:
            if data.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
                raise CheckpointError(f"A newer torchport wrote {source}. Upgrade torchport.")
            members = tuple(
                (int(each["iteration_number"]), str(each["builder_name"]))
                for each in data["subnetworks"]
            )
            if not members:
                raise ValueError("no subnetworks")
            return cls(
                str(data["ensemble_candidate_name"]),
                str(data["ensembler_name"]),
                members,
                int(data["global_step"]),
                tuple(map(int, data.get("replay_indices", ()))),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{source} is not an architecture in AdaNet 0.8's form ({error!r}). Check the file."
            ) from error


def architecture_path(folder: Path, iteration_number: int) -> Path:
    return folder / f"architecture-{iteration_number}.json"


def read_architecture(path: Path) -> Architecture:
    return Architecture.from_dict(read_settings(path), path)


def write_architecture(path: Path, architecture: Architecture) -> None:
    """Write the file, unless TensorFlow already has."""
    if not path.exists() or "format_version" in read_settings(path):
        write_text(path, json.dumps(architecture.to_dict(), indent=1) + "\n")
