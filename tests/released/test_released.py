"""Programs and runs of a release keep working. `tools/store_release.py` stored what they had."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.contract.entry import STEPS, all_entries
from tests.helpers.weights import assert_same_weights
from tests.released import runs, surface

RELEASES = sorted((Path(__file__).parents[1] / "fixtures/released").iterdir())
FRONT_ENDS = ["adanet", "base_model", "estimator", "model"]
FRONT_ENDS += [f"edflow_{kind}" for kind in ["base", "frequency", "list", "multistage"]]


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def released(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture(params=FRONT_ENDS)
def stored(request, release, tmp_path):
    shutil.unpack_archive(release / "runs.tar.xz", tmp_path, filter="data")
    (entry,) = [entry for entry in all_entries() if entry.name == request.param]
    return entry, tmp_path / entry.name


def still_takes(old, new):
    """Whether every call that fitted the parameters `old` means the same with `new`."""
    if old is None or new is None:
        return old is None
    position = next((i for i, text in enumerate(old) if text.startswith("*")), len(old))
    stars = {text.rstrip("abcdefghijklmnopqrstuvwxyz_") for text in new if len(text) > 1}

    def same(before, now):
        return now == before or now.startswith(f"{before}=")

    def is_kept(text):
        if text.startswith("*"):
            return text == "*" or "*" * text.count("*") in stars
        return any(same(text, now) for now in new)

    required = [text for text in new if "=" not in text and not text.startswith("*")]
    return (
        len(new) >= position
        and all(map(same, old[:position], new))
        and all(map(is_kept, old[position:]))
        and set(required) <= set(old)
    )


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (["a", "b=1", "d=0", "*", "e=0", "c=2"], True),
        (["a=0", "b=1", "c=2"], True),
        (["b=1", "a", "*", "c=2"], False),
        (["a", "*", "b=1", "c=2"], False),
        (["a", "b=2", "*", "c=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*", "c=2", "d"], False),
    ],
)
def test_the_comparison_sees_a_break(new, fits):
    assert still_takes(["a", "b=1", "*", "c=2"], new) is fits


def test_names_and_signatures_stay(released):
    broken = []
    for path, names in released["modules"].items():
        today = surface.describe_module(path)
        for name, old in names.items():
            if name not in today:
                broken.append(f"{path}.{name}")
            elif isinstance(old, dict):
                kind = getattr(import_module(path), name)
                broken += [
                    f"{path}.{name}.{member}"
                    for member, was in old.items()
                    if not (hasattr(kind, member) or member in today[name])
                    or not still_takes(was, surface.parameters(getattr(kind, member, None)))
                ]
            elif not still_takes(old, today[name]):
                broken.append(f"{path}.{name}")
    assert broken == []


def test_flags_stay(released):
    for command, flags in released["commands"].items():
        assert set(flags) <= set(surface.describe_command(command))


def test_state_keys_stay(released):
    assert released["state_keys"].items() <= surface.state_keys().items()


def test_a_model_directory_resumes(stored):
    entry, folder = stored
    resumed = runs.with_engine(entry, folder / "model_dir", STEPS)
    assert_same_weights(resumed, load_file(folder / "engine.safetensors"), atol=1e-6)


def test_a_stock_trainers_checkpoint_resumes(stored):
    entry, folder = stored
    resumed = runs.with_trainer(entry, STEPS, resume_from=folder / "trainer.ckpt")
    assert_same_weights(resumed, load_file(folder / "trainer.safetensors"), atol=1e-6)
