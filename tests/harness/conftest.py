import pytest
import yaml
from support.standin import StandIn


@pytest.fixture
def model(home):
    """A stand-in server that is the user's default provider, at $1 in and $2 out per 1,000 tokens."""
    with StandIn() as server:
        provider = {
            "type": "local",
            "model": "small",
            "base_url": server.url(),
            "price": {"input": 1000, "output": 2000},
            "retry": {"max_attempts": 2, "base_delay": 0.001, "outage": 0},
        }
        (home / ".saage").mkdir()
        (home / ".saage/config.yaml").write_text(yaml.safe_dump({"provider": provider}))
        yield server
    assert server.rejections == []
