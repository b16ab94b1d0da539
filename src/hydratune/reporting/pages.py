"""Pages that stand alone: no script, nothing fetched, and every value escaped."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hydratune.reporting.console import duration, figure
from hydratune.storage import atomic


@cache
def templates() -> Environment:
    loader = PackageLoader("hydratune.reporting")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"figure": figure, "duration": duration}
    return environment


def write_page(path: Path, template: str, **values: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(templates().get_template(template).render(values), encoding="utf-8", errors="replace")
