"""The only waits that are checked: a wave's writes to LDS must have landed when it comes to a barrier.

No register ties such a write to the wave that reads it, so these are the waits that a compiler can lose unseen.
"""


class PendingWrites:
    """Of one wave. Each counter's accesses land in order; the lists say of each whether it writes to LDS."""

    def __init__(self, architecture):
        self._architecture, self._global, self._lds = architecture, [], []

    def __bool__(self):
        return any(self._global) or any(self._lds)

    def follow(self, name, instruction):
        if name.startswith("ds_"):
            self._lds.append("write" in name or "store" in name)
        elif name.startswith(("global_", "buffer_", "scratch_")) and self._architecture == "cdna":
            self._global.append(getattr(instruction, "lds", 0))
        elif name == "s_waitcnt" and self._architecture == "cdna":
            _keep(self._global, instruction.simm16 & 15 | instruction.simm16 >> 14 << 4)
            _keep(self._lds, instruction.simm16 >> 8 & 15)
        elif name == "s_waitcnt":
            _keep(self._lds, instruction.simm16 >> 4 & 63)
        elif name.endswith("_dscnt"):
            _keep(self._lds, instruction.simm16 & 63)


def _keep(accesses, newest):
    del accesses[: max(len(accesses) - newest, 0)]
