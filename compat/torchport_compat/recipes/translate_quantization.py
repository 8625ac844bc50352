"""SparseML's QuantizationModifier, whose one name stands for two different modifiers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torchport_compat.errors import ConfigError
from torchport_compat.recipes import fields
from torchport_compat.recipes.document import Entry
from torchport_compat.recipes.fields import nullable, read_fields
from torchport_compat.recipes.modifiers import Modifier, Pattern
from torchport_compat.recipes.quantization import (
    DEFAULT_SCHEME,
    Form,
    LegacyQuantization,
    Override,
    Precision,
    Scheme,
    SchemeQuantization,
)
from torchport_compat.recipes.reading import Dialect, read_modifier

_OWN_KEYS: dict[Form, str] = {
    "legacy": """submodules quantize_embeddings reduce_range quantize_linear_activations
    quantize_conv_activations quantize_embedding_activations activation_bits weight_bits
    exclude_batchnorm exclude_module_types custom_quantizable_module_types
    activation_qconfig_kwargs weight_qconfig_kwargs tensorrt""",
    "scheme": "scheme scheme_overrides ignore strict",
}
_SHARED_KEYS = """start_epoch end_epoch disable_quantization_observer_epoch freeze_bn_stats_epoch
model_fuse_fn_name"""
_BATCH_NORMS = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d")
_SCHEME_PARTS = {"input_activations": "input", "weights": "weight", "output_activations": "output"}
_TENSORRT = Scheme(Precision(symmetric=True), Precision(symmetric=True))


def translate_quantization(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    form, reason = _choose_form(entry, dialect.quantization_form)
    values = read_modifier(
        entry,
        "",
        f"{_SHARED_KEYS} {_OWN_KEYS[form]}",
        "model_fuse_fn_kwargs num_calibration_steps",
        **_READERS,
    )
    values = {key: value for key, value in values.items() if value is not None}
    shared = {
        "where": entry.where,
        "form_reason": reason,
        "start_epoch": values.get("start_epoch"),
        "end_epoch": values.get("end_epoch"),
        "freeze_ranges_epoch": values.get("disable_quantization_observer_epoch"),
        "freeze_norms_epoch": values.get("freeze_bn_stats_epoch"),
    }
    yield (_legacy if form == "legacy" else _by_schemes)(values, shared)


def _choose_form(entry: Entry, asked: Form | None) -> tuple[Form, str]:
    signs = {form: key for form, keys in _OWN_KEYS.items() for key in keys.split() if key in entry}
    if len(signs) > 1:
        raise ConfigError(
            f"{entry.where}: {signs['legacy']} belongs to the legacy form of QuantizationModifier, "
            f"and {signs['scheme']} to the scheme form. Keep to one of them."
        )
    for form, key in signs.items():
        if asked not in (None, form):
            raise ConfigError(
                f"{entry.places[key]}: the {asked} form of quantization was asked for, but only "
                f"the {form} form has {key}. Leave the choice to the recipe."
            )
        return form, f"only that form has {key}"
    if asked:
        return asked, "it was asked for"
    return "legacy", (
        "the default, as its keys fit both; for the scheme form, which SparseML took from 1.4, "
        "pass --quantization-form scheme or quantization_form='scheme'"
    )


def _legacy(values: dict[str, Any], shared: dict[str, Any]) -> LegacyQuantization:
    tensorrt = values.get("tensorrt", False)
    activations = _tuned(
        Precision(values.get("activation_bits", 8), symmetric=tensorrt),
        {"reduce_range": values.get("reduce_range")} | values.get("activation_qconfig_kwargs", {}),
    )
    weights = _tuned(
        Precision(values.get("weight_bits", 8), symmetric=True),
        values.get("weight_qconfig_kwargs", {}),
    )
    embeddings = replace(weights, symmetric=tensorrt)
    norms = _BATCH_NORMS if values.get("exclude_batchnorm", True) else ()
    outputs: dict[str, Any] = {
        f"{kind}_outputs": values.get(f"quantize_{kind}_activations", True) and not tensorrt
        for kind in ("conv", "linear", "embedding")
    }
    return LegacyQuantization(
        **shared,
        **outputs,
        fuse=values.get("model_fuse_fn_name", not tensorrt),
        submodules=values.get("submodules"),
        activations=activations,
        weights=weights,
        embeddings=embeddings if values.get("quantize_embeddings", True) else None,
        excluded_types=(*values.get("exclude_module_types", ()), *norms),
        input_types=values.get("custom_quantizable_module_types", ()),
    )


def _by_schemes(values: dict[str, Any], shared: dict[str, Any]) -> SchemeQuantization:
    scheme, hardware = values.get("scheme", (DEFAULT_SCHEME, None))
    table = values.get("scheme_overrides", Entry(shared["where"]))
    overrides, targets = [], {hardware}
    for name in table:
        own, target = fields.read_field(table, name, _scheme) or (scheme, hardware)
        overrides.append(Override(Pattern(str(name), table.places[name]), own))
        targets.add(target)
    return SchemeQuantization(
        **shared,
        fuse=values.get("model_fuse_fn_name", True) and "tensorrt" not in targets,
        scheme=scheme,
        overrides=tuple(overrides),
        ignore=values.get("ignore", ()),
        strict=values.get("strict", True),
    )


def _scheme(value: Any) -> tuple[Scheme, str | None] | None:
    """A scheme and the hardware that it is for, or None for the default."""
    if fields.is_null(value) or value == "default":
        return None
    if value in ("deepsparse", "tensorrt"):
        return _TENSORRT if value == "tensorrt" else DEFAULT_SCHEME, value
    if not isinstance(value, Entry):
        raise fields.ExpectedError("default, deepsparse, tensorrt, or a scheme's keys and values")
    readers: dict[str, fields.Reader] = {
        key: nullable(partial(_precision, is_weight=key == "weights")) for key in _SCHEME_PARTS
    }
    readers["target_hardware"] = nullable(str)
    values = read_fields(value, "a scheme", (), readers, readers)
    parts = {part: values[key] for key, part in _SCHEME_PARTS.items() if key in values}
    return replace(DEFAULT_SCHEME, **parts), values.get("target_hardware")


def _precision(value: Any, *, is_weight: bool) -> Precision:
    readers: dict[str, fields.Reader] = {
        "num_bits": fields.bits,
        "symmetric": fields.flag,
        "strategy": fields.choice("tensor", "channel") if is_weight else fields.choice("tensor"),
        "kwargs": _observer_options,
    }
    values = read_fields(fields.mapping(value), "a tensor's scheme", (), readers, readers)
    precision = Precision(
        values.get("num_bits", 8),
        symmetric=values.get("symmetric", False),
        per_channel=values.get("strategy") == "channel",
    )
    return _tuned(precision, values.get("kwargs", {}))


def _observer_options(value: Any) -> dict[str, Any]:
    readers: dict[str, fields.Reader] = {
        "averaging_constant": fields.READERS["averaging"],
        "observer": fields.choice("minmaxobserver"),
        "reduce_range": fields.flag,
    }
    if fields.is_null(value):
        return {}
    return read_fields(fields.mapping(value), "torchport's observer", (), readers, readers)


def _tuned(precision: Precision, options: dict[str, Any]) -> Precision:
    return replace(
        precision,
        bits=precision.bits - bool(options.get("reduce_range")),
        observer="min_max" if "observer" in options else precision.observer,
        averaging=options.get("averaging_constant", precision.averaging),
    )


def _fuses(value: Any) -> bool:
    return fields.choice("conv_bn_relus", "no_fuse")(value) != "no_fuse"


def _no_fuse_options(value: Any) -> None:
    if value and not (isinstance(value, Entry) and value.keys() == {"inplace"}):
        raise fields.ExpectedError("empty")


def _no_calibration(value: Any) -> None:
    if value:
        raise fields.ExpectedError("0 or null, as ranges are observed while training")


_SWITCHES = """quantize_embeddings reduce_range quantize_linear_activations
quantize_conv_activations quantize_embedding_activations exclude_batchnorm tensorrt"""
_READERS: dict[str, fields.Reader] = {
    **dict.fromkeys(_SWITCHES.split(), fields.flag),
    "activation_bits": nullable(fields.bits),
    "activation_qconfig_kwargs": _observer_options,
    "custom_quantizable_module_types": nullable(fields.words),
    "disable_quantization_observer_epoch": nullable(fields.READERS["freeze_ranges_epoch"]),
    "exclude_module_types": nullable(fields.words),
    "freeze_bn_stats_epoch": nullable(fields.READERS["freeze_norms_epoch"]),
    "ignore": nullable(fields.layer_names),
    "model_fuse_fn_kwargs": nullable(_no_fuse_options),
    "model_fuse_fn_name": nullable(_fuses),
    "num_calibration_steps": nullable(_no_calibration),
    "scheme": _scheme,
    "scheme_overrides": nullable(fields.mapping),
    "submodules": nullable(fields.layer_names),
    "weight_bits": nullable(fields.bits),
    "weight_qconfig_kwargs": _observer_options,
}
