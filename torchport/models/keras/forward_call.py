"""From a Model's inputs to the arguments of its `forward`, by tensorlib's rules."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torchport_compat.errors import ConfigError, suggest


class ForwardCall:
    """How inputs become the arguments of one `forward`.

    A list is spread over the parameters and a dictionary is matched to their names, unless there
    is only one parameter to take it whole.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._signature = inspect.signature(forward)
        parameters = self._signature.parameters
        inputs = [each for each in parameters.values() if each.name != "training"]
        self._names = [each.name for each in inputs]
        self._takes_any_name = any(each.kind is each.VAR_KEYWORD for each in inputs)
        positional = [each for each in inputs if each.kind <= each.VAR_POSITIONAL]
        self._takes_one = len(positional) == 1 and positional[0].kind < positional[0].VAR_POSITIONAL
        flag = parameters.get("training")
        self._takes_flag = flag is not None
        is_positional = flag is not None and flag.kind is not flag.KEYWORD_ONLY
        self._flag_position = list(parameters).index("training") if is_positional else None

    def lacks_flag(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """Whether `forward` takes `training`, and this call leaves it out."""
        if not self._takes_flag or "training" in kwargs:
            return False
        return self._flag_position is None or len(args) <= self._flag_position

    def arguments(self, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(x, tuple | list):
            return (x,) if self._takes_one and len(x) > 1 else tuple(x), {}
        if not isinstance(x, Mapping):
            return (x,), {}
        if all(key in self._names for key in x):
            return (), dict(x)
        numbered = [f"input_{number}" for number in range(1, len(x) + 1)]
        if x.keys() == set(numbered) and (len(x) == 1 or not self._takes_one):
            return tuple(x[key] for key in numbered), {}
        if self._takes_one:
            return (x,), {}
        if self._takes_any_name:
            return (), dict(x)
        # Versions of tensorlib went by the order given and by the sorted one.
        if list(x) == sorted(x) and x.keys().isdisjoint(self._names):
            return tuple(x.values()), {}
        unknown = next(key for key in x if key not in self._names)
        raise ConfigError(
            f"There is an input {unknown!r}, but forward takes {self._names}. Name the inputs "
            f"after its parameters, or give a list.{suggest(unknown, self._names)}"
        )

    def positional(self, x: Any) -> tuple[Any, ...]:
        """All the arguments in order, for prediction."""
        args, kwargs = self.arguments(x)
        flag = {"training": False} if self.lacks_flag(args, kwargs) else {}
        try:
            bound = self._signature.bind(*args, **kwargs, **flag)
        except TypeError as error:
            raise ConfigError(f"The inputs do not fit forward{self._signature}: {error}.") from None
        if not kwargs:
            return args
        bound.apply_defaults()
        return bound.args
