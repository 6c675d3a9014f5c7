"""The waves that serve one sample, and how they move a matrix between global and shared memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewright.arrays.dtypes import DType
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.fragments import VECTOR_BYTES, Place
from tilewright.builder.shared_matrix import SharedMatrix
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.interaction.problem import InteractionForm, Sample
from tilewright.kernels.tensor import Index, Tensor

_IN_REGISTERS = 8  # loads that a work-item has in flight, where they hold registers
_ASYNCHRONOUS = 32  # and where they do not

_Extent = tuple[Index, Index]  # the rows and columns that exist, from a tile's corner on


@dataclass(frozen=True)
class WorkgroupLayout:
    waves: int  # that serve one sample
    samples: int  # of a workgroup, each with a wave group of its own
    places: int  # workgroups that share a sample
    resident: int  # workgroups that an SM should have registers for


def steps(k: Builder, start: Index, stop: int, step: int) -> Iterable[Value]:
    """A loop whose `start` is less than a step, or no loop if one turn covers all."""
    return [k.index(start)] if stop <= step else k.range(start, stop, step)


class WaveGroup:
    def __init__(self, k: Builder, form: InteractionForm, layout: WorkgroupLayout) -> None:
        self.k, self._form, self._samples = k, form, layout.samples
        k.resident_groups, self.threads = layout.resident, layout.waves * k.machine.wave_size
        self._slot, self.thread = divmod(k.thread % k.threads, self.threads)
        self.wave = self.thread // k.machine.wave_size
        group, self.place = divmod(k.group, layout.places)
        number, samples = group * layout.samples + self._slot, k.argument("samples")
        # Waves past the end of the batch repeat the last sample, so that they meet every barrier, and write nothing.
        self.sample, self.writes = Sample(form, k.minimum(number, samples - 1)), number < samples
        k.machine.await_earlier_kernels(k)

    def shared(self, name: str, dtype: DType, count: int) -> Pointer:
        count = round_up(count, VECTOR_BYTES // dtype.size)
        return self.k.shared(name, dtype, self._samples * count) + self._slot * count

    def matrix(self, name: str, rows: int, pitch: int) -> SharedMatrix:
        return SharedMatrix(self.shared(name, self._form.dtype, rows * pitch), pitch)

    def runs(self, shape: Place, width: int, at_once: int) -> Iterator[tuple[Value, Value, range]]:
        """This work-item's runs of `width`, some at a time: a row and a column, and how far under that each lies.

        They may lie past the last row.
        """
        k, (rows, columns) = self.k, shape
        across = min(columns // width, self.threads)
        down, (row, column) = self.threads // across, divmod(self.thread, across)
        if self.threads % across:
            row = k.select(row < down, row, rows)
        turns = ceil_div(rows, down)
        at_once = ceil_div(turns, ceil_div(turns, at_once))
        for left in steps(k, column * width, columns, across * width):
            for top in steps(k, row, rows, down * at_once):
                yield top, left, range(0, down * at_once, down)

    def fetch_features(self, tile: SharedMatrix, top: Index, left: Index, shape: Place) -> None:
        """Start bringing a part of the sample's features, with zeros past their edges."""
        k, form = self.k, self._form
        sparse, dense = self.sample["sparse"].starting_at(top - 1, left), self.sample["dense"].starting_at(0, left)
        extent = form.features - top, form.dim - left
        self._bring(tile, sparse, shape, extent, first_row=1 - top)
        with k.when(k.index(top) == 0):
            self._bring(tile, dense, (1, shape[1]), extent, first_row=0)

    def _bring(self, tile: SharedMatrix, source: Tensor, shape: Place, extent: _Extent, first_row: Index) -> None:
        k, width = self.k, source.access.vector
        size = width * source.access.dtype.size
        is_async = k.machine.has_async_copy and size >= 4
        for row, column, downs in self.runs(shape, width, _ASYNCHRONOUS if is_async else _IN_REGISTERS):
            here, there = tile.at(row, column), source.starting_at(row, column)
            is_mine = {down: (row + down >= first_row) & (row + down < shape[0]) for down in downs}
            exists = {down: (row + down < extent[0]) & (column < extent[1]) for down in downs}
            if is_async:
                for down in downs:
                    with k.when(is_mine[down]):
                        k.machine.copy_async(here.at(down, 0).origin, there.at(down, 0), size, exists[down])
            else:
                runs = [there.at(down, 0).load(width, align=size, where=exists[down] & is_mine[down]) for down in downs]
                for down, run in zip(downs, runs, strict=True):
                    here.at(down, 0).origin.store(run, align=size, where=is_mine[down])

    def await_fetches(self) -> None:
        k = self.k
        if k.machine.has_async_copy:
            k.machine.commit_copies(k)
            k.machine.await_copies(k, in_flight=0)
        k.barrier()

    def send(self, target: Tensor, tile: SharedMatrix, shape: Place, extent: _Extent) -> None:
        """Write as much of a tile as lies within `extent`."""
        k, width = self.k, target.access.vector
        size, end = width * target.access.dtype.size, k.minimum(k.index(extent[0]), shape[0])
        for row, column, downs in self.runs(shape, width, _IN_REGISTERS):
            here, there = tile.at(row, column), target.starting_at(row, column)
            with k.when(self.writes & (column < extent[1])):
                runs = [here.at(down, 0).origin.load(width, align=size, where=row + down < shape[0]) for down in downs]
                for down, run in zip(downs, runs, strict=True):
                    there.at(down, 0).store(run, align=size, where=row + down < end)
