"""Only for the server that forks a sweep's jobs, so that no job waits for imports."""

import atexit
import gc
import os
import signal
from importlib import import_module

from hydratune.launching.interrupts import SIGNALS
from hydratune.process import tune_process

SLOW_IMPORTS = (
    "hydratune.commands.train",
    "hydratune.backends.pytorch.backend",
    "sklearn.metrics",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "peft",
)

# Any other way of asking whether there is a GPU starts the driver, which a forked process then cannot use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
tune_process()
for number in SIGNALS:  # the server must outlast jobs that save on a signal; it ends with the sweep's process
    signal.signal(number, signal.SIG_IGN)
for name in SLOW_IMPORTS:
    import_module(name)
gc.freeze()  # or each job's first collection would copy every page
atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
