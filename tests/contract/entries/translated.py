import tempfile
from functools import cache, partial
from pathlib import Path

from tests.contract.entry import Entry
from tests.translation.training.cases import translated


@cache
def training_class(run, dropout):
    with tempfile.TemporaryDirectory() as folder:
        return translated(run, Path(folder) / "port", fixed={"keep_prob": 1 - dropout}).Training


def make(run, dropout):
    return training_class(run, dropout)()


ENTRIES = [
    Entry("translated", partial(make, "dropout")),
    Entry("translated_summed", partial(make, "summed_with_penalty")),
]
