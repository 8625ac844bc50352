"""Keras models for saved_models_tf2.py. Each is built with the `keras` that it is given."""

import tensorflow as tf

MODELS = {}
IMAGES, STEPS, IDS = ("x", ["B", 8, 8, 3]), ("x", ["B", "T", 3]), ("x", ["B", "T"], "int32")


def case(spec, versions=(2, 3)):
    def enter(build):
        MODELS[build.__name__] = (build, spec, versions)
        return build

    return enter


@case(IMAGES)
def convnet(keras, x):
    layers = keras.layers
    x = layers.Conv2D(4, 3, padding="same", name="stem", trainable=False)(x)
    x = layers.BatchNormalization(name="stem_norm", trainable=False)(x)
    for n in range(3):
        y = layers.Conv2D(4, 3, padding="same", use_bias=False, name=f"block{n}_conv")(x)
        y = layers.BatchNormalization(momentum=0.75, name=f"block{n}_norm")(y)
        x = layers.Add(name=f"block{n}_add")([x, layers.Activation("swish")(y)])
    x = layers.Flatten()(layers.MaxPooling2D(4)(x))
    x = layers.BatchNormalization(momentum=0.5, name="head_norm")(layers.Dense(5, name="head")(x))
    return layers.Dense(2, name="classes")(x)


@case(("x", ["B", 3, 4, 4, 2]), versions=(2,))
def video(keras, x):
    layers = keras.layers
    x = layers.BatchNormalization(momentum=0.5)(layers.Conv3D(3, 2)(x))
    x = layers.TimeDistributed(layers.Conv2D(2, 2), name="frames")(x)
    return layers.ConvLSTM2D(2, 2)(x)


@case(STEPS, versions=(2,))
def dropouts(keras, x):
    layers = keras.layers
    base = keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.5)], name="base")
    x = layers.SpatialDropout1D(0.125)(layers.Conv1D(4, 2)(base(x, training=False)))
    x = layers.LSTM(3, dropout=0.25, return_sequences=True)(layers.GaussianNoise(0.5)(x))
    x = layers.GRU(3, recurrent_dropout=0.375)(x)
    return layers.Dense(2)(layers.Dropout(0.75)(x))


@case(STEPS)
def recurrent(keras, x):
    layers = keras.layers
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True), name="encoder")(x)
    x = layers.GRU(3, return_sequences=True, go_backwards=True)(x)
    x = layers.SimpleRNN(3, return_sequences=True)(x)
    x, *state = layers.LSTM(3, return_sequences=True, return_state=True, name="memory")(x)
    x = layers.LSTM(3, name="decoder")(x, initial_state=state)
    return layers.Dense(2)(x)


@case(STEPS, versions=(2,))
def cells(keras, x):
    cells = [keras.layers.LSTMCell(3), keras.layers.GRUCell(3)]
    return keras.layers.GRU(2, "relu")(keras.layers.RNN(cells, return_sequences=True)(x))


@case(IDS)
def masked(keras, x):
    layers = keras.layers
    x = layers.Embedding(4, 3, mask_zero=True)(x)
    x = layers.LSTM(3, return_sequences=True)(x)
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True), name="middle")(x)
    x = layers.Bidirectional(layers.LSTM(2), name="last")(x)
    return layers.Dense(2)(x)


@case(("x", [2, "T", 3]))
def stateful(keras, x):
    x = keras.layers.LSTM(3, stateful=True, return_sequences=True)(x)
    return keras.layers.GRU(2, stateful=True)(x)


@case(("x", ["B", 5], "int32"))
def transformer(keras, x):
    layers = keras.layers

    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention = layers.MultiHeadAttention(2, 3)
            self.expand, self.project = layers.Dense(6, "gelu"), layers.Dense(4)
            self.norm1, self.norm2 = (layers.LayerNormalization(epsilon=e) for e in (1e-3, 1e-6))
            self.dropout = layers.Dropout(0.25)

        def call(self, x):
            x = self.norm1(x + self.attention(x, x))
            return self.norm2(x + self.dropout(self.project(self.expand(x))))

    class Encoder(layers.Layer):
        def __init__(self):
            super().__init__()
            self.words = layers.Embedding(4, 4)
            self.blocks = [Block() for _ in range(3)]
            self.positions = self.add_weight(name="positions", shape=(5, 4))

        def call(self, x):
            x = self.words(x) + self.positions
            for block in self.blocks:
                x = block(x)
            return x

    x = layers.Lambda(lambda x: tf.reduce_mean(x, 1), output_shape=(4,))(Encoder()(x))
    return layers.Dense(2, name="classes")(x)
