"""`-m`: every combination of the listed values."""

import math
from itertools import islice, product

from hydra.core.override_parser.types import Override

from hydratune.errors import UserError
from hydratune.sweeps.sweep import MAX_JOBS, Sweep, check_own_repos


def run_grid(sweep: Sweep) -> None:
    axes = {override.get_key_element(): options_of(override) for override in sweep.parsed_arguments()}
    if math.prod(map(len, axes.values())) > MAX_JOBS:
        raise UserError(f"This grid has more than {MAX_JOBS:,} jobs. Narrow it, or search with hydra/sweeper=optuna.")
    points = [sweep.point(overrides) for overrides in product(*axes.values())]
    check_own_repos(points)
    with sweep.running():
        sweep.launch(points, sweep.place(points, sweep.settings.keep_checkpoints or len(points) == 1, loosely=True))


def options_of(override: Override) -> list[str]:
    """An argument, once for each of its values."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise UserError(f"{override.input_line} is a range to search. Add hydra/sweeper=optuna, or list values.")
    values = islice(override.sweep_string_iterator(), MAX_JOBS + 1)
    return [f"{override.get_key_element()}={value}" for value in values]
