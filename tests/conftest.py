import logging
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when anything first imports Triton
pytest.register_assert_rewrite("helpers")

from helpers import RECIPE, ROOT, train, write_model  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test touches the user's token cache or hub login."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYDRATUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_TOKEN_PATH", str(tmp_path_factory.mktemp("login") / "token"))
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)  # for the _target_s of commands
        patch.delenv("HF_TOKEN", raising=False)
        yield


@pytest.fixture(autouse=True)
def logging_as_it_was(monkeypatch):
    """A command run in this process points the log at the test's own captured stream."""
    monkeypatch.setattr(logging.root, "handlers", [*logging.root.handlers])


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("bert")` is the folder of a small model of that family, with random weights."""
    root = tmp_path_factory.mktemp("models")

    def folder(family):
        if not (root / family).exists():
            write_model(family, root / family)
        return root / family

    return folder


@pytest.fixture(scope="session")
def unbroken(models, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"), models("bert"), *RECIPE)
    return folder
