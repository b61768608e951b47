"""Fitting a bank with DDP, in one process for each device.

Lightning would start its ranks by replaying the command, and each would then plan, lock and test too. These ranks
only fit, under the locks that the job holds.
"""

import logging
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import distributed, multiprocessing

from patchsweep.attacks.bank import PatchSpec
from patchsweep.attacks.bank_fit import BankFit
from patchsweep.runtime.devices import use_threads
from patchsweep.runtime.progress import progress_bar
from patchsweep.runtime.quiet import quieten_libraries
from patchsweep.runtime.store import Entry


def fit_on_ranks(fit: BankFit, entries: Mapping[PatchSpec, Entry], compile_mode: str | None) -> None:
    devices = fit.runtime.trainer.devices
    fit.victim.cpu().original.cpu()
    torch.cuda.empty_cache()
    # Plain pickling, since PyTorch's own would put the weights in shared memory, of which containers have little.
    work = pickle.dumps((fit, entries, compile_mode))
    threads = max(1, torch.get_num_threads() // devices)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        ranks = multiprocessing.start_processes(_rank, (work, Path(folder, "meeting"), threads), devices, join=False)
        try:
            while not ranks.join():
                pass
        except multiprocessing.ProcessRaisedException as error:
            kind = torch.OutOfMemoryError if "OutOfMemoryError" in str(error) else RuntimeError
            raise kind(f"{str(error).strip().splitlines()[-1]} (on rank {error.error_index})") from error
        finally:
            # None may go on writing once the job's locks are released.
            for process in ranks.processes:
                process.kill()
                process.join()


def _rank(rank: int, work: bytes, meeting: Path, threads: int) -> None:
    quieten_libraries()
    use_threads(threads)
    fit, entries, compile_mode = pickle.loads(work)
    trainer = fit.runtime.trainer
    # On Windows, Gloo knows an interface by the name that the system shows.
    loopback = "Loopback Pseudo-Interface 1" if sys.platform == "win32" else socket.if_indextoname(1)
    # LOCAL_RANK tells Lightning that its processes exist. They share a machine, so nothing listens on the network.
    os.environ |= {"LOCAL_RANK": str(rank), "NODE_RANK": "0", "GROUP_RANK": "0"}
    os.environ |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if trainer.device == "cuda":
        torch.cuda.set_device(rank)
    distributed.init_process_group(trainer.backend, meeting.as_uri(), world_size=trainer.devices, rank=rank)
    show = trainer.enable_progress_bar and rank == 0
    with progress_bar("Fitting", len(entries) * len(fit.order), "image", show=show) as bar:
        replace(fit, rank=rank).run(entries, compile_mode, bar)
    distributed.destroy_process_group()
