"""Small Keras models that between them use every layer that is translated.

Each case yields its inputs, and then one function for each output. An output is left out under a
version that cannot make it. A name that ends in "_train" is also recorded in training mode.
"""

import numpy as np
import tensorflow as tf

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def is_standalone(k):
    return k.__name__ == "keras" and k.__version__.startswith("2.")


def chain(x, *makers):
    """An output: these layers in a row. Each is made late, so that a missing one is skipped."""

    def build():
        y = x
        for make in makers:
            y = make()(y)
        return y

    return build


@case
def activations(k, L):
    x = L.Input((3, 4), name="x")
    yield x
    names = """elu exponential gelu hard_sigmoid hard_silu hard_swish hard_tanh leaky_relu linear
        log_softmax mish relu relu6 selu sigmoid silu softmax softplus softsign swish tanh celu
        hard_shrink log_sigmoid soft_shrink tanh_shrink"""
    wide = L.Dense(4, name="wide")(L.Dense(4)(x))
    for name in names.split():
        yield chain(wide, lambda name=name: L.Activation(name))
    yield chain(wide, lambda: L.ReLU())
    yield chain(wide, lambda: L.ReLU(6.0))
    yield chain(wide, lambda: L.ReLU(1.0, 0.1, 0.3))
    yield chain(wide, lambda: L.ReLU(negative_slope=0.2))
    yield chain(wide, lambda: L.LeakyReLU())
    yield chain(wide, lambda: L.LeakyReLU(0.1))
    yield chain(wide, lambda: L.ELU(0.5))
    yield chain(wide, lambda: L.ThresholdedReLU(0.4))
    yield chain(wide, lambda: L.PReLU())
    yield chain(wide, lambda: L.PReLU(shared_axes=[1]))
    yield chain(wide, lambda: L.Softmax())
    yield chain(wide, lambda: L.Softmax(axis=1))
    yield chain(wide, lambda: L.Softmax(axis=[1, 2]))
    yield chain(x, lambda: L.Dense(2, use_bias=False, activation="softmax"))
    yield chain(x, lambda: L.EinsumDense("abc,cde->abde", (3, 2, 5), bias_axes="de"))
    yield chain(x, lambda: L.EinsumDense("abc,cde->abde", (3, 2, 5), "relu", bias_axes="d"))
    yield chain(x, lambda: L.EinsumDense("...x,xy->...y", 2, bias_axes="y"))
    yield chain(x, lambda: L.Identity(), lambda: L.ActivityRegularization(0.1))


@case
def convolutions(k, L):
    line, image, volume = L.Input((None, 4)), L.Input((None, None, 4)), L.Input((4, 5, 6, 2))
    yield line, image, volume
    yield chain(line, lambda: L.Conv1D(3, 3, activation="relu"), lambda: L.MaxPooling1D())
    yield chain(line, lambda: L.Conv1D(3, 4, strides=2, padding="same"))
    yield chain(line, lambda: L.Conv1D(3, 2, padding="causal", dilation_rate=2))
    yield chain(line, lambda: L.SeparableConv1D(3, 3, depth_multiplier=2, padding="same"))
    yield chain(line, lambda: L.DepthwiseConv1D(3, strides=2))
    yield chain(line, lambda: L.Conv1DTranspose(2, 3, strides=2, padding="same"))
    yield chain(line, lambda: L.AveragePooling1D(3, 2, "same"))
    yield chain(line, lambda: L.ZeroPadding1D((1, 2)), lambda: L.Cropping1D((2, 0)))
    yield chain(line, lambda: L.UpSampling1D(3), lambda: L.GlobalMaxPooling1D())
    yield chain(line, lambda: L.GlobalAveragePooling1D())
    yield chain(image, lambda: L.Conv2D(3, (3, 2), strides=(2, 1), padding="same"))
    yield chain(image, lambda: L.Conv2D(3, 3, dilation_rate=2, padding="same", use_bias=False))
    yield chain(image, lambda: L.Conv2D(6, 3, groups=2))
    yield chain(image, lambda: L.ZeroPadding2D(((0, 1), (2, 1))), lambda: L.Conv2D(2, 1, strides=2))
    yield chain(image, lambda: L.DepthwiseConv2D(3, depth_multiplier=2, padding="same"))
    yield chain(image, lambda: L.SeparableConv2D(3, 3, strides=2, depth_multiplier=2))
    for size, step, padding, extra in [
        (3, 2, "same", None),
        (2, 3, "valid", None),
        (4, 2, "valid", None),
        (3, 2, "same", 0),
        (4, 3, "valid", 2),
    ]:
        if extra is not None and k.__version__.startswith(("3.3.", "3.6.", "3.10.")):
            continue  # these do not save the setting
        options = {"strides": step, "padding": padding}
        options.update({} if extra is None else {"output_padding": extra})
        yield chain(image, lambda a=size, b=options: L.Conv2DTranspose(2, a, **b))
    yield chain(image, lambda: L.MaxPooling2D(3, 2, "same"), lambda: L.Cropping2D(((1, 0), (0, 1))))
    yield chain(image, lambda: L.AveragePooling2D((2, 3), padding="same"))
    yield chain(image, lambda: L.UpSampling2D((2, 3)))
    yield chain(image, lambda: L.UpSampling2D(2, interpolation="bilinear"))
    yield chain(image, lambda: L.Conv2D(2, 1), lambda: L.GlobalAveragePooling2D(keepdims=True))
    yield chain(image, lambda: L.GlobalMaxPooling2D())
    yield chain(volume, lambda: L.Conv3D(2, 2, padding="same"), lambda: L.MaxPooling3D())
    yield chain(volume, lambda: L.Conv3DTranspose(2, 3, strides=2, padding="same"))
    yield chain(volume, lambda: L.ZeroPadding3D(1), lambda: L.AveragePooling3D(3))
    yield chain(volume, lambda: L.Cropping3D(1), lambda: L.UpSampling3D(), lambda: L.Flatten())
    yield chain(volume, lambda: L.GlobalAveragePooling3D())
    yield chain(volume, lambda: L.SpatialDropout3D(0.5), lambda: L.GlobalMaxPooling3D())


@case
def shapes(k, L):
    image, line = L.Input((4, 6, 3)), L.Input((6, 2))
    yield image, line
    first = {"data_format": "channels_first"}
    yield chain(image, lambda: L.Conv2D(2, 2), lambda: L.Flatten(), lambda: L.Dense(2))
    yield chain(image, lambda: L.Conv2D(2, 2), lambda: L.Reshape((-1, 5)))
    yield chain(image, lambda: L.Permute((3, 1, 2)), lambda: L.Flatten(**first))
    yield chain(image, lambda: L.ZeroPadding2D(1, **first), lambda: L.Cropping2D((1, 0), **first))
    yield chain(image, lambda: L.UpSampling2D(**first), lambda: L.GlobalMaxPooling2D(**first))
    yield chain(line, lambda: L.Flatten(), lambda: L.RepeatVector(3), lambda: L.Dense(2))
    yield chain(line, lambda: L.LocallyConnected1D(3, 2, strides=2))
    yield chain(image, lambda: L.LocallyConnected2D(2, (2, 3), strides=(1, 2), activation="tanh"))
    yield chain(image, lambda: L.Rescaling(0.5, -1), lambda: L.Resizing(5, 9))
    yield chain(image, lambda: L.Rescaling([1, 2, 3]), lambda: L.CenterCrop(3, 2))
    yield chain(image, lambda: L.Resizing(7, 4, "nearest"))
    yield chain(image, lambda: L.Normalization())
    yield chain(line, lambda: L.Normalization(axis=1, invert=True))
    yield chain(line, lambda: L.Normalization(mean=[1, 2], variance=[3, 4]))
    yield chain(line, lambda: L.Normalization(axis=None))
    yield chain(
        image, lambda: L.GlobalMaxPooling2D(), lambda: L.Reshape((1, 1, 3)), lambda: L.Conv2D(2, 1)
    )
    yield chain(image, lambda: L.Conv2D(2, 1), lambda: L.Dropout(0.5, (None, 1, 1, 1)))
    yield chain(line, lambda: L.Dropout(0.5), lambda: L.SpatialDropout1D(0.5))
    yield chain(line, lambda: L.Dropout(0.5, (None, 1, 2)), lambda: L.AlphaDropout(0.1))
    yield chain(image, lambda: L.SpatialDropout2D(0.5), lambda: L.GaussianNoise(0.5))
    yield chain(image, lambda: L.GaussianDropout(0.5))


@case
def channels_first(k, L):
    if k.__name__ != "keras" or not k.__version__.startswith(("2.2", "3.16")):
        return  # the others have no kernels for this on a CPU
    image, first = L.Input((3, 6, 5)), {"data_format": "channels_first"}
    yield image
    yield chain(image, lambda: L.Conv2D(2, 3, **first), lambda: L.BatchNormalization(axis=1))
    yield chain(image, lambda: L.MaxPooling2D(**first), lambda: L.GlobalAveragePooling2D(**first))


@case
def norms_train(k, L):
    flat, line, image = L.Input((4,)), L.Input((3, 4)), L.Input((3, 2, 4))
    yield flat, line, image
    for x in (flat, line, image):
        yield chain(x, lambda: L.BatchNormalization(momentum=0.7))
        yield chain(x, lambda: L.LayerNormalization())
    yield chain(image, lambda: L.BatchNormalization(scale=False, epsilon=1e-6, momentum=0.7))
    yield chain(line, lambda: L.BatchNormalization(axis=1, center=False))
    yield chain(image, lambda: L.BatchNormalization(axis=2))
    yield chain(image, lambda: L.BatchNormalization(trainable=False))
    yield chain(line, lambda: L.TimeDistributed(L.BatchNormalization(momentum=0.7)))
    yield chain(image, lambda: L.LayerNormalization(axis=[2, 3], center=False))
    yield chain(image, lambda: L.LayerNormalization(axis=[1, 3]))
    yield chain(line, lambda: L.LayerNormalization(axis=1, scale=False))
    if not k.__version__.startswith("3.3."):  # which gives it a beta that it does not use
        yield chain(line, lambda: L.LayerNormalization(rms_scaling=True))
    yield chain(image, lambda: L.GroupNormalization(2))
    yield chain(line, lambda: L.GroupNormalization(-1, center=False))
    yield chain(line, lambda: L.UnitNormalization())
    yield chain(line, lambda: L.RMSNormalization())


@case
def merges(k, L):
    a, b, row, column = L.Input((3, 4)), L.Input((3, 4)), L.Input((4,)), L.Input((3, 1))
    yield a, b, row, column
    for name in ("Add", "Multiply", "Average", "Maximum", "Minimum"):
        yield lambda name=name: getattr(L, name)()([a, b, L.Dense(4)(a)])
    yield lambda: L.Subtract()([a, b])
    yield lambda: L.Add()([a, row])
    yield lambda: L.Multiply()([a, column])
    yield lambda: L.Concatenate()([a, column])
    yield lambda: L.Concatenate(axis=1)([a, b])
    yield lambda: L.Dot(1)([a, b])
    yield lambda: L.Dot((2, 1), normalize=True)([a, row])
    yield lambda: L.Dot(-1)([row, L.Dense(4)(row)])


@case
def recurrent(k, L):
    x, state = L.Input((None, 3)), L.Input((4,))
    yield x, state
    yield chain(x, lambda: L.SimpleRNN(4, return_sequences=True), lambda: L.LSTM(2, dropout=0.2))
    yield chain(x, lambda: L.GRU(4, go_backwards=True, return_sequences=True))
    yield chain(x, lambda: L.GRU(4, reset_after=True, recurrent_dropout=0.2))
    yield chain(x, lambda: L.GRU(4, reset_after=False, activation="softsign", use_bias=False))
    yield chain(x, lambda: L.LSTM(4, activation="relu", recurrent_activation="hard_sigmoid"))
    yield lambda: L.LSTM(4, return_state=True)(x, initial_state=[state, L.Dense(4)(state)])
    yield lambda: L.GRU(4)(x, initial_state=state)
    yield chain(x, lambda: L.RNN(L.LSTMCell(2)))
    yield chain(x, lambda: L.RNN([L.GRUCell(2), L.GRUCell(3), L.SimpleRNNCell(2)]))
    for mode in ("concat", "sum", "mul", "ave", None):
        yield lambda mode=mode: L.Bidirectional(L.GRU(2, return_sequences=True), merge_mode=mode)(x)
    yield chain(x, lambda: L.Bidirectional(L.LSTM(2, return_state=True)))
    yield lambda: L.Bidirectional(L.GRU(4))(x, initial_state=[state, L.Dense(4)(state)])
    yield chain(x, lambda: L.Bidirectional(L.GRU(2), backward_layer=L.LSTM(2, go_backwards=True)))
    yield chain(x, lambda: L.TimeDistributed(L.Dense(2, activation="softmax")))


@case
def videos(k, L):
    x = L.Input((3, 5, 6, 2))
    yield x
    yield chain(x, lambda: L.ConvLSTM2D(2, 3, padding="same", return_sequences=True))
    yield chain(x, lambda: L.ConvLSTM2D(3, 2, strides=2, go_backwards=True, return_state=True))
    yield chain(x, lambda: L.Reshape((3, 30, 2)), lambda: L.ConvLSTM1D(2, 3, dilation_rate=2))
    yield chain(x, lambda: L.Reshape((3, 5, 3, 2, 2)), lambda: L.ConvLSTM3D(2, 2))
    yield chain(x, lambda: L.Bidirectional(L.ConvLSTM2D(2, 2), merge_mode="sum"))
    yield chain(x, lambda: L.Bidirectional(L.ConvLSTM2D(2, 2, return_sequences=True)))
    yield chain(
        x,
        lambda: L.TimeDistributed(L.Conv2D(2, 3)),
        lambda: L.TimeDistributed(L.MaxPooling2D()),
        lambda: L.TimeDistributed(L.Flatten()),
    )
    inner = [L.Conv2D(2, 2, input_shape=(5, 6, 2)), L.GlobalAveragePooling2D(), L.Dense(2)]
    yield chain(x, lambda: L.TimeDistributed(k.models.Sequential(inner)))


@case
def stateful(k, L):
    x = L.Input(batch_shape=(2, None, 3))
    yield x
    yield chain(x, lambda: L.LSTM(2, stateful=True))
    yield chain(x, lambda: L.GRU(2, stateful=True, return_sequences=True))


@case
def masks_train(k, L):
    ids, others = L.Input((None,), dtype="int32", name="ids"), L.Input((None,), name="ids_b")
    padded = L.Input((None, 3), name="padded")
    yield ids, others, padded
    table = L.Embedding(5, 3, mask_zero=True)
    a, b, plain = table(ids), table(others), L.Embedding(5, 3)(ids)
    read = L.SimpleRNN(2, return_sequences=True)  # shows the mask that reaches it
    yield lambda: read(L.Masking()(padded))
    yield chain(a, lambda: L.LSTM(2, return_state=True, return_sequences=True))
    yield chain(a, lambda: L.GRU(2, go_backwards=True, return_sequences=True))
    yield chain(a, lambda: L.GRU(2, go_backwards=True))
    yield chain(a, lambda: L.GRU(2, return_sequences=True, zero_output_for_mask=True))
    yield chain(a, lambda: L.Bidirectional(L.LSTM(2, return_sequences=True)))
    yield chain(a, lambda: L.Bidirectional(L.SimpleRNN(2)))
    yield chain(a, lambda: L.GlobalAveragePooling1D())
    yield lambda: L.GRU(3, return_sequences=True)(a, initial_state=L.GRU(3)(b))
    for make in (
        lambda: L.Dense(3),
        lambda: L.TimeDistributed(L.Dense(3)),
        lambda: L.Activation("tanh"),
        lambda: L.LeakyReLU(),
        lambda: L.BatchNormalization(),
        lambda: L.LayerNormalization(),
        lambda: L.Conv1D(3, 1),
        lambda: L.Rescaling(2.0),
        lambda: L.Identity(),
        lambda: L.Bidirectional(L.GRU(3, return_sequences=True), merge_mode="sum"),
    ):
        yield chain(a, make, lambda: read)
    for name in ("Add", "Multiply", "Maximum"):
        yield lambda name=name: read(getattr(L, name)()([a, b]))
        yield lambda name=name: read(getattr(L, name)()([plain, b]))
    yield lambda: read(L.Dense(3)(L.Concatenate()([a, b])))
    yield lambda: read(L.Dense(3)(L.Concatenate()([plain, b])))
    yield lambda: read(L.Concatenate(axis=1)([a, b]))
    if not is_standalone(k):
        yield lambda: read(a * 2.0)


@case
def attention(k, L):
    x, memory, image = L.Input((None, 4)), L.Input((3, 5)), L.Input((2, 3, 4))
    ids, allowed = L.Input((None,), dtype="int32", name="ids"), L.Input((3, 3), dtype="bool")
    yield x, memory, image, ids, allowed
    table = L.Embedding(5, 4, mask_zero=True)
    words, near = table(ids), L.Dense(4)(memory)
    yield lambda: L.MultiHeadAttention(2, 3, dropout=0.1)(x, x)
    yield lambda: L.MultiHeadAttention(2, 3, 2, use_bias=False, output_shape=(2, 3))(
        x, memory, near
    )
    yield lambda: L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    yield lambda: L.MultiHeadAttention(2, 3)(x, memory, return_attention_scores=True)
    yield lambda: L.MultiHeadAttention(2, 3)(memory, memory, attention_mask=allowed)
    yield lambda: L.MultiHeadAttention(2, 3)(image, image)

    def self_attention(make, **options):
        own = table(ids)  # Keras 3 takes the mask from what it attends to
        return make()(own, own, **options)

    def blocks():
        y = table(ids)
        for _ in range(2):
            y = L.LayerNormalization()(L.Add()([y, L.MultiHeadAttention(2, 2)(y, y)]))
        return L.GlobalAveragePooling1D()(y)

    yield lambda: self_attention(lambda: L.MultiHeadAttention(2, 3))
    yield lambda: self_attention(lambda: L.MultiHeadAttention(2, 3, 3, 0.1), use_causal_mask=True)
    yield lambda: self_attention(lambda: L.GroupQueryAttention(2, 4, 2))
    yield lambda: L.GlobalAveragePooling1D()(L.MultiHeadAttention(1, 2)(table(ids), memory))
    yield blocks
    yield lambda: L.GroupQueryAttention(2, 4, 2)(near, near)
    yield lambda: L.Attention()([x, near])
    yield lambda: L.Attention(use_scale=True)([words, words])
    yield lambda: L.Attention(score_mode="concat", use_scale=True)([x, memory, near])
    if tf.__version__.startswith("1."):  # later versions do not save this setting
        yield lambda: L.Attention(causal=True)([x, x])
    yield lambda: L.Attention()([x, x], use_causal_mask=True, return_attention_scores=True)
    yield lambda: L.AdditiveAttention()([near, words])


@case
def nested_train(k, L):
    a, b = L.Input((4,)), L.Input((4,))
    yield a, b

    def tower(frozen=False, momentum=0.5):
        x = L.Input((4,))
        first = L.Dense(4, activation="tanh", trainable=not frozen)(x)
        y = L.Dense(4)(L.BatchNormalization(momentum=momentum)(first))
        return k.models.Model(x, [y, first])

    # The order in which a shared norm's calls update its statistics is not kept.
    shared, once, dense = tower(momentum=1.0), tower(frozen=True), L.Dense(4)
    yield lambda: L.Add()([shared(a)[0], shared(b)[1]])
    yield lambda: shared(dense(dense(a)))[0]
    yield lambda: once(b)
    stack = k.models.Sequential([L.Dense(4, input_shape=(4,)), L.BatchNormalization(), L.Dense(4)])
    yield lambda: stack(stack(a))

    def deeper():
        x = L.Input((4,))
        return k.models.Model(x, L.Dense(2)(tower()(x)[0]))(a)

    def fine_tuned():
        base = tower()
        base.trainable = is_standalone(k)  # which cannot load a frozen inner model again
        return base(a)[0]

    yield deeper
    yield fine_tuned
    yield lambda: L.BatchNormalization()(a, training=False)
    yield lambda: tower()(b, training=False)[0]


@case
def operations(k, L):
    if is_standalone(k):
        return  # it needs a Lambda for these
    x, y = L.Input((None, 4)), L.Input((4,))
    yield x, y
    yield lambda: x * 2.0 + 1.0
    yield lambda: 1.0 - x / 3.0
    yield lambda: -(x**2.0) * np.arange(4, dtype="float32")
    yield lambda: x[:, -1] - y
    yield lambda: x[:, ::2, 1:3]
    yield lambda: x[..., None]
    yield lambda: abs(y)
    if k.__version__.startswith("3"):
        ops = k.ops
        yield lambda: ops.mean(ops.square(x), axis=1)
        yield lambda: ops.sum(ops.exp(x), axis=-1, keepdims=True)
        yield lambda: ops.concatenate([y, ops.tanh(y)], axis=1)
        yield lambda: ops.transpose(x, (0, 2, 1))
        yield lambda: ops.reshape(y, (-1, 2, 2))
        yield lambda: ops.squeeze(ops.expand_dims(y, 1), 1)
        yield lambda: ops.where(y > 0, y, 0.5)
        yield lambda: ops.clip(ops.maximum(y, -0.5), -1.0, 0.5)
        yield lambda: ops.matmul(x, ops.expand_dims(y, -1))
        yield lambda: ops.einsum("btd,bd->bt", x, y)
        yield lambda: ops.softmax(x, axis=1)
        yield lambda: ops.split(y, 2, axis=1)
        yield lambda: ops.stack([y, ops.gelu(y)], axis=1)
        yield lambda: ops.cast(ops.argmax(y, axis=-1), "float32")
        yield lambda: ops.pad(ops.tile(y, [1, 2]), [[0, 0], [1, 2]])
        return
    yield lambda: tf.reduce_mean(tf.square(x), axis=1)
    yield lambda: tf.reduce_sum(tf.exp(x), -1, keepdims=True)
    yield lambda: tf.concat([y, tf.tanh(y)], 1)
    yield lambda: tf.transpose(x, [0, 2, 1])
    yield lambda: tf.reshape(x, [tf.shape(x)[0], -1, 2])
    yield lambda: tf.squeeze(tf.expand_dims(y, 1), 1)
    yield lambda: tf.compat.v2.where(y > 0, y, 0.5)
    yield lambda: tf.maximum(y, -0.5)
    yield lambda: tf.matmul(x, x, transpose_b=True)
    yield lambda: tf.split(y, [1, 3], axis=1)
    yield lambda: tf.stack([y, tf.nn.relu(y)], axis=1)
    yield lambda: tf.cast(tf.argmax(y, axis=-1), "float32")
    yield lambda: tf.pad(tf.tile(y, [1, 2]), [[0, 0], [1, 2]])
    if tf.__version__.startswith("2."):  # TensorFlow 1 cannot save the names that these get
        yield lambda: tf.math.l2_normalize(y, axis=1)
        yield lambda: tf.clip_by_value(y, -1.0, 0.5)
        yield lambda: tf.nn.softmax(x, axis=1)


def sequential(k, L):
    """As most people write one, with the shape on the first layer."""
    return k.models.Sequential(
        [
            L.Embedding(5, 3, input_shape=(None,), name="ids"),
            L.Conv1D(4, 3, padding="same", activation="relu"),
            L.MaxPooling1D(),
            L.LSTM(3),
            L.Dropout(0.5),
            L.Dense(1, activation="sigmoid"),
        ]
    )


def cudnn(k, L, on_cpu=False):
    """It needs a GPU to run. Keras converts its weights for the model that `on_cpu` gives."""

    def lstm(**options):
        return (
            L.LSTM(3, recurrent_activation="sigmoid", **options)
            if on_cpu
            else L.CuDNNLSTM(3, **options)
        )

    def gru():
        return (
            L.GRU(2, recurrent_activation="sigmoid", reset_after=True) if on_cpu else L.CuDNNGRU(2)
        )

    x = L.Input((None, 4))
    y = L.Bidirectional(lstm(return_sequences=True))(x)
    return k.models.Model(x, gru()(lstm(return_sequences=True, go_backwards=True)(y)))


def dictionaries(k, L):
    given = {"second": L.Input((3,), name="second"), "first": L.Input((2,), name="first")}
    joined = L.Concatenate()([given["second"], given["first"]])
    return k.models.Model(given, {"z": L.Dense(2)(joined), "a": L.Dense(1)(joined)})


def holes(k, L):
    class Gain(L.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(4,), initializer="ones")

        def call(self, x):
            return x * self.gain

    class Attention(Gain):  # as many projects name a layer of their own
        pass

    x = L.Input((3, 4), name="x")
    y = L.Dense(4, name="before")(x)
    y = L.Lambda(lambda y: y[:, 0], output_shape=(4,), name="first_step")(y)
    y = Attention(name="own_attention")(Gain(name="gain")(L.Dense(4, name="between")(y)))
    return k.models.Model(x, L.Dense(2, name="after")(y))


WHOLE = {function.__name__: function for function in (sequential, cudnn, dictionaries, holes)}
