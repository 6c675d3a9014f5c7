"""How a product is dealt out to a GPU's workgroups: which tile, and which slice of K."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import prod

from tilewright.builder import Builder, Value
from tilewright.integers import ceil_div
from tilewright.kernels.gpu.order import Divisor, by_chiplet, locate_tile
from tilewright.kernels.gpu.seating import Seating, best_seating
from tilewright.kernels.operands import gemm_arguments
from tilewright.kernels.splitting import share_of, with_partials
from tilewright.problem import Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Argument, Kernel, Launch, Schedule

MAX_SIZE = 2**31 - 2**16  # sizes and workgroup numbers are i32, with room to round them up to a tile
MOST_WAITING, _RENDEZVOUS_COUNTERS = 56, 4  # a rendezvous has two 64-bit words, and in one a bit for each team
PATIENCE = 64  # the looks that a team takes for the others, each a trip to L2
_BAND_ROWS = 2048  # of `out`
_CHIPLET_BAND_ROWS = 1024  # a chiplet has a few dozen tiles at a time, which should make a square


def _down_and_across(problem: Gemm, tile_m: int, tile_n: int) -> tuple[int, int]:
    """Twins each take a half of a tile's columns."""
    return ceil_div(problem.m, tile_m), ceil_div(problem.n * problem.form.twins, tile_n)


def _tiles(problem: Gemm, tile_m: int, tile_n: int) -> int:
    return problem.batch * prod(_down_and_across(problem, tile_m, tile_n))


def size_refusal(problem: Gemm, tile_m: int, tile_n: int) -> str | None:
    if max(problem.m, problem.n, problem.k, problem.batch, _tiles(problem, tile_m, tile_n)) > MAX_SIZE:
        return f"on a GPU, M, N, K, the batch and the number of tiles are each at most {MAX_SIZE}"
    return None


class Assignment:
    """In a kernel: this workgroup's tile and slice, and its place among the slices of that tile."""

    def __init__(self, k: Builder, tile_m: int, tile_n: int, chiplets: int = 1) -> None:
        tiles, self.parts = Divisor.argument(k, "tiles"), k.argument("parts")
        if k.machine.max_cluster > 1:
            peers = Divisor.argument(k, "peers")
            self.peers, (team, self.rank) = peers.value, peers.divide(k.group)
        else:  # a team is one workgroup
            self.peers, self.rank = k.index(1), k.index(0)
            team = by_chiplet(k.group, tiles.value * self.parts, chiplets) if chiplets > 1 else k.group
        self.part, self.tile = tiles.divide(team)
        self.product, row, column = locate_tile(self.tile)
        self.row, self.column = row * tile_m, column * tile_n

    def steps(self, depth: Value, tile_k: int) -> tuple[Value, Value]:
        """The first step of `tile_k` in this slice, and how many there are."""
        each_and_extra = Divisor.argument(depth.k, "splits").divide(depth.k.ceil_div(depth, tile_k))
        return share_of(each_and_extra, self.part * self.peers + self.rank)


@dataclass(frozen=True, slots=True)
class Grid:
    """On the host: one workgroup for each slice of each tile.

    A tile's slices form `parts` teams of `peers`. A team lies in one cluster, and adds up its sums through
    shared memory; then the teams meet in global memory. There the last to arrive adds up all their sums, unless
    each `waits` for the others to take a share.
    """

    problem: Gemm
    chip: Gpu
    tile: tuple[int, int, int]
    tiles: int
    peers: int
    parts: int
    waits: bool = False

    @classmethod
    def of(cls, problem: Gemm, chip: Gpu, tile: tuple[int, int, int], splits: int = 1) -> "Grid":
        """With the largest teams that divide the slices."""
        tiles = _tiles(problem, *tile[:2])
        splits = max(min(splits, ceil_div(problem.k, tile[2])), 1)
        peers = next(size for size in range(min(chip.max_cluster, splits), 0, -1) if splits % size == 0)
        return cls(problem, chip, tile, tiles, peers, splits // peers)

    def regroupings(self) -> list["Grid"]:
        """The same slices in teams of every size, each of which sums in another order; and waiting, if all fit."""
        sizes = (size for size in range(1, self.peers) if self.splits % size == 0)
        can_wait = 2 < self.splits <= MOST_WAITING and self.groups <= self.chip.units
        regrouped = partial(Grid, self.problem, self.chip, self.tile, self.tiles)
        waiting = [regrouped(1, self.splits, waits=True)] * can_wait
        return [self, *(regrouped(size, self.splits // size) for size in sizes), *waiting]

    @property
    def splits(self) -> int:
        return self.peers * self.parts

    @property
    def steps(self) -> int:
        """In the longest slice."""
        return ceil_div(self.problem.k, self.tile[2] * self.splits)

    @property
    def groups(self) -> int:
        return self.tiles * self.splits

    @property
    def seating(self) -> Seating:
        """Where teams share both rows of a and columns of b, a block of them shares a cluster, if all fit."""
        chip, tile, (down, across) = self.chip, self.tile[:2], _down_and_across(self.problem, *self.tile[:2])
        if min(down, across) > 1:
            for teams in range(min(chip.max_cluster // self.peers, self.tiles), 1, -1):
                if self.tiles * self.parts % teams == 0 and chip.has_seats(self.groups, teams * self.peers):
                    return best_seating(tile, down, across, teams, (1, 2, 3, down))
        band = (_CHIPLET_BAND_ROWS if chip.chiplets > 1 else _BAND_ROWS) // tile[0]
        return Seating(tile, down, across, 1, max(min(band, down), 1))

    @property
    def cluster(self) -> int:
        return self.seating.together * self.peers

    def split_choices(self, resident: int) -> list[int]:
        """Slices pay only while there are units to fill: a few, or as many teams as just fill some of them."""
        chip, counts = self.chip, set(range(2, 9))
        for peers in (2, 6, 8) if chip.max_cluster >= 8 else (1,):
            teams = chip.units_for(peers) / (self.tiles * peers)
            counts.update(peers * int(teams * share) for share in (0.25, 0.5, 1, min(resident, 2)))
        counts.add(chip.units_for(chip.max_cluster) // self.tiles)
        most = min(3 * chip.units // self.tiles, ceil_div(self.problem.k, self.tile[2]))
        return [1, *sorted(count for count in counts if 1 < count <= most)]

    @property
    def arguments(self) -> dict[str, Argument]:
        """What `Assignment` reads."""
        return {
            **self.seating.arguments,
            **Divisor.arguments("tiles", self.tiles),
            **Divisor.arguments("peers", self.peers),
            **Divisor.arguments("splits", self.splits),
            "parts": self.parts,
            "patience": PATIENCE * self.waits,
        }

    def schedule(self, kernel: Kernel, arguments: Mapping[str, Argument], bands: int = 1) -> Schedule:
        launch = Launch(
            kernel, self.groups, {**gemm_arguments(self.problem), **self.arguments, **arguments}, self.cluster
        )
        elements = self.tiles * self.parts * self.tile[0] * self.tile[1] if self.parts > 1 else 0
        counters = self.tiles * bands * self.peers * (_RENDEZVOUS_COUNTERS if self.waits else 1)
        return with_partials(launch, self.problem.form.accumulator, elements, counters)
