"""An entry's examples as DataModules: four whole batches to train on, and some to validate."""

from collections.abc import Mapping

import lightning

from tests.contract.entry import BATCH
from torchport_compat.torch_utils.trees import map_arrays

ROWS = 32


class Data(lightning.LightningDataModule):
    def __init__(self, entry, batch_size=BATCH):
        super().__init__()
        self.entry, self.batch_size = entry, batch_size

    def train_dataloader(self):
        return self.entry.loader(self.batch_size, ROWS)

    def val_dataloader(self):
        return self.entry.loader(16, 16)


class Dictionaries(Data):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        if isinstance(batch, Mapping):
            return batch
        features, labels = batch
        return {**(features if isinstance(features, Mapping) else {"x": features}), "y": labels}


class Hooked(Data):
    """Two validation loaders, a state, and hooks that leave a trace or change the result."""

    def __init__(self, entry, batch_size=BATCH):
        super().__init__(entry, batch_size)
        self.calls, self.batches = [], 0

    def prepare_data(self):
        self.calls.append("prepare_data")

    def setup(self, stage):
        self.calls.append("setup")

    def val_dataloader(self):
        return [self.entry.loader(16, 16), self.entry.loader(8, 8)]

    def teardown(self, stage):
        self.calls.append("teardown")

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"wrapped": batch}

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch["wrapped"]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.batches += self.trainer.training
        scale = 1 + self.batches / 8
        return map_arrays(lambda x: x * scale if x.is_floating_point() else x, batch)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]
