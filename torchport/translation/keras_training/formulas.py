"""The function that `training.py` calls for each of Keras's losses, and what it is given."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchport.translation.keras_training import helpers
from torchport.translation.keras_training.conventions import Conventions
from torchport.translation.keras_training.entries import Entry
from torchport_compat.graph import Ref

_CLIPPED_LOGITS = "torch.logit({}, eps=1e-7)"

# For each function of `torchport.metrics.functional`, its other names in lower case.
_ALIASES = {
    "mean_squared_error": ("mse",),
    "mean_absolute_error": ("mae",),
    "mean_absolute_percentage_error": ("mape",),
    "mean_squared_logarithmic_error": ("msle",),
    "kl_divergence": ("kld", "kullbackleiblerdivergence"),
    "log_cosh": ("logcosherror",),
    "huber": ("huberloss",),
    "poisson": (),
    "hinge": (),
    "squared_hinge": (),
    "categorical_hinge": (),
    "cosine_similarity": ("cosine", "cosineproximity"),
    "binary_crossentropy": ("bce",),
    "categorical_crossentropy": (),
    "sparse_categorical_crossentropy": (),
    "binary_focal_crossentropy": (),
    "categorical_focal_crossentropy": (),
    "dice": (),
    "tversky": (),
}
_NAMES = {key: name for name, own in _ALIASES.items() for key in (name.replace("_", ""), *own)}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "huber": {"delta": 1.0},
    "cosine_similarity": {"axis": -1},
    "binary_crossentropy": {"label_smoothing": 0},
    "categorical_crossentropy": {"label_smoothing": 0, "axis": -1},
    "sparse_categorical_crossentropy": {"label_smoothing": 0, "axis": -1},
    "binary_focal_crossentropy": {"label_smoothing": 0, "gamma": 2.0, "alpha": 0.25},
    "categorical_focal_crossentropy": {"label_smoothing": 0, "gamma": 2.0, "alpha": 0.25},
    "dice": {"axis": None},
    "tversky": {"alpha": 0.5, "beta": 0.5, "axis": None},
}
_READ_APART = ("reduction", "from_logits", "ignore_class", "apply_class_balancing")
# Earlier, a function of one of these names was the user's own.
_FIRST_VERSIONS = {
    "binary_focal_crossentropy": (2, 8),
    "categorical_focal_crossentropy": (2, 13),
    "dice": (2, 16),
    "tversky": (2, 17),
}


class Prediction(NamedTuple):
    """One of a model's outputs, as losses and metrics see it.

    Attributes:
        name: What `compile` calls it.
        tensor: Its value.
        shape: Its shape, or () if that is not known.
        mask: Which of its steps count, or None.
        activation: "softmax" or "sigmoid", if Keras could see that as the last thing done to it.
        logits: What that activation was given.
        has_own_logits: Whether Keras kept the logits with the tensor, for every cross-entropy.
    """

    name: str
    tensor: Ref
    shape: tuple[int | None, ...]
    mask: Ref | None
    activation: str | None
    logits: Ref | None
    has_own_logits: bool


class Formula(NamedTuple):
    """The call `function(targets, given.format(tensor), **options)`.

    Attributes:
        function: A dotted name, or a helper. None if the user must write it.
        ignored: The class whose examples do not count.
    """

    function: str | Callable[..., Any] | None
    tensor: Ref
    options: Mapping[str, Any] = {}
    given: str = "{}"
    ignored: int | None = None


def stock_name(entry: Entry, version: Conventions) -> str | None:
    """Keras's own name for a loss of its own, in any spelling and as a class; otherwise None."""
    name = None if entry.is_custom else _NAMES.get(entry.kind.replace("_", "").lower())
    is_too_new = version.number < _FIRST_VERSIONS.get(name or "", (0, 0))
    return None if is_too_new or (name == "huber" and version.has_plain_losses) else name


def find_formula(entry: Entry, output: Prediction, version: Conventions) -> Formula | None:
    """How to compute one of Keras's losses, or None if it or one of its options is unknown."""
    if (name := stock_name(entry, version)) is None:
        return None
    defaults = _DEFAULTS.get(name, {})
    unknown = entry.unknown_options({*defaults, *_READ_APART})
    if any(key != "axis" or entry.options[key] != -1 for key in unknown):
        return None
    options = entry.differing(defaults)
    if name.endswith("crossentropy"):
        return _cross_entropy(name, entry, options, output, version)
    if name == "cosine_similarity":
        return _cosine(options, output, version)
    if name in ("hinge", "squared_hinge") and version.has_plain_losses:
        return Formula(helpers.hinge, output.tensor, {} if name == "hinge" else {"power": 2})
    own: dict[str, Any] = {"dice": helpers.dice_loss, "tversky": helpers.tversky_loss}
    return Formula(own.get(name, f"functional.{name}"), output.tensor, options)


def _cosine(options: dict[str, Any], output: Prediction, version: Conventions) -> Formula | None:
    if version.is_bundled and version.number == (2, 2) and not version.has_first_optimizers:
        return None  # TensorFlow 2.1 changed its sign, and wrote the same version as 1.15
    if version.text in {f"2.0.{patch}" for patch in range(9)}:  # a mean, and not yet a sum
        width = output.shape[-1] if output.shape else None
        return Formula(helpers.cosine_loss, output.tensor, {"scale": 1 / width}) if width else None
    return Formula(helpers.cosine_loss, output.tensor, options)


def _cross_entropy(
    name: str, entry: Entry, options: dict[str, Any], output: Prediction, version: Conventions
) -> Formula:
    is_binary, ignored = name.startswith("binary"), entry.options.get("ignore_class")
    from_logits = bool(entry.options.get("from_logits"))
    is_natural = output.activation == ("sigmoid" if is_binary else "softmax")
    steps_back = output.has_own_logits or (is_natural and (version.keeps_logits or not from_logits))
    if ignored is not None and version.number >= (3, 0):
        steps_back = False  # it masks the probabilities first
    tensor = output.logits if steps_back and output.logits else output.tensor
    from_logits |= tensor != output.tensor
    if name == "categorical_focal_crossentropy":
        given = "{}.softmax(-1)" if from_logits else "{}"
        return Formula(helpers.categorical_focal_loss, tensor, options, given)
    if name == "binary_focal_crossentropy":
        alpha = options.pop("alpha", 0.25)
        options |= {"alpha": alpha} if entry.options.get("apply_class_balancing") else {}
        given = "{}" if from_logits else _CLIPPED_LOGITS
        return Formula(helpers.binary_focal_loss, tensor, options, given)
    given = "{}"
    if is_binary and not from_logits and not version.pads_logarithms:
        given, from_logits = _CLIPPED_LOGITS, True
    if options.get("label_smoothing"):
        name = name.removeprefix("sparse_")  # which takes class indices too
    options = ({"from_logits": True} if from_logits else {}) | options
    return Formula(f"functional.{name}", tensor, options, given, ignored)
