"""`torchport inspect`: what a checkpoint or a TFRecord file holds."""

import argparse
import json
from fnmatch import fnmatchcase
from typing import Any

from torchport_compat.checkpoint import Checkpoint, open_checkpoint
from torchport_compat.checkpoint.locate import natural_key
from torchport_compat.checkpoint.roles import Kind, Role, classify
from torchport_compat.errors import CheckpointError, ConfigError, printable
from torchport_compat.printing import byte_size, counted, table

_JSON_VERSION = 1
_MOMENTS = ("min", "max", "mean", "std")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", help="a model directory, checkpoint, SavedModel or Keras file; or TFRecords"
    )
    parser.add_argument(
        "--filter",
        metavar="TEXT",
        default="",
        help="show only names that contain this text or match this pattern, such as 'conv*/kernel'",
    )
    parser.add_argument(
        "--stats", action="store_true", help="read and verify each tensor, and show its statistics"
    )
    parser.add_argument(
        "--graph",
        action="store_true",
        help="list the graph's inputs, outputs, layers and training ops",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> None:
    def is_shown(name: str) -> bool:
        return args.filter in name or fnmatchcase(name, args.filter)

    if args.graph:
        if args.stats or args.json:
            raise ConfigError("--stats and --json are for a checkpoint's tensors, not for --graph.")
        from torchport.translation.overview import overview
        from torchport.translation.reading import read_model

        print(overview(read_model(args.path), is_shown))
        return
    try:
        checkpoint = open_checkpoint(args.path)
    except CheckpointError:  # records come second, because they need NumPy
        from torchport.cli.inspect_records import describe_records
        from torchport_compat.records.files import holds_records

        if not holds_records(args.path):
            raise
        print(describe_records(args.path, is_shown, as_json=args.json))
        return
    with checkpoint:
        roles = classify(checkpoint)
        names = filter(is_shown, roles)
        tensors = [
            _describe(checkpoint, name, roles[name], args.stats)
            for name in sorted(names, key=natural_key)
        ]
        listing = {
            "version": _JSON_VERSION,
            "path": str(checkpoint.path),
            "format": checkpoint.format,
            "step": checkpoint.step,
            "tensors": tensors,
            "totals": _totals(tensors),
        }
        print(json.dumps(listing) if args.json else _text(listing, len(roles), args.stats))
        checkpoint.check_files()  # the index alone is worth listing, but is no whole checkpoint


def _describe(checkpoint: Checkpoint, name: str, role: Role, stats: bool) -> dict[str, Any]:
    info = checkpoint.info(name)
    tensor: dict[str, Any] = {
        "name": name,
        "shape": list(info.shape),
        "dtype": info.dtype,
        "role": role.kind.value,
        "owner": role.owner,
        "slot": role.slot if role.kind is Kind.SLOT else None,
        "elements": info.size,
        "bytes": info.nbytes,
    }
    if stats:
        from torchport_compat.checkpoint.statistics import statistics

        tensor["stats"] = None
        if info.readable and (array := checkpoint[name]).dtype != object:
            tensor["stats"] = statistics(array)._asdict()
    return tensor


def _totals(tensors: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    groups = {kind.value: [t for t in tensors if t["role"] == kind.value] for kind in Kind}
    return {
        role: {
            "tensors": len(group),
            "elements": sum(tensor["elements"] for tensor in group),
            "bytes": sum(tensor["bytes"] for tensor in group),
        }
        for role, group in (groups | {"total": tensors}).items()
        if group or role == "total"
    }


def _text(listing: dict[str, Any], available: int, stats: bool) -> str:
    tensors, step = listing["tensors"], listing["step"]
    heading = (
        f"{printable(listing['path'])}\n"
        f"format: {listing['format']}, step: {'not recorded' if step is None else step}"
    )
    if len(tensors) < available:
        heading += f", {len(tensors):,} of {counted(available, 'tensor')} match the filter"
    rows = [["name", "shape", "dtype", "role", *((*_MOMENTS, "zeros", "NaN/inf") if stats else ())]]
    for tensor in tensors:
        role = f"{tensor['role']} ({tensor['slot']})" if tensor["slot"] else tensor["role"]
        rows.append([tensor["name"], str(tensor["shape"]), tensor["dtype"], role])
        rows[-1] += _statistics_cells(tensor) if stats else []
    totals = [
        [
            role,
            counted(n["tensors"], "tensor"),
            counted(n["elements"], "value"),
            byte_size(n["bytes"]),
        ]
        for role, n in listing["totals"].items()
    ]
    return "\n\n".join([heading, table(rows, right=range(4, 10)), table(totals, right=(1, 2, 3))])


def _statistics_cells(tensor: dict[str, Any]) -> list[str]:
    if not (stats := tensor["stats"]) or not tensor["elements"]:
        return [""] * (len(_MOMENTS) + 2)
    moments = ["" if stats[key] is None else f"{stats[key]:.4g}" for key in _MOMENTS]
    return [*moments, f"{stats['zeros'] / tensor['elements']:.1%}", f"{stats['non_finite']:,}"]
