"""Running a function on each of several real ranks."""

import os
import socket

import torch

from areal_bus.events import Formation
from areal_bus.learning.ranks import Ranks
from tests.support.processes import FORKS


def on_ranks(count, folder, function, *arguments, on_gpu=False):
    """Each rank's result."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        processes = [
            FORKS.Process(target=_rank, args=(rank, count, listener, on_gpu, folder, function, arguments))
            for rank in range(count)
        ]
        for process in processes:
            process.start()
    try:
        for process in processes:
            process.join(200)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(count)]


def _rank(rank, count, listener, on_gpu, folder, function, arguments):
    if on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    host, port = listener.getsockname()
    place = Formation(
        key="", incarnation=1, rank=rank, ranks=count, leader_host=host, leader_port=port, checkpoint=0
    )
    ranks = Ranks.connect(place, listener, on_gpu)
    torch.save(function(ranks, *arguments), folder / f"rank-{rank}.pt")
    ranks.sum([0])
    os._exit(0)
