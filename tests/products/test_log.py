"""`TILEWRIGHT_LOG`. Lines are column-major, so a row-major `a @ w.T` is logged as TN with M and N swapped."""

import contextlib
import threading

import numpy as np
import pytest

import tilewright as tw
from tilewright.products import log
from tilewright.targets.host.target import HostTarget

from blas.calls import Call, c64, put
from support import TORCH_GPU, Backend, assert_product, bf16, f16, f32, f64, factors, normal, on, run_python

CPU = Backend("cpu")
SIZES = "--transposeA N --transposeB T -m 19 -n 13 -k 21 --alpha 1.5"
CHOICE = "--compute_type f32_r --algo 0 --solution_index 0 --flags 0"


@pytest.fixture
def lines(tmp_path, monkeypatch, afresh):
    """Turns the log on, and gives a function that takes the lines written since it was last called."""
    path = tmp_path / "products.log"
    path.touch()
    monkeypatch.setattr(log, "PATH", str(path))
    with path.open() as file:
        yield lambda: file.read().splitlines()


@pytest.fixture
def logged(lines, monkeypatch):
    """The line of a product, and its options by name. It is not computed, which spares its compile."""
    monkeypatch.setattr(HostTarget, "prepare", lambda *_: lambda values, stream: None)

    def line_of(a, b, **options):
        tw.matmul(a, b, **options)
        (line,) = lines()
        return line

    return line_of


def options_in(line):
    command, _, comment = line.partition(" # ")
    options = (each.lstrip("-").partition(" ")[::2] for each in command.replace(" --", " -").split(" -")[1:])
    return dict(options) | ({"#": comment} if comment else {})


def assert_has(line, **expected):
    options = options_in(line)
    expected["#"] = expected.pop("note", None)
    assert {name: options.get(name) for name in expected} == {
        name: value if value is None else str(value) for name, value in expected.items()
    }


@pytest.mark.parametrize(
    ("function", "rest"),
    [
        ("gemm", f"-r f32_r {SIZES} --lda 22 --ldb 16 --beta -0.75 --ldc 22"),
        ("gemm_batched", f"-r f32_r {SIZES} --lda 22 --ldb 16 --beta -0.75 --ldc 22 --batch_count 3"),
        (
            "gemm_strided_batched",
            f"-r f32_r {SIZES} --lda 22 --stride_a 474 --ldb 16 --stride_b 348 --beta -0.75 --ldc 22 --stride_c 298 "
            "--batch_count 3",
        ),
        (
            "gemm_ex",
            f"{SIZES} --a_type f32_r --lda 22 --b_type f32_r --ldb 16 --beta -0.75 --c_type f32_r --ldc 22 "
            f"--d_type f32_r --ldd 23 {CHOICE}",
        ),
        (
            "gemm_batched_ex",
            f"{SIZES} --a_type f32_r --lda 22 --b_type f32_r --ldb 16 --beta -0.75 --c_type f32_r --ldc 22 "
            f"--d_type f32_r --ldd 23 --batch_count 3 {CHOICE}",
        ),
        (
            "gemm_strided_batched_ex",
            f"{SIZES} --a_type f32_r --lda 22 --stride_a 474 --b_type f32_r --ldb 16 --stride_b 348 --beta -0.75 "
            f"--c_type f32_r --ldc 22 --stride_c 298 --d_type f32_r --ldd 23 --stride_d 315 --batch_count 3 {CHOICE}",
        ),
    ],
)
@pytest.mark.parametrize("mode", ["host", "device"])
def test_a_blas_call_is_logged_as_rocblas_would_even_if_it_fails(lines, function, rest, mode):
    assert Call(CPU, function, trans="NT", mode=mode).status(a=None) == "invalid_pointer"
    assert lines() == [f"./rocblas-bench -f {function} {rest} --atomics_not_allowed"]


def test_a_quick_return_is_logged_with_its_modes_and_null_scalars(lines):
    call = Call(Backend("sim:gfx942"), "gemm", types=[c64] * 3, alpha=1 - 2j)
    call.handle.atomics_mode, call.handle.math_mode = "allowed", "xf32"
    call.run(m=0, beta=None, ldb=2**31)
    (line,) = lines()
    assert line.startswith("./rocblas-bench --api 1 -f gemm -r f32_c ")
    assert line.endswith(
        " --alpha 1 --alphai -2 --lda 22 --ldb 2147483648 --beta nan --ldc 22 --math_mode 1 --atomics_allowed"
    )


def test_what_comes_before_rocblas_s_logging_and_what_computes_nothing_are_not_logged(lines):
    call = Call(CPU, "gemm_ex")
    call.status(handle=None), call.status(compute_type="bf16_r"), call.solutions()
    tw.instances(*factors(4, 4, 4, f32))
    with contextlib.suppress(ValueError):
        tw.matmul(np.ones((2, 3)), np.ones((2, 3)))
    assert lines() == []


def test_a_linear_layer(logged):
    assert logged(*factors(5, 7, 9, f32, "NT")) == (
        "./rocblas-bench -f gemm -r f32_r --transposeA T --transposeB N -m 7 -n 5 -k 9 --alpha 1 --lda 9 --ldb 9 "
        "--beta 0 --ldc 7 --atomics_not_allowed"
    )
    assert logged(*factors(5, 7, 9, bf16, "NT"), bias=normal((7,), f32), activation="silu") == (
        "hipblaslt-bench --api_method c -m 7 -n 5 -k 9 --lda 9 --ldb 9 --ldc 7 --ldd 7 --stride_a 0 --stride_b 0 "
        "--stride_c 0 --stride_d 0 --alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 1 "
        "--bias_vector --bias_source d --a_type bf16_r --b_type bf16_r --c_type bf16_r --d_type bf16_r "
        "--scale_type f32_r --bias_type f32_r --compute_type f32_r --activation_type swish --any_stride"
    )


def replayed(line, a, b):
    """What a line computes from the memory that starts at each factor, as a batch of column-major matrices."""
    options = options_in(line)
    m, n, k, batch = (int(options.get(name, 1)) for name in ("m", "n", "k", "batch_count"))

    def operand(array, name, shape):
        letter, steps = options[f"transpose{name.upper()}"], (options.get(f"stride_{name}", 0), 1, options[f"ld{name}"])
        shape = shape if letter == "N" else shape[::-1]
        assert int(steps[2]) >= shape[0]
        stored = np.lib.stride_tricks.as_strided(array, (batch, *shape), [int(each) * array.itemsize for each in steps])
        return stored if letter == "N" else stored.mT

    return operand(a, "a", (m, k)) @ operand(b, "b", (k, n))


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("sizes", [(5, 7, 9), (1, 7, 9), (5, 1, 9), (5, 7, 1)])
def test_a_line_describes_the_memory_that_was_multiplied(logged, sizes, layout):
    m, n, k = sizes
    a, b = factors(m + 1, n + 2, k + 3, f64, layout, (2, 3))
    for left, right in ((a[..., :m, :k], b[..., :k, :n]), (a[0, :, :m, :k], b[0, 0, :k, :n])):
        line = logged(left, right)
        assert "#" not in line
        assert_product(replayed(line, right, left).mT.reshape((left @ right).shape), left, right)


def test_a_column_major_result_is_logged_as_it_is(logged):
    a, b = factors(5, 7, 9, f64, "TN")
    line = logged(a, b, out=np.empty((7, 6)).T[:5])
    assert_has(line, m=5, n=7, ldc=6, transposeA="N", transposeB="T")
    assert_product(replayed(line, a, b)[0], a, b)


A, B = factors(5, 7, 64, f32, "NT")


@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        (A[0], B, {}, {"m": 7, "n": 1, "k": 64}),
        (A[0], A[1], {}, {"m": 1, "n": 1, "k": 64}),
        (A[:, :0], B[:0], {}, {"m": 7, "n": 5, "k": 0}),
        (A[:0], B, {}, {"m": 7, "n": 0, "k": 64}),
        (A, B, {"alpha": 0}, {"k": 64, "alpha": 0, "lda": 64}),
        (A, B, {"c": A @ B}, {"f": "gemm", "beta": 1}),
        (A, B, {"c": A[:, :7], "beta": 0}, {"f": "gemm_ex", "beta": 0, "ldc": 64, "ldd": 7}),
        (A, B, {"c": A @ B, "alpha": np.array([0.5], f16), "beta": 1e-9}, {"alpha": 0.5, "beta": "1e-09"}),
        (A, B, {"c": 3}, {"beta": 1, "note": "c=number"}),
        (A[:, ::2], B[:32], {}, {"ldb": 64, "note": "b=strided"}),
        (A[::-1], B, {}, {"ldb": 64, "note": "b=strided"}),
        (A, B, {"math": "tf32"}, {"f": "gemm", "math_mode": 1}),
        (A, B, {"math": "ieee"}, {"math_mode": None, "note": "math=ieee"}),
        (A, B, {"math": "bf16"}, {"api_method": "c", "compute_type": "f32_bf16_r"}),
        (A.astype(f16), B.astype(f16), {}, {"f": "gemm_ex", "d_type": "f16_r", "compute_type": "f32_r"}),
        (A.astype("i1"), B.astype("i1"), {}, {"f": "gemm_ex", "d_type": "i32_r", "compute_type": "i32_r"}),
        (A.astype("i1"), B.astype("i1"), {"out_dtype": f32}, {"scale_type": "f32_r", "compute_type": "i32_r"}),
        (A.astype(c64), B.astype(c64), {"alpha": 2j}, {"r": "f32_c", "alpha": 0, "alphai": 2}),
        (A.astype(f16), B.astype(bf16), {}, {"a_type": "bf16_r", "b_type": "f16_r", "d_type": "f32_r"}),
        (A, B, {"activation": "gelu_tanh"}, {"activation_type": "gelu", "bias_vector": None}),
        (A, B, {"activation": "gelu"}, {"activation_type": "gelu", "note": "activation=erf"}),
        (A, B, {"bias": A[:, :1].astype(f16)}, {"bias_source": "b", "bias_type": "f16_r"}),
        (A, B, {"bias": A @ B}, {"bias_vector": "", "note": "bias=matrix"}),
        (A, B, {"bias": 1}, {"bias_vector": "", "note": "bias=number"}),
    ],
)
def test_each_option_is_logged_or_noted(logged, a, b, options, expected):
    assert_has(logged(a, b, **options), **expected)


def test_scales_and_packed_values(logged):
    def codes(rows, columns, scales, block, **options):
        return tw.Quantized(np.zeros((rows, columns), np.uint8), scales, block, **options)

    by_rows = codes(5, 64, np.ones((5, 1), f32), (1, -1), dtype="e4m3")
    whole = codes(7, 64, np.ones((), f32), None, dtype="e5m2")
    assert_has(logged(by_rows, whole.T), a_type="bf8_r", scaleA=1, b_type="f8_r", scaleB=2, d_type="bf16_r")
    packed = codes(7, 32, np.ones((7, 2), np.uint8), (1, 32))
    assert_has(logged(A, packed.T), a_type="f4_r", k=64, lda=64, scaleA=3, scaleB=None, note="scaleA=1x32:e8m0")


def test_torch_s_lazy_conjugate(logged):
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(x.astype(c64)) for x in (A, B))
    assert_has(logged(a, b.conj()), transposeA="C", transposeB="N")
    assert_has(logged(a.conj(), b), transposeA="T", transposeB="N", note="b=conjugated")


def test_every_run_of_a_plan_is_logged_and_making_it_is_not(logged, lines):
    plan = tw.plan(A, B, alpha=2)
    bound = plan.bind(A, B)
    assert lines() == []
    plan(A, B), bound(), bound(), plan(A, B, alpha=3)
    assert [options_in(line)["alpha"] for line in lines()] == ["2", "2", "2", "3"]


def test_threads_do_not_cut_into_each_other_s_lines(logged, lines):
    expected = logged(A, B)
    threads = [threading.Thread(target=lambda: [tw.matmul(A, B) for _ in range(100)]) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert lines() == [expected] * 400


@on(TORCH_GPU)
def test_a_scalar_on_a_gpu_is_not_waited_for(backend, lines):
    Call(backend, "gemm", mode="device").run().check()
    tw.matmul(put(backend, A), put(backend, B), alpha=put(backend, np.ones(1, f32)))
    by_blas, by_matmul = lines()
    assert_has(by_blas, alpha=2, beta=2, note="alpha=device beta=device")
    assert_has(by_matmul, alpha=2, beta=0, note="alpha=device")


def test_a_log_that_cannot_be_written_stops_the_product(lines, monkeypatch, tmp_path):
    monkeypatch.setattr(log, "PATH", str(tmp_path / "missing" / "products.log"))
    call = Call(CPU, "gemm")
    with pytest.raises(OSError, match="cannot append to TILEWRIGHT_LOG"):
        call.run()
    call.assert_untouched(call.c)


def test_the_variable_is_read_at_import_and_the_file_is_appended_to(tmp_path, monkeypatch):
    path = tmp_path / "products.log"
    path.write_text("earlier\n")
    monkeypatch.setenv("TILEWRIGHT_LOG", str(path))
    script = (
        "import numpy as np, tilewright as tw; print(tw.matmul(np.ones((19, 21), 'f4'), np.ones((21, 13), 'f4'))[0, 0])"
    )
    assert run_python(script) == "21.0\n"
    earlier, line = path.read_text().splitlines()
    assert earlier == "earlier"
    assert_has(line, m=13, n=19, k=21)
