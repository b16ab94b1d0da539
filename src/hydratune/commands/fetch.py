"""`fetch`: fill the caches for a run that will have no network."""

import logging

from hydratune.backends.pytorch.models import download_weights
from hydratune.config.schema import Config
from hydratune.data.sources import is_hub_id
from hydratune.errors import UserError
from hydratune.runs.folder import RunFolder
from hydratune.training.plan import make_plan

log = logging.getLogger(__name__)


def fetch(config: Config) -> None:
    if config.data.streaming and not config.data.source and is_hub_id(str(config.data.path)):
        raise UserError("A stream from the hub needs the network while it trains. Set data.streaming=false.")
    plan = make_plan(config, RunFolder(config.resume or "."))
    download_weights(plan.blueprint)
    log.info("Ready to run offline: %s on %s.", config.model.name or "model=scratch", config.data.path)
