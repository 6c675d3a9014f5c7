"""The disk cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from tilewright.targets import assembling_target, cache
from tilewright.targets.host.chips import CPUS
from tilewright.targets.launch import KernelSpec

from commands import run, run_json
from support import plan_for


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    return tmp_path


def compiled(chip="sm_80", dtype="f16", size=64, instance="tiled_32x32x64B_w2x2x1"):
    plan = plan_for(chip, size, size, size, dtype, instance=instance)
    return plan.target.binary(plan.schedule.launches[0].kernel)


def test_a_hit_does_not_generate_the_kernel(folder, monkeypatch):
    first = compiled()
    monkeypatch.setattr(KernelSpec, "generate", None)
    assert compiled() == first
    assert compiled(size=4096) == first  # sizes are arguments


def test_the_config_the_target_and_the_toolchain_each_have_their_own_entry(folder, monkeypatch):
    compiled()
    compiled(dtype="bf16")
    compiled(instance="tiled_64x64x64B_w2x2x1")
    compiled(chip="sm_89")
    monkeypatch.setattr(cache, "_toolchain", lambda: "another version")
    compiled()
    assert len(os.listdir(folder)) == 5


@pytest.mark.parametrize("part", ["sys.version", "sys.abiflags", "numpy.__version__", "llvmlite.__version__"])
def test_no_environment_is_given_the_code_of_another(folder, monkeypatch, part):
    """A tuple's items lie elsewhere in Python 3.14 than in 3.13, so one's launcher would crash the other."""
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    cache.cached("launcher", lambda: cache.Binary(b"theirs"))
    monkeypatch.setattr(part, "another")
    assert cache.cached("launcher", lambda: cache.Binary(b"ours")).code == b"ours"


def nothing(k):
    """A kernel."""


def test_no_processor_is_given_the_code_of_another(folder):
    for name in CPUS:
        assembling_target(name).binary(KernelSpec(nothing, ()))
    assert len(os.listdir(folder)) == len(CPUS)


def stored(name, size=1000):
    """Whether the cache had it."""
    binary, builds = cache.Binary(name.encode().ljust(size)), []
    assert cache.cached(name, lambda: builds.append(name) or binary) == binary
    return not builds


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-9] + b"?" + x[-8:], lambda x: b"\xff\n{\n"]
)
def test_a_damaged_entry_is_compiled_again(folder, damage):
    stored("kernel")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [stored("kernel"), stored("kernel")] == [False, True]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [stored("kernel"), stored("kernel")] == [False, False]
    assert run_json("cache --clear")["kernels"] == 0


def test_a_cache_that_has_become_read_only_is_still_read_and_gets_no_litter(folder, monkeypatch):
    stored("old")
    for name in ("replace", "utime"):
        monkeypatch.setattr(os, name, Mock(side_effect=PermissionError))
    monkeypatch.setattr(Path, "replace", os.replace)
    assert [stored("old"), stored("new")] == [True, False]
    assert len(os.listdir(folder)) == 1


def test_the_longest_unused_make_room_within_the_limit(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "1")
    (folder / "notes.kernel").write_bytes(bytes(2 << 20))
    stored("favourite")
    for number in range(60):
        for entry in cache.entries():  # time passes
            os.utime(entry.path, ns=(0, entry.last_used - 10**9))
        assert [stored("favourite"), stored(str(number), 30_000)] == [True, False]
        assert sum(entry.size for entry in cache.entries()) <= 1 << 20
    assert [stored("30", 30_000), stored("0", 30_000)] == [True, False]
    assert [stored("huge", 2 << 20), stored("huge", 2 << 20), stored("favourite")] == [False, False, True]
    assert (folder / "notes.kernel").exists()


def test_a_limit_of_zero_turns_the_cache_off_and_a_bad_one_is_refused(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "0")
    assert not stored("kernel")
    assert not os.listdir(folder)
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "1G")
    assert "TILEWRIGHT_CACHE_MIB must be a whole number" in run("cache", status=2).output


def test_the_command_shows_the_cache_and_clears_only_what_it_wrote(folder, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE_MIB", raising=False)
    stored("kernel")
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", Mock())
        killed.setattr(Path, "unlink", Mock())
        stored("draft")
    size, theirs = sum(path.stat().st_size for path in folder.iterdir()), ["mine.kernel", "a" * 64, "cpu.json"]
    for name in theirs:
        (folder / name).touch()
    (folder / ("b" * 64 + ".kernel")).mkdir()
    (folder / ("c" * 64 + ".kernel")).symlink_to(folder / "cpu.json")
    shown = {"cache": str(folder), "kernels": 2, "bytes": size, "limit_bytes": 256 << 20, "deleted": 0}
    assert shown.items() <= run_json("cache").items()
    assert "0, after deleting 2" in run("cache --clear").output
    assert len(os.listdir(folder)) == 5


def test_readers_never_see_a_part_of_a_file(tmp_path):
    path, versions = tmp_path / "entry", [bytes([number]) * 200_000 for number in range(4)]

    def rewrite(content):
        seen = set()
        for _ in range(30):
            cache.write_atomically(path, content)
            seen.add(path.read_bytes())
        return seen

    with ThreadPoolExecutor(4) as threads:
        assert set().union(*threads.map(rewrite, versions)) <= set(versions)
    assert os.listdir(tmp_path) == ["entry"]
