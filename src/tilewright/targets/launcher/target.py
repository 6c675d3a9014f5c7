"""A target that is present, and runs its plans through the native launcher."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

from tilewright.targets.launch import Hazard, Launch, Launcher, Schedule, Values
from tilewright.targets.launcher.builtin import builtins
from tilewright.targets.launcher.table import Contents, Loaded, Refusal, Station, contents_of
from tilewright.targets.target import CompiledTarget


def table_of(launcher: Launcher) -> bytes | None:
    """What C would pass to the native launcher, if this is one."""
    return launcher.args[0] if isinstance(launcher, partial) and launcher.func is builtins().launch else None


class NativeTarget(CompiledTarget):
    station: Station
    runs_tables = True

    @abstractmethod
    def loaded(self, launch: Launch) -> Loaded:
        """Compile and load its kernel, unless that has been done."""

    @abstractmethod
    def provider(self, contents: Contents, enqueue: Launcher) -> Launcher:
        """What takes over a call that the launcher is not ready for: it provides what is missing, and enqueues."""

    @abstractmethod
    def fail(self, status: int) -> None:
        """Raise for a status of the driver's."""

    def is_brief(self, schedule: Schedule) -> bool:
        return False

    def prepare(
        self, schedule: Schedule, slots: Sequence[str], hazards: Sequence[Hazard] = (), detour: Launcher | None = None
    ) -> Launcher:
        return self.bind(self.contents(schedule, slots, hazards), detour)

    def contents(self, schedule: Schedule, slots: Sequence[str], hazards: Sequence[Hazard]) -> Contents:
        kernels = [*map(self.loaded, schedule.launches)]
        return contents_of(schedule, slots, hazards, kernels, self.station, self.is_brief(schedule))

    def bind(self, contents: Contents, detour: Launcher | None) -> Launcher:
        """A launcher with no Python in it, unless something is missing or fails."""
        table, native = contents.packed(), builtins()
        provider = self.provider(contents, partial(native.enqueue, table, self._failed))
        return partial(native.launch, table, partial(self._recover, provider, detour, contents.kernels))

    def _recover(
        self, provider: Launcher, detour: Launcher | None, _kept: object, status: int, values: Values, stream: int
    ) -> None:
        if status > 0:
            return self.fail(status)
        way = detour if status == Refusal.OVERLAP else provider
        assert way, "whoever names a hazard must give a detour"
        return way(values, stream)

    def _failed(self, status: int, values: Values, stream: int) -> None:
        self.fail(status)
