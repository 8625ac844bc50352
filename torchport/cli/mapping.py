"""The options for mapping a TensorFlow checkpoint, which `convert`, `verify` and `export` share."""

import argparse
from typing import Any


def add_mapping_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("matching a TensorFlow checkpoint to the module").add_argument
    add("--map", metavar="FILE", help="a name map: a YAML file of matching rules")
    add("--scope", help="use only the variables under this scope")
    add(
        "--moving-averages", action="store_true", help="load moving averages instead of the weights"
    )
    add("--forget-bias", type=float, metavar="X", help="the forget bias of TensorFlow 1's LSTMs")
    add(
        "--no-compare", action="store_true", help="skip the comparison with the graph's translation"
    )


def mapping_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, as keywords of `load_tf_checkpoint`."""
    options = {
        "name_map": args.map,
        "scope": args.scope,
        "moving_averages": args.moving_averages or None,
        "forget_bias": args.forget_bias,
        "compare": False if args.no_compare else None,
    }
    return {name: value for name, value in options.items() if value is not None}
