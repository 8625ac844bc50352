"""Matching a recipe's regular expressions, with a limit on the time that they may take.

Python cannot interrupt a match that backtracks for ever, so the matching runs in a small process
of its own, which ends itself if one expression takes too long.
"""

import json
import subprocess
import sys
from collections.abc import Iterable

from torchport_compat.errors import ConfigError, TorchportError
from torchport_compat.recipes.modifiers import REGEX_PREFIX, Pattern

SECONDS_PER_PATTERN = 2
SECONDS_IN_ALL = 30

_MATCHER = """
import faulthandler, json, re, sys, time
patterns, names, each, in_all = json.load(sys.stdin)
deadline = time.monotonic() + in_all
for pattern in patterns:
    faulthandler.dump_traceback_later(max(1e-3, min(each, deadline - time.monotonic())), exit=True)
    match = re.compile(pattern).match
    print(json.dumps([name for name in names if match(name)]), flush=True)
"""


def match_patterns(patterns: Iterable[Pattern], names: Iterable[str]) -> dict[str, list[str]]:
    """For each `re:` pattern's text, the names whose beginning it matches."""
    regexes = list(dict.fromkeys(p for p in patterns if p.text.startswith(REGEX_PREFIX)))
    if not regexes:
        return {}
    texts = [pattern.text.removeprefix(REGEX_PREFIX) for pattern in regexes]
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _MATCHER],
        input=json.dumps([texts, list(names), SECONDS_PER_PATTERN, SECONDS_IN_ALL]),
        capture_output=True,
        text=True,
    )
    lines = done.stdout.split("\n")[:-1]
    if len(lines) >= len(regexes):
        return {p.text: json.loads(line) for p, line in zip(regexes, lines, strict=True)}
    if "Timeout" not in done.stderr:
        raise TorchportError(f"Could not match the recipe's patterns: {done.stderr.strip()}")
    slow = regexes[len(lines)]
    raise ConfigError(
        f"{slow.where}: {slow.text!r} takes too long to match (the limit is "
        f"{SECONDS_PER_PATTERN} s each and {SECONDS_IN_ALL} s in all). "
        "Simplify it; a repeat inside a repeat, as in (.*)*, is the usual cause."
    )
