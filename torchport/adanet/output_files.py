"""What a concluded iteration leaves in the model directory."""

from pathlib import Path

import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_only

from torchport.adanet.architecture import architecture_path, write_architecture
from torchport.adanet.iteration import Iteration
from torchport.adanet.reports import write_reports
from torchport.runtime import Engine
from torchport.runtime.event_files import EventFiles


def write_result(iteration: Iteration, engine: Engine, report_dir: Path | None) -> None:
    """Write the iteration's files. Its checkpoint comes last, and makes the verdict final."""
    _write_files(iteration, engine, report_dir)
    if engine.model_dir is not None:
        engine.save()
        if dist.is_initialized():  # so that every rank finds the file
            dist.barrier()


@rank_zero_only
def _write_files(iteration: Iteration, engine: Engine, report_dir: Path | None) -> None:
    verdict, folder = iteration.verdict, engine.model_dir
    assert verdict is not None
    if report_dir is not None and iteration.search.report_materializer is not None:
        write_reports(report_dir, [*iteration.history.reports, *verdict.reports])
    if folder is None:
        return
    write_architecture(architecture_path(folder, iteration.number), verdict.architecture)
    every = engine.config.save_summary_steps
    if every and iteration.global_step % every:  # or a short iteration would never show
        EventFiles(folder).write(iteration.summaries(), iteration.global_step)
