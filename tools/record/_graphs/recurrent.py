"""Every stock cell, under every way of running it."""

import tensorflow as tf
from tensorflow.contrib import rnn, seq2seq

from _graphs.cases import fixed, floats, ids, lengths, model

keras = tf.keras.layers
SEQUENCES = floats("x", "B", "T", 3)
FIVE_STEPS = floats("x", "B", 5, 3)


def dynamic(cell, x, lengths=None, **options):
    return tf.nn.dynamic_rnn(cell, x, lengths, dtype=tf.float32, **options)


def static(cell, x, **options):
    outputs, state = tf.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=tf.float32, **options)
    return tf.stack(outputs, 1), state


@model(SEQUENCES)
def rnn_basic(x):
    return dynamic(rnn.BasicRNNCell(4), x)


@model(SEQUENCES, lengths())
def rnn_gru_lengths(x, lengths):
    return dynamic(rnn.GRUCell(4), x, lengths)


@model(ids("words", 9, "B", "T"))
def rnn_basic_lstm(words):
    x = tf.nn.embedding_lookup(tf.get_variable("embedding", [9, 3]), words)
    return tf.layers.dense(dynamic(rnn.BasicLSTMCell(4), x)[0][:, -1], 2)


@model(SEQUENCES, lengths(), resource=True)
def rnn_lstm_lengths(x, lengths):
    return dynamic(rnn.LSTMCell(4, forget_bias=0.5, activation=tf.nn.relu), x, lengths)


@model(SEQUENCES, lengths())
def rnn_lstm_all_options(x, lengths):
    return dynamic(rnn.LSTMCell(5, True, 0.4, num_proj=2, proj_clip=0.1), x, lengths)


@model(SEQUENCES, kind="frozen")
def rnn_lstm_peepholes(x):
    return dynamic(rnn.LSTMCell(4, use_peepholes=True), x)[1].h


@model(SEQUENCES)
def rnn_lstm_projection(x):
    return dynamic(rnn.LSTMCell(5, num_proj=2), x)


@model(floats("x", "T", "B", 3), floats("c", "B", 4), floats("h", "B", 4))
def rnn_time_major_with_state(x, c, h):
    state = rnn.LSTMStateTuple(c, h)
    return dynamic(rnn.LSTMCell(4), x, initial_state=state, time_major=True)


@model(SEQUENCES, floats("state", "B", 8))
def rnn_joined_state(x, state):
    return dynamic(rnn.BasicLSTMCell(4, state_is_tuple=False), x, initial_state=state)


@model(SEQUENCES, lengths())
def rnn_stacked_dropout(x, lengths):
    keep = fixed("keep_prob", 1.0)
    cells = [rnn.DropoutWrapper(rnn.LSTMCell(size), keep, keep) for size in (4, 5)]
    return dynamic(rnn.MultiRNNCell(cells), x, lengths)


@model(SEQUENCES)
def rnn_stacked_mixed(x):
    cells = [rnn.GRUCell(4), rnn.BasicLSTMCell(5), rnn.BasicRNNCell(2, tf.nn.relu)]
    return dynamic(rnn.MultiRNNCell(cells), x)


@model(SEQUENCES, lengths())
def rnn_wrappers(x, lengths):
    cell = rnn.MultiRNNCell([rnn.GRUCell(4), rnn.ResidualWrapper(rnn.GRUCell(4))])
    return dynamic(rnn.OutputProjectionWrapper(rnn.InputProjectionWrapper(cell, 5), 2), x, lengths)


@model(SEQUENCES, lengths())
def rnn_bidirectional(x, lengths):
    cells = rnn.LSTMCell(4), rnn.LSTMCell(4)
    outputs, states = tf.nn.bidirectional_dynamic_rnn(*cells, x, lengths, dtype=tf.float32)
    return tf.concat(outputs, 2), states


@model(SEQUENCES)
def rnn_bidirectional_stack(x):
    cells = [[rnn.GRUCell(size) for size in (4, 2)] for _ in range(2)]
    return rnn.stack_bidirectional_dynamic_rnn(*cells, x, dtype=tf.float32)[0]


@model(SEQUENCES, lengths())
def rnn_block_cells(x, lengths):
    cells = [rnn.LSTMBlockCell(4), rnn.LSTMBlockCell(3, 0.5, 0.4, True), rnn.GRUBlockCellV2(2)]
    return dynamic(rnn.MultiRNNCell(cells), x, lengths)


@model(SEQUENCES, lengths())
def rnn_block_fused(x, lengths):
    x = tf.transpose(x, [1, 0, 2])
    x, _ = rnn.LSTMBlockFusedCell(4, name="first")(x, dtype=tf.float32)
    cell = rnn.LSTMBlockFusedCell(3, cell_clip=0.4, use_peephole=True, name="second")
    return cell(x, dtype=tf.float32, sequence_length=lengths)


@model(SEQUENCES)
def rnn_cudnn_compatible(x):
    cudnn = tf.contrib.cudnn_rnn
    cells = [cudnn.CudnnCompatibleLSTMCell(4), cudnn.CudnnCompatibleGRUCell(3)]
    return dynamic(rnn.MultiRNNCell(cells), x)[0]


@model(SEQUENCES, lengths())
def rnn_layer_norm(x, lengths):
    return dynamic(rnn.LayerNormBasicLSTMCell(4), x, lengths)


@model(FIVE_STEPS)
def rnn_static_lstm(x):
    return static(rnn.MultiRNNCell([rnn.BasicLSTMCell(4), rnn.BasicLSTMCell(4)]), x)


@model(FIVE_STEPS, kind="frozen")
def rnn_static_gru(x):
    outputs, _ = tf.nn.static_rnn(rnn.GRUCell(4), tf.unstack(x, axis=1), dtype=tf.float32)
    return tf.layers.dense(outputs[-1], 2)


@model(FIVE_STEPS, ids("lengths", 6, "B"))
def rnn_static_lengths(x, lengths):
    return static(rnn.GRUCell(4), x, sequence_length=lengths)


@model(FIVE_STEPS)
def rnn_static_bidirectional(x):
    steps = tf.split(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 3]), 5)
    cells = rnn.BasicLSTMCell(4), rnn.BasicLSTMCell(4)
    return tf.nn.static_bidirectional_rnn(*cells, steps, dtype=tf.float32)[0][-1]


@model(ids("words", 9, "B", 5))
def rnn_language_model(words):
    """Unrolled by hand, as the Penn Treebank tutorial was."""
    x = tf.nn.embedding_lookup(tf.get_variable("embedding", [9, 4]), words)
    keep = fixed("keep_prob", 1.0)
    cells = [rnn.DropoutWrapper(rnn.BasicLSTMCell(4, 0.0), 1.0, keep) for _ in range(2)]
    cell, outputs = rnn.MultiRNNCell(cells), []
    state = cell.zero_state(tf.shape(words)[0], tf.float32)
    for time in range(5):
        output, state = cell(x[:, time, :], state)
        outputs.append(output)
    return tf.layers.dense(tf.reshape(tf.concat(outputs, 1), [-1, 4]), 9), state


@model(SEQUENCES, lengths(), ids("targets", 9, "B", "H"))
def rnn_attention_decoder(x, lengths, targets):
    memory, state = dynamic(rnn.GRUCell(4), x, lengths)
    cell = seq2seq.AttentionWrapper(rnn.GRUCell(4), seq2seq.LuongAttention(4, memory, lengths), 3)
    batch, time = tf.shape(targets)[0], tf.shape(targets)[1]
    steps = tf.nn.embedding_lookup(tf.get_variable("embedding", [9, 3]), targets)
    helper = seq2seq.TrainingHelper(steps, tf.fill([batch], time))
    start = cell.zero_state(batch, tf.float32).clone(cell_state=state)
    decoder = seq2seq.BasicDecoder(cell, helper, start, tf.layers.Dense(9))
    return seq2seq.dynamic_decode(decoder)[0].rnn_output


@model(SEQUENCES)
def rnn_greedy_decoder(x):
    _, state = dynamic(rnn.LSTMCell(4), x)
    table = tf.get_variable("embedding", [9, 3])
    helper = seq2seq.GreedyEmbeddingHelper(table, tf.fill([tf.shape(x)[0]], 1), 0)
    decoder = seq2seq.BasicDecoder(rnn.LSTMCell(4), helper, state, tf.layers.Dense(9))
    return tuple(seq2seq.dynamic_decode(decoder, maximum_iterations=6)[0])


@model(SEQUENCES, resource=True)
def rnn_keras_lstm(x):
    x = keras.Bidirectional(keras.LSTM(4, return_sequences=True))(x)
    return keras.LSTM(3, recurrent_activation="sigmoid", implementation=2, return_state=True)(x)


@model(SEQUENCES, kind="frozen", resource=True)
def rnn_keras_gru(x):
    x = keras.GRU(4, return_sequences=True)(x)
    x = keras.GRU(3, reset_after=True, implementation=2, return_sequences=True)(x)
    return keras.SimpleRNN(2, go_backwards=True)(x)


@model(ids("words", 4, "B", "T"), resource=True)
def rnn_keras_masked(words):
    x = keras.Embedding(4, 3, mask_zero=True)(words)
    return keras.LSTM(4, dropout=0.2, recurrent_dropout=0.2)(x)


@model(floats("x", "B", 6, 3))
def rnn_unrolled_by_hand(x):
    """A gated cell that no library has."""
    state, outputs = tf.zeros([tf.shape(x)[0], 4]), []
    for step in tf.unstack(x, axis=1):
        with tf.variable_scope("cell", reuse=tf.AUTO_REUSE):
            gate = tf.layers.dense(tf.concat([step, state], 1), 4, tf.sigmoid, name="gate")
            update = tf.layers.dense(step, 4, tf.nn.softsign, name="update")
            state = gate * state + tf.square(1 - gate) * update
        outputs.append(state)
    return tf.stack(outputs, 1), tf.layers.dense(state, 2)


@model(FIVE_STEPS)
def rnn_static_layer_norm(x):
    return static(rnn.LayerNormBasicLSTMCell(4), x)


@model(FIVE_STEPS)
def rnn_static_all_options(x):
    cells = [rnn.LSTMCell(5, True, 0.4, num_proj=2, proj_clip=0.1), rnn.BasicRNNCell(3)]
    return static(rnn.MultiRNNCell(cells), x)


@model(SEQUENCES, resource=True)
def rnn_keras_reset_after(x):
    x = keras.GRU(3, reset_after=True, recurrent_activation="sigmoid", return_sequences=True)(x)
    return keras.Bidirectional(keras.GRU(2, reset_after=True, implementation=2), "sum")(x)


@model(ids("words", 4, "B", "T"), resource=True)
def rnn_keras_masked_gru(words):
    return keras.GRU(4)(keras.Embedding(4, 3, mask_zero=True)(words))


@model(FIVE_STEPS, ids("lengths", 6, "B"))
def rnn_static_bidirectional_lengths(x, lengths):
    cells = rnn.LSTMCell(4, True), rnn.GRUCell(3)
    steps = tf.unstack(x, axis=1)
    outputs = tf.nn.static_bidirectional_rnn(*cells, steps, None, None, tf.float32, lengths)[0]
    return tf.stack(outputs, 1)


@model(FIVE_STEPS)
def rnn_static_block_cells(x):
    return static(rnn.MultiRNNCell([rnn.LSTMBlockCell(4), rnn.GRUBlockCellV2(2)]), x)


@model(SEQUENCES, lengths())
def rnn_bidirectional_fused(x, lengths):
    x = tf.transpose(x, [1, 0, 2])
    backward = rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(4, name="backward"))
    cells = rnn.LSTMBlockFusedCell(4, name="forward"), backward
    return tf.concat([cell(x, dtype=tf.float32, sequence_length=lengths)[0] for cell in cells], 2)


@model(ids("words", 9, "B", "T", 1))
def rnn_embedding_and_variational_dropout(words):
    keep = fixed("keep_prob", 1.0)
    cell = rnn.DropoutWrapper(rnn.LSTMCell(4), 1.0, keep, keep, True, dtype=tf.float32)
    return dynamic(rnn.EmbeddingWrapper(cell, 9, 3), words)


@model(SEQUENCES)
def rnn_contrib_cells(x):
    cells = [rnn.UGRNNCell(3), rnn.IndRNNCell(3), rnn.SRUCell(3), rnn.IndyGRUCell(3)]
    cells += [rnn.CoupledInputForgetGateLSTMCell(3), rnn.HighwayWrapper(rnn.GRUCell(3))]
    cells += [rnn.AttentionCellWrapper(rnn.GRUCell(3), 2)]
    return dynamic(rnn.MultiRNNCell(cells), x)[0]


@model(floats("x", "B", "T", 4, 4, 2))
def rnn_convolutional(x):
    return dynamic(
        rnn.Conv2DLSTMCell(input_shape=[4, 4, 2], output_channels=3, kernel_shape=[3, 3]), x
    )


@model(SEQUENCES, lengths())
def rnn_crf(x, lengths):
    scores = tf.layers.dense(dynamic(rnn.GRUCell(4), x, lengths)[0], 5)
    return tf.contrib.crf.crf_decode(scores, tf.get_variable("transitions", [5, 5]), lengths)


@model(SEQUENCES, lengths())
def rnn_ctc(x, lengths):
    logits = tf.transpose(
        tf.layers.dense(dynamic(rnn.LSTMCell(4), x, lengths)[0] * 9, 4), [1, 0, 2]
    )
    (labels,), scores = tf.nn.ctc_greedy_decoder(logits, lengths)
    return tf.sparse.to_dense(labels, -1), scores


@model(SEQUENCES)
def rnn_beam_search(x):
    state = seq2seq.tile_batch(dynamic(rnn.GRUCell(4), x)[1], 3)
    table, start = tf.get_variable("embedding", [9, 3]), tf.fill([tf.shape(x)[0]], 1)
    decoder = seq2seq.BeamSearchDecoder(
        rnn.GRUCell(4), table, start, 0, state, 3, tf.layers.Dense(9)
    )
    found = seq2seq.dynamic_decode(decoder, maximum_iterations=5)[0]
    return found.predicted_ids, found.beam_search_decoder_output.scores


@model(SEQUENCES, lengths())
def rnn_raw(x, lengths):
    cell = rnn.LSTMCell(3)

    def advance(time, output, state, _):
        if output is None:
            return time >= lengths, x[:, 0], cell.zero_state(tf.shape(x)[0], tf.float32), None, None
        return time >= lengths, tf.tanh(output), state, output, None

    outputs, state, _ = tf.nn.raw_rnn(cell, advance)
    return outputs.stack(), state


@model(SEQUENCES, resource=True)
def rnn_keras_dropout(x):
    rates = {"dropout": 0.25, "recurrent_dropout": 0.5}
    x = keras.Bidirectional(keras.GRU(2, return_sequences=True, **rates))(x)
    x = keras.LSTM(3, dropout=0.25, implementation=2, return_sequences=True)(x)
    return keras.SimpleRNN(2, **rates)(x)


@model(ids("words", 3, "B", "T"), resource=True)
def rnn_keras_masked_sequences(words):
    x = keras.Embedding(3, 3, mask_zero=True)(words)
    x, *states = keras.LSTM(4, return_sequences=True, return_state=True)(x)
    y = keras.LSTM(4, return_sequences=True)(x, initial_state=states)
    return y, keras.Bidirectional(keras.GRU(2, return_sequences=True))(x)
