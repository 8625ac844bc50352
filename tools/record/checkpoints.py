"""Record checkpoints of every layout that TensorFlow 1.15 writes, with their tensors' hashes."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf
from _checkpoint_hashes import describe, fixture, write_expected
from tensorflow.python.ops import gen_io_ops

NUMBERS = ["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"]
V1_TYPES = [*NUMBERS, "complex64", "complex128", "bool", "qint8", "quint8", "qint32"]
V2_TYPES = [*V1_TYPES, "bfloat16", "uint16", "qint16", "quint16"]


def constants(dtypes):
    random = np.random.RandomState(0)
    tensors = {}
    for name in dtypes:
        dtype, values = tf.as_dtype(name), random.uniform(-100, 100, (2, 3))
        if dtype.is_quantized:
            plain = values.astype(np.int64).astype(name[1:])
            tensors[name] = tf.bitcast(plain, dtype)
        else:
            values = values + 1j * values[::-1] if dtype.is_complex else values
            tensors[name] = tf.cast(values > 0 if name == "bool" else values, dtype)
    tensors["scalar"] = tf.constant(2.5)
    tensors["empty"] = tf.zeros([3, 0, 2])
    tensors["special"] = tf.constant([np.nan, np.inf, -0.0, 1e-45], tf.float32)
    tensors["strings"] = tf.constant([[b"", b"a\x00"], [b"\xff" * 200, "é".encode()]])
    tensors["string_scalar"] = tf.constant(b"text")
    tensors["naïve [bold]name"] = tf.constant([1.0])
    return tensors


def hashes(session, tensors):
    values = session.run(tensors)
    return {name: describe(values[name], tensors[name].dtype.base_dtype.name) for name in tensors}


def every_type(version):
    tensors = constants(V2_TYPES if version == 2 else V1_TYPES)
    names, values = list(tensors), list(tensors.values())
    with tf.Session() as session:
        if version == 2:
            session.run(gen_io_ops.save_v2("model", names, [""] * len(names), values))
        else:
            session.run(gen_io_ops.save("model", names, values))
        write_expected("model", "bundle" if version == 2 else "v1", hashes(session, tensors))


def partitioned(version):
    """Variables cut along each axis and spread over devices, which makes one shard of each."""
    devices = iter(range(1000))
    tensors = {}
    with tf.device(lambda op: f"/cpu:{next(devices) % 5}" if "Variable" in op.type else "/cpu:0"):
        for name, shape, cuts in [
            ("rows", [300, 2], [7, 1]),
            ("columns", [3, 10], [1, 4]),
            ("long", [9000], [12]),
        ]:
            values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 251
            dtype = tf.uint8 if name == "long" else tf.float32
            variable = tf.get_variable(
                name,
                initializer=tf.cast(values, dtype),
                dtype=dtype,
                partitioner=lambda cuts=cuts, **_: cuts,
                trainable=False,
            )
            tensors[name] = tf.convert_to_tensor(variable)
        tensors["global_step"] = tf.Variable(7, name="global_step").value()
    saver = tf.train.Saver(sharded=True, write_version=version, save_relative_paths=True)
    with tf.Session(config=tf.ConfigProto(device_count={"CPU": 5})) as session:
        session.run(tf.global_variables_initializer())
        saver.save(session, "./model.ckpt", global_step=7, write_meta_graph=False)
        write_expected(".", "bundle" if version == 2 else "v1", hashes(session, tensors), step=7)


def grid():
    """One tensor cut along two axes at once."""
    whole = tf.reshape(tf.range(24.0), [4, 6])
    cuts = [(0, 1, 0, 6), (1, 3, 0, 2), (1, 3, 2, 4)]
    specs = ["4 6 {},{}:{},{}".format(*cut) for cut in cuts]
    parts = [whole[top : top + rows, left : left + width] for top, rows, left, width in cuts]
    with tf.Session() as session:
        session.run(gen_io_ops.save_v2("model", ["grid"] * 3, specs, parts))
        write_expected("model", "bundle", hashes(session, {"grid": whole}))


def many_blocks():
    """An index past one block of 256 KiB. Tests rebuild each name and value from its number."""
    names = ["{:03d}{}".format(number, "x" * 2000) for number in range(140)]
    values = [tf.constant(number) for number in range(140)]
    with tf.Session() as session:
        session.run(gen_io_ops.save_v2("model", names, [""] * len(names), values))


def optimizers():
    """Every optimizer's slots, with the owner and the name that TensorFlow gives for each."""
    train, roles = tf.train, {}
    step = train.get_or_create_global_step()
    makers = {
        "adam": lambda: [train.AdamOptimizer(), train.AdamOptimizer()],
        "momentum": lambda: [train.MomentumOptimizer(0.1, 0.9)],
        "rmsprop": lambda: [train.RMSPropOptimizer(0.1)],
        "centered": lambda: [train.RMSPropOptimizer(0.1, centered=True)],
        "adagrad": lambda: [train.AdagradOptimizer(0.1)],
        "adagrad_da": lambda: [train.AdagradDAOptimizer(0.1, step)],
        "adadelta": lambda: [train.AdadeltaOptimizer()],
        "ftrl": lambda: [train.FtrlOptimizer(0.1)],
        "proximal": lambda: [train.ProximalAdagradOptimizer(0.1)],
        "keras": lambda: [tf.keras.optimizers.Adam()],
    }
    for key, make in makers.items():
        for scope in ("", "train"):
            weight = tf.get_variable(f"{scope}{key}_net/kernel", [2], use_resource=True)
            roles[weight.op.name] = ["weight", None, None, 0]
            with tf.variable_scope(scope):
                for number, optimizer in enumerate(make()):
                    optimizer.apply_gradients([(tf.ones([2]), weight)])
                    for slot in optimizer.get_slot_names():
                        name = optimizer.get_slot(weight, slot).op.name
                        roles[name] = ["optimizer slot", weight.op.name, slot, number]
    with tf.variable_scope("dnn"):
        table = tf.get_variable("table", [4, 2], partitioner=tf.fixed_size_partitioner(2))
        gradient = tf.reshape(tf.range(8.0), [4, 2])
        update = train.AdagradOptimizer(0.1).minimize(tf.reduce_sum(gradient * table))
    # TensorFlow gives each part of this slot another name, and cannot itself read it whole.
    parts = [v for v in tf.global_variables() if "table" in v.name and "Adagrad" in v.name]
    part_names = [part._save_slice_info.full_name for part in parts]
    roles["dnn/table"] = ["weight", None, None, 0]
    roles[part_names[0]] = ["optimizer slot", "dnn/table", "accumulator", 0]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(update)
        train.Saver().save(session, "./model", write_meta_graph=False, write_state=False)
        tensors = read_back("./model", skip=part_names)
        tensors.update(hashes(session, {part_names[0]: tf.concat(parts, 0)}))
    write_expected("model", "bundle", tensors, roles=roles)


def training_state():
    """A run with an average, a slot, a mask, a step and a stray, saved twice with its graph."""
    step = tf.train.get_or_create_global_step()
    weight = tf.Variable([1.0, 1.0], name="w")
    tf.Variable([3.0, 4.0, 5.0], name="stray")
    tf.contrib.model_pruning.apply_mask(tf.Variable(tf.ones([2, 2]), name="fc/weights"), "fc")
    tf.train.MomentumOptimizer(0.1, 0.9).minimize(tf.reduce_sum(weight), var_list=[weight])
    averages = tf.train.ExponentialMovingAverage(0.9)
    averages.apply([weight])
    saver = tf.train.Saver(save_relative_paths=True)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(averages.average(weight).assign([2.0, 2.0]))
        for number in (2, 10):
            session.run(step.assign(number))
            saver.save(session, "./model.ckpt", step, write_meta_graph=number == 10)
    write_expected(".", "bundle", read_back("./model.ckpt-10"), step=10)


def read_back(prefix, skip=()):
    reader = tf.train.load_checkpoint(prefix)
    dtypes = {k: v for k, v in reader.get_variable_to_dtype_map().items() if k not in skip}
    return {name: describe(reader.get_tensor(name), dtypes[name].name) for name in dtypes}


def main():
    for name, record in {
        "types_v2": lambda: every_type(2),
        "types_v1": lambda: every_type(1),
        "partitioned_v2": lambda: partitioned(2),
        "partitioned_v1": lambda: partitioned(1),
        "grid": grid,
        "many_blocks": many_blocks,
        "optimizers": optimizers,
        "training_state": training_state,
    }.items():
        with fixture(name), tf.Graph().as_default():
            tf.set_random_seed(0)
            record()
            for file in Path().iterdir():
                assert not file.is_file() or os.getcwd().encode() not in file.read_bytes(), file


if __name__ == "__main__":
    main()
