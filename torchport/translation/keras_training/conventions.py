"""Where the versions of Keras compute a model's loss differently."""

from typing import NamedTuple


class Conventions(NamedTuple):
    """What the Keras that saved a model did, told by its version.

    Attributes:
        number: Such as (2, 4). TensorFlow 1.13 to 2.1 all wrote "2.2.4-tf".
        text: As the file has it.
        has_first_optimizers: Whether its optimizer is of the kind before TensorFlow 1.14's.
    """

    number: tuple[int, int]
    text: str
    has_first_optimizers: bool

    @property
    def is_bundled(self) -> bool:
        """Whether it is the tf.keras of TensorFlow 2.2 or earlier."""
        return self.text.endswith("-tf")

    @property
    def counts_ahead(self) -> bool:
        """Whether the optimizer raises its count before it reads it, and so is one update ahead."""
        return self.has_first_optimizers and not self.is_bundled

    @property
    def has_plain_losses(self) -> bool:
        """Whether losses are only functions, which know no logits, labels of 0 or reductions."""
        return self.number < (2, 3) and self.has_first_optimizers

    @property
    def keeps_logits(self) -> bool:
        """Whether any cross-entropy takes the input of a last softmax or sigmoid activation."""
        return self.number >= (2, 4)

    @property
    def pads_logarithms(self) -> bool:
        """Whether binary cross-entropy adds epsilon to probabilities that it has clipped."""
        return not self.has_plain_losses and self.number < (3, 0)

    @property
    def averages_over_mask(self) -> bool:
        """Whether a loss is the mean of the unmasked steps. Else masked ones count as zero."""
        return self.has_plain_losses or self.number >= (2, 10)

    @property
    def masks_metrics(self) -> bool:
        """Whether a metric that has no sample weights leaves out masked steps."""
        return not (3, 0) <= self.number < (3, 12)

    @property
    def picks_accuracy_by_loss(self) -> bool:
        """Whether "accuracy" is binary under a binary cross-entropy, whatever the shapes."""
        return self.number < (2, 3) or self.has_first_optimizers

    @property
    def averages_activity(self) -> bool:
        """Whether an activity regularizer's sum is divided by the size of the batch."""
        return self.is_bundled or (2, 4) <= self.number < (3, 0) or self.number >= (3, 14)

    @property
    def sums_vector_losses(self) -> bool:
        """Whether it reports the mean of a total loss that is no scalar, but minimizes its sum."""
        return (2, 3) <= self.number < (3, 0) and not self.has_first_optimizers

    @property
    def penalizes_frozen(self) -> bool:
        """Whether the regularizers of frozen weights count in the loss."""
        return self.number < (3, 0)
