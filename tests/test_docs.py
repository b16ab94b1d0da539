"""The commands in the manual's `sh` blocks, made small and run page by page."""

import re
import shlex
import shutil

import pytest

from helpers import DEMO, ROOT, demo_rows, run_here, write_csv, write_questions

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST_RUN = "train data=table data.path=reviews.csv data.text=review data.label=stars hydra.run.dir=outputs/reviews"


def commands_of(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"^python -m experiments\.(.*)", blocks, re.M)]


def made_small(name, arguments, models):
    """Small local models and rows stand in for the hub's, and a dry run for the cluster."""
    line = " ".join(arguments)
    if name in ("report", "eval", "predict") or "resume=" in line:
        return arguments
    is_language = re.search("data=(qa|text)|gpt2", line)
    small = [f"model.name={models('gpt2' if is_language else 'bert')}", "trainer.epochs=1", "data.limit=40"]
    small += [f"data.path={'questions.jsonl' if is_language else DEMO}"] * ("data.path" not in line)
    small += ["hydra.sweeper.n_trials=2"] * ("optuna" in line) + ["hydra.launcher.dry_run=true"] * ("slurm" in line)
    return [*arguments, *small]


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.stem)
def test_a_pages_commands_run(page, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("reviews.csv", "new.csv", "march.csv"):
        write_csv(tmp_path / name, [("review", "stars"), *((row["text"], row["label"]) for row in demo_rows())])
    (tmp_path / "book.txt").write_text("\n\n".join(row["text"] for row in demo_rows()))
    write_questions(tmp_path / "questions.jsonl")
    for name in ("sst2", "imdb"):
        shutil.copytree(DEMO, tmp_path / "DIR" / name)
    for name, *arguments in [FIRST_RUN.split()] * (page.stem == "runs") + commands_of(page):
        error = run_here(name, *made_small(name, arguments, models))
        assert "needs MindSpore" in error if "hardware=ascend" in arguments else error is None, arguments


def test_the_python_example_runs(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[1]
    small = f'"data.path={DEMO}", "model.name={models("bert")}", "trainer.epochs'
    exec(example.replace('"trainer.epochs', small), names := {})
    assert names["result"]["status"] == "completed"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall("^#+ (.*)", (page.parent / target).read_text().lower(), re.M)
        assert anchor in ["", *(heading.replace(" ", "-") for heading in headings)]
