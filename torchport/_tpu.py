"""Whether this machine has a TPU, found out without torch-xla and without the network.

Lightning counts TPUs whenever a Trainer is made, whatever its accelerator. Unless the environment
says what TPU there is, torch-xla then asks Google Cloud's metadata server.
"""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

_GOOGLE = "0x1ae0"
# The ids that torch-xla knows. Google's disks and network cards have the same vendor.
_TPU_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def count_chips(pci_devices: Path = Path("/sys/bus/pci/devices")) -> int:
    """The TPU chips on this machine's PCI bus."""
    return sum(
        _read(device / "vendor") == _GOOGLE and _read(device / "device") in _TPU_IDS
        for device in pci_devices.glob("*")
    )


def offline_settings(environment: Mapping[str, str], chips: int) -> dict[str, str]:
    """The variables to add, so that torch-xla asks no server about a TPU that is not there."""
    # Any well-formed type will do: torch-xla multiplies its cores by the chips, which are none.
    needed = {} if chips else {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}
    return {name: value for name, value in needed.items() if not environment.get(name)}


def keep_torch_xla_offline() -> None:
    """Apply `offline_settings` to this process and its children, if torch-xla is installed."""
    if find_spec("torch_xla") is not None:
        os.environ.update(offline_settings(os.environ, count_chips()))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
