"""Which ranks share a host. Only some launchers say so in the environment, so it is found from the hosts' names."""

from __future__ import annotations

import itertools
import math
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple


class Host(NamedTuple):
    """Containers on different machines may have one name, so torchrun's number for the node counts too."""

    name: str
    node: str | None

    @staticmethod
    def own() -> Host:
        return Host(socket.gethostname(), os.environ.get("GROUP_RANK"))


def ranks_per_host(hosts: Sequence[Host]) -> int:
    """The longest last axis of a mesh that never leaves a host. `hosts` has each rank's."""
    return math.gcd(*(len([*ranks]) for _, ranks in itertools.groupby(hosts)))


def local_rank() -> int | None:
    """As torchrun, srun or mpirun gives it."""
    names = "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"
    return next((int(os.environ[name]) for name in names if name in os.environ), None)
