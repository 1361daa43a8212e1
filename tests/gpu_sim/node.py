"""Describe a simulated node, and get the environment variables that make it a process's machine."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu_sim import build

GIB = 2**30
# These lists have the order of the enums in driver/sim.h.
KINDS = ("whole", "MIG board", "MIG instance", "lost")
MODES = ("default", "prohibited", "exclusive")
LINKS = ("direct", "via host", "corrupts")
CUDA_OF_DRIVER = {470: 11040, 535: 12020, 550: 12040, 555: 12050, 570: 12080, 575: 12090}


@dataclass
class Board:
    name: str = "Simulated GPU"
    total: int = 16 * GIB
    used: int = 0  # by other processes
    load: int | None = 0  # None: NVML does not answer
    shows_memory: bool = True
    capability: tuple[int, int] = (8, 0)
    multiprocessors: int = 108
    mode: str = "default"
    link: str = "direct"
    mig_instances: int = 0
    is_lost: bool = False
    processes: dict[int, int] = field(default_factory=dict)  # bytes by process id


def boards(count, **properties):
    return [Board(**properties) for _ in range(count)]


def uuid(board, instance=None):
    """The UUID of a board or of one of its MIG instances. Board 2 is "GPU-22aa...", for instance."""
    start = f"GPU-{board:x}{board:x}aa" if instance is None else f"MIG-{board:x}{instance:x}bb"
    return f"{start}0000-0000-0000-0000-000000000000"


@dataclass
class Node:
    folder: Path  # holds the description, the record of events and NCCL's shared files
    boards: list[Board]
    driver: int = 575
    cudnn: int = 91002
    nvml_error: int = 0
    has_toolkit: bool = True

    def __post_init__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.save()

    def save(self):
        """Write the description. Call it again after a change, which NVML then shows."""
        lines = [f"driver {self.driver}.57 {CUDA_OF_DRIVER[self.driver]} {self.cudnn} {self.nvml_error}"]
        processes = []
        for index, board in enumerate(self.boards):
            place = len(lines) - 1
            processes += [f"process {place} {pid} {nbytes}" for pid, nbytes in board.processes.items()]
            kind = "lost" if board.is_lost else "MIG board" if board.mig_instances else "whole"
            lines.append(_line(uuid(index), index, kind, board))
            instance = dataclasses.replace(
                board, name=f"{board.name} MIG 1g.5gb", total=5 * GIB, load=None, multiprocessors=14
            )
            lines += [
                _line(uuid(index, n), index, "MIG instance", instance) for n in range(board.mig_instances)
            ]
        (self.folder / "node.txt").write_text("\n".join([*lines, *processes, ""]))

    def variables(self, *, with_twin=True):
        parts = ["driver", "toolkit"] if self.has_toolkit else ["driver"]
        libraries = ":".join(str(build.built(with_twin=with_twin) / part) for part in parts)
        return {"LD_LIBRARY_PATH": libraries, "GPU_SIM_NODE": str(self.folder)}

    def events(self):
        return events_in(self.folder)


def events_in(folder, process="*"):
    """What the driver has recorded there, such as "NCCL communicator of 4" or "wrong numbers: XLA"."""
    return [
        line for path in Path(folder).glob(f"events-{process}.txt") for line in path.read_text().splitlines()
    ]


def wrong_numbers(events):
    return sorted({event for event in events if event.startswith("wrong numbers")})


def _line(identifier, index, kind, board):
    numbers = (
        *(index, KINDS.index(kind), MODES.index(board.mode), LINKS.index(board.link)),
        *(*board.capability, board.multiprocessors, -1 if board.load is None else board.load),
        *(board.shows_memory, board.total, board.used),
    )
    return f"gpu {identifier} {' '.join(str(int(number)) for number in numbers)} {board.name}"
