"""A real one-node Slurm, in namespaces of its own. It needs root."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.project import wait_until

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# All that is started inside dies with the first process.
ISOLATED = ("unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child")

SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/node
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=2
GresTypes=gpu
NodeName=localhost CPUs=16 RealMemory=1000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
PartitionName=apart Nodes=ALL PriorityTier=2 PreemptMode=OFF
PartitionName=closed Nodes=ALL State=DOWN
"""
DAEMONS = """
ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost
head -c 128 /dev/urandom >munge.key; chmod 600 munge.key
munged --foreground --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket \
  --pid-file=$PWD/munge.pid --seed-file=$PWD/munge.seed &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D & slurmd -D & touch started; wait
"""
# saage's way in. It notes each call, and a test can put shell text before one.
SHIM = """#!/bin/sh
echo "{name} $*" >>{folder}/calls
real() {{ SLURM_CONF={folder}/slurm.conf {enter} {program} "$@"; }}
[ ! -e {folder}/before-{name} ] || . {folder}/before-{name}
real "$@"
"""


class Slurm:
    def __init__(self):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, for the sockets
        self.programs = folder / "bin"
        for name in ("state", "node", "bin"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        self._environment = {"PATH": SYSTEM_PATH, "SLURM_CONF": str(folder / "slurm.conf")}
        with (folder / "log").open("wb") as log:
            self._daemons = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *ISOLATED, "sh", "-ec", DAEMONS],
                cwd=folder,
                env=self._environment,
                stdout=log,
                stderr=log,
            )
        self._enter = [shutil.which("nsenter"), f"--target={self._daemons.pid}", "--net", "--uts"]
        for name in ("sbatch", "squeue", "scancel"):
            program, enter = shutil.which(name, path=SYSTEM_PATH), " ".join(self._enter)
            shim = self.programs / name
            shim.write_text(SHIM.format(name=name, folder=folder, enter=enter, program=program))
            shim.chmod(0o755)

    def wait_until_ready(self):
        wait_until(lambda: (self.folder / "started").exists() or self._daemons.poll())
        assert self._daemons.poll() is None, (self.folder / "log").read_text()
        wait_until(lambda: "idle" in self("sinfo", "--format=%T").split())

    def __call__(self, *command):
        options = {"cwd": self.folder, "env": self._environment, "text": True}
        return subprocess.check_output([*self._enter, *command], **options)

    def jobs(self, states="PENDING,RUNNING,COMPLETING", partitions="main,closed"):
        listed = ("--noheader", f"--states={states}", f"--partition={partitions}", "--format=%i")
        return self("squeue", *listed).split()

    def calls(self, name):
        lines = (self.folder / "calls").read_text().splitlines()
        return [line for line in lines if line.startswith(name)]

    def before(self, name, script=""):
        draft = self.folder / "draft"
        draft.write_text(script)
        os.replace(draft, self.folder / f"before-{name}")

    def reset(self):
        for name in ("sbatch", "squeue", "scancel"):
            self.before(name)
        (self.folder / "calls").write_text("")
        for partition in ("main", "closed", "urgent"):
            self("scancel", f"--partition={partition}")

    def close(self):
        self._daemons.kill()
        self._daemons.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
