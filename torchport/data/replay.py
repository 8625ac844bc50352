"""Reading a generator more than once."""

import copy
from collections.abc import Iterator
from itertools import count
from typing import Any

from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.trees import leaves

MAX_REPLAY_BYTES = 256 * 2**20
_OVERHEAD_BYTES = 256  # of each array and its place in a container


class Replay:
    """An iterator that can start over, by keeping what it gave until that passes a limit.

    Past the limit it reads on, so an endless one trains in bounded memory.
    """

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._kept: list[Any] = []
        self._bytes = 0

    def __iter__(self) -> Iterator[Any]:
        if self._bytes > MAX_REPLAY_BYTES:
            raise ConfigError(
                f"This iterator gave more than {MAX_REPLAY_BYTES // 2**20} MB, so it cannot be "
                "read again. Give a function that returns a new one at each call."
            )
        for index in count():
            if index < len(self._kept):
                yield self._kept[index]
                continue
            try:
                item = next(self._source)
            except StopIteration:
                return
            self._keep(item)
            yield item

    def _keep(self, item: Any) -> None:
        if self._bytes > MAX_REPLAY_BYTES:
            return
        self._bytes += sum(getattr(leaf, "nbytes", 0) + _OVERHEAD_BYTES for leaf in leaves(item))
        if self._bytes > MAX_REPLAY_BYTES:
            self._kept.clear()
        else:
            self._kept.append(copy.deepcopy(item))  # a generator may fill the same array again
