"""`rocblas-bench` and `hipblaslt-bench`."""

from types import SimpleNamespace

import numpy as np
import pytest

from tilewright import blas, check
from tilewright.arrays import dtypes
from tilewright.bench import grouped
from tilewright.bench.case import Storage
from tilewright.bench.vendor import fills, jobs
from tilewright.bench.workload import Workload

from commands import run

ROCBLAS = "rocblas-bench --target cpu -m 40 -n 24 -k 96"
HIPBLASLT = "hipblaslt-bench --target cpu -m 40 -n 24 -k 96"
TIMING = "cold_iters,hot_iters,rocblas-Gflops,us"
TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def rows(line, status=0, stdin=None):
    table = [each for each in run(line, status, stdin).stdout.partition("\n\n")[2].splitlines() if "INFO" not in each]
    pairs = zip(table[::2], table[1::2], strict=True)
    return [dict(zip(names.split(","), values.split(","), strict=True)) for names, values in pairs]


@pytest.fixture
def one_element_off(monkeypatch):
    """Gives a function that sets by how much."""

    def spoil(by, real=blas.gemm_strided_batched_ex):
        def gemm(*arguments):
            real(*arguments)
            arguments[20][0] += by

        monkeypatch.setattr(blas, "gemm_strided_batched_ex", gemm)

    return spoil


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("function", "columns"),
    [
        ("gemm", "lda,beta,ldb,ldc"),
        ("gemm_batched", "lda,beta,ldb,ldc,batch_count"),
        ("testing_gemm_strided_batched", "lda,stride_a,beta,ldb,stride_b,ldc,stride_c,batch_count"),
        ("gemm_ex", "lda,beta,ldb,ldc,ldd,batch_count"),
        ("gemm_batched_ex --outofplace", "lda,beta,ldb,ldc,ldd,batch_count"),
        ("gemm_strided_batched_ex", "lda,stride_a,beta,ldb,stride_b,ldc,stride_c,ldd,stride_d,batch_count"),
    ],
)
def test_each_function_prints_rocblas_s_columns(function, columns, target):
    (row,) = rows(f"{ROCBLAS} --target {target} -f {function} --alpha -1 --beta 0.5 --batch_count 2 -v 1 -t 1")
    assert ",".join(row) == f"transA,transB,M,N,K,alpha,{columns},{TIMING},CPU-Gflops,CPU-us,norm_error_1"
    assert [row[name] for name in ("alpha", "beta", "lda", "cold_iters", "hot_iters")] == [
        "-1",
        "0.5",
        "128",
        " 2",
        " 10",
    ]
    flops = 2 * 40 * 24 * 96 * (2 if "batched" in function else 1)
    assert float(row["rocblas-Gflops"]) * float(row["us"]) * 1e3 == pytest.approx(flops, rel=1e-4)
    assert 0 < float(row["norm_error_1"]) < 1e-5


def test_us_is_the_mean_of_the_hot_calls_which_rotate_through_the_copies(monkeypatch):
    seen = []
    monkeypatch.setattr(Workload, "judge", lambda self, x: None)
    monkeypatch.setattr(blas, "gemm_strided_batched_ex", lambda *arguments: seen.append(arguments[7].ctypes.data))
    monkeypatch.setattr(jobs, "time", SimpleNamespace(perf_counter=lambda: 3e-6 * len(seen)))
    (row,) = rows(f"{ROCBLAS} -f gemm -r c --alphai 2 -k 0 -i 7 -j 4 --flush_batch_count 3 -z")
    assert (len(seen), len(set(seen)), row["us"]) == (1 + 4 + 7, 3, " 3")
    assert (row["function"], row["a_type"], row["alpha"], row["rocblas-Gflops"]) == ("gemm", "f32_c", "(1: 2)", " 2.56")


def test_fix_ups_are_announced_and_what_computes_nothing_prints_no_row():
    text = run(f"{ROCBLAS} -f gemm_strided_batched -m 200 -n 100 --batch_count 0").stdout
    assert [line.partition(": ")[2] for line in text.splitlines()[3:]] == [
        "lda < min_lda, set lda = 200",
        "ldc < min_ldc, set ldc = 200",
        "stride_c < min_stride_c, set stride_c = 20000",
    ]
    assert rows(f"{ROCBLAS} -f gemm -i 0") == []


@pytest.mark.parametrize("flags", ["--alpha nan --beta 1", "--beta nan", *(f"--init {each}" for each in fills.ROCBLAS)])
def test_every_fill_passes_the_checks(flags):
    (row,) = rows(f"{ROCBLAS} -f gemm -t 1 -v 1 {flags}")
    assert float(row["norm_error_1"]) < 1e-5


def test_fills_have_the_tools_patterns():
    stored = Storage(dtypes.f32, (2, 3), 4, 5)
    i, j, b = np.arange(4), np.arange(3)[:, None], np.arange(2)[:, None, None]

    def filled(mode, name, stored=stored, **options):
        return stored.carve(fills.fill(mode, name, stored, **options))

    first, second = (filled(fills.ROCBLAS["rand_int"], name) for name in "ba")
    assert set(first.flat) <= set(range(1, 11))
    assert (np.sign(second) == np.where((i + j) % 2, 1, -1)).all()
    assert set(filled(fills.ROCBLAS["rand_int"], "b", Storage(dtypes.f16, (9,), 9, 9)).flat) == set(range(-2, 3))
    assert 0.4 < abs(filled(fills.ROCBLAS["hpl"], "c")).max() <= 0.5
    assert np.allclose(filled(fills.ROCBLAS["trig_float"], "b"), np.cos(i + 4 * j))
    assert np.allclose(filled(fills.HIPBLASLT["trig_float"], "b"), np.sin(i + 5 * j + 15 * b))
    assert np.isnan(filled(fills.ROCBLAS["zero"], "a", poisons_factors=True)).all()


def test_a_failed_check_exits_with_1_and_gets_no_speed(one_element_off, last_k_dropped):
    one_element_off(0.5)
    (ours,), (other,) = rows(f"{ROCBLAS} -f gemm -v 1", 1), rows(f"{HIPBLASLT} -r s -v", 1)
    assert (ours["us"], other["us"], other["atol"]) == (" nan", "nan", "failed")
    assert min(float(ours["norm_error_1"]), float(other["norm_error"])) > 1e-3


def test_the_tools_own_tolerances_hold_too(one_element_off, last_k_dropped, monkeypatch):
    monkeypatch.setattr(check, "verify", lambda *arrays, **options: True)
    assert "the tolerance 1e-05" in run(f"{HIPBLASLT} -r s -v", 1).stderr
    one_element_off(0.9 * 96 * 2**-23)
    assert rows(f"{ROCBLAS} -f gemm -t 1")
    one_element_off(1.2 * 96 * 2**-23)
    assert "1 of 960 elements fail the near check" in run(f"{ROCBLAS} -f gemm -t 1", 1).stderr
    one_element_off(1e-3)
    assert "1 of 960 elements fail the unit check" in run(f"{ROCBLAS} -f gemm -t 1 --init rand_int", 1).stderr


@pytest.mark.parametrize("target", TARGETS)
def test_hipblaslt_bench_prints_its_columns(target):
    (row,) = rows(f"{HIPBLASLT} --target {target} --transA T --bias_vector --activation_type gelu --rotating 1 -v")
    assert ",".join(row) == (
        "[0]:transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,stride_c,ldd,"
        "stride_d,a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,scaleC,scaleD,amaxD,activation_type,"
        "bias_vector,bias_type,rotating_buffer,hipblaslt-Gflops,hipblaslt-GB/s,us,CPU-Gflops,CPU-us,norm_error,atol,rtol"
    )
    assert ",".join(row.values()).startswith("    T,N,0,1,40,24,96,1,96,3840,0,96,2304,40,960,40,960,f16_r,f16_r,")
    seconds = float(row["us"]) / 1e6
    assert float(row["hipblaslt-Gflops"]) * 1e9 * seconds == pytest.approx(960 * (2 * 96 + 9), rel=1e-4)
    assert float(row["hipblaslt-GB/s"]) * 2**30 * seconds == pytest.approx(2 * (3840 + 2304 + 960 + 40), rel=1e-4)
    assert (row["activation_type"], row["atol"]) == ("gelu", "1e-05")


@pytest.mark.parametrize("target", TARGETS)
def test_hipblaslt_bench_runs_groups_with_their_own_sizes(target):
    sizes = "-m 8 -m 40 -n 24 -n 0 -n 16 -k 96 --ldc 48 --ldd 48"  # the shorter list of m gives its last to all
    epilogue = "--transA T --bias_vector --activation_type gelu --beta 1 --c_equal_d"
    names, row = run(f"hipblaslt-bench --grouped_gemm {sizes} {epilogue} --target {target} -v").stdout.split()[-2:]
    assert row.startswith("T,N,3,1,(40,40,40),(24,0,16),(96,96,96),1,(96,96,96),(3840,3840,3840),1,")
    last = dict(zip(names.split(",")[-8:], map(float, row.split(",")[-8:]), strict=True))
    assert last["hipblaslt-Gflops"] * 1e3 * last["us"] == pytest.approx(40 * 40 * (2 * 96 + 9), rel=1e-4)
    assert last["norm_error"] < 1e-3


def test_a_fault_in_any_group_fails_and_groups_past_the_tools_limit_are_named(monkeypatch):
    line = f"hipblaslt-bench --grouped_gemm -r s -m 40 -k 96 --target cpu --iters 0 {'-n 24 ' * 33}"
    assert "only the first 32 of the 33 groups" in run(line).stderr
    whole = grouped.grouped_matmul
    monkeypatch.setattr(grouped, "grouped_matmul", lambda a, b, out: whole(a[:-1], b[:-1], out=out[:-1]))
    assert "Error: 40x24x96 f32 NN: " in run(line, 1).stderr


def test_yaml_runs_each_record_with_its_own_defaults():
    records = (
        "---\n# two sizes\n- { rocblas_function: rocblas_sgemm, transA: N, transB: N,\n  M: [40, 44], N: 24, K: 96, "
        "norm_check: 1 }\n- { rocblas_function: rocblas_saxpy, N: 4 }\n"
        "- { rocblas_function: gemm_ex, transA: N, transB: N }\n"
    )
    found = rows("rocblas-bench --target cpu --yaml - --function_filter sgemm", stdin=records)
    assert [(row["M"], row["lda"], row["norm_error_1"]) for row in found] == [("40", "40", "0"), ("44", "44", "0")]
    assert "-:7: this is no record" in run("rocblas-bench --yaml -", 1, records + "include: more.yaml").stderr


def test_a_problem_too_large_for_memory_is_refused_with_its_size():
    assert "too large: 64,00" in run(f"{ROCBLAS} -f gemm -m 4000000 -n 4000000 -k 1", 1).stderr


def test_help_lists_what_is_supported():
    assert "--transposeA" in run("rocblas-bench").stdout
    text = run("hipblaslt-bench -h").stdout
    assert "--bias_vector" in text
    assert "--gradient" not in text.partition("Options: ")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (ROCBLAS, "the function is missing"),
        (f"{ROCBLAS} -f gemv", "function 'gemv' is not supported"),
        (f"{ROCBLAS} -f gemm -m128", "unknown option '-m128'"),
        (f"{ROCBLAS} -f gemm --lda=4", "unknown option '--lda=4'"),
        (f"{ROCBLAS} -f gemm -v", "-v needs a value"),
        (f"{ROCBLAS} -f gemm -m -1", "m is '-1'"),
        (f"{ROCBLAS} -f gemm_ex -r bf16_r", "compute_type bf16_r is not supported"),
        (f"{ROCBLAS} -f gemm_ex --a_type h", "rocBLAS has no a_type=f16_r, b_type=f32_r"),
        (f"{ROCBLAS} -f gemm_ex --flags 32", "--flags stochastic_rounding is not supported"),
        (f"{ROCBLAS} -f gemm --math_mode 2", "math_mode is '2'"),
        (f"{ROCBLAS} -f gemm --data x.bin", "--data is not supported"),
        (f"{ROCBLAS} -f gemm --flush_batch_count 2 --flush_memory_size 9", "not both"),
        (f"{ROCBLAS} -f gemm_strided_batched --any_stride --stride_c 0 --batch_count 2", "results overlap"),
        (f"{HIPBLASLT} -v 1", "unexpected '1'"),
        (f"{HIPBLASLT} --compute_type f32_f16_r", "--compute_type f32_f16_r is not supported"),
        (f"{HIPBLASLT} --activation_type clamp", "activation_type is 'clamp'"),
        (f"{HIPBLASLT} --activation_type relu --activation_arg1 0.1", "--activation_arg1 is not supported"),
        (f"{HIPBLASLT} -r f8_r --initialization special", "overflow e4m3"),
        (f"{HIPBLASLT} -r c --compute_type c --activation_type relu", "not defined on c64"),
        *((f"{HIPBLASLT} --{name}", f"--{name} is not supported") for name in ("scaleA", "scaleD", "amaxD", "use_e")),
    ],
)
def test_what_is_not_supported_is_refused_by_name(line, message):
    result = run(line, 2)
    assert message in result.stderr
    assert not result.stdout
