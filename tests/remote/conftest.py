import os
import subprocess

import psutil
import pytest
from support.lambda_standin import KEY, LambdaStandIn
from support.project import Project, wait_until
from support.s3 import S3
from support.sshd import SSH, Box, Client, free_port

from saage.config import credentials_path

collect_ignore_glob = [] if os.name == "posix" else ["*.py"]  # the boxes run on this machine


@pytest.fixture(autouse=True)
def nothing_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("SAAGE_LAMBDA_URL", f"http://127.0.0.1:{free_port()}")


@pytest.fixture
def cloud(monkeypatch):
    standin = LambdaStandIn()
    monkeypatch.setenv("SAAGE_LAMBDA_URL", standin.url)
    monkeypatch.setenv("LAMBDA_API_KEY", KEY)
    yield standin
    standin.close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not (program := os.environ.get("SAAGE_S3_TESTS")):
        pytest.skip("set SAAGE_S3_TESTS to SeaweedFS's `weed`")
    server = S3(program, tmp_path_factory.mktemp("s3"))
    yield server
    server.close()


@pytest.fixture
def storage(request, tmp_path):
    """[storage] is set. Gives a function that returns all that this test put there."""
    s3_server = request.getfixturevalue("s3_server")  # only now is the environment clean
    credentials_path().parent.mkdir(exist_ok=True)
    credentials_path().touch(0o600)
    credentials_path().write_text(s3_server.settings(tmp_path.name))
    return lambda: s3_server.contents(f"{tmp_path.name}/")


class Laptop(Project):
    """A project with boxes to hand its flow to, as the run `r`."""

    def __init__(self, folder, client, shared):
        super().__init__(folder)
        self.client, self._shared, self._boxes = client, shared, []

    def box(self, name="a", *flags, add=True, has_saage=True):
        """Boxes share one real install of the dependencies and, if `has_saage`, of saage."""
        shared = [self._shared / "envs", *([self._shared / "code"] if has_saage else [])]
        for folder in shared:
            folder.mkdir(exist_ok=True)
        shared.append(self._shared / "install.lock")
        box = Box(self.folder.with_name(f"box-{name}"), name, self.client, shared)
        self._boxes.append(box)
        if add:
            self.remote("add-target", name, "--host", name, *flags)
        return box

    def remote(self, *args, code=0):
        return self.saage("remote", *args, code=code)

    def handoff(self, *args, flow="flow.yaml", code=0):
        return self.remote("handoff", flow, "--target", "a", "--run-id", "r", *args, code=code)

    def status(self):
        return self.remote("status", "r", "--json").json

    def wait(self, status="completed"):
        log = self.remote("logs", "r", "--live").stdout
        assert self.status()["status"] == status, log
        return log

    def wait_for_engine_to_leave(self, box):
        wait_until(lambda: not any("saage-remote" in " ".join(_line(p)) for p in box.processes()))

    def git(self, *args):
        identity = ("-c", "user.name=T", "-c", "user.email=t@example.org")
        done = subprocess.run(["git", *identity, *args], cwd=self.folder, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode().strip()

    def commit(self):
        self.git("init", "-q", "-b", "main")
        self.git("add", "-A")
        self.git("commit", "-qm", "Start")

    def close(self):
        super().close()
        for box in self._boxes:
            box.close()


def _line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.fixture
def client(tmp_path, monkeypatch):
    if SSH is None:
        pytest.skip("needs OpenSSH's client")
    client = Client(tmp_path / "ssh")
    monkeypatch.setenv("PATH", f"{client.bin}{os.pathsep}{os.environ['PATH']}")
    return client


@pytest.fixture
def laptop(project, client, tmp_path_factory, request):
    if os.environ.get("SAAGE_SSH_TESTS") != "1":
        pytest.skip("set SAAGE_SSH_TESTS=1")
    in_this_file = (item for item in request.session.items if item.path == request.path)
    if os.environ.get("SAAGE_S3_TESTS") and any("storage" in i.fixturenames for i in in_this_file):
        request.getfixturevalue("s3_server")  # it warms up while the first box installs
    shared = tmp_path_factory.getbasetemp()
    laptop = Laptop(project.folder, client, shared.parent if "popen-gw" in shared.name else shared)
    yield laptop
    laptop.close()
