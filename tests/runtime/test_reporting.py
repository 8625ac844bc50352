import logging

from tests.helpers.events import read_events
from tests.runtime.toy import Batches, Toy, numbered
from torchport.runtime import Engine


def steps_of(folder, tag):
    return [event.step for event in read_events(folder).Scalars(tag)]


def test_summaries_and_the_counter_follow_their_intervals(tmp_path, caplog):
    engine = Engine(Toy(), tmp_path, {"save_summary_steps": 4, "log_step_count_steps": 5})
    with caplog.at_level(logging.INFO, "torchport"):
        engine.train(numbered, steps=12)
    assert steps_of(tmp_path, "loss") == [1, 4, 8, 12]
    assert steps_of(tmp_path, "global_step/sec") == [5, 10]
    last = read_events(tmp_path).Scalars("loss")[-1]
    assert last.value == engine.module.last_loss.item()
    assert [message.split(":")[0] for message in caplog.messages] == ["step 5", "step 10"]


def test_the_counter_can_go_by_seconds(tmp_path):
    Engine(Toy(), tmp_path, {"log_step_count_secs": 1e-9}).train(numbered, steps=3)
    assert steps_of(tmp_path, "global_step/sec") == [1, 2, 3]


def test_what_a_module_logs_is_written_too(tmp_path):
    class Logging(Toy):
        def after_step(self):
            self.log("twice", 2.0 * self.global_step)

    Engine(Logging(), tmp_path, {"save_summary_steps": 2}).train(numbered)
    events = read_events(tmp_path).Scalars("twice")
    assert [(event.step, event.value) for event in events] == [(1, 2), (2, 4), (4, 8), (6, 12)]


def test_the_bar_counts_steps_on_a_terminal_and_nothing_else_is_printed(
    monkeypatch, capfd, recwarn
):
    engine = Engine(Toy(), None, {"accumulate_grad_batches": 2})
    engine.train(numbered, steps=2, hooks=[Batches()])
    engine.evaluate(numbered)
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list
    monkeypatch.setenv("FORCE_COLOR", "1")
    engine.train(numbered, max_steps=7)
    assert "7/7" in capfd.readouterr().err
