"""What a kernel's main loop is made of, read from LLVM's commented assembly."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

_KINDS = {  # the first that matches counts
    "matrix": r"v_(mfma|wmma)",
    "copies": r"v_(accvgpr|readlane|writelane|readfirstlane)|v_mov_b\d+\w* v\S+ s",
    "arithmetic": r"v_",
    "LDS": r"ds_",
    "scratch": r"scratch_|buffer_(load|store).* off, s\[0:3\]",  # older chips spill through the first descriptor
    "global": r"(global|buffer|flat)_",
    "waits": r"s_waitcnt|s_wait_\w+cnt",
    "barriers": r"s_barrier(_wait|$)",
    "scalar": r"s_",
}
_VECTOR = ("arithmetic", "copies", "LDS", "global", "scratch")


def _kind(instruction: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.match(pattern, instruction))


@dataclass(frozen=True)
class MainLoop:
    instructions: tuple[str, ...]  # of one turn, with those of every branch

    @classmethod
    def of(cls, assembly: str) -> "MainLoop | None":
        """The loop with the most matrix instructions, or else with the most FMAs, if there is one with any."""
        loops = defaultdict[str, list[str]](list)
        for block in re.split(r"^(?=\.LBB|; %bb\.)", assembly, flags=re.MULTILINE):
            if header := re.match(r"(?s)\.L(BB\w+):.*Loop Header", block) or re.search(r"Header=(BB\w+)", block):
                loops[header[1]] += re.findall(r"^\t([a-z]+_\w+[^;\n]*?) *(?:;.*)?$", block, re.MULTILINE)

        def work(loop: list[str]) -> tuple[int, int]:
            return sum(_kind(each) == "matrix" for each in loop), sum("_fma" in each for each in loop)

        found = max(loops.values(), key=work, default=[])
        return cls(tuple(found)) if any(work(found)) else None

    @property
    def counts(self) -> Counter[str]:
        return Counter(map(_kind, self.instructions))

    @property
    def other_vector(self) -> int:
        return sum(self.counts[kind] for kind in _VECTOR)

    @property
    def load_cover(self) -> int | None:
        """The fewest matrix instructions between a load from global memory and the wait for it. Loads land in order."""
        done, issued, covers = 0, list[int](), list[int]()
        for instruction in self.instructions * 3:
            done += _kind(instruction) == "matrix"
            if _kind(instruction) == "global" and "_load" in instruction:
                issued.append(done)
            elif wait := re.search(r"vmcnt\((\d+)\)|s_wait_loadcnt(_dscnt)? (\w+)", instruction):
                in_flight = int(wait[1] or wait[3], 0) >> 8 * bool(wait[2])
                while len(issued) > in_flight:
                    covers.append(done - issued.pop(0))
        return min(covers, default=None)

    def report(self) -> list[str]:
        counts, cover = self.counts, self.load_cover
        ratio = f", {self.other_vector / counts['matrix']:.2f} for each matrix instruction" if counts["matrix"] else ""
        covered = f"; a global load has at least {cover} matrix instructions to arrive in" * (cover is not None)
        return [
            f"main loop: {counts['matrix']} matrix instructions, {counts['scalar']} scalar, "
            f"{self.other_vector} other vector{ratio}",
            f"other vector: {counts['arithmetic']} arithmetic, {counts['LDS']} LDS, {counts['global']} global, "
            f"{counts['copies']} copies between register files, {counts['scratch']} scratch",
            f"waits: {counts['waits']} for counters, {counts['barriers']} at barriers{covered}",
        ]
