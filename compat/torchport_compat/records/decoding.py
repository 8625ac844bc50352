"""Turning the bytes in a feature into numbers or pixels."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchport_compat.errors import ConfigError
from torchport_compat.records.errors import ExampleError
from torchport_compat.records.features import dtype_name

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# libpng's weights of red, green and blue for TensorFlow's 0.299 and 0.587, out of 2**15.
_GRAY_WEIGHTS = np.array([9797, 19234, 3737])


def decode_raw(input_bytes: Any, out_type: Any, little_endian: bool = True) -> NDArray[Any]:
    """Read bytes as numbers, as `tf.io.decode_raw` does.

    Args:
        input_bytes: One `bytes`, or an array or list of them that are equally long.
        out_type: The numbers' type, such as "uint8" or "float32".
        little_endian: Their byte order.

    Returns:
        An array of the input's shape, with one more axis for the numbers.

    Example:
        >>> decode_raw([b"\\x01\\x00\\x02\\x00"], "int16").tolist()
        [[1, 2]]
    """
    dtype = np.dtype(dtype_name(out_type))
    stored = dtype.newbyteorder("<" if little_endian else ">")

    def decode(data: bytes) -> NDArray[Any]:
        if len(data) % dtype.itemsize:
            raise ValueError(f"its length {len(data)} is not a multiple of {dtype.itemsize}")
        return np.frombuffer(data, stored)

    return _each(decode, input_bytes, f"{dtype} numbers").astype(dtype, copy=False)


def decode_image(contents: Any, channels: int = 0) -> NDArray[np.uint8]:
    """Decode PNG or JPEG images to `uint8` pixels `[height, width, channels]`.

    PNG gives TensorFlow's pixels. JPEG gives those of `dct_method="INTEGER_ACCURATE"`, which differ
    by a few levels from those of TensorFlow's default method.

    Args:
        contents: One image's bytes, or an array or list of images of one size.
        channels: 1 for gray, 3 for RGB, 2 or 4 for those with alpha, and 0 for what is stored.

    Returns:
        An array of the input's shape, with three more axes.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (3, 2)).save("black.png")
        >>> with open("black.png", "rb") as file:
        ...     decode_image(file.read()).shape
        (2, 3, 3)
    """
    if channels not in (0, *_MODES):
        raise ConfigError(f"channels must be 0, 1, 2, 3 or 4, not {channels!r}.")
    return _each(lambda data: _pixels(data, channels), contents, "a PNG or JPEG image")


def _pixels(data: bytes, channels: int) -> NDArray[Any]:
    from PIL import Image, UnidentifiedImageError

    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
    except UnidentifiedImageError as error:
        raise ValueError(f"it starts with {data[:12]!r}") from error
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from error
    is_gray = image.mode in ("1", "L", "LA", "I;16")
    has_alpha = "A" in image.mode or (image.mode == "P" and "transparency" in image.info)
    channels = channels or (1 if is_gray else 3) + has_alpha
    if image.format == "JPEG" and channels == 1:
        image.draft("L", image.size)  # the decoder's own gray, which is the stored luminance
    elif image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif channels < 3 and not is_gray:
        colors = np.asarray(image.convert("RGBA"))
        gray = (colors[..., :3] @ _GRAY_WEIGHTS >> 15).astype(np.uint8)
        return np.stack([gray, colors[..., 3]][:channels], -1)
    if image.mode == "P":
        image = image.convert("RGBA")
    if image.mode != _MODES[channels]:
        image = image.convert(_MODES[channels])
    return np.asarray(image).reshape(image.height, image.width, channels)


def _each(decode: Callable[[bytes], NDArray[Any]], values: Any, what: str) -> NDArray[Any]:
    values = np.array(values, object)
    arrays = []
    for index, value in enumerate(values.flat):
        try:
            arrays.append(decode(value))
        except (OSError, SyntaxError, TypeError, ValueError) as error:  # Pillow raises all of these
            row = index // (values.size // len(values)) if values.ndim else None
            raise ExampleError(f"Cannot decode a value as {what}: {error}.", row) from error
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) != 1:
        raise ExampleError(
            f"The values must decode to the same shape, but they have {shapes[:4]}. Decode them "
            "one at a time, and resize or pad each."
        )
    return np.stack(arrays).reshape(*values.shape, *shapes[0])
