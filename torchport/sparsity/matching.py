"""Matching a recipe's regular expressions to names."""

import time
from collections.abc import Collection, Iterable

from torchport_compat.errors import ConfigError
from torchport_compat.patterns import TimedRegex
from torchport_compat.recipes.modifiers import REGEX_PREFIX, Pattern

SECONDS_IN_ALL = 30


def match_patterns(patterns: Iterable[Pattern], names: Collection[str]) -> dict[str, list[str]]:
    """For each `re:` pattern's text, the names whose beginning it matches."""
    found: dict[str, list[str]] = {}
    deadline = time.process_time() + SECONDS_IN_ALL
    for pattern in patterns:
        if pattern.text.startswith(REGEX_PREFIX) and pattern.text not in found:
            subject = f"{pattern.where}: {pattern.text!r}"
            if time.process_time() > deadline:
                raise ConfigError(
                    f"{subject} comes after {SECONDS_IN_ALL} s of matching, which is the limit. "
                    "Use fewer or simpler patterns."
                )
            expression = TimedRegex(pattern.text.removeprefix(REGEX_PREFIX), subject)
            found[pattern.text] = list(expression.matches(names))
    return found
