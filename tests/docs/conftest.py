"""A fleet for the manual's snippets, which change policies, runs and pins and so cannot use the shared one."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.docs.pages import code_spans, snippets
from tests.stack import ROOT, Process, Stack, clean_environment
from tests.tiny import write_tiny_adapter, write_tiny_model

REWARDS_PAGE = "docs/how-to/rewards.md"


@pytest.fixture(scope="package")
def reader(tmp_path_factory):
    """A running fleet, whose `home` is a folder with the files that the snippets name."""
    folder = tmp_path_factory.mktemp("manual")
    model = write_tiny_model(folder / "model", max_position_embeddings=2048)
    template = ROOT / "tests/text/reference/templates/qwen2_5.jinja"
    with Stack(folder, model) as stack:
        stack.start(coordinator={"chat_template": template})
        stack.http = stack.start_api()
        stack.home = home = folder / "home"
        shutil.copytree(write_tiny_model(folder / "trained", seed=1), home / "checkpoint")
        write_tiny_adapter(home / "adapter", model)
        (home / "questions.txt").write_text("What is 2 + 2?\nAnd 3 + 3?\n")
        (home / "train.csv").write_text("question,answer\nWhat is 2 + 2?,4\n")
        (home / ".venv").symlink_to(sys.prefix)
        stack.environment = {
            "REGATTA_REDIS_URL": stack.redis_url,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "no_proxy": "*",
        }
        yield stack


@pytest.fixture
def at_home(reader, monkeypatch):
    """Puts this process where the reader is, with a fleet that is idle and has a new run."""
    for name in set(os.environ) - set(clean_environment()):
        monkeypatch.delenv(name)
    for name, value in reader.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(reader.home)
    reader.client.take_over()
    reader.client.wakeup()
    reader.client.update_weights(reader.model)


@pytest.fixture(scope="package")
def rewards(reader):
    """The manual's `rewards.py`, imported here and served by a Celery worker."""
    (source,) = (each.code for each in snippets(REWARDS_PAGE) if each.code.startswith("# rewards.py"))
    (reader.home / "rewards.py").write_text(source)
    (command,) = (span.split() for span in code_spans(REWARDS_PAGE) if span.startswith("celery "))
    command = [sys.executable, "-m", *command, "--queues=celery,named", "--concurrency=1", "--without-mingle"]
    environment = clean_environment() | reader.environment
    reader.processes.append(Process(command, reader.folder / "rewards.log", cwd=reader.home, env=environment))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGATTA_REDIS_URL", reader.redis_url)
        patch.syspath_prepend(reader.home)
        module = __import__("rewards")
    yield module
    del sys.modules["rewards"]
