"""What every format has in common: a lazy mapping from names to arrays."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torchport_compat.checkpoint.damage import Damage, Unsupported, reading
from torchport_compat.checkpoint.locate import CheckpointSource
from torchport_compat.checkpoint.slices import Region
from torchport_compat.checkpoint.step import find_step
from torchport_compat.checkpoint.tensor_info import OBJECT_GRAPH_KEY, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Checkpoint(Mapping[str, "NDArray[Any]"]):
    """A checkpoint's tensors, under TensorFlow's names and in its layouts.

    Each look-up reads one tensor, verifies it and returns a new writable array. Strings come as
    object arrays of `bytes`, quantized integers as plain ones, bfloat16 as `ml_dtypes.bfloat16`.

    Args:
        source: The files that `open_checkpoint` found. Call that function instead of this class.

    Attributes:
        format: "bundle", "v1", "savedmodel", "hdf5" or "keras".
        path: The prefix or the file that was opened.
        graph_path: The `.meta`, `saved_model.pb` or `graph.pbtxt` that belongs to it, or None.

    Example:
        >>> from torchport.demo import copy_run
        >>> from torchport_compat import open_checkpoint
        >>> with open_checkpoint(copy_run("tf_run")) as checkpoint:
        ...     checkpoint.format, checkpoint.info("net/logits/kernel").shape
        ('bundle', (256, 10))
    """

    def __init__(self, source: CheckpointSource) -> None:
        self.path: Path = source.path
        self.graph_path: Path | None = source.graph_path()
        is_saved_model = self.graph_path is not None and self.graph_path.stem == "saved_model"
        self.format: str = "savedmodel" if is_saved_model else source.format
        self._infos: dict[str, TensorInfo] = {}

    def info(self, name: str) -> TensorInfo:
        """A tensor's shape and type, without reading it."""
        return self._infos[name]

    @cached_property
    def step(self) -> int | None:
        """The training step: from a step variable, an optimizer's count or the prefix's number."""
        return find_step(self)

    def object_graph(self) -> Any:
        """The `TrackableObjectGraph` message of an object-based checkpoint, or None."""
        if self._infos.get(OBJECT_GRAPH_KEY) != TensorInfo((), "string"):
            return None
        from tensorboard.compat.proto.trackable_object_graph_pb2 import TrackableObjectGraph

        from torchport_compat.checkpoint.protos import parse

        with reading(self.path, OBJECT_GRAPH_KEY):
            graph = parse(TrackableObjectGraph, self._read_text(OBJECT_GRAPH_KEY))
            for node in graph.nodes:
                linked = [child.node_id for child in node.children]
                for slot in node.slot_variables:
                    linked += [slot.original_variable_node_id, slot.slot_variable_node_id]
                if not all(0 <= node_id < len(graph.nodes) for node_id in linked):
                    raise Damage("it refers to an object that is not there")
        return graph

    def keras_config(self) -> dict[str, Any] | None:
        """The model's configuration, where Keras wrote it."""
        return None

    def keras_compile_config(self) -> dict[str, Any] | None:
        """The arguments with which a Keras model was compiled, or None."""
        return None

    def keras_optimizer(self) -> dict[str, Any]:
        """The settings of a compiled Keras model's optimizer, with its `class_name`."""
        return {}

    def keras_optimizer_values(self) -> list[str]:
        """The tensors of a Keras file's optimizer, in the order in which it made them."""
        return []

    def keras_version(self) -> str | None:
        """The version of Keras that wrote the file, where it says."""
        return None

    def keras_backend(self) -> str | None:
        """The library on which Keras ran, such as "tensorflow" or "theano", where the file says."""
        return None

    def keras_layers(self) -> dict[str, list[str]]:
        """A Keras file's layers that have weights, each with its tensors' names.

        They come as they are stored, which is often the model's order, but is no proof of it.
        """
        return {}

    def keras_names(self) -> dict[str, str]:
        """The own name of each object that Keras 3 stored, by its path. The model's path is ""."""
        return {}

    def stream(self, names: Iterable[str]) -> Iterator[bytes | memoryview]:
        """The little-endian, C-order bytes of numeric tensors, one after another, in pieces.

        A bad checksum is raised after a tensor's last piece, so trust none before the end.
        """
        for name in names:
            yield self[name].reshape(-1).view("uint8").data

    def blocks(self, name: str) -> Iterator[tuple[Region, "NDArray[Any]"]]:
        """A tensor in parts, each with its index in the whole. Only V2 checkpoints have several.

        As with `stream`, trust none before the end.
        """
        yield (), self[name]

    def check_files(self) -> None:
        """Raise CheckpointError if a data file is missing or too short. Reads no tensor."""

    def close(self) -> None:
        """Remove the temporary file of a `.keras` archive. No other format holds anything."""

    @abstractmethod
    def _read(self, name: str) -> "NDArray[Any]": ...

    def _read_text(self, name: str) -> bytes:
        text: bytes = self[name].item()
        return text

    def __getitem__(self, name: str) -> "NDArray[Any]":
        info = self._infos[name]
        if not info.readable:
            with reading(self.path, name):
                raise Unsupported(f"{info.dtype} entries are listed, but cannot be read")
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._infos

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {str(self.path)!r}: {self.format}, {len(self)} tensors>"
