"""The datasets of an HDF5 file, read without leaving that file.

HDF5 can point outside a file in four ways: external links, external storage, virtual datasets and
filter plugins. None is followed. Such an entry is listed, and refused when it is read.

One wrong byte in a file's structure or text can make the HDF5 library loop or take gigabytes, so
both are read in a child process.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from torchport_compat.checkpoint import arrays, limits
from torchport_compat.checkpoint.damage import Damage, Unsupported
from torchport_compat.checkpoint.dtypes import DTYPES
from torchport_compat.checkpoint.isolation import isolated
from torchport_compat.checkpoint.tensor_info import TensorInfo, checked_shape, tensor_name
from torchport_compat.expansion import expands_too_far

_BUILT_IN_FILTERS = {
    h5py.h5z.FILTER_DEFLATE,
    h5py.h5z.FILTER_SHUFFLE,
    h5py.h5z.FILTER_FLETCHER32,
    h5py.h5z.FILTER_LZF,
}
_EXTERNAL = "external link"
_KERAS_ATTRIBUTES = (
    "layer_names",
    "weight_names",
    "model_config",
    "training_config",
    "keras_version",
    "backend",
    "name",
    "dtype",
)


class Dataset(NamedTuple):
    """One entry. Addresses mostly rise in the order in which the entries were written."""

    info: TensorInfo
    link: bytes
    address: int
    is_chunked: bool = False


class Contents(NamedTuple):
    """A file's datasets, and the text attributes that Keras put on its groups."""

    datasets: dict[str, Dataset]
    attributes: dict[str, dict[str, list[str]]]


def list_contents(path: Path) -> Contents:
    """Every dataset and group that hard links lead to."""
    contents = Contents({}, {})
    for name, found in isolated(_walk(path)):
        if isinstance(found, Dataset):
            contents.datasets[name] = found
        else:
            contents.attributes[name] = found
    return contents


def read_dataset(path: Path, entry: Dataset) -> NDArray[Any]:
    """One dataset's values, in this machine's byte order."""
    if entry.info.dtype == "string":
        return arrays.from_strings(isolated(_strings(path, entry)), entry.info.shape)
    if entry.is_chunked:
        isolated(_try_chunk_index(path, entry))
    dtype = arrays.numpy_dtype(entry.info.dtype)
    with _opened(path) as file:
        stored = np.asarray(_checked(file, entry)[...])
    return stored.view(dtype) if stored.dtype.kind == "V" else stored.astype(dtype, copy=False)


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    with open(path, "rb") as stream:  # given a stream, the library takes no lock on the file
        try:
            with h5py.File(stream, "r") as file:
                yield file
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            raise Damage(f"it is cut short or is not valid HDF5 ({error})") from error


def _walk(path: Path) -> Iterator[tuple[str, Dataset | dict[str, list[str]]]]:
    with _opened(path) as file:
        pending, entered = [(b"", file["/"])], set()
        while pending:
            prefix, group = pending.pop()
            if _address(group) in entered:
                continue
            entered.add(_address(group))
            yield tensor_name(prefix[:-1]), _text_attributes(group)
            leaves: list[bytes] = []
            group.id.links.iterate(leaves.append)
            for leaf in leaves:
                link, kind = _link(prefix, leaf), group.id.links.get_info(leaf).type
                if kind == h5py.h5l.TYPE_SOFT:
                    continue  # only another name, and perhaps for an external link
                if kind != h5py.h5l.TYPE_HARD:
                    yield tensor_name(link), Dataset(TensorInfo((), _EXTERNAL), link, 0)
                elif isinstance(item := group[leaf], h5py.Group):
                    pending.append((link + b"/", item))
                elif isinstance(item, h5py.Dataset):
                    entry = Dataset(_info(item), link, _address(item), bool(item.chunks))
                    yield tensor_name(link), entry


def _address(item: h5py.HLObject) -> int:
    return int(h5py.h5o.get_info(item.id).addr)


def _link(prefix: bytes, leaf: bytes) -> bytes:
    if len(prefix + leaf) > limits.MAX_NAME_BYTES:
        raise Unsupported(f"a name is over the limit of {limits.MAX_NAME_BYTES:,} bytes")
    if b"/" in leaf:  # the library would take it for a path, and follow any link on it
        raise Damage("a name holds a path separator")
    return prefix + leaf


def _strings(path: Path, entry: Dataset) -> Iterator[bytes]:
    with _opened(path) as file:
        yield from map(bytes, np.asarray(_checked(file, entry)[()], object).flat)


def _try_chunk_index(path: Path, entry: Dataset) -> Iterator[int]:
    with _opened(path) as file:
        yield _checked(file, entry).id.get_num_chunks()


def _checked(file: h5py.File, entry: Dataset) -> h5py.Dataset:
    dataset = file[entry.link]
    if not isinstance(dataset, h5py.Dataset) or _info(dataset) != entry.info:
        raise Damage("the file has changed since it was opened")
    _check_storage(dataset, file.id.get_filesize())
    return dataset


def _info(dataset: h5py.Dataset) -> TensorInfo:
    if dataset.shape is None:
        return TensorInfo((), "null")
    shape, dtype = checked_shape(dataset.shape), dataset.dtype
    if _leaves_the_file(dataset):
        return TensorInfo(shape, _EXTERNAL)
    if h5py.check_string_dtype(dtype):
        return TensorInfo(shape, "string")
    if dtype == "V2" and _text_attributes(dataset).get("dtype") == ["bfloat16"]:
        return TensorInfo(shape, "bfloat16")
    if dtype.name in DTYPES and dataset.id.get_type() != h5py.h5t.py_create(dtype, logical=True):
        # The library would convert from any layout of bits, and so hide a flipped one.
        return TensorInfo(shape, f"non-standard {dtype.name}")
    return TensorInfo(shape, dtype.name)


def _leaves_the_file(dataset: h5py.Dataset) -> bool:
    settings = dataset.id.get_create_plist()
    return bool(settings.get_external_count() or settings.get_layout() == h5py.h5d.VIRTUAL)


def _check_storage(dataset: h5py.Dataset, file_size: int) -> None:
    settings = dataset.id.get_create_plist()
    filters = {settings.get_filter(i)[0] for i in range(settings.get_nfilters())}
    if unknown := filters - _BUILT_IN_FILTERS:
        raise Unsupported(f"it needs HDF5 filter plugin {min(unknown)}. Save it uncompressed")
    stored, size = dataset.id.get_storage_size(), dataset.size * dataset.dtype.itemsize
    if stored > file_size:
        raise Damage(f"it claims {stored:,} bytes of a file of {file_size:,}")
    if dataset.chunks:
        axes = zip(dataset.shape, dataset.chunks, strict=True)
        chunks = math.prod(-(-length // chunk) for length, chunk in axes)
        is_written = dataset.id.get_num_chunks() == chunks
        size = chunks * math.prod(dataset.chunks) * dataset.dtype.itemsize
    else:
        is_written = stored == size or (dataset.dtype.hasobject and stored >= size)
    if not is_written:  # the library would fill the gaps with zeros
        raise Damage("its stored values do not fill its shape")
    if expands_too_far(stored, size):
        raise Unsupported(f"{stored:,} bytes would expand to {size:,}, which is over the limit")


def _text_attributes(item: h5py.HLObject) -> dict[str, list[str]]:
    found = {}
    for key in item.attrs:
        if isinstance(key, str) and key.rstrip("0123456789") in _KERAS_ATTRIBUTES:
            # Any other type is not Keras's, and reading one is where the library is least safe.
            if h5py.check_string_dtype(item.attrs.get_id(key).dtype):
                found[key] = [_text(value) for value in np.ravel(item.attrs[key]).tolist()]
            else:
                found[key] = []
    return found


def _text(value: str | bytes) -> str:
    return tensor_name(value.encode(errors="surrogateescape") if isinstance(value, str) else value)
