"""edflow's trainers: several optimizers, taking turns or passing through stages."""

from torchport.trainers.base import BaseTrainer
from torchport.trainers.frequency import FrequencyTrainer
from torchport.trainers.lists import ListTrainer
from torchport.trainers.stages import MultiStageModel, MultiStageTrainer

__all__ = [
    "BaseTrainer",
    "FrequencyTrainer",
    "ListTrainer",
    "MultiStageModel",
    "MultiStageTrainer",
]
