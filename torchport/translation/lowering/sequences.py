"""Ops that decode sequences, or work on sound."""

from torchport.translation.code import Code, call
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import only_set, setting
from torchport.translation.lowering.operands import number, operand
from torchport.translation.lowering.table import Unsupported, lowers


@lowers("CTCGreedyDecoder")
def decode_greedily(op: Op, logits: Value, lengths: Value) -> Code:
    if op.attrs.get("blank_index", -1) != -1:
        raise Unsupported("its blank is not the last class")
    options = {} if op.attrs["merge_repeated"] else {"merge_repeated": False}
    return call("ops.ctc_greedy_decode", logits, lengths, **options)


@lowers("CTCBeamSearchDecoder")
def decode_with_beams(op: Op, logits: Value, lengths: Value) -> Code:
    options = {} if op.attrs["top_paths"] == 1 else {"paths": op.attrs["top_paths"]}
    options |= {} if op.attrs["merge_repeated"] else {"merge_repeated": False}
    return call("ops.ctc_beam_decode", logits, lengths, width=op.attrs["beam_width"], **options)


@lowers("GatherTree")
def follow_beams(op: Op, steps: Value, parents: Value, lengths: Value, end: Value) -> Code:
    return call("ops.gather_tree", steps, parents, lengths, operand(end))


@lowers("AudioSpectrogram")
def spectrogram(op: Op, audio: Value) -> Code:
    squared = only_set(squared=op.attrs["magnitude_squared"])
    return call("ops.spectrogram", audio, op.attrs["window_size"], op.attrs["stride"], **squared)


@lowers("Mfcc")
def cepstrum(op: Op, power: Value, sample_rate: Value) -> Code:
    return call(
        "ops.mfcc",
        power,
        number(sample_rate),
        coefficients=op.attrs["dct_coefficient_count"],
        filters=op.attrs["filterbank_channel_count"],
        band=(setting(op, "lower_frequency_limit"), setting(op, "upper_frequency_limit")),
    )
