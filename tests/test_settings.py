"""The settings, and the files that list them."""

import re

import pytest

from orchestrator import discovery, settings
from orchestrator.discovery import trainer_environment
from orchestrator.errors import StartupError
from tests.stack import ROOT

FIELDS = {name for section in settings.SECTIONS for name in section.model_fields}


def test_every_variable_of_the_compose_file_is_a_setting_or_documented():
    variables = set(re.findall(r"REGATTA_\w+", (ROOT / "compose.yaml").read_text()))
    pages = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    assert [name for name in variables if name[8:].lower() not in FIELDS and f"`{name}`" not in pages] == []


def test_a_trainer_is_given_the_published_addresses():
    inside = settings.ConnectionSettings(redis_url="redis://:word@redis:6379/0", api_key="key", api_url="http://api")
    published = settings.PublishedSettings(published_redis="10.0.0.5:6380", published_api="http://10.0.0.5:8000")
    assert trainer_environment(inside, published) == {
        "REGATTA_REDIS_URL": "redis://:word@10.0.0.5:6380/0",
        "REGATTA_API_URL": "http://10.0.0.5:8000",
        "REGATTA_API_KEY": "key",
    }


def test_another_fleets_api_is_not_paired_with_the_local_redis(tmp_path):
    discovery.private_url_file(tmp_path).parent.mkdir()
    discovery.private_url_file(tmp_path).write_text("redis://local")
    discovery.api_url_file(tmp_path).write_text("http://local:8000\n")
    ours, other = (settings.ConnectionSettings(data_dir=tmp_path, api_url=f"http://{n}:8000") for n in ("local", "far"))
    assert discovery.find_redis_url(ours) == "redis://local"
    with pytest.raises(StartupError, match="REGATTA_REDIS_URL"):
        discovery.find_redis_url(other)
