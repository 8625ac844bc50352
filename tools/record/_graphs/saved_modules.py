"""`tf.Module`s for saved_models_tf2.py. Each function takes the inputs of its `@case`."""

import numpy as np
import tensorflow as tf

MODULES = {}


def case(*specs, signature="serving_default"):
    """Enter a class. A spec is a name, a shape in which letters are free sizes, and a type."""

    def enter(kind):
        MODULES[kind.__name__] = (kind, specs, signature)
        return kind

    return enter


def weights(*shape, trainable=True):
    return tf.Variable(tf.zeros(shape), trainable=trainable)


class Linear(tf.Module):
    def __init__(self, given, made):
        self.w, self.b = weights(given, made), weights(made)

    @tf.function
    def __call__(self, x):
        return x @ self.w + self.b


class Residual(tf.Module):
    def __init__(self):
        self.expand, self.project = Linear(4, 6), Linear(6, 4)

    @tf.function
    def __call__(self, x):
        return x + self.project(tf.nn.relu(self.expand(x)))


@case(("x", ["B", 4]))
class Nested(tf.Module):
    def __init__(self):
        self.blocks = [Residual() for _ in range(3)]
        self.head = Linear(4, 2)
        self.scale = weights(2, trainable=False)
        self.table = tf.constant(np.arange(16, dtype="float32").reshape(4, 4) / 16)

    def __call__(self, x):
        x = x @ self.table
        for block in self.blocks:
            x = block(x)
        return {"scores": self.head(x) * self.scale, "features": x}


@case(("x", ["B", 4]), ("shift", [4]), signature="__call__")
class Unsigned(tf.Module):
    def __init__(self):
        self.dense, self.offset = Linear(4, 3), tf.constant([1.0, 2.0, 3.0])

    def __call__(self, x, shift):
        y = self.dense(x + shift) + self.offset
        return y, tf.argmax(y, 1)


@case(("x", ["B", 4]), ("flip", [], "bool"), ("branch", [], "int32"))
class Branches(tf.Module):
    def __init__(self):
        self.left, self.right = Linear(4, 3), Linear(4, 3)

    def __call__(self, x, flip, branch):
        tf.debugging.assert_non_negative(branch)
        tf.debugging.assert_all_finite(x, "x is not finite")
        if flip:  # noqa: SIM108
            y = self.left(x)
        else:
            y = -self.right(x)
        if tf.reduce_sum(y) > 0:
            y *= 2
        options = [lambda: y + 1, lambda: tf.tanh(y), lambda: y * y]
        chosen = tf.raw_ops.Case(
            branch_index=branch * 5 - 3,  # out of range on both sides, which is the last branch
            input=[x],
            Tout=[tf.float32],
            branches=[tf.function(f).get_concrete_function(x) for f in (tf.sin, tf.cos)],
        )
        return tf.switch_case(branch, options), tf.switch_case(branch + 1, options), chosen[0]


@case(("x", ["B", "T", 4]))
class Loops(tf.Module):
    def __init__(self):
        self.mix = Linear(4, 4)

    def __call__(self, x):
        state, steps = x[:, 0], tf.TensorArray(tf.float32, 0, dynamic_size=True)
        for t in tf.range(tf.shape(x)[1]):
            if t % 2 == 1:
                continue
            state = tf.tanh(self.mix(state) * x[:, t])
            steps = steps.write(steps.size(), state)
        size = tf.reduce_sum(tf.abs(x))
        while size > 1:
            size /= 2
            if size < 1.5:
                break
        return steps.stack(), steps.concat(), size


@case(("x", ["B", "T", 4]))
class Scans(tf.Module):
    def __init__(self):
        self.mix = Linear(4, 4)

    def __call__(self, x):
        steps = tf.transpose(x, [1, 0, 2])
        scanned = tf.scan(lambda total, step: tf.sin(self.mix(total)) * step, steps)
        return scanned, tf.map_fn(lambda row: row / (1 + tf.reduce_max(tf.abs(row))), x)


@case(("x", ["B", 4]))
class Lists(tf.Module):
    def __call__(self, x):
        rows = tf.TensorArray(tf.float32, 4).unstack(tf.transpose(x))
        gaps = tf.TensorArray(tf.float32, 3, element_shape=[4]).write(1, x[0])
        moved = tf.TensorArray(tf.float32, 4).scatter([2, 0, 3, 1], tf.transpose(x))
        parts = tf.TensorArray(tf.float32, 2, infer_shape=False).split(tf.transpose(x), [1, 3])
        changed = rows.write(0, x[:, 3] * 2)
        return (
            rows.gather([3, 1]),
            rows.read(0),
            changed.stack(),
            gaps.stack(),
            gaps.read(2),
            moved.stack(),
            parts.read(1),
        )


@case(("x", ["B", "T", 4]))
class Reuse(tf.Module):
    """Lists are values: a write leaves the list that it was given as it was."""

    def __call__(self, x):
        start = tf.TensorArray(tf.float32, 4).unstack(tf.transpose(x[:, 0]))
        total, rows = x[:, 0], tf.zeros([4, 4])
        for t in tf.range(tf.shape(x)[1]):
            total += tf.transpose(start.write(t % 4, x[:, t, 0]).stack())
            fresh = tf.TensorArray(tf.float32, 4, element_shape=[4])
            for row in tf.range(t % 3, 4):
                fresh = fresh.write(row, x[0, t])
            rows += fresh.stack()
        return total, rows


@case(("x", ["B", 4]))
class Stateful(tf.Module):
    def __init__(self):
        self.calls, self.turns = tf.Variable(0), tf.Variable(0)
        self.total, self.peak = weights(4, trainable=False), weights(4, trainable=False)
        self.older, self.newer = weights(4, trainable=False), weights(4, trainable=False)
        self.history = weights(3, 4, trainable=False)

    @tf.function
    def count(self):
        self.calls.assign_add(1)

    def __call__(self, x):
        before = self.total.read_value()
        self.count()
        for row in x:
            self.total.assign_add(row)
            self.turns.assign_add(1)
        if self.calls % 2 == 0:
            self.peak.assign(tf.maximum(self.peak, x[0]))
        older = self.older.read_value()
        self.older.assign(self.newer)
        self.newer.assign(older)
        self.history.scatter_nd_update([[self.calls % 3]], x[:1])
        self.history[0].assign(self.history[0] * 2)
        self.history.scatter_add(tf.IndexedSlices(x[:2], [2, 2]))
        return before, before - self.total, self.peak + self.older, self.turns + 0, self.history * 1


@case(("x", ["B", 4]))
class Rounding(tf.Module):
    def __init__(self):
        self.dense = Linear(4, 3)

    def __call__(self, x):
        @tf.custom_gradient
        def straight_through(y):
            return tf.round(y), lambda gradient: gradient

        with tf.name_scope("rounded"):
            return straight_through(tf.nn.silu(self.dense(x)) * 4)


@case(("x", ["B", 4]))
class Sampling(tf.Module):
    def __init__(self):
        self.generator, self.seed = tf.random.Generator.from_seed(0), tf.Variable([1, 2])

    def __call__(self, x):
        seed = self.seed.read_value()
        self.seed.assign_add([0, 1])  # as Keras 3's generator does
        uniform = tf.random.stateless_uniform(tf.shape(x), seed)
        return x + self.generator.normal(tf.shape(x)), uniform, tf.nn.dropout(x, 0.25)


@case(("words", ["B"], "string"))
class Words(tf.Module):
    def __init__(self):
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
        self.table, self.embedding = tf.lookup.StaticHashTable(pairs, 0), weights(3, 4)

    def __call__(self, words):
        return tf.nn.embedding_lookup(self.embedding, self.table.lookup(words))


@case(("ids", ["B"], "int64"))
class Table(tf.Module):
    def __init__(self):
        keys = tf.constant([1, 0], tf.int64)
        pairs = tf.lookup.KeyValueTensorInitializer(keys, keys + 1)
        self.table, self.embedding = tf.lookup.StaticHashTable(pairs, 0), weights(3, 4)

    def __call__(self, ids):
        return tf.nn.embedding_lookup(self.embedding, self.table.lookup(ids))
