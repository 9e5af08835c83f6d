"""Runs a function on several ranks over gloo. They are forked from one server, so PyTorch is imported once."""

import multiprocessing
import os
import pickle
import socket
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as distributed

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["convdrop.torch", "pytest"])
LOOPBACK = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))


def _rank(folder, rank, size, timeout, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    store = distributed.FileStore(f"{folder}/store", size)
    # Ranks start slowly on a busy machine, so a short timeout must not begin until all are there.
    store.set(str(rank), "")
    store.wait(list(map(str, range(size))))
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))
    try:
        result = function(rank, *arguments)
    except Exception as error:
        result = error
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    distributed.destroy_process_group()


def on_ranks(size, function, *arguments, timeout=300):
    """What `function(rank, *arguments)` returned or raised on each rank, or None for one that died."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            CONTEXT.Process(target=_rank, args=(folder, rank, size, timeout, function, arguments), daemon=True)
            for rank in range(size)
        ]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        files = [Path(folder, str(rank)) for rank in range(size)]
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
