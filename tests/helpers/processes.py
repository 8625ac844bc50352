import gc
import multiprocessing

from torchport.runtime.distributed.fork_launcher import release_thread_pool


def in_child(function):
    """Start `function` in a forked process, and return that process."""

    def run():
        gc.freeze()  # a forked copy of an old gloo group cannot be finalized
        function()

    release_thread_pool()
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    return child


def run_in_child(function):
    """For checks that change their process for good."""
    child = in_child(function)
    child.join()
    assert child.exitcode == 0
