"""Fitting Hydra's launchers to a sweep: what each job gets, and what becomes of the jobs when the sweep stops."""

import importlib
import math
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

from omegaconf import DictConfig, OmegaConf

from patchsweep.errors import InputError, first_line

MOST_FAILED_QUERIES = 20
APPLE_CHIP = re.compile(r"accelerator_type:(Apple|M[1-9](?!\d))", re.IGNORECASE)
# These say how to reach Slurm and what to ask of it by default, and do not describe an allocation.
OWN_SLURM_VARIABLES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


class Launcher:
    """Hydra's basic one, which runs job after job in this process."""

    is_parallel: ClassVar[bool] = False
    # How often a job may be killed before it counts as failed, where the engine would try for ever.
    most_deaths: ClassVar[int | None] = None

    def __init__(self, config: DictConfig) -> None:
        self.config = config

    def start(self, sweep: str, trainers: Sequence[dict[str, Any]]) -> int | None:
        """Get ready for jobs with these `trainer` groups, and return the threads for each that sets none."""
        return None

    def stop(self, *, interrupted: bool) -> None:
        """Return once no job runs any more."""


class LocalProcesses(Launcher):
    """Any other plug-in, such as joblib's."""

    is_parallel = True

    def start(self, sweep: str, trainers: Sequence[dict[str, Any]]) -> int | None:
        import torch

        at_once = min(len(trainers), n if (n := self.config.get("n_jobs") or 0) > 0 else len(trainers))
        return _asked_threads() or max(1, torch.get_num_threads() // at_once)


class Ray(Launcher):
    is_parallel = True
    most_deaths = 5

    def start(self, sweep: str, trainers: Sequence[dict[str, Any]]) -> int | None:
        given, init = self.config.ray.remote, self.config.ray.init
        address = init.get("address") or os.environ.get("RAY_ADDRESS") or "local"
        nodes = [node["Resources"] for node in self._connect(address).nodes() if node["Alive"]]
        for key, kind in (("num_cpus", "CPU"), ("num_gpus", "GPU")):
            # A running cluster may grow to meet the request, whereas this machine would wait for ever.
            most = nodes[0].get(kind, 0) if address == "local" else math.inf
            if not (isinstance(asked := given.get(key, 0), int | float) and 0 <= asked <= most):
                raise InputError(f"hydra.launcher.ray.remote.{key}={asked} should be a number from 0 to {most:g}.")
        accelerators = {trainer["accelerator"] for trainer in trainers}
        with_gpus = [node for node in nodes if _has_cuda(node)] if accelerators != {"cpu"} else []
        if accelerators & {"gpu", "cuda"} and not (with_gpus or given.get("num_gpus")):
            raise InputError("trainer.accelerator asks for a GPU, and Ray has none. Use auto or cpu.")

        cores = [int(node.get("CPU", 0)) for node in with_gpus or nodes]
        if with_gpus:
            share = min(int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus)
        else:
            share = min(max(cores), sum(cores) // len(trainers))
        threads = math.ceil(given.get("num_cpus") or _asked_threads() or max(1, share))
        needed = max(trainer["threads"] or threads for trainer in trainers)
        # With a limit on retries, Hydra would end the whole sweep for one job that keeps being killed.
        resources = {"num_gpus": int(bool(with_gpus)), "num_cpus": min(needed, max(1, *cores)), "max_retries": -1}
        self.config.ray.remote = resources | dict(given)
        gpus, cpus = (self.config.ray.remote[key] for key in ("num_gpus", "num_cpus"))
        print(f"Ray has {len(nodes)} node(s). Each job gets {gpus:g} GPU and {cpus:g} core(s).", file=sys.stderr)
        return threads

    def _connect(self, address: str) -> Any:
        """Connect to Ray. Hydra's own call would fail on a running cluster, since it passes an object store's size."""
        given: Any = OmegaConf.to_container(self.config.ray.init, resolve=True)
        given.pop("address", None)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        options: dict[str, Any] = {"logging_level": "warning"}
        if address == "local":
            # Ray runs code for whoever reaches it, so it listens on loopback alone, and asks for a token.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
            os.environ.setdefault("RAY_AUTH_MODE", "token")
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
            options |= {"include_dashboard": False, "object_store_memory": 2**27}
        import ray

        try:
            ray.init(address, **options | given)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(
                f"Cannot reach Ray at {address} ({first_line(error)[:160]}).\n"
                "Set RAY_ADDRESS to the head's host:port, or for this machine alone use hydra/launcher=ray without it."
            ) from error
        return ray

    def stop(self, *, interrupted: bool) -> None:
        if ray := sys.modules.get("ray"):
            ray.shutdown()


class Slurm(Launcher):
    is_parallel = True
    name: str | None = None

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        self._environment = ExitStack()

    def start(self, sweep: str, trainers: Sequence[dict[str, Any]]) -> int | None:
        if not shutil.which("sbatch"):
            raise InputError(
                "There is no sbatch here. Run this on the cluster's login node, or use hydra/launcher=ray."
            )
        self.name = self.config.name = f"{self.config.name}-{sweep[:8]}"
        if (queue := self._ask("squeue")).returncode:
            raise InputError(f"Slurm does not answer: {' '.join(queue.stderr.strip().splitlines()[-1:])}.")
        from submitit.helpers import clean_env

        mend_submitit()
        # From inside an allocation, the jobs would inherit its tasks, memory and GPUs.
        kept = {name: value for name, value in os.environ.items() if name.startswith(OWN_SLURM_VARIABLES)}
        self._environment.enter_context(clean_env())
        os.environ.update(kept)
        print(f"Submitting {len(trainers)} Slurm job(s) named {self.name}.", file=sys.stderr)
        return _asked_threads() or self.config.cpus_per_task

    def stop(self, *, interrupted: bool) -> None:
        """Hydra stops waiting at the first job that Slurm kills, while the others go on."""
        self._environment.close()
        if self.name is None:
            return
        try:
            if not interrupted:
                self._wait(seconds=30)
        except KeyboardInterrupt:
            self._cancel()
            raise
        if interrupted:
            self._cancel()

    def _cancel(self) -> None:
        print("Cancelling the Slurm jobs.", file=sys.stderr)
        self._ask("scancel", "--state=PENDING")
        # submitit ignores the SIGTERM of a plain scancel.
        self._ask("scancel", "--state=RUNNING", "--signal=INT")
        self._ask("scancel")
        self._wait(seconds=1)

    def _wait(self, seconds: float) -> None:
        # A busy controller fails to answer, which does not mean that the jobs are gone.
        failures = 0
        while (queue := self._ask("squeue", "--noheader")).returncode or queue.stdout.strip():
            if (failures := failures + 1 if queue.returncode else 0) == MOST_FAILED_QUERIES:
                print(f"squeue does not answer, so jobs named {self.name} may still be at work.", file=sys.stderr)
                return
            time.sleep(seconds)

    def _ask(self, *command: str) -> subprocess.CompletedProcess:
        own = [f"--name={self.name}", f"--user={os.getuid()}"]
        return subprocess.run([*command, *own], capture_output=True, text=True, check=False)


def mend_submitit() -> None:
    """Hydra's Ray launcher holds cloudpickle at version 2, which Python 3.14 breaks. Ray brings a newer copy."""
    if (utils := sys.modules.get("submitit.core.utils")) and utils.cloudpickle.__version__.startswith("2."):
        vars(utils)["cloudpickle"] = importlib.import_module("ray.cloudpickle")


def launcher_for(config: DictConfig) -> Launcher:
    kinds = {"BasicLauncher": Launcher, "RayLauncher": Ray, "SlurmLauncher": Slurm}
    return kinds.get(config._target_.rpartition(".")[2], LocalProcesses)(config)


def _has_cuda(resources: dict[str, float]) -> bool:
    """Say whether there is a CUDA device. Ray also counts an Apple GPU, and would then run one job at a time."""
    return bool(resources.get("GPU")) and not any(APPLE_CHIP.match(name) for name in resources)


def _asked_threads() -> int | None:
    """Return the user's OMP_NUM_THREADS, which the launchers overwrite or drop on the way to a job."""
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) if text.isdecimal() else None
