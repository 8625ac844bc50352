"""`session_cfg`, in tensorlib's form and in RunConfig's."""

import json

import pytest
import torch

from tests.models.nets import X, Y, compiled
from torchport import RunConfig
from torchport.models.settings import session_config
from torchport.runtime import StepCallback
from torchport_compat.errors import ConfigError

ENVIRONMENT = {
    "random_seed": 5,
    "CUDA_VISIBLE_DEVICES": "-1",
    "per_process_gpu_memory_fraction": 0.4,
    "allow_growth": True,
    "intra_op_parallelism_threads": 3,
}


def test_the_defaults_are_tensorlibs():
    assert session_config({"accelerator": "cpu"}) == RunConfig(seed=666)
    old = session_config({"ENV": {}, "accelerator": "cpu"})
    assert old == RunConfig(seed=666, threads=2, inter_op_threads=8)


@pytest.mark.parametrize("form", ["dictionary", "toml", "json"])
def test_a_dictionary_or_a_file_overrides_them(tmp_path, form):
    lines = [f"{key} = {json.dumps(value)}" for key, value in ENVIRONMENT.items()]
    (tmp_path / "env.toml").write_text("\r\n".join(["\ufeff[ENV]", *lines]))
    (tmp_path / "env.json").write_text(json.dumps({"ENV": ENVIRONMENT}))
    source = ENVIRONMENT if form == "dictionary" else tmp_path / f"env.{form}"
    assert session_config(source) == RunConfig(seed=5, threads=3, inter_op_threads=8)


def test_the_settings_apply_and_nothing_is_read_from_or_left_in_the_working_folder(
    tmp_path, monkeypatch
):
    class Threads(StepCallback):
        def on_step_end(self, *_):
            self.count = torch.get_num_threads()

    def loss(**settings):
        model = compiled(0.5, session_cfg=settings, train_hooks=threads)
        return model.fit(X, Y, 8)["loss"]

    monkeypatch.chdir(tmp_path)
    threads = Threads()
    assert loss() == loss(seed=666) != loss(seed=1)
    loss(intra_op_parallelism_threads=3, inter_op_parallelism_threads=0)
    assert threads.count == 3
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sed": 1}, "Did you mean 'seed'"),
        ({"CUDA_VISIBLE_DEVICES": "first"}, "like '0,1'"),
        ("absent.toml", "Cannot read"),
        (3, "a RunConfig, a dictionary or a file"),
    ],
)
def test_bad_settings_are_named_by_compile(settings, message):
    with pytest.raises(ConfigError, match=message):
        compiled(session_cfg=settings)
