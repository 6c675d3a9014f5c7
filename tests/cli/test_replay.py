"""`replay`, and `tune` on the same files."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright import check
from tilewright.bench import ahead, timing, tune
from tilewright.bench.case import Case
from tilewright.bench.devices import open_rig
from tilewright.bench.logs import lines
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.triangular import TriangularWorkload
from tilewright.bench.workload import Workload
from tilewright.cli import replay
from tilewright.planning.options import Options
from tilewright.products import log
from tilewright.runtime.plan import Plan
from tilewright.targets.host.target import HostTarget

from commands import run, run_json
from support import bf16, f16, f32, factors

ON_CPU = "--target cpu --rounds 1"
SMALL = "rocblas-bench -f gemm -m 40 -n 24 -k 96 --lda 40 --ldb 96 --ldc 40\n"
OTHER = SMALL.replace("-n 24", "-n 30")
HUGE = "rocblas-bench -f gemm -m 4000000 -n 4000000 -k 1\n"
KINDS = [
    "rocblas-bench -f gemm_strided_batched -m 5 -n 6 -k 7 --stride_b 0 --stride_c 5 --batch 3 --alpha 1.5 --beta 2",
    "rocblas-bench -f gemm_batched -r c --transposeA C -m 5 -n 6 -k 7 --batch 3 --alphai 1 --beta 1",
    "rocblas-bench -f gemm_ex -r h --c_type s --compute_type s -m 40 -n 24 -k 16 --beta 1 --ldc 40 --ldd 48",
    "hipblaslt-bench -r bf16_r -m 32 -n 16 -k 48 --transA T --bias_vector --activation_type gelu",
    "hipblaslt-bench -r f8_r --c_type h --d_type h -m 32 -n 16 -k 64 --transA T --scaleA 2 --scaleB 3",
]


def case_of(line):
    return lines.calls_in(line.lower())[0][0].case()


def test_the_list_has_each_problem_as_logged():
    first, second = run_json("replay --list", stdin=f"  3 {SMALL}loss 0.5\n{OTHER}{SMALL}")
    expected = {"m": 40, "n": 24, "k": 96, "batch": 1, "trans_a": "N", "a_type": "f32_r", "count": 4, "line": 1}
    assert expected.items() <= first.items()
    assert (second["n"], second["count"], second["line"]) == (30, 1, 3)
    result = run("replay - --list", stdin=f"  3 {SMALL}loss 0.5\n")
    assert result.stdout.splitlines()[1].split() == ["3", "40x24x96", "f32", "NN"]
    assert "Skipped 1 line " in result.stderr


def test_a_grouped_line_is_one_problem_with_all_its_groups(tmp_path):
    groups = (f"-m 40 -n {n} -k 96 --lda 40 --ldb 96 --ldc 48 --ldd 48 --stride_a 0" for n in (24, 0, 30))
    line = f"hipblaslt-bench --api_method cpp --grouped_gemm {' '.join(groups)} -r s --beta 0.000000\n"
    (row,) = run_json(f"replay {ON_CPU} --block 1 --save {tmp_path}/run.csv", stdin=2 * line)["results"]
    assert (row["status"], row["count"], [each["n"] for each in row["groups"]]) == ("ok", 2, [24, 0, 30])
    assert row["problem"].startswith("40x0..30x96 f32 NN groups=3")
    assert row["tflops"] * 1e12 * row["seconds"] == pytest.approx(2 * 40 * 54 * 96)
    assert "op is 'grouped_gemm'" in run(f"replay {tmp_path}/run.csv --list", 1).stderr
    record = "- { function: matmul, M: 8, N: 8, K: 8, transA: N, transB: N, grouped_gemm: true }"
    assert "only on a command line" in run("replay --list", 1, stdin=record).stderr


def test_problems_are_ranked_by_time_saved_and_summed_for_each_file(tmp_path):
    (one := tmp_path / "one.log").write_text(f"1000 {SMALL}{OTHER}{HUGE}")
    (two := tmp_path / "two.csv").write_text("transA,M,N,K,function,count\nN,40,30,96,gemm,7\n")
    content = run_json(f"replay {one} {two} {ON_CPU}")
    *timed, skipped = content["results"]
    ours, peers = (
        {row["n"]: time(row) for row in timed}
        for time in (lambda row: row["seconds"], lambda row: row["peer_seconds"][row["peer"]])
    )
    assert {row["n"]: row["count"] for row in timed} == {24: 1000, 30: 8}
    assert [row["saved_seconds"] for row in timed] == pytest.approx(
        sorted((1000 * (peers[24] - ours[24]), 8 * (peers[30] - ours[30])), reverse=True)
    )
    first, second, both = content["workloads"]
    assert (first["problems"], first["timed"], first["calls"], both["calls"]) == (3, 2, 1001, 1008)
    assert first["speed_up"] == pytest.approx((1000 * peers[24] + peers[30]) / (1000 * ours[24] + ours[30]))
    assert second["seconds"] == pytest.approx(7 * ours[30])
    assert (skipped["status"], skipped["m"]) == ("skipped", 4000000)


def test_a_problem_too_large_for_memory_is_skipped_with_its_size_before_anything_is_allocated(monkeypatch):
    monkeypatch.setattr(type(open_rig("cpu")), "random", lambda *arguments: pytest.fail("allocated"))
    assert "too large: 64,002.1 GB of operands" in run(f"replay {ON_CPU}", stdin=HUGE).stdout
    assert "no memory holds" in run(f"replay {ON_CPU}", stdin=HUGE.replace("4000000", "9" * 18)).stdout


def test_an_unreadable_line_is_reported_the_rest_run_and_nothing_is_executed(tmp_path):
    result = run(f"replay {ON_CPU}", 1, stdin=f"{SMALL.strip()}; touch {tmp_path}/ran\n{SMALL.replace('40', '$m')}")
    assert "standard input:2: m is '$m'" in result.stderr
    assert "1 problem timed" in result.stdout
    assert not (tmp_path / "ran").exists()


def test_blocks_can_be_shortened_and_a_note_says_so(monkeypatch):
    lengths = set()
    monkeypatch.setattr(timing.Timer, "block", lambda timer, seconds: lengths.add(seconds) or 1e-5)
    assert "Blocks of timing took 7 ms" in run(f"replay {ON_CPU} --block 7", stdin=SMALL).stdout
    assert lengths == {0.007}


def test_a_wrong_result_gets_no_speed_and_no_share_of_the_total(last_k_dropped):
    content = run_json(f"replay {ON_CPU}", 1, stdin=SMALL)
    assert [(row["status"], row["seconds"]) for row in content["results"]] == [("wrong", None)]
    assert (content["workloads"][0]["timed"], content["workloads"][0]["speed_up"]) == (0, None)


def test_results_so_far_survive_ctrl_c_and_the_heaviest_come_first(monkeypatch, tmp_path):
    def measure(case, *arguments, real=replay.measure):
        if case.m == 24:
            raise KeyboardInterrupt
        return real(case, *arguments)

    monkeypatch.setattr(replay, "measure", measure)
    content = run_json(f"replay {ON_CPU} --save {tmp_path}/part.json", 130, stdin=SMALL + OTHER)
    assert ([row["n"] for row in content["results"]], content["interrupted"]) == ([30], True)
    assert "1 of 2 problems timed" in run(f"report {tmp_path}/part.json", 130).stdout


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("line", KINDS)
def test_we_and_every_peer_compute_what_was_logged(line, target):
    workload = Workload(case_of(line), open_rig(target), sets=1)
    x = workload.compute(workload.ours(Options()))
    ours = x.out.astype(np.complex128) if target == "cpu" else x.out.cdouble()
    workload.judge(x)
    for name, peer in workload.peers()[0].items():
        assert check.norm_error(ours, workload.compute(peer).out, reduce="max") < 0.01, name


@pytest.mark.parametrize(
    "line",
    ["herk -r f32_c --uplo U --transposeA C -n 9 -k 7 --alpha 2 --lda 8 --beta 0.5 --ldc 10",
     "gemmt_batched -r f32_r --uplo L --transposeA T -n 9 -k 7 --batch_count 3"],
)  # fmt: skip
def test_a_triangle_is_replayed_and_checked_as_one(line):
    workload = TriangularWorkload(case_of(f"rocblas-bench -f {line}"), open_rig("cpu"), sets=1)
    workload.judge(workload.compute(workload.ours(Options())))
    with pytest.raises(UnmeasuredError, match="the other triangle"):
        workload.compute(workload.offered_peers()["NumPy"])


def test_a_logged_case_is_column_major():
    x = Workload(case_of(KINDS[0]), open_rig("cpu")).sets[0]
    a, b, c = (x.memory[name] for name in ("b", "a", "c"))
    ours = 1.5 * x.a @ x.b + 2 * x.c
    expected = 1.5 * sum(a[2 * 16384 + 4 + p * 128] * b[p + 3 * 128] for p in range(7)) + 2 * c[2 * 5 + 4 + 3 * 128]
    assert ours[2, 3, 4] == pytest.approx(expected, rel=1e-5)


def test_every_line_of_our_own_log_is_read_as_the_product_that_wrote_it(tmp_path, monkeypatch, afresh):
    monkeypatch.setattr(log, "PATH", str(path := tmp_path / "own.log"))
    monkeypatch.setattr(HostTarget, "prepare", lambda *_: lambda values, stream: None)
    (a, b), ones = factors(5, 7, 64, f32, "NT"), np.ones((5, 7), f32)
    codes = [each.astype(ml_dtypes.float8_e4m3fn) for each in (a, b)]
    scaled = tw.Quantized(codes[0], np.ones((5, 4), f32), (1, 16)), tw.Quantized(codes[1], np.float32(2))
    calls = [
        ((a, b), {"math": "ieee"}, {"math": "ieee"}),
        ((a, b), {"math": "tf32"}, {"math": "tf32"}),
        ((a, b), {"math": "bf16", "alpha": 1e-5}, {"math": "bf16", "alpha": 1e-5}),
        ((a, b), {"bias": ones[0], "activation": "gelu"}, {"bias": "m", "activation": "gelu"}),
        ((a, b), {"bias": ones[:, :1], "activation": "silu"}, {"bias": "n", "activation": "silu"}),
        ((a, b), {"bias": 2.0, "c": 1.0}, {"notes": "c=number bias=number", "beta": 1}),
        ((a, b), {"bias": np.ones(7, np.int64), "c": ones.astype(np.int64)}, {"bias_type": "f32_r"}),
        ((np.ones((5, 128), f32)[:, ::2], b), {}, {"notes": "b=strided"}),
        ((a.astype(f16), b.astype(bf16)), {}, {"a_type": "bf16_r", "b_type": "f16_r", "d_type": "f32_r"}),
        ((a.astype(np.complex64), b), {"alpha": 1j}, {"alphai": 1, "compute_type": "f32_c"}),
        ((a.astype(np.complex64), b.astype(np.complex64)), {"math": "tf32"}, {"math": "tf32"}),
        ((a.astype(np.int8), b.astype(np.int8)), {"out_dtype": "bf16", "alpha": 0.5}, {"d_type": "bf16_r"}),
        (scaled, {"math": "fast"}, {"scale_a": "scalar", "scale_b": "1x16:f32", "math": "fast"}),
    ]
    for operands, options, _ in calls:
        tw.matmul(*operands, **options)
    tw.blas.sgemm(tw.blas.Handle(), "N", "N", 0, 1, 1, None, None, 1, None, 1, None, None, 1)
    *listed, empty = run_json(f"replay {path} --list")
    for row, (_, _, expected) in zip(listed, calls, strict=True):
        assert expected.items() <= row.items()
    for line in path.read_text().splitlines()[:-1]:
        assert (case := case_of(line)).shape == "5x7x64"
        assert Plan(case.problem(open_rig("cpu").target.device), Options(), open_rig("cpu").target).choice
    assert "the result is empty" in run(f"replay {ON_CPU}", stdin=path.read_text().splitlines()[-1]).stdout
    assert empty["m"] == 0


def test_tune_takes_the_same_files_and_its_winner_serves_the_logged_call(two_instances, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "contestants", lambda *problem, real=tune.contestants: real(*problem)[:1])  # for speed
    (path := tmp_path / "app.log").write_text(SMALL + KINDS[1].replace("-r c", "-r s"))
    winners = run_json(f"tune {path} {ON_CPU}")
    assert winners["file"] in tw.plan(*factors(24, 40, 96, f32)).explain()
    assert [row["tuned"] for row in run_json(f"replay {path} {ON_CPU}")["results"]] == [True, True]


def test_kernels_are_compiled_ahead_in_other_processes(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ahead, "allowed_cores", lambda: {0, 1, 2})
    with ahead.compiling_ahead([(case_of(SMALL), Options()), (Case(1, 1, 1), Options(instance="no"))] * 4, "cpu"):
        assert not list(tmp_path.glob("*.kernel"))
    assert list(tmp_path.glob("*.kernel"))


@pytest.mark.parametrize(
    ("line", "stdin", "status", "message"),
    [
        ("replay missing.log", "", 2, "cannot read missing.log"),
        ("replay .", "", 2, "Is a directory"),
        ("replay", "128,256,512\n", 1, "a CSV whose header has m, n and k"),
        ("replay", b"\x89PNG\0\xff\xfe", 1, "there is no problem to run"),
        ("replay --target z80", SMALL, 2, "cannot time on 'z80'"),
        ("replay --list --save list.json", SMALL, 2, "no results to --save"),
        ("replay shapes.csv --save shapes.csv", "", 2, "would write over an input"),
        ("tune - -m 4 -n 4 -k 4", SMALL, 2, "files name the problems"),
    ],
)
def test_bad_input_names_its_cause(line, stdin, status, message):
    result = run(line, status, stdin)
    assert message in result.stderr
    assert not result.stdout
