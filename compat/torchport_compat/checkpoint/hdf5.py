"""The datasets of an HDF5 file, read without leaving that file.

HDF5 can point outside a file in four ways: external links, external storage, virtual datasets and
filter plugins. None is followed. Such an entry is listed, and refused when it is read.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from torchport_compat.checkpoint import arrays, limits
from torchport_compat.checkpoint.base import TensorInfo, checked_shape, tensor_name
from torchport_compat.checkpoint.damage import Damage, Unsupported
from torchport_compat.checkpoint.dtypes import DTYPES

_BUILT_IN_FILTERS = {
    h5py.h5z.FILTER_DEFLATE,
    h5py.h5z.FILTER_SHUFFLE,
    h5py.h5z.FILTER_FLETCHER32,
    h5py.h5z.FILTER_LZF,
}
_EXTERNAL = "external link"
_KERAS_ATTRIBUTES = ("layer_names", "weight_names", "model_config", "name", "dtype")


class Dataset(NamedTuple):
    """One entry. Addresses rise in the order in which the entries were written."""

    info: TensorInfo
    link: bytes
    address: int


class Contents(NamedTuple):
    """A file's datasets, and the text attributes that Keras put on its groups."""

    datasets: dict[str, Dataset]
    attributes: dict[str, dict[str, list[str]]]


@contextmanager
def library_errors() -> Iterator[None]:
    """Report whatever h5py raises on a malformed file as damage."""
    try:
        yield
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise Damage(f"it is cut short or is not valid HDF5 ({error})") from error


def list_contents(file: h5py.File) -> Contents:
    """Walk the file's hard links, entering each group once."""
    contents = Contents({}, {})
    pending, entered = [(b"", file["/"])], set()
    while pending:
        prefix, group = pending.pop()
        if (address := h5py.h5o.get_info(group.id).addr) in entered:
            continue
        entered.add(address)
        contents.attributes[tensor_name(prefix[:-1])] = _text_attributes(group)
        for leaf in group.id:
            link, kind = prefix + leaf, group.id.links.get_info(leaf).type
            if len(link) > limits.MAX_NAME_BYTES or len(contents.datasets) > limits.MAX_TENSORS:
                raise Unsupported("its names are over the limit, in length or in number")
            if b"/" in leaf:  # the library would take it for a path, and follow any link on it
                raise Damage("a name holds a path separator")
            if kind == h5py.h5l.TYPE_SOFT:
                continue  # only another name, and perhaps for an external link
            if kind != h5py.h5l.TYPE_HARD:
                contents.datasets[tensor_name(link)] = Dataset(TensorInfo((), _EXTERNAL), link, 0)
            elif isinstance(item := group[leaf], h5py.Group):
                pending.append((link + b"/", item))
            elif isinstance(item, h5py.Dataset):
                address = h5py.h5o.get_info(item.id).addr
                contents.datasets[tensor_name(link)] = Dataset(_info(item), link, address)
    return contents


def read_dataset(file: h5py.File, entry: Dataset) -> NDArray[Any]:
    """One dataset's values, in this machine's byte order."""
    dataset = file[entry.link]
    _check_storage(dataset, file.id.get_filesize())
    if entry.info.dtype == "string":
        strings = np.asarray(dataset[()], object).reshape(-1)
        return arrays.from_strings([bytes(text) for text in strings], entry.info.shape)
    dtype = arrays.numpy_dtype(entry.info.dtype)
    stored = np.asarray(dataset[...])
    return stored.view(dtype) if stored.dtype.kind == "V" else stored.astype(dtype, copy=False)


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
    if limits.expands_too_far(stored, size):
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
