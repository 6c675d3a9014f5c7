"""The commands, as a user calls them."""

import os
from unittest.mock import Mock

import pytest
from numpy.lib.stride_tricks import as_strided

import tilewright as tw
from tilewright import cli
from tilewright.arrays.view import CPU, Device
from tilewright.bench import cpu, suites, workload
from tilewright.targets.host.chips import CPUS
from tilewright.targets.host.target import can_run

from commands import run, run_json
from support import f32, factors

SMALL = "-m 24 -n 40 -k 96 --target cpu --rounds 1"


def test_info():
    assert "sim:gfx942" in run("info").stdout
    content = run_json("info")
    assert content["versions"]["Tilewright"] == tw.__version__
    assert content["cpu"]["threads"] == tw.get_num_threads()
    assert content["gpus"] or content["gpu_notes"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--target sm_90 --dtype BF16 --layout nt", "wgmma.mma_async"),
        ("--target sm_80 --dtype f16 --bias --activation silu --out-dtype f32", "ex2.approx"),
        ("--target sm_80 --dtype i8 --layout NT --bias", "s32.s8.s8.s32"),
        ("--target sm_80 --math TF32", "tf32"),
        ("--target neon --dtype f64 --split-k 2", "fmla"),
        ("--target sim:gfx942 --dtype f16", "v_mfma_f32_16x16x16_f16"),
    ],
)
def test_asm_needs_no_device(flags, expected):
    assert expected in run(f"asm -m 512 -n 512 -k 512 {flags}").stdout


def test_bench_prints_a_table_with_the_speed_up():
    text = run(f"bench {SMALL} --dtype bf16 --batch 3").stdout
    assert all(word in text for word in ("24x40x96*3", "bf16", "TFLOP/s", "GB/s", "speed-up"))


def test_benchs_figures_agree_with_each_other():
    (row,) = run_json(f"bench {SMALL} --layout TN")["results"]
    assert (row["status"], set(row["peer_seconds"])) == ("ok", {"NumPy", "torch"})
    assert row["tflops"] == pytest.approx(2 * 24 * 40 * 96 / row["seconds"] / 1e12)
    assert row["gigabytes_per_second"] == pytest.approx(4 * (24 * 40 + 64 * 96) / row["seconds"] / 1e9)
    assert row["speed_up"] == pytest.approx(row["peer_seconds"][row["peer"]] / row["seconds"])


@pytest.mark.parametrize(
    ("dtype", "flops", "sizes", "peers"),
    [
        ("c64", 8, (8, 8), {"NumPy", "torch"}),
        ("i8", 2, (1, 4), {"NumPy f32", "_int_mm", "torch f32"}),
        ("e4m3", 2, (1, 2), {"NumPy f32", "torch f32"}),
        ("fp4", 2, (1, 2), {"NumPy f32"}),
    ],
)
def test_each_type_has_its_own_figures_and_peers(dtype, flops, sizes, peers):
    (row,) = run_json(f"bench {SMALL} --dtype {dtype}")["results"]
    assert (row["status"], set(row["peer_seconds"])) == ("ok", peers)
    assert row["tflops"] * 1e12 * row["seconds"] == pytest.approx(flops * 24 * 40 * 96)
    assert row["gigabytes_per_second"] * 1e9 * row["seconds"] == pytest.approx(sizes[0] * 64 * 96 + sizes[1] * 24 * 40)


@pytest.mark.skipif(not can_run(CPUS["avx2"]), reason="this processor lacks AVX2")
@pytest.mark.parametrize(("kernels", "peers"), [("Haswell", {"NumPy"}), ("SkylakeX", {"NumPy", "torch"})])
def test_peers_are_said_to_be_held_to_avx2_only_if_they_are(kernels, peers, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", kernels)
    content = run_json(f"bench {SMALL} --target cpu:avx2")
    assert set(content["results"][0]["peer_seconds"]) == peers
    assert ("held to its Haswell" if kernels == "Haswell" else "Only Tilewright is held") in content["notes"][-1]


@pytest.mark.parametrize(
    ("target", "kernels"), [("--target cpu:avx2", "Haswell"), ("--target=CPU:AVX2", "Haswell"), ("--target cpu", None)]
)
def test_the_command_starts_again_once_to_give_openblas_the_targets_kernels(monkeypatch, target, kernels):
    def execve(path, command, environment):
        assert command[1:] == ["tilewright", "bench", *target.split()]
        monkeypatch.setattr(os, "environ", environment)
        cli.main()

    monkeypatch.setenv("OPENBLAS_CORETYPE", "Prescott")
    monkeypatch.setattr("sys.argv", words := ["tilewright", "bench", *target.split()])
    monkeypatch.setattr("sys.orig_argv", ["python", *words])
    monkeypatch.setattr("os.execve", spy := Mock(side_effect=execve))
    monkeypatch.setattr(cli, "app", lambda prog_name: None)
    cli.main()
    assert (spy.call_count, os.environ.get("OPENBLAS_CORETYPE")) == (1, kernels)


def test_a_peer_that_refuses_is_named():
    assert "_int_mm refused" in run(f"bench {SMALL} --dtype i8 --batch 2").stdout


@pytest.mark.parametrize("dtype", ["f32", "i8", "c64"])
def test_a_write_between_the_rows_gets_no_speed(dtype, monkeypatch):
    def spill(a, b, out):
        tw.matmul(a, b, out=out)
        as_strided(out, (1, 41))[0, 40] = 0

    monkeypatch.setattr(workload, "matmul", spill)
    assert "the padding" in run(f"bench {SMALL} --dtype {dtype} --ldc 41", status=1).stdout


def test_the_math_mode_reaches_the_product_and_the_check(monkeypatch):
    def sloppy(a, b, out, math="default"):
        out[...] = (a @ b) * (1 + 2**-11 * (math == "tf32"))

    monkeypatch.setattr(workload, "matmul", spy := Mock(side_effect=sloppy))
    assert run_json(f"bench {SMALL} --math tf32")["options"]["math"] == spy.call_args.kwargs["math"] == "tf32"


@pytest.mark.parametrize("flags", ["", "--all-instances"])
def test_a_wrong_result_gets_no_speed(last_k_dropped, two_instances, flags):
    for row in run_json(f"bench {SMALL} {flags}", status=1)["results"]:
        assert (row["status"], row["seconds"], row["speed_up"]) == ("wrong", None, None)
        assert "the worst is" in row["note"]


@pytest.mark.parametrize("dtype", ["f32", "i8", "c64", "e4m3"])
def test_a_kernel_that_writes_nothing_gets_no_speed(dtype, monkeypatch):
    monkeypatch.setattr(workload, "matmul", lambda a, b, **options: None)
    assert "WRONG" in run(f"bench {SMALL} --dtype {dtype}", status=1).stdout


def test_all_instances_checks_and_times_each_that_applies():
    content = run_json(f"bench {SMALL} --all-instances --layout NT --lda 101 --ldb 99 --ldc 43 --split-k 3")
    listed = tw.instances(*factors(24, 40, 96, f32, "NT"), split_k=3)
    assert {row["instance"] for row in content["results"]} == {each.name for each in listed}
    assert {(row["status"], row["split_k"]) for row in content["results"]} == {("ok", 3)}
    assert 0 < content["model"]["share_of_best"] <= 1


@pytest.mark.parametrize("command", [f"bench {SMALL} --all-instances", f"tune {SMALL}"])
def test_no_instance_is_timed_while_the_checks_threads_may_spin(two_instances, monkeypatch, command):
    events = []
    monkeypatch.setattr(cpu, "settle", lambda: events.append("settle"))
    monkeypatch.setattr(cpu, "repeat", lambda call, count: events.append("time") or 1.0)
    monkeypatch.setattr(workload.Workload, "judge", lambda self, x: events.append("check"))
    run(command)
    assert "check settle time" in " ".join(events)
    assert "check time" not in " ".join(events)


def test_all_instances_fails_if_none_applies():
    result = run("bench -m 9000 -n 9000 -k 90000 --split-k 999 --all-instances --target cpu", status=1)
    assert "no instance supports" in result.stderr


@pytest.mark.parametrize("device", [CPU, Device("cuda")], ids=str)
def test_the_quick_suite_has_every_group_but_the_fused_one(device):
    quick, full = (suites.load(name, device) for name in ("quick", "full"))
    assert {case.group for case in quick} == {case.group for case in full if case.group != "fused"}
    assert set(quick) < set(full)


def test_tune_stores_a_winner_that_later_calls_use(two_instances):
    content = run_json(f"tune {SMALL}")
    (winner,), plan = content["results"], tw.plan(*factors(24, 40, 96, f32))
    assert (plan.instance.name, plan.instance.split_k) == (winner["instance"], winner["split_k"])
    assert content["file"] in plan.explain()
    assert run_json(f"bench {SMALL}")["results"][0]["tuned"]


def test_a_winner_serves_only_its_math_mode(two_instances):
    run(f"tune {SMALL} --math ieee")
    tuned = [run_json(f"bench {SMALL} --math {math}")["results"][0]["tuned"] for math in ("ieee", "default")]
    assert tuned == [True, False]


def test_tune_stores_no_wrong_kernel(last_k_dropped, two_instances, tmp_path):
    run(f"tune {SMALL}", status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench -m 4 -n 4", "needs all of -m, -n and -k"),
        ("bench -m 0 -n 4 -k 4", "Invalid value for '-m'"),
        ("bench -m 4 -n 4 -k 4 --rounds 0", "Invalid value for '--rounds'"),
        (f"bench {SMALL} --dtype f24", "--dtype has the unsupported type f24"),
        (f"tune {SMALL} --math sloppy", "unknown math mode 'sloppy'"),
        (f"bench {SMALL} --layout NX", "unknown layout 'NX'"),
        (f"bench {SMALL} --lda 95", "lda is 95"),
        (f"bench {SMALL} --suite quick", "not both"),
        (f"bench {SMALL} --instance tiny", "does not support this product"),
        ("bench --group huge --target cpu", "no group 'huge': use one of large"),
        ("bench --target sim:sm_80", "cannot time on"),
        ("asm --target sm_90", "asm needs a problem"),
        ("asm -m 4 -n 4 -k 4 --target z80", "unknown target 'z80'"),
    ],
)
def test_a_wrong_call_exits_with_2_and_names_the_cause(line, message):
    result = run(line, status=2)
    assert message in result.stderr
    assert not result.stdout
