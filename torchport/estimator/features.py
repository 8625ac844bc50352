"""Whether a dictionary of features is one argument of `forward`, or is spread over several."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from torchport.data.batches import copy_arrays
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.binding import forward_signature
from torchport_compat.torch_utils.state import dry_run
from torchport_compat.torch_utils.wrappers import unwrap


def keyword_features(network: nn.Module, features: Mapping[str, Any]) -> list[str]:
    """The features to pass as keywords, or none if `forward` takes the dictionary itself.

    The signature decides, except where it allows both, as `forward(self, x)` does for `{"x": ...}`.
    Then a dry run does, and the dictionary stays whole unless only the keywords work.

    Example:
        >>> keyword_features(nn.Bilinear(1, 1, 1), {"input1": 0, "input2": 0, "id": 0})
        ['input1', 'input2']
    """
    signature = forward_signature(unwrap(network))
    kinds = [each.kind for each in signature.parameters.values()]
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    keywords = {key: v for key, v in features.items() if takes_any or key in signature.parameters}
    fits_whole, fits_spread = _binds(signature, (features,), {}), _binds(signature, (), keywords)
    if not (fits_whole or fits_spread):
        raise ConfigError(
            f"The features are {list(features)}, but the network's forward takes "
            f"{list(signature.parameters)}. Name the features after its parameters."
        )
    if not fits_whole:
        return list(keywords)
    if not (keywords and fits_spread) or kinds[0] is inspect.Parameter.VAR_POSITIONAL:
        return []
    stays_whole = _runs(network, (features,), {}) or not _runs(network, (), keywords)
    return [] if stays_whole else list(keywords)


def _binds(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _runs(network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    args, kwargs = copy_arrays((args, kwargs))
    try:
        with dry_run(network):
            network(*args, **kwargs)
    except (TypeError, AttributeError, LookupError, ValueError, RuntimeError, AssertionError):
        return False
    return True
