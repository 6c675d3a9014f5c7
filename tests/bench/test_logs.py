"""Reading logs and tables of shapes."""

import random
import re

import pytest

from tilewright.bench.logs import reading
from tilewright.bench.logs.reading import LimitError

SGEMM = "./rocblas-bench -f gemm -r f32_r --transposeA T --transposeB N -m 7 -n 5 -k 9 --alpha -1 --lda 9 --ldb 11 --beta 1 --ldc 7"  # noqa: E501
SGEMM_RECORD = (
    "- { rocblas_function: \"rocblas_sgemm\", atomics_mode: atomics_allowed, transA: 'T', transB: 'N', M: 7, N: 5, "
    "K: 9, alpha: -1.0, lda: 9, ldb: 11, beta: 1.0, ldc: 7, call_count: 1 }"
)
SGEMM_TRACE = "rocblas_sgemm,T,N,7,5,9,-1,0x7f10,9,0x7f20,11,1,0x7f30,7,atomics_allowed"
FUSED = (
    "hipblaslt-bench --api_method c -m 8 -n 4 -k 6 --lda 6 --ldb 6 --ldc 8 --ldd 8  --stride_a 0 --stride_b 24 "
    "--stride_c 32 --stride_d 32 --alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 3 --scaleA 0 "
    "--bias_vector --bias_source d -r bf16_r --bias_type bf16_r --compute_type f32_r --solution_index -4 "
    "--activation_type gelu --any_stride --cold_iters 0 --iters 0"
)
FUSED_RECORD = (
    "- { function: matmul, M: 8, N: 4, K: 6, lda: 6, ldb: 6, : , : , stride_a: 0, transA: T, transB: N, "
    "batch_count: 3, gradient: false, bias_vector: true, bias_source: d, a_type: bf16_r, b_type: bf16_r, "
    "c_type: bf16_r, d_type: bf16_r, compute_type: c_f32_r, activation_type: gelu, any_stride: true, novelty: 0, "
    "kernel_name: Cijk_Alik, call_count: 1 }"
)
FUSED_TRACE = (
    "[2025-01-02 03:04:05][HIPBLASLT][77][Trace][rocblaslt_matmul] "
    "A=0x10 Adesc=[type=R_16BF rows=6 cols=8 ld=6 batch_count=3 batch_stride=0] "
    "B=0x20 Bdesc=[type=R_16BF rows=6 cols=4 ld=6 batch_count=3 batch_stride=24] "
    "C=0x30 Cdesc=[type=R_16BF rows=8 cols=4 ld=8 batch_count=3 batch_stride=32] "
    "D=0x30 Ddesc=[type=R_16BF rows=8 cols=4 ld=8 batch_count=3 batch_stride=32] "
    "computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transA=OP_T transB=OP_N epilogue=EPILOGUE_GELU_BIAS "
    "biasPointer=0x40] workSpace=0 workSpaceSizeInBytes=0 alpha=1 alphaVector=0 beta=0 stream=0"
)
LOG = "\n".join([SGEMM, SGEMM_RECORD, SGEMM_TRACE, FUSED, FUSED_RECORD, FUSED_TRACE, ""])
TABLE = "name,m,n,k,batch,dtype,layout,count\nqkv,32,3072,1024,1,bf16,NT,24\nheads,64,64,16,12,f16,NN,2\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "input").write_bytes(content if isinstance(content, bytes) else content.encode())
        return reading.read([str(path)])

    return read


def counts(log):
    assert not log.errors
    return {call: entry.count for call, entry in log.entries.items()}


def only(log):
    (call,) = counts(log)
    return call


def test_bench_profile_and_trace_lines_of_one_call_merge(read):
    (plain, thrice), (fused, also_thrice) = counts(read(LOG)).items()
    assert thrice == also_thrice == 3
    assert (str(plain), plain.extras, plain.a_type) == ("7x5x9 f32 TN", "alpha=-1 beta=1 ldb=11", "f32_r")
    assert (str(fused), fused.extras, fused.bias) == ("8x4x6*3 bf16 TN", "bias gelu_tanh stride_a=0", "m")


@pytest.mark.parametrize(
    ("pasted", "count"),
    [
        (f"me@box:~/build$ {SGEMM}", 1),
        (f"[root@box build]# ROCBLAS_LAYER=2 /opt/rocm/bin/{SGEMM} -i 10 2>&1 | tee out.txt", 1),
        (f"     42 {SGEMM} > /dev/null", 42),
        (f"26 Dec 07:20:01 [rank0]: {SGEMM} # source=tensile kernel=Cijk", 1),
        (f"\x1b[1;32m$\x1b[0m {SGEMM}\r\n", 1),
        (f"Try `{SGEMM}` and see what it says.", 1),
        (SGEMM.replace(" --alpha", " \\\r\n>   --alpha").replace(" -f", " \\\n\t-f"), 1),
        (SGEMM.replace("./rocblas-bench", '"${BENCH}"') + " --device $GPU", 1),
        (f"{SGEMM} && {SGEMM}; {SGEMM}{SGEMM}", 4),
        (f'"{SGEMM}";;', 1),
        (SGEMM.replace(" ", ";"), 1),
        ("  3 " + SGEMM_RECORD.replace("call_count: 1", "call_count: 5"), 15),
        (SGEMM_RECORD.replace(" M:", "\n    M:"), 1),
        (SGEMM_TRACE.replace(",T,N,", ",112,111,"), 1),
    ],
)
def test_a_line_is_found_as_people_paste_it(read, pasted, count):
    assert counts(read(pasted)) == {only(read(SGEMM)): count}


@pytest.mark.parametrize(
    "line",
    [
        f"# {SGEMM}",
        f"   2 #{SGEMM}",
        f"// {SGEMM_RECORD}",
        "./rocblas-bench -f gemv -m 4 -n 4",
        "./rocblas-bench --yaml problems.yaml",
        "rocblas-bench INFO: lda < min_lda, set lda = 200",
        "Run ./rocblas-bench -f gemm to see the defaults",
        "The tool `rocblas-bench -f gemm` takes many options",
        "python3 sweep.py -b $ROCBLAS_BENCH -f gemm",
        '- { rocblas_function: "rocblas_saxpy", N: 4, call_count: 2 }',
        '{"function": "matmul", "level": "info"}',
        "rocblas_sgemm, rocblas_dgemm, and others",
        "transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us",
    ],
)
def test_what_is_no_gemm_call_is_skipped_and_counted(read, line):
    log = read(f"{line}\n\nN,N,1,2,3,1,1,0,3,1, 9.5, 1.5\n")
    assert (counts(log), log.skipped) == ({}, 2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (SGEMM.replace("-m 7", "-m $m"), "m is '$m'"),
        (SGEMM.replace("-m 7", "-m $(touch x)"), "shell variables are not expanded|unexpected 'x'"),
        (SGEMM.replace("-m 7", "-m -7"), "m is '-7'"),
        (SGEMM.replace("-m 7", "-m 7" + "0" * 30), "whole number"),
        (SGEMM.replace("5 -k", "5-k"), "unexpected '9' after '-n 5-k'"),
        (SGEMM.replace("-f", "\u2013f"), "unexpected"),
        (f"{SGEMM} --ldc", "--ldc needs a value"),
        (f"{SGEMM} --frobnicate", "unknown option '--frobnicate'"),
        (f"{SGEMM} --alpha 1e39", "cannot hold"),
        (f"{SGEMM} -r c --alphai 1e39", "alphai is 1e.39, which"),
        (f"{SGEMM} -r bf16_r", "compute_type bf16_r is not supported"),
        (f"{SGEMM} -f gemm_ex3", "'gemm_ex3' is not supported"),
        (f"{FUSED} --stride_d 8", "results overlap"),
        (f"{FUSED} --scaleD --gradient", "--gradient is not supported"),
        (SGEMM_RECORD[:-20], "cut short"),
        (SGEMM_RECORD.replace("M:", "MM:"), "unknown key 'mm'"),
        (SGEMM_RECORD.replace("M: 7", "M: 1..999999999999"), "limit of 4,096"),
        (SGEMM_TRACE.replace(",0x7f10", ""), "ldb is|lda is|has 13 arguments"),
        (FUSED_TRACE.replace("GELU_BIAS", "DGELU"), "'EPILOGUE_DGELU' is not supported"),
        (FUSED_TRACE[:200], "incomplete"),
        (SGEMM + " " * (64 << 10) + "-i 1", "limit of 64 KiB"),
        (SGEMM + " \\\n" + f"-i {'1' * 40_000} \\\n" + f"-j {'1' * 40_000}", "limit of 64 KiB"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_gemm_line_that_cannot_be_read_is_reported_and_the_rest_are_kept(read, line, cause):
    log = read(f"loading\n\n{line}\n{SGEMM_TRACE}\n")
    (error,) = log.errors
    assert re.search(f"input:3: .*({cause.replace('$', '.')})", error)
    assert [entry.count for entry in log.entries.values()] == [1]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rocblas-bench -f gemm -m 64", {"n": 128, "lda": 128, "a_type": "f32_r", "batch": 1}),
        ("rocblas-bench -f gemm_ex -r h --batch_count 5 -k 200", {"compute_type": "f16_r", "batch": 1, "ldb": 200}),
        ("rocblas-bench -f gemm_strided_batched -m 256 --batch 2", {"stride_a": 16384, "stride_d": 32768}),
        ("rocblas-bench -f gemm_strided_batched -m 8 --stride_c 8 --batch 16", {"stride_d": 8, "ldd": 128}),
        ("rocblas-bench -f gemm_ex -m 8 --flags 4 --alpha nan", {"notes": "flags=fp16_alt_impl", "alpha": 0}),
        ("rocblas-bench -f gemm -r c --alphai 2 --math_mode 1", {"alpha": 1 + 2j, "math": "default"}),
        ("rocblas_zgemm_batched_64,C,N,2,3,4,(1,-2),0x1,4,0x2,4,(0,0),0x3,2,6", {"alpha": 1 - 2j, "batch": 6}),
        ("- {rocblas_function: gemm_strided_batched, transA: N, transB: T, M: 3, batch_count: 2}", {"stride_a": 384}),
        ("hipblaslt-bench -m 4 --stride_a 0 --batch_count 2", {"stride_a": 512, "lda": 4, "d_type": "f16_r"}),
        ("hipblaslt-bench -r f32_r --compute_type xf32_r", {"math": "tf32"}),
        ("hipblaslt-bench --a_type f8_r --scaleA v --bias_vector --bias_source b", {"scale_a": "vector", "bias": "n"}),
    ],
)
def test_what_a_line_leaves_out_is_as_in_its_tool(read, line, expected):
    assert expected.items() <= only(read(line))._asdict().items()


def test_a_call_on_pointer_arrays_shows_every_leading_dimension_that_is_padded(read):
    call = only(read("rocblas-bench -f gemm_batched_ex -m 8 --lda 9 --ldc 8 --ldd 10 --batch_count 2"))
    assert call.extras == "pointers lda=9 ldd=10"


def test_lists_and_ranges_in_a_record_give_every_combination(read):
    log = read(SGEMM_RECORD.replace("M: 7", "M: [1, 3..7..2]").replace("N: 5", "N: 1..2"))
    assert [(call.m, call.n) for call in counts(log)] == [(m, n) for m in (1, 3, 5, 7) for n in (1, 2)]


RESAVED = {
    "semicolons": lambda text: text.replace(",", ";").replace("\n", ";;\n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "upper": str.upper,
    "blank rows": lambda text: text.replace("\n", "\n\n,,,\n \n"),
    "title": lambda text: f"Größen, 2 runs\n\n{text}Total,96,3136,1040\n".encode("cp1252"),
    "old line ends": lambda text: text.replace("\n", "\r"),
}


@pytest.mark.parametrize("text", [LOG, TABLE], ids=["log", "table"])
@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_a_file_as_users_save_it_gives_the_same_problems(read, text, resave):
    assert counts(read(resave(text))) == counts(read(text)) != {}


@pytest.mark.parametrize(
    "text",
    [
        'K ,"N",M,Batch Size,Type,Layout,Calls\n"1,024", "3072" ,32.0,,bfloat16,nt,24\n16,64,64,12,half,,2',
        "| m | n | k | batch | dtype | layout | count |\n|---|---|---|\n|32|3072|1024|1|bf16|NT|24|\n|64|64|16|12|f16|NN|2|",  # noqa: E501
        TABLE.replace(",", "\t").replace("qkv", '"two\nlines"').replace("heads", "# gone\t1\t2\t3\nheads"),
    ],
)
def test_a_table_may_be_laid_out_in_other_ways(read, text):
    assert counts(read(text)) == counts(read(TABLE))


def test_a_table_is_row_major_unless_it_has_the_vendors_operations(read):
    rows, columns = only(read("m,n,k,layout\n5,7,9,NT")), only(read("transA,transB,M,N,K\nT,N,7,5,9"))
    assert (rows.m, rows.order, columns.m, columns.order) == (5, "row", 7, "column")
    assert rows.case() == columns.case()
    assert str(rows.case()) == "5x7x9 f32 NT"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("m;n;k\n1.024;2;3", "2: m is '1.024'"),
        ("m,n,k\n1,024,2,3", "2: this row has 4 cells"),
        ("m,n,k\n1,,3", "2: n is missing"),
        ("m,n,k,lda\n1,2,3,2", "2: lda is 2, but each stored row has 3"),
        ("m,n,k,dtype\n1,2,3,f24", "2: dtype is 'f24'"),
        ('m,n,k,name\n1,2,3,"open\n4,5,6,x', "2: the quotes"),
        ("m,n,k,alpha\n1,2,3,NaN", "2: alpha is 'nan'"),
        ("m,n,k,K\n1,2,3,4", "1: two columns give k"),
    ],
)
def test_a_row_that_is_in_doubt_is_reported(read, text, cause):
    log = read(text)
    assert cause in log.errors[0]
    assert not log.entries


def test_columns_that_are_not_read_are_named(read):
    assert list(read("m,n,k,bacth\n1,2,3,4").ignored_columns) == ["bacth"]


def test_input_past_a_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_PROBLEMS", 2)
    assert len(counts(read(LOG))) == 2
    with pytest.raises(LimitError, match="input:8: there are more than 2 distinct problems"):
        read(LOG + TABLE)
    with pytest.raises(LimitError, match="this is no log"):
        read(b"x" * (17 << 20))


def test_only_the_first_errors_are_kept(read):
    log = read(f"{SGEMM} -m x\n" * 150)
    assert (log.unreadable, len(log.errors)) == (150, reading.MAX_REPORTED)


def test_mangled_input_raises_nothing_and_what_is_read_makes_a_case(read):
    chance, source = random.Random(0), LOG + TABLE
    pieces = [*re.findall(r"\w+|\W", source), *"\\\0\"'#$()`|{}[]\n\u0663\u00b2\u0130", "..", "nan", "inf", "9" * 5000]
    found = unreadable = 0
    for _ in range(400):
        parts = re.findall(r"\w+|\W", source)
        for _ in range(12):
            at = chance.randrange(len(parts))
            parts[at : at + chance.randrange(3)] = chance.choices(pieces, k=chance.randrange(3))
        log = read("".join(parts))
        found += sum(call.case().traffic >= 0 for call in log.entries)
        unreadable += log.unreadable
    assert min(found, unreadable) > 400


@pytest.mark.parametrize(
    ("name", "problems", "calls", "skipped", "unreadable"),
    [
        ("awkward.log", 8, 8, 3, [6, 8, 11, 12, 13, 14, 18, 19]),
        ("bert_profile.yaml", 24, 5643, 0, []),
        ("counted.log", 8, 16, 0, []),
        ("dlrm_bf16.log", 40, 40, 0, []),
        ("dlrm_f32.log", 44, 44, 0, []),
        ("hipblaslt_profile.yaml", 1, 1, 0, []),
        ("hipblaslt_qwen3.log", 16, 18, 0, []),
        ("pasted_from_docs.log", 22, 24, 0, []),
        ("typed_yaml_lines.log", 18, 18, 0, []),
    ],
)
def test_amds_logs(test_data, name, problems, calls, skipped, unreadable):
    log, lines = reading.read([str(path := test_data / "logs" / name)]), path.read_text().splitlines()
    assert (len(log.entries), sum(each.count for each in log.entries.values())) == (problems, calls)
    assert (log.skipped, [int(re.search(r":(\d+): ", each)[1]) for each in log.errors]) == (skipped, unreadable)
    for call, entry in log.entries.items():
        written = [re.search(rf"(?: -{x} |\b{x.upper()}'?: +)(\d+)", lines[entry.line - 1]) for x in "mnk"]
        assert [call.m, call.n, call.k] == [int(each[1]) if each else 128 for each in written]
