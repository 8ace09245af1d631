import tempfile

import pytest
import yaml
from support.standin import StandIn


@pytest.fixture(autouse=True)
def demos(tmp_path, monkeypatch):
    """The temp folder, where demos work."""
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def installed(home):
    return home / ".saage/flows"


@pytest.fixture
def model(home):
    with StandIn() as server:
        provider = {"type": "local", "model": "small", "base_url": server.url()}
        (home / ".saage").mkdir(exist_ok=True)
        (home / ".saage/config.yaml").write_text(yaml.safe_dump({"provider": provider}))
        yield server
    assert server.rejections == []
