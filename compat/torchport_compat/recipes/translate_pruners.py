"""SparseML's pruning modifiers, as native ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torchport_compat.errors import ConfigError
from torchport_compat.recipes import fields
from torchport_compat.recipes.document import Entry
from torchport_compat.recipes.modifiers import (
    AFTER_BACKWARD,
    ALL,
    ALL_PRUNABLE,
    AlternatingPruning,
    ConstantPruning,
    Group,
    MagnitudePruning,
    MfacPruning,
    Modifier,
    ObsPruning,
    Pattern,
    Side,
)
from torchport_compat.recipes.reading import Dialect, read_modifier
from torchport_compat.recipes.sides import PRUNING_RULES, read_mask_type

_SECOND_ORDER_KEYS = "num_grads damp fisher_block_size grad_sampler_kwargs"
# These say where SparseML computes, which changes no result.
_PLACEMENT_KEYS = "available_devices available_gpus grads_device num_pages"


def constant_pruning(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    values = read_modifier(entry, "params", "start_epoch end_epoch", "update_frequency")
    yield ConstantPruning(params=_prunable(values.pop("params"), dialect.side), **values)


def magnitude_pruning(entry: Entry, dialect: Dialect, **implied: bool) -> Iterator[Modifier]:
    values = _read_gradual(
        entry,
        dialect.side,
        ignored="phased score_type",
        score_type=fields.choice("magnitude"),
        phased=_never_phased,
    )
    rules = {"timing": AFTER_BACKWARD} if values["group"].keep else PRUNING_RULES[dialect.side]
    for keys in _per_sparsity(entry, rules | implied | values, dialect.side):
        yield MagnitudePruning(**keys)


def obs_pruning(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    values = _read_gradual(
        entry, "pytorch", f"{_SECOND_ORDER_KEYS} num_recomputations", grad_sampler_kwargs=_sampler
    )
    values |= values.pop("grad_sampler_kwargs", {})
    for keys in _per_sparsity(entry, {"global_sparsity": True} | values, dialect.side):
        yield ObsPruning(**keys)


def mfac_pruning(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    values = _read_gradual(
        _with_mfac_options(entry),
        "pytorch",
        f"{_SECOND_ORDER_KEYS} use_gradient_buffering",
        _PLACEMENT_KEYS,
        grad_sampler_kwargs=_sampler,
        use_gradient_buffering=fields.nullable(fields.flag),
        fisher_block_size=lambda size: "all" if fields.is_null(size) else fields.extent(size),
        **dict.fromkeys(_PLACEMENT_KEYS.split(), bool),
    )
    sampler, buffers = (
        values.pop("grad_sampler_kwargs", {}),
        values.pop("use_gradient_buffering", None),
    )
    values |= sampler | {"reuses_gradients": False if buffers is None and sampler else buffers}
    for keys in _per_sparsity(entry, values, dialect.side):
        yield MfacPruning(**keys)


def acdc_pruning(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    values = read_modifier(
        entry,
        "compression_sparsity start_epoch end_epoch update_frequency params",
        "global_sparsity leave_enabled momentum_buffer_reset mask_type",
        compression_sparsity=fields.fraction,
        momentum_buffer_reset=fields.flag,
        mask_type=partial(read_mask_type, side="pytorch"),
    )
    yield AlternatingPruning(
        params=_prunable(values.pop("params"), dialect.side),
        final_sparsity=values.pop("compression_sparsity"),
        resets_momentum=values.pop("momentum_buffer_reset", True),
        group=values.pop("mask_type", Group()),
        **values,
    )


def _read_gradual(
    entry: Entry, side: Side, optional: str = "", ignored: str = "", **readers: fields.Reader
) -> dict[str, Any]:
    values = read_modifier(
        entry,
        "init_sparsity final_sparsity start_epoch end_epoch update_frequency",
        f"params inter_func mask_type leave_enabled global_sparsity {optional}",
        ignored,
        params=lambda value: fields.patterns(value) if value else (),
        final_sparsity=lambda value: value if isinstance(value, Entry) else fields.fraction(value),
        mask_type=partial(read_mask_type, side=side),
        **readers,
    )
    values["group"] = values.pop("mask_type", Group())
    return values


def _per_sparsity(entry: Entry, values: dict[str, Any], side: Side) -> Iterator[dict[str, Any]]:
    """The keys of a native pruner for each row, where `final_sparsity` is a table."""
    params, final = values.pop("params", ()), values.pop("final_sparsity")
    if not isinstance(final, Entry):
        if not params:
            raise ConfigError(
                f"{entry.places.get('params', entry.where)}: this pruner has no params. List the "
                f"parameters to prune, or write `params: {ALL_PRUNABLE}`."
            )
        targets = [(final, params)]
    elif params or values.get("global_sparsity") or not final:
        raise ConfigError(
            f"{entry.places['final_sparsity']}: a table of sparsities names the parameters for "
            "each, layer by layer. Fill it, leave `params` empty, and do not prune globally."
        )
    else:
        targets = [_table_row(final, key) for key in final]
    for sparsity, names in targets:
        yield values | {"final_sparsity": sparsity, "params": _prunable(names, side)}


def _with_mfac_options(entry: Entry) -> Entry:
    """Early versions had M-FAC's own keys one level down."""
    if "mfac_options" not in entry:
        return entry
    options = fields.read_field(entry, "mfac_options", fields.nullable(fields.mapping))
    flat = Entry(entry.where, entry.tag)
    for part in (entry, options or Entry(entry.where)):
        if twice := flat.keys() & part.keys():
            raise ConfigError(f"{entry.where}: {min(twice)} is in mfac_options too. Remove one.")
        flat.update(part)
        flat.places.update(part.places)
    del flat["mfac_options"]
    return flat


def _sampler(value: Any) -> dict[str, Any]:
    if fields.is_null(value):
        return {}
    readers = {"num_workers": bool, "pin_memory": bool}
    keys = ("batch_size", *readers)
    values = fields.read_fields(fields.mapping(value), "grad_sampler_kwargs", (), keys, readers)
    return {"batch_size": values.get("batch_size")} if values else {}


def _table_row(table: Entry, key: Any) -> tuple[float, tuple[Pattern, ...]]:
    try:
        return fields.fraction(key), fields.read_field(table, key, fields.patterns)
    except fields.ExpectedError as expected:
        raise ConfigError(
            f"{table.places[key]}: a sparsity must be {expected}, not {key!r}."
        ) from None


def _never_phased(value: Any) -> None:
    if fields.flag(value):
        raise fields.ExpectedError("false")


def _prunable(params: tuple[Pattern, ...], side: Side) -> tuple[Pattern, ...]:
    """To a pruner, "everything" means the weights of dense and convolution layers."""
    everything = (ALL, "re:.*", "re:.") if side == "tensorflow" else (ALL,)
    return tuple(Pattern(ALL_PRUNABLE, p.where) if p.text in everything else p for p in params)
