"""Record TFRecord files, and what TensorFlow's parsers and decoders make of unusual input.

Writes tests/fixtures/records: one set of records in three compressions, and `expected.json`, in
which bytes are Latin-1 text and a result of None is an error.
"""

import io
import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures/records"
Feature = tf.train.Feature


def ints(*values):
    return Feature(int64_list=tf.train.Int64List(value=values))


def floats(*values):
    return Feature(float_list=tf.train.FloatList(value=values))


def strings(*values):
    return Feature(bytes_list=tf.train.BytesList(value=values))


def example(**features):
    return tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString()


def sequence(*steps):
    lists = tf.train.FeatureLists(feature_list={"x": tf.train.FeatureList(feature=steps)})
    return tf.train.SequenceExample(feature_lists=lists).SerializeToString()


def field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


EXAMPLES = {
    "two ints": example(x=ints(-(2**63), 2**63 - 1)),
    "three ints": example(x=ints(1, -1, 300)),
    "four ints": example(x=ints(1, 2, 3, 4), other=strings(b"o")),
    "no ints": example(x=ints()),
    "two floats": example(x=floats(0.5, -3e38)),
    "no floats": example(x=floats()),
    "two strings": example(x=strings(b"", b"\xff\x00" * 100)),
    "no strings": example(x=strings()),
    "no type": example(x=Feature()),
    "absent": example(y=ints(1)),
    "empty record": b"",
    "joined": example(x=ints(1, 2)) + example(x=ints(3, 4)),
    "unpacked": field(1, field(1, field(1, b"x") + field(2, field(3, b"\x08\x05\x08\x06")))),
    "not an example": b"\xff\xfe plain text",
    "cut": example(x=ints(1, 2))[:-1],
}
SEQUENCES = {
    "even": sequence(ints(1, 2), ints(3, 4)),
    "uneven": sequence(ints(1), ints(), ints(2, 3)),
    "no steps": sequence(),
    "a step of no type": sequence(ints(1, 2), Feature()),
    "floats": sequence(floats(1, 2)),
    "strings": sequence(strings(b"a", b"b"), strings(b"c", b"")),
    "absent": b"",
}
DEFAULTS = {"int64": 7, "float32": 1.5, "string": "pad"}


def specs(for_lists):
    for dtype, default in DEFAULTS.items():
        yield "VarLenFeature", [dtype]
        yield "FixedLenSequenceFeature", [[2], dtype, True]
        if for_lists:
            yield "FixedLenSequenceFeature", [[2], dtype, False]
        else:
            yield "FixedLenSequenceFeature", [[], dtype, True, default]
            yield "FixedLenFeature", [[2], dtype]
            yield "FixedLenFeature", [[1, 2], dtype, [[default, default]]]


def plain(value):
    if isinstance(value, tf.SparseTensor):
        return {"values": plain(value.values), "rows": value.indices.numpy()[:, :-1].tolist()}
    array = value.numpy()
    if array.dtype == object:
        array = np.frompyfunc(lambda item: item.decode("latin-1"), 1, 1)(array)
    return array.tolist()


def outcomes(records, for_lists):
    """Each record is parsed in a batch, before an empty one where the spec allows that."""
    for name, record in records.items():
        for kind, arguments in specs(for_lists):
            typed = [tf.as_dtype(a) if a in list(DEFAULTS) else a for a in arguments]
            spec = {"x": getattr(tf.io, kind)(*typed)}
            batch = [record, b""] if kind == "VarLenFeature" or True in arguments else [record]
            try:
                if for_lists:
                    result = plain(tf.io.parse_sequence_example(batch, None, spec)[1]["x"])
                else:
                    result = plain(tf.io.parse_example(batch, spec)["x"])
            except (tf.errors.InvalidArgumentError, UnicodeDecodeError):  # of its own message
                result = None
            yield [name, len(batch), kind, arguments, result]


def images():
    random = np.random.RandomState(0)
    colors = Image.fromarray(random.randint(256, size=(5, 6, 4), dtype=np.uint8))
    pictures = [colors.convert(mode) for mode in ("1", "L", "LA", "RGB", "RGBA")]
    pictures += [colors.convert("RGB").quantize(9), colors.quantize(9)]
    files = [(picture, "PNG") for picture in pictures]
    files += [(colors.convert(mode), "JPEG") for mode in ("L", "RGB", "CMYK")]
    encoded = []
    for picture, kind in files:
        buffer = io.BytesIO()
        picture.save(buffer, kind)
        encoded.append((f"{kind} {picture.mode}", buffer.getvalue()))
    for channels in (1, 3):
        deep = random.randint(2**16, size=(3, 2, channels), dtype=np.uint16)
        encoded.append((f"PNG 16 bits x {channels}", tf.image.encode_png(deep).numpy()))
    for name, data in encoded:
        for channels in (0, 1, 3, 4) if "PNG" in name else (0, 1, 3):
            if "PNG" in name:
                pixels = tf.io.decode_png(data, channels)
            elif name == "JPEG CMYK" and channels == 1:
                continue  # libjpeg cannot
            else:
                pixels = tf.io.decode_jpeg(data, channels, dct_method="INTEGER_ACCURATE")
            yield [name, data.decode("latin-1"), channels, plain(pixels)]


def main():
    tf.enable_eager_execution()
    FIXTURES.mkdir(exist_ok=True)
    for compression in ("", "GZIP", "ZLIB"):
        path = FIXTURES / f"{compression.lower() or 'plain'}.tfrecord"
        with tf.io.TFRecordWriter(str(path), compression) as writer:
            for record in EXAMPLES.values():
                writer.write(record)
    expected = {
        "examples": {name: record.decode("latin-1") for name, record in EXAMPLES.items()},
        "sequences": {name: record.decode("latin-1") for name, record in SEQUENCES.items()},
        "parsed_examples": list(outcomes(EXAMPLES, for_lists=False)),
        "parsed_sequences": list(outcomes(SEQUENCES, for_lists=True)),
        "images": list(images()),
    }
    (FIXTURES / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
