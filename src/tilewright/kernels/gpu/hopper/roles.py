"""Warp specialisation in a persistent workgroup: who produces, who consumes, and how consumers share out the tiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from tilewright.builder import Builder, Value
from tilewright.builder.hopper import WARP, WARPGROUP, WARPS, Mbarriers, hopper_of
from tilewright.kernels.gpu.hopper.mainloops import USUAL_REGISTERS, Blocks, Mainloop
from tilewright.kernels.gpu.hopper.pipeline import Pipeline
from tilewright.kernels.gpu.tile import Tile


@dataclass(frozen=True)
class Roles:
    consumers: int  # warpgroups
    pingpong: bool
    sums: int  # that each holds
    producers: int = 1  # threads: a warp's seek a tile's group together, and a warpgroup's also gather its rows

    @property
    def cooperating(self) -> int:
        """The consumers that share a tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def registers(self) -> tuple[int, int]:
        """For a thread of the producer, and of a consumer."""
        if self.consumers > 2:
            return (32, 160) if self.consumers == 3 else (32, 112)
        if self.producers == WARPGROUP:
            return 56, 224
        return (24, 240) if self.sums >= WARPGROUP * 128 else (40, USUAL_REGISTERS)

    def assign(self, k: Builder) -> Cooperative:
        return (PingPong if self.pingpong else Cooperative)(k, self)


class Cooperative:
    """Each consumer takes some rows of every tile."""

    def __init__(self, k: Builder, roles: Roles) -> None:
        self._k, self._roles, self._hopper = k, roles, hopper_of(k)
        self.reading = roles.cooperating * WARPS

    @contextmanager
    def producer(self) -> Iterator[None]:
        """setmaxnreg works only if the roles are the two branches of one test."""
        k, first = self._k, self._roles.consumers * WARPS
        self.warp = k.machine.uniform(k.wave)
        producing, self._consuming = k.fork(self.warp >= first)
        with producing:
            self._hopper.keep_registers(k, self._roles.registers[0], more=False)
            with ExitStack() as narrowed:
                if self._roles.producers <= WARP:
                    narrowed.enter_context(k.when(self.warp == first))
                if self._roles.producers == 1:
                    narrowed.enter_context(k.when(self._hopper.elect_one(k)))
                yield

    @contextmanager
    def consumers(self) -> Iterator[None]:
        with self._consuming:
            self._hopper.keep_registers(self._k, self._roles.registers[1], more=True)
            yield

    def share(self, tiles: Iterator[Tile], pipeline: Pipeline) -> Iterator[Tile]:
        """The tiles that this consumer has a part in."""
        self._k.machine.await_earlier_kernels(self._k)
        return tiles

    def part(self, tile: Tile) -> Tile:
        rows = tile.shape[0] // self._roles.cooperating
        return tile.rows(self._first_row(rows), rows)

    def _first_row(self, rows: int) -> Value | int:
        return self.warp // WARPS * rows

    def multiply(self, mainloop: Mainloop, pipeline: Pipeline, tile: Tile) -> Blocks:
        """Past an edge it only lets the stages pass: at the power limit, sums that nobody wants cost time."""
        k, is_wanted = self._k, self.part(tile).has_results & (tile.steps > 0)
        with k.when(~is_wanted):
            for _ in k.range(0, tile.steps):
                pipeline.release(pipeline.await_stage())
            self._issued()
        wanted = replace(tile, steps=k.select(is_wanted, tile.steps, 0))
        blocks = mainloop.run(pipeline, wanted, self._first_row(mainloop.rows), self._issued)
        with k.when(k.argument("stages_in_buffers") != 0):  # which the epilogue is about to write
            self._hopper.named_barrier(k, 1, self._roles.cooperating * WARPGROUP)
        return blocks

    def _issued(self) -> None:
        """The tensor cores have all of this consumer's work for a tile."""


class PingPong(Cooperative):
    """Two consumers take whole tiles in turn, so that one's epilogue hides behind the other's products."""

    def __init__(self, k: Builder, roles: Roles) -> None:
        super().__init__(k, roles)
        self._turns = Mbarriers.allocate(k, "turns", 2, WARPS)
        with k.when(k.thread == 0):
            self._turns.initialise()

    def share(self, tiles: Iterator[Tile], pipeline: Pipeline) -> Iterator[Tile]:
        k, me = self._k, self.warp // WARPS
        self._parity, whose = k.variable(me ^ 1), k.variable(k.index(0))  # the first turn needs no call
        for tile in super().share(tiles, pipeline):
            mine, others = k.fork(whose.value == me)
            with mine:
                yield tile
            with others:
                pipeline.skip(tile.steps)
            whose.value ^= 1

    def _first_row(self, rows: int) -> Value | int:
        return 0

    def multiply(self, mainloop: Mainloop, pipeline: Pipeline, tile: Tile) -> Blocks:
        """A tile without steps takes its turn too, since the next one may have some."""
        self._turns.wait(self.warp // WARPS, self._parity.value)
        self._parity.value ^= 1
        return super().multiply(mainloop, pipeline, tile)

    def _issued(self) -> None:
        self._turns.arrive(self.warp // WARPS ^ 1, where=self._k.lane == 0)
