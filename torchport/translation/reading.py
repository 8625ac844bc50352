"""Reading any model that can be translated as a graph."""

from contextlib import ExitStack

from torchport.translation.keras import keras_graph
from torchport_compat.checkpoint import open_checkpoint
from torchport_compat.files import StrPath
from torchport_compat.graph import Graph, read_graph
from torchport_compat.graph.locate import KerasFileError


def read_model(path: StrPath) -> Graph:
    """The graph that TensorFlow saved, or the one that a Keras file describes.

    The caller closes the graph's checkpoint.
    """
    try:
        return read_graph(path)
    except KerasFileError:
        pass
    with ExitStack() as stack:
        graph = keras_graph(stack.enter_context(open_checkpoint(path)))
        stack.pop_all()
    return graph
