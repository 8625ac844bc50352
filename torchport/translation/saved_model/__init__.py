"""From a TensorFlow 2 SavedModel to a graph like any other: flat, and with its author's names."""

from collections.abc import Callable
from functools import partial

from torchport.translation.choosing import choose_signature
from torchport.translation.ir import MALFORMED
from torchport.translation.saved_model.calls import open_signature, open_trace
from torchport.translation.saved_model.keras_3 import keras_3_names
from torchport.translation.saved_model.scopes import Scopes
from torchport.translation.saved_model.training_mode import with_training_mode
from torchport_compat.errors import CheckpointError, ConfigError, TorchportError, printable, suggest
from torchport_compat.graph import Graph
from torchport_compat.graph.object_info import Objects, Trace
from torchport_compat.printing import listed

__all__ = ["flatten", "saved_functions"]

# Keras adds these to each layer, beside `__call__`.
_INTERNAL = ("call_and_return_", "_default_save_signature", "activity_regularizer_fn")


def flatten(graph: Graph, key: str | None = None) -> Graph:
    """The graph of one of a SavedModel's signatures or functions. Any other graph stays as it is.

    Raises:
        ConfigError: If it has none called `key`, or none is named and the choice is not evident.
        CheckpointError: If its functions are malformed, or past a limit.
    """
    try:
        return graph if graph.objects is None else _flatten(graph, graph.objects, key)
    except TorchportError:
        raise
    except MALFORMED as error:
        raise CheckpointError(
            printable(
                f"Cannot translate {graph.path}: one of its functions is malformed "
                f"({type(error).__name__}: {str(error)[:160]}). Export it again."
            )
        ) from error


def _flatten(graph: Graph, objects: Objects, key: str | None) -> Graph:
    functions = saved_functions(objects)
    opened: Callable[[Scopes], Graph]
    if key in graph.signatures or (key is None and graph.signatures):
        opened = partial(open_signature, graph, key=choose_signature(graph, key)[0] or "")
    else:
        key = _choose_function(graph, functions, key)
        opened = partial(open_trace, graph, key=key, trace=functions[key])
    flat = opened(Scopes(objects))
    if objects.is_keras_3:
        found, rescope = keras_3_names(flat)
        paths = {name: found[x.key] for name, x in graph.variables.items() if x.key in found}
        flat = opened(Scopes(objects._replace(paths=paths), rescope))
    return with_training_mode(flat, graph, objects)


def saved_functions(objects: Objects) -> dict[str, Trace]:
    """The traces for inference, by keys such as "encoder.__call__", and "encode:2" for a second."""
    functions: dict[str, Trace] = {}
    for (path, name), traces in objects.functions.items():
        if not name.startswith(_INTERNAL):
            key = f"{path}/{name}".lstrip("/").replace("/", ".")
            chosen = [trace for trace in traces if not trace.is_training] or traces
            functions |= {f"{key}:{n + 1}" if n else key: x for n, x in enumerate(chosen)}
    return functions


def _choose_function(graph: Graph, functions: dict[str, Trace], key: str | None) -> str:
    if key is None:
        depth = min((name.count(".") for name in functions), default=0)
        outermost = [name for name in functions if name.count(".") == depth and ":" not in name]
        if "__call__" in outermost or len(outermost) == 1:
            return "__call__" if "__call__" in outermost else outermost[0]
    elif key in functions:
        return key
    keys = [*graph.signatures, *functions]
    if not keys:
        raise ConfigError(
            printable(
                f"{graph.path} holds no signature and no traced function, so the network is "
                "unknown. Save it again with `signatures=`, or write the module by hand and use "
                "`load_tf_checkpoint`."
            )
        )
    problem = f"no signature {key!r}.{suggest(key, keys)}" if key else "no signature."
    choices = listed([*map(repr, keys)], 12)
    raise ConfigError(printable(f"{graph.path} has {problem} Give --signature one of {choices}."))
