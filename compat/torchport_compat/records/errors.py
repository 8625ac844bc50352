"""What can be wrong with a file of records, or with one record."""

from torchport_compat.errors import TorchportError


class RecordError(TorchportError):
    """A TFRecord file is missing, cut short or damaged."""


class ExampleError(RecordError, ValueError):
    """A record is not an `Example`, or does not fit the features that were asked for.

    Attributes:
        index: The record's number among those that were parsed together.
        problem: The message without that number.
    """

    def __init__(self, problem: str, index: int | None = None) -> None:
        super().__init__(problem if index is None else f"Record {index} of the batch: {problem}")
        self.problem, self.index = problem, index
