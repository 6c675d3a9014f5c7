"""Some workgroups of a launch, resident on the simulated GPU: their memory, barriers and wave operations."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NoReturn
from urllib.parse import unquote

import numpy as np

from tilewright.arrays.dtypes import DType, as_dtype, e8m0, tf32
from tilewright.builder import LaneLayout, MatrixInstruction
from tilewright.builder.fragments import MX_BLOCK
from tilewright.integers import round_up
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Launch
from tilewright.targets.simulator.interpreter import Array, as_bytes
from tilewright.targets.simulator.memory import (
    BIAS,
    IN_FLIGHT,
    NOBODY,
    PEER_SHIFT,
    REGION_SHIFT,
    SEVERAL,
    WITH_LANES,
    RaceDetector,
    Region,
    SimulationError,
)


def address_of(region: int) -> int:
    return region << REGION_SHIFT | BIAS


class SimulatedGpu:
    active: Array

    def __init__(self, chip: Gpu, launch: Launch, shared_bytes: int) -> None:
        self._chip, self._launch, self._threads = chip, launch, launch.kernel.threads
        self._shared_bytes, self._place = round_up(shared_bytes, 128), ""

    def admit(self, groups: range, regions: Sequence[Region]) -> int:
        """Make these workgroups resident, with shared memory full of NaN. Returns how many work-items they have."""
        self._groups, self._regions = groups, list(regions)
        self._shared_regions: dict[tuple[str, int, int], int] = {}
        self._shared = np.full(len(groups) * self._shared_bytes, 0xFF, np.uint8)
        self._races = RaceDetector(len(groups), self._shared_bytes)
        self._items = np.arange(len(groups) * self._threads)
        self._stamps, self.waves = self._items.copy(), self._items - self._items % self._threads % self._chip.wave_size
        self._barrier_of = np.zeros(len(self._items), int)  # the number of the one that each work-item waits at, or 0
        self._scopes: dict[int, str] = {}
        self._is_read_by_peers = np.zeros(len(groups), bool)
        self._batches = np.zeros(len(self._items), int)  # of copies, closed by each work-item
        self._copies: list[tuple[Array, Array, Array, Array]] = []  # who, in which batch, where to, and what
        return len(self._items)

    def operation(self, name: str) -> Callable[..., Array | None]:
        """A name may end with the place in the generator that asked for the operation, after an @."""
        name, _, place = name.partition("@")
        function: Callable[..., Array | None] = getattr(self, name)

        def placed(*operands: object) -> Array | None:
            self._place = f", at {unquote(place)}"
            result = function(*operands)
            self._place = ""
            return result

        return placed if place else function

    def retire(self) -> None:
        """The resident workgroups have ended."""
        if self._is_read_by_peers.any():
            self._fail(self._is_read_by_peers.argmax() * self._threads, "ends while peers may read its shared memory")

    def deadlock(self) -> NoReturn:
        item = int(self._barrier_of.argmax())
        scope = self._scopes[self._barrier_of[item]]
        size = self._scope_size(scope)
        absent = (self._barrier_of != self._barrier_of[item]) & (self._items // size == item // size)
        self._fail(absent.argmax(), f"does not reach a {scope} barrier that its neighbours wait at")

    def _fail(self, item: int | np.integer, what: str) -> NoReturn:
        group, thread = divmod(int(item), self._threads)
        raise SimulationError(
            f"{self._launch.kernel.name} on {self._chip.name}: "
            f"work-item {thread} of workgroup {self._groups[group]} {what}{self._place}"
        )

    def _of(self, items: Array, value: Array) -> Array:
        """The rows of a value that belong to some work-items."""
        return np.asarray(value[items if len(value) > 1 else np.zeros_like(items)])

    def _together(self, size: int, what: str) -> None:
        """Fail unless each run of `size` work-items is all here or all elsewhere."""
        runs = self.active.reshape(-1, size)
        absent = (runs.any(axis=1, keepdims=True) & ~runs).ravel()
        if absent.any():
            self._fail(int(absent.argmax()), f"does not reach {what} that its neighbours wait at")

    # Memory

    def _locate(self, items: Array, address: Array, size: int, align: int, verb: str) -> tuple[Region, Array]:
        """Check an access, and find its bytes."""
        address = self._of(items, address).view(np.int64)
        number = int(address[0] >> REGION_SHIFT)
        if not 0 <= number < len(self._regions) or (address >> REGION_SHIFT != number).any():
            self._fail(items[0], f"{verb} through a pointer that belongs to no one array")
        region = self._regions[number]
        offsets = (address & ((1 << PEER_SHIFT) - 1)) - BIAS - region.skew
        positions = offsets + region.origin
        if region.is_shared:
            group, peer = items // self._threads, (address >> PEER_SHIFT) & 15
            owner = np.where(peer == 0, group, group - group % self._launch.cluster + peer - 1)
            positions += owner * self._shared_bytes
            self._is_read_by_peers[owner[owner != group]] = True
        low, high = region.span
        for wrong, why in (
            ((offsets < low) | (offsets + size > high), f"which spans bytes {low} to {high}"),
            (region.in_gaps(offsets, size), "which lies between its matrices"),
            (
                (positions if region.is_shared else address) % align != 0,
                f"which is not on the {align}-byte boundary it promised",
            ),
        ):
            if wrong.any():
                first = wrong.argmax()
                self._fail(items[first], f"{verb} {size} bytes at byte {offsets[first]} of '{region.name}', {why}")
        return region, positions

    def _note_shared(self, items: Array, positions: Array, size: int, verb: str, region: Region) -> None:
        """Record an access to shared memory, unless it races with another."""
        rivals = (self._races.read if verb == "reads" else self._races.write)(positions, size, self._stamps[items])
        if (rivals != NOBODY).any():
            first = int((rivals != NOBODY).argmax())
            rival = int(rivals[first])
            if rival == IN_FLIGHT:
                self._fail(items[first], f"{verb} a part of '{region.name}' that a copy has yet to fill")
            is_one = rival != SEVERAL and not rival & WITH_LANES
            who = f"work-item {rival % WITH_LANES % self._threads}" if is_one else "other work-items"
            self._fail(items[first], f"{verb} a part of '{region.name}' that {who} used: a barrier is missing")

    def _read(self, items: Array, address: Array, size: int, align: int) -> Array:
        content = np.zeros((len(self._items), size), np.uint8)
        numbers = self._of(items, address) >> REGION_SHIFT
        is_mixed = (numbers != numbers[:1]).any()  # as where waves share out the two factors of a dual product
        for some in [items[numbers == each] for each in np.unique(numbers)] if is_mixed else [items] * bool(len(items)):
            region, positions = self._locate(some, address, size, align, "reads")
            if region.is_shared:
                self._note_shared(some, positions, size, "reads", region)
            content[some] = region.windows(size)[positions]
        return content

    def _claim(self, items: Array, address: Array, size: int, align: int) -> tuple[Region, Array]:
        region, positions = self._locate(items, address, size, align, "writes")
        if region.is_shared:
            self._note_shared(items, positions, size, "writes", region)
        return region, positions

    def load(self, address: Array, size: int, align: int) -> Array:
        items = self._items[self.active]
        if len(address) == 1 and address[0] >> REGION_SHIFT == 0:  # an argument, the same for all
            return self._read(items[:1], address, size, align)[items[:1]]
        return self._read(items, address, size, align)

    def store(self, address: Array, content: Array, align: int) -> None:
        items, size = self._items[self.active], content.shape[1]
        region, positions = self._claim(items, address, size, align)
        region.windows(size)[positions] = self._of(items, content)

    def atomic_add(self, address: Array, value: Array) -> Array:
        """Work-items take their turns in a scrambled order, as they might on hardware."""
        items, size = np.random.default_rng(0).permutation(self._items[self.active]), value.itemsize
        region, positions = self._locate(items, address, size, size, "updates")
        before = np.zeros(len(self._items), value.dtype)
        for item, position, addend in zip(items, positions, self._of(items, value), strict=True):
            cell = region.memory[position : position + size].view(value.dtype)
            before[item] = cell[0]
            cell += addend
        return before

    # The operations that SimulatedMachine names

    def coordinate(self, which: str) -> Array:
        group, thread = np.divmod(self._items, self._threads)
        coordinates = {
            "thread": thread,
            "group": group + self._groups.start,
            "groups": [self._launch.groups],
            "cluster_rank": group % self._launch.cluster,
        }
        return np.array(coordinates[which], np.uint32)

    def shared_array(self, name: str, offset: int, size: int) -> Array:
        number = self._shared_regions.setdefault((name, offset, size), len(self._regions))
        if number == len(self._regions):
            self._regions.append(Region(name, self._shared, offset, (0, size), is_shared=True, skew=offset))
        return np.array([address_of(number) + offset], np.uint64)

    def in_peer(self, address: Array, rank: Array) -> Array:
        outside = self.active & (rank >= self._launch.cluster)
        if outside.any():
            self._fail(int(outside.argmax()), f"names a peer outside its cluster of {self._launch.cluster}")
        return np.asarray(address | (rank.astype(np.uint64) + 1) << PEER_SHIFT)

    def _scope_size(self, scope: str) -> int:
        return self._threads * (self._launch.cluster if scope == "cluster" else 1)

    def barrier(self, scope: str, number: int, count: int, publish: int) -> None:
        """Arrive at one for `count` work-items, or for all. It ends earlier reads, and may `publish` writes."""
        self._barrier_of[self.active], self._scopes[number] = number, scope
        here = (self._barrier_of == number).reshape(-1, size := self._scope_size(scope))
        leaving = here & (here.sum(axis=1, keepdims=True) == (count or size))
        self._barrier_of[leaving.ravel()] = 0
        self._release(leaving, bool(publish))

    def _release(self, leaving: Array, publish: bool) -> None:
        """Each row of `leaving` has the work-items that leave a barrier together."""
        groups = np.asarray(leaving.reshape(-1, self._threads).any(axis=1))
        self._races.barrier(groups, publish=publish)
        if leaving.shape[1] > self._threads:
            self._is_read_by_peers &= ~groups

    def until_released(self) -> Array:
        return np.asarray(self._barrier_of == 0)

    def copy_async(self, size: int, target: Array, source: Array, where: Array) -> None:
        items = self._items[self.active]
        content = self._read(self._items[self.active & where], source, size, size)[items]
        _, positions = self._claim(items, target, size, size)
        self._races.mark_in_flight(positions, size, True)
        self._copies.append((items, self._batches[items], positions, content))

    def commit_copies(self) -> None:
        self._batches += self.active

    def await_copies(self, in_flight: int) -> None:
        """Copies land as late as they may."""
        copies, self._copies = self._copies, []
        for items, batches, positions, content in copies:
            due, size = self.active[items] & (batches < self._batches[items] - in_flight), content.shape[1]
            if due.any():
                self._races.mark_in_flight(positions[due], size, False)
                self._races.write(positions[due], size, self._stamps[items[due]])
                self._shared[positions[due, None] + np.arange(size)] = content[due]
            if not due.all():
                self._copies.append((items[~due], batches[~due], positions[~due], content[~due]))

    def load_blocks(self, count: int, transpose: int, row: Array) -> Array:
        self._together(32, "a block load")
        rows = self._read(self._items[self.active & (self._items % 32 < 8 * count)], row, 16, 16)
        blocks = rows.view(np.uint16).reshape(-1, 4, 8, 8)[:, :count]
        blocks = blocks.swapaxes(2, 3) if transpose else blocks
        return blocks.reshape(-1, count, 32, 2).swapaxes(1, 2).reshape(-1, 2 * count)

    def load_transposed(self, run: Array) -> Array:
        self._together(self._chip.wave_size, "a transposing load")
        blocks = self._read(self._items[self.active], run, 8, 8).view(np.uint16).reshape(-1, 4, 16)
        return blocks.swapaxes(1, 2).reshape(-1, 4)

    def exchange(self, dtype: str, flip: int, value: Array) -> Array:
        self._together(self._chip.wave_size, "an exchange between lanes")
        return self._of(self._items ^ flip, value)

    def read_lane(self, dtype: str, word: Array, lane: Array) -> Array:
        size = self._chip.wave_size
        self._together(size, "an exchange between lanes")
        return self._of(self._items // size * size + lane % size, word)

    def expect(self, words: str, condition: Array, *numbers: Array) -> None:
        if (failing := self.active & ~condition).any():
            item = np.flatnonzero(failing)[:1]
            found = [self._of(item, number).view(np.int64)[0] for number in numbers]
            self._fail(item[0], unquote(words.replace("#", "{}").format(*found)))

    def any_lane(self, condition: Array) -> Array:
        self._together(self._chip.wave_size, "a vote")
        waves = self._of(self._items, condition).reshape(-1, self._chip.wave_size)
        return np.repeat(waves.any(axis=1), self._chip.wave_size)

    def mma(self, name: str, a: Array, b: Array, c: Array) -> Array:
        self._together(self._chip.wave_size, name)
        instruction = next(each for each in self._chip.instructions if each.name == name)
        left = self._gather(instruction.a, numbers_in(a, instruction.operands[0]), "A")
        right = self._gather(instruction.b, numbers_in(b, instruction.operands[1]), "B")
        if self._chip.flushes_subnormals and instruction.operands[0].bits == 16:
            smallest = 2.0 ** (1 - instruction.operands[0].exponent_bias)
            left, right = (np.where(abs(each) < smallest, 0, each) for each in (left, right))
        return self._add_product(instruction, left, right, c)

    def scaled_mma(self, of_a: str, of_b: str, a: Array, a_scale: Array, b: Array, b_scale: Array, c: Array) -> Array:
        instruction = self._chip.scaled_instruction_for(as_dtype(of_a, "A"), as_dtype(of_b, "B"))
        assert instruction is not None
        self._together(self._chip.wave_size, instruction.name)
        by_block = instruction.scales.in_blocks(1, MX_BLOCK)
        left, right = (
            self._gather(layout, numbers_in(codes, dtype), name)
            * self._gather(by_block, numbers_in(scale, e8m0), name).repeat(MX_BLOCK, 2)
            for name, layout, dtype, codes, scale in (
                ("A", instruction.a, instruction.operands[0], a, a_scale),
                ("B", instruction.b.transposed, instruction.operands[1], b, b_scale),
            )
        )
        return self._add_product(instruction, left, right.mT, c)

    def _add_product(self, instruction: MatrixInstruction, left: Array, right: Array, c: Array) -> Array:
        addend = self._gather(instruction.c, numbers_in(c, instruction.accumulator), "C")
        sums = np.einsum("wmk,wkn->wmn", left, right) + addend
        rows, columns = lane_indices(instruction.c)
        mine = sums[:, rows, columns].reshape(-1, *c.shape[1:])
        return np.asarray(mine.astype(np.int64) if instruction.accumulator.is_integer else mine).astype(c.dtype)

    def _gather(self, layout: LaneLayout, fragment: Array, matrix: str) -> Array:
        """Each wave's matrix, put together from its lanes."""
        rows, columns = lane_indices(layout)
        held = self._of(self._items, fragment).astype(np.float64).reshape(-1, *rows.shape)
        whole = np.empty((len(held), *layout.shape))
        whole[:, rows, columns] = held
        if (0, 0) in layout.lane_steps:
            differs = (whole[:, rows, columns] != held) & ~np.isnan(held)
            if (wrong := differs.any(axis=2).ravel() & self.active).any():
                self._fail(int(wrong.argmax()), f"disagrees with the lane that holds the same part of {matrix}")
        return whole


def numbers_in(fragment: Array, dtype: DType) -> Array:
    content = as_bytes(fragment)
    return np.asarray((content.view(np.uint32) >> 13 << 13 if dtype is tf32 else content).view(dtype.numpy))


@cache
def lane_indices(layout: LaneLayout) -> Array:
    """Rows and columns, each by lane and register."""
    return np.array([layout.held(lane) for lane in range(len(layout.lanes))]).transpose(2, 0, 1)
