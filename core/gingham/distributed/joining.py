"""Join the job that a launcher started, take a part of the host, and end the job on a failure."""

from __future__ import annotations

import atexit
import os
import sys
import time
import traceback
from collections.abc import Mapping
from functools import cache, partial
from types import TracebackType
from typing import Any

from gingham.core.devices import choice
from gingham.distributed.world import World
from gingham.errors import DistributedError
from gingham.support.processors import allowed_processors, quotas

# A launcher's own word comes before that of the shell that it was started from: Open MPI under srun
# leaves srun's PMI_SIZE in place. SLURM_NTASKS is no sign, since a batch script has it too.
_OPEN_MPI = "OMPI_COMM_WORLD_SIZE"
_SIZE_VARIABLES = (_OPEN_MPI, "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_THREADS_PER_CORE = 2
_SWITCH = "GINGHAM_DISTRIBUTED"
_HEAD_START = 0.5  # Seconds for rank 0 to report a fault that every rank has, so it is shown once.


def launched_ranks(environment: Mapping[str, str]) -> int:
    """Return how many ranks the launcher of this process started."""
    if environment.get(_SWITCH) == "0":
        return 1
    return next((int(environment[name]) for name in _SIZE_VARIABLES if name in environment), 1)


@cache
def current_world() -> World | None:
    """Return the job of which this process is a rank, or None if it runs alone."""
    if (size := launched_ranks(os.environ)) < 2:
        return None
    world = World(_load_mpi(size))
    if world.size != size:
        raise DistributedError(
            f"The launcher started {size} ranks, but MPI connected {world.size}, so they belong to "
            "different MPI libraries. Use the mpiexec of the library that mpi4py loads, or give "
            "srun its --mpi option (`srun --mpi=list` shows the choices)."
        )
    os.environ[_SWITCH] = "0"  # A rank's children inherit the launcher's variables.
    sys.excepthook = partial(_fail, world)
    atexit.register(_finish, world)
    _take_part_of_host(world)
    world.share_random_state()
    return world


def _load_mpi(size: int) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The latter if it finds no MPI library.
        raise DistributedError(
            f"This process is one of {size} that a launcher started, and training them together "
            f"needs mpi4py, which did not load: {error}\nRun `pip install mpi4py`, and "
            "also `pip install mpich` if the system has no MPI. If the processes are meant to be "
            f"independent, set {_SWITCH}=0."
        ) from error
    return MPI


def _take_part_of_host(world: World) -> None:
    turn, cores = world.gather_on_host(allowed_processors())
    if sys.platform == "linux" and _OPEN_MPI in os.environ:
        cores = with_idle_cores(cores, allowed_processors(os.getppid()))
        if "GINGHAM_THREADS" not in os.environ:
            os.sched_setaffinity(0, cores[turn])
    shares = [max(1, quota // len(cores)) for quota in quotas()]
    os.environ.setdefault("GINGHAM_THREADS", str(min([threads_for(turn, cores), *shares])))
    choice.take_turn(turn)


def with_idle_cores(cores: list[set[int]], of_launcher: set[int]) -> list[set[int]]:
    """Unasked, Open MPI binds each of up to two ranks to one core. Give them the rest as well."""
    if len(cores) > 2 or any(len(each) > _THREADS_PER_CORE for each in cores):
        return cores
    idle = sorted(of_launcher.difference(*cores))
    ends = [len(idle) * turn // len(cores) for turn in range(len(cores) + 1)]
    return [own.union(idle[ends[turn] : ends[turn + 1]]) for turn, own in enumerate(cores)]


def threads_for(turn: int, cores: list[set[int]]) -> int:
    """Divide a rank's cores among the ranks that may run on them. Bound ranks keep their own."""
    rivals = [other for other, theirs in enumerate(cores) if theirs & cores[turn]]
    each, spare = divmod(len(cores[turn]), len(rivals))
    return max(1, each + (rivals.index(turn) < spare))


def _fail(
    world: World, kind: type[BaseException], error: BaseException, stack: TracebackType | None
) -> None:
    if world.is_connected:
        time.sleep(_HEAD_START if world.rank else 0)
        world.abort("".join(traceback.format_exception(kind, error, stack)))
    sys.__excepthook__(kind, error, stack)


def _finish(world: World) -> None:
    """Wait for the others to finish. If they wait for this rank instead, end the job."""
    try:
        if world.is_connected:
            world.meet("the end of the script")
    except (DistributedError, KeyboardInterrupt) as error:
        _fail(world, type(error), error, None)
