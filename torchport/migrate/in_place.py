"""Loading a large model without a second copy of it, for callers that discard it on a failure."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial

from torch import Tensor, nn

from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.bundle import BundleCheckpoint
from torchport_compat.mapping.plan import Match
from torchport_compat.mapping.values import can_read_into, read_into

_LEAST_BYTES = 2**20

# Not an argument, since it must pass through each module's own `import_tf_checkpoint`.
_IS_IN_PLACE = ContextVar("is_in_place", default=False)


@contextmanager
def loading_in_place() -> Iterator[None]:
    """Have loads read large weights straight into the module. One that raises may spoil it."""
    token = _IS_IN_PLACE.set(True)
    try:
        yield
    finally:
        _IS_IN_PLACE.reset(token)


class LargeWeights:
    """The parameters of one load that are read in place. Outside `loading_in_place`, none are."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Only this format is read in blocks, and can still be read once it has been closed.
        self.is_enabled = _IS_IN_PLACE.get() and isinstance(checkpoint, BundleCheckpoint)
        self._checkpoint = checkpoint
        self._reads: dict[Tensor, Callable[[], None]] = {}

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._reads)

    def add(self, target: Tensor, matches: Sequence[Match], name: str) -> bool:
        """Take on filling `target` from the tensor called `name`, if that is possible and pays."""
        is_large = isinstance(target, nn.Parameter) and target.nbytes >= _LEAST_BYTES
        shape = self._checkpoint.info(name).shape
        if self.is_enabled and is_large and can_read_into(target, matches, shape):
            self._reads[target] = partial(read_into, target, matches[0], self._checkpoint, name)
        return target in self._reads

    def read(self) -> None:
        """Give the parameters their values."""
        for read in self._reads.values():
            read()

    @contextmanager
    def released(self) -> Iterator[None]:
        """Free their memory for a block that does not touch them. Their values are lost."""
        with ExitStack() as restore:
            for parameter in self._reads:
                storage = parameter.untyped_storage()
                is_own = storage.resizable() and not storage.is_shared()
                if is_own and storage.nbytes() == parameter.nbytes:
                    restore.callback(storage.resize_, parameter.nbytes)
                    storage.resize_(0)
            yield
