"""Real Ray and Slurm clusters, on a machine of their own that has only a loopback interface."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

PROGRAM = [sys.executable, "-m", "patchsweep"]
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=1
MailProg=/bin/true
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


def heed_ctrl_c():
    """A shell's background job ignores it, and so would the processes that it starts."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


def statuses(folder, name="status.json"):
    return [json.loads(path.read_bytes()) for path in sorted(folder.rglob(name))]


class Machine:
    def __init__(self, entry, folder):
        self.entry, self.folder = entry, folder
        self.environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1"}
        self.environment.pop("RAY_ADDRESS", None)

    def start(self, *command, cwd=None, log=subprocess.PIPE, **environment):
        """A variable that is None is left unset."""
        return subprocess.Popen(
            [*self.entry, f"--wd={cwd or self.folder}", *map(str, command)],
            env={name: str(value) for name, value in (self.environment | environment).items() if value is not None},
            stdout=log,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=heed_ctrl_c,
        )

    def run(self, *command, **options):
        return ended(self.start(*command, **options))

    def daemon(self, *command, **options):
        with (self.folder / "daemons.log").open("a") as log:
            return self.start(*command, log=log, **options)


def ended(process, code=0):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == code, output
    return output


@contextmanager
def isolated_machine(folder):
    """Its processes all end with it."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
    boot = "ip link set lo up && hostname localhost"
    if not shutil.which("unshare") or subprocess.run([*unshare, "sh", "-c", boot], capture_output=True).returncode:
        pytest.skip("needs Linux namespaces, and iproute2")
    # A shell that waits also reaps the orphans.
    with subprocess.Popen([*unshare, "sh", "-c", f"{boot}; echo; sleep 9999 & wait"], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        first = Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text().strip()
        own_user = ["--user", "--preserve-credentials"] if as_root else []
        try:
            yield Machine(["nsenter", "--target", first, *own_user, "--net", "--uts", "--pid", "--mount"], folder)
        finally:
            holder.kill()


def start_ray(machine, temporary):
    """Two nodes that each declare one GPU, whose numbers tell the nodes apart. They start in another folder."""
    ray = [Path(sys.executable).with_name("ray"), "start", "--block", "--node-ip-address=127.0.0.1"]
    ray += ["--num-cpus=2", "--num-gpus=1", f"--object-store-memory={2**27}"]
    machine.environment |= {"RAY_ADDRESS": "127.0.0.1:6379", "RAY_TMPDIR": temporary}
    machine.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "for-this-test"}
    machine.daemon(*ray, "--head", "--include-dashboard=false", cwd=temporary, CUDA_VISIBLE_DEVICES=3)
    wait_for(lambda: "6379" in machine.run("ss", "-ltn"), 60)
    machine.daemon(*ray, "--address=127.0.0.1:6379", cwd=temporary, CUDA_VISIBLE_DEVICES=5)
    wait_for(lambda: (machine.folder / "daemons.log").read_text().count("Ray runtime started") == 2, 60)


def start_slurm(machine):
    """One node, with two device files that stand for GPUs."""
    if os.geteuid() != 0 or not shutil.which("slurmd"):
        pytest.skip("needs root, and the packages slurmctld, slurmd and slurm-client")
    folder = machine.folder / "slurm"
    (folder / "spool").mkdir(parents=True)
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")
    for number in (0, 1):
        (folder / f"gpu{number}").symlink_to("/dev/null" if number else "/dev/zero")
    machine.environment["SLURM_CONF"] = folder / "slurm.conf"
    # Slurm resolves no name on a machine whose only address is 127.0.0.1.
    machine.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    machine.daemon("slurmctld", "-D")
    machine.daemon("slurmd", "-D")
    wait_for(lambda: "idle\n" in machine.start("sinfo", "--noheader", "--format=%t").communicate()[0], 60)
