"""Loss classes, under tensorlib's names and Keras's. The formulas are in `functional`."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from torchport.metrics import functional
from torchport.metrics.shapes import spread
from torchport_compat import checks


class Loss:
    """The base class of losses. Calling one averages the values that its `forward` returns.

    Args:
        name: The name under which results are reported.

    Example:
        >>> class Cubed(Loss):
        ...     def forward(self, y_true, y_pred):
        ...         return (y_pred - y_true).abs() ** 3
        >>> Cubed()(torch.zeros(2), torch.tensor([0.0, 2.0]))
        tensor(4.)
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def forward(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """Return a loss for each example, or for each position in each example."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(y_true, y_pred).")

    def __call__(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> Tensor:
        if sample_weight is None:
            return self._mean(y_true, y_pred)
        values = self.forward(y_true, y_pred)
        return (values * spread(sample_weight, values)).mean()

    def _mean(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        values = self.forward(y_true, y_pred)
        return values.mean() if values.ndim else values


class _Formula(Loss):
    formula: ClassVar[Callable[[Tensor, Tensor], Tensor]]

    def forward(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return type(self).formula(y_true, y_pred)


class MeanSquaredError(_Formula):
    """The loss named `mse`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> MeanSquaredError()(torch.tensor([1.0]), torch.tensor([3.0]))
        tensor(4.)
    """

    formula = functional.mean_squared_error


class MeanAbsoluteError(_Formula):
    """The loss named `mae`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> MeanAbsoluteError()(torch.tensor([1.0]), torch.tensor([3.0]))
        tensor(2.)
    """

    formula = functional.mean_absolute_error


class MeanAbsolutePercentageError(_Formula):
    """The loss named `mape`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> MeanAbsolutePercentageError()(torch.tensor([2.0]), torch.tensor([3.0]))
        tensor(50.)
    """

    formula = functional.mean_absolute_percentage_error


class MeanSquaredLogError(_Formula):
    """The loss named `msle`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> MeanSquaredLogError()(torch.tensor([0.0]), torch.tensor([1.0]))
        tensor(0.4805)
    """

    formula = functional.mean_squared_logarithmic_error


class LogCosh(_Formula):
    """The loss named `log_cosh`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> LogCosh()(torch.tensor([0.0]), torch.tensor([1.0]))
        tensor(0.4338)
    """

    formula = functional.log_cosh


class Poisson(_Formula):
    """The loss named `poisson`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> Poisson()(torch.tensor([0.0]), torch.tensor([2.0]))
        tensor(2.)
    """

    formula = functional.poisson


class KullbackLeiblerDivergence(_Formula):
    """The loss named `kld`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> KullbackLeiblerDivergence()(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.5, 0.5]]))
        tensor(0.6931)
    """

    formula = functional.kl_divergence


class Hinge(_Formula):
    """The loss named `hinge`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> Hinge()(torch.tensor([1.0]), torch.tensor([-1.0]))
        tensor(2.)
    """

    formula = functional.hinge


class SquaredHinge(_Formula):
    """The loss named `square_hinge`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> SquaredHinge()(torch.tensor([1.0]), torch.tensor([-1.0]))
        tensor(4.)
    """

    formula = functional.squared_hinge


class CategoricalHinge(_Formula):
    """The loss named `categorical_hinge`.

    Args:
        name: The name under which the loss is reported.

    Example:
        >>> CategoricalHinge()(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]]))
        tensor(2.)
    """

    formula = functional.categorical_hinge


class Huber(Loss):
    """Half the squared error up to `delta`, and linear beyond it.

    Args:
        delta: The size of error at which the loss turns from quadratic to linear.
        name: The name under which the loss is reported.

    Example:
        >>> Huber()(torch.tensor([0.0]), torch.tensor([3.0]))
        tensor(2.5000)
    """

    def __init__(self, delta: float = 1.0, name: str | None = None) -> None:
        super().__init__(name)
        self.delta = checks.number("Huber's delta", delta, above=0)

    def forward(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return functional.huber(y_true, y_pred, self.delta)


class CosineProximity(Loss):
    """Minus the cosine of the angle between target and prediction, along `axis`.

    Args:
        name: The name under which the loss is reported.
        axis: The axis of the vectors.

    Example:
        >>> CosineProximity()(torch.tensor([[1.0, 0.0]]), torch.tensor([[2.0, 0.0]]))
        tensor(-1.)
    """

    def __init__(self, name: str | None = None, *, axis: int = -1) -> None:
        super().__init__(name)
        self.axis = axis

    def forward(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return -functional.cosine_similarity(y_true, y_pred, self.axis)


class CategoricalCrossEntropy(Loss):
    """Cross-entropy against distributions, such as one-hot rows, or against class indices.

    Args:
        from_logits: Whether predictions are logits. By default they are probabilities.
        axis: The class axis.
        name: The name under which the loss is reported.
        label_smoothing: The share of each target that is spread evenly over the classes.

    Example:
        >>> CategoricalCrossEntropy()(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.5, 0.5]]))
        tensor(0.6931)
    """

    def __init__(
        self,
        from_logits: bool = False,
        axis: int = -1,
        name: str | None = None,
        *,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(name)
        self.from_logits = from_logits
        self.axis = axis
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, least=0, most=1)

    def forward(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self._compute(y_true, y_pred, "none")

    def _mean(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if type(self).forward is not CategoricalCrossEntropy.forward:
            return super()._mean(y_true, y_pred)
        return self._compute(y_true, y_pred, "mean")

    def _compute(self, y_true: Tensor, y_pred: Tensor, reduction: functional.Reduction) -> Tensor:
        return functional.categorical_crossentropy(
            y_true, y_pred, self.from_logits, self.axis, self.label_smoothing, reduction
        )


class SparseCategoricalCrossEntropy(CategoricalCrossEntropy):
    """Cross-entropy against class indices alone.

    Args:
        from_logits: Whether predictions are logits. By default they are probabilities.
        axis: The axis of the classes.
        name: The name under which the loss is reported.

    Example:
        >>> SparseCategoricalCrossEntropy()(torch.tensor([0]), torch.tensor([[0.5, 0.5]]))
        tensor(0.6931)
    """

    def __init__(self, from_logits: bool = False, axis: int = -1, name: str | None = None) -> None:
        super().__init__(from_logits, axis, name)

    def _compute(self, y_true: Tensor, y_pred: Tensor, reduction: functional.Reduction) -> Tensor:
        return functional.sparse_categorical_crossentropy(
            y_true, y_pred, self.from_logits, self.axis, reduction
        )


class BinaryCrossEntropy(Loss):
    """Cross-entropy of independent yes-or-no predictions.

    Args:
        from_logits: Whether predictions are logits. By default they are probabilities.
        name: The name under which the loss is reported.
        label_smoothing: How far each target moves towards 0.5, from 0 to 1.

    Example:
        >>> BinaryCrossEntropy()(torch.tensor([1.0]), torch.tensor([0.5]))
        tensor(0.6931)
    """

    def __init__(
        self, from_logits: bool = False, name: str | None = None, *, label_smoothing: float = 0.0
    ) -> None:
        super().__init__(name)
        self.from_logits = from_logits
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, least=0, most=1)

    def forward(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return functional.binary_crossentropy(
            y_true, y_pred, self.from_logits, self.label_smoothing
        )


# Keras's spellings.
BinaryCrossentropy = BinaryCrossEntropy
CategoricalCrossentropy = CategoricalCrossEntropy
CosineSimilarity = CosineProximity
KLDivergence = KullbackLeiblerDivergence
MeanSquaredLogarithmicError = MeanSquaredLogError
SparseCategoricalCrossentropy = SparseCategoricalCrossEntropy
