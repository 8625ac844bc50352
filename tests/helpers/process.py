import gc
import logging
import os
import pickle
import random
import signal
import sys
import warnings

import numpy as np
import torch
from torch.nn.utils import rnn
from torch.utils.data import BatchSampler, DataLoader


def process_state():
    """What a call must leave as it found it. Libraries set up their logging on first import."""
    loggers = logging.root.manager.loggerDict.items()
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "NumPy's generator": pickle.dumps(np.random.get_state()),
        "Python's generator": random.getstate(),
        "warning filters": list(warnings.filters),
        "log levels": {name: each.level for name, each in loggers if getattr(each, "level", 0)},
        "logging is off below": logging.root.manager.disable,
        "streams and hooks": (sys.stdout, sys.stderr, sys.excepthook),
        "signal handlers": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "environment": dict(os.environ),
        "collector": (gc.isenabled(), gc.get_freeze_count()),
        "threads": torch.get_num_threads(),
        "loaders": (DataLoader.__init__, BatchSampler.__init__),
        "torch's modes": (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
        "torch's functions": (rnn.pack_padded_sequence, rnn.pad_packed_sequence),
    }
