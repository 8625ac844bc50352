"""Users' regular expressions, with a limit on the time that they may take.

Python's `re` cannot stop a match that backtracks for ever. The `regex` library can.
"""

import math
import re
import time
from collections.abc import Iterable

import regex

from torchport_compat.errors import ConfigError

MAX_SECONDS = 2  # of processor time, for one expression on all the names
MAX_REPEATS = 100_000  # `regex` writes counted repeats out as it compiles


class TimedRegex:
    """A regular expression in Python's syntax. Its errors call it `subject`.

    Example:
        >>> list(TimedRegex("conv[12]", "the pattern").matches(["conv1/kernel", "dense/kernel"]))
        ['conv1/kernel']
    """

    def __init__(self, expression: str, subject: str) -> None:
        self._subject = subject
        try:
            re.compile(expression)  # `regex` alone would accept more
            if math.prod(int(n) or 1 for n in re.findall(r"\{(\d+)", expression)) > MAX_REPEATS:
                raise OverflowError(f"its counts in braces multiply to over {MAX_REPEATS:,}")
            self._compiled = regex.compile(expression, regex.VERSION0)
        except (re.error, regex.error, RecursionError, OverflowError) as error:
            raise ConfigError(
                f"{subject} is not a valid regular expression: {error}. Correct it."
            ) from None

    def matches(self, names: Iterable[str], *, whole: bool = False) -> dict[str, regex.Match[str]]:
        """The names that match from their start, or with `whole` from start to end."""
        match = self._compiled.fullmatch if whole else self._compiled.match
        deadline = time.process_time() + MAX_SECONDS
        try:
            return {
                name: found
                for name in names
                if (found := match(name, timeout=max(deadline - time.process_time(), 0)))
            }
        except TimeoutError:
            raise ConfigError(
                f"{self._subject} takes too long to match (the limit is {MAX_SECONDS} s). "
                "Simplify it; a repeat inside a repeat, as in (.*)*, is the usual cause."
            ) from None
