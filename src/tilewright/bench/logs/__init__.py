"""Reading workloads: the logs of rocBLAS and hipBLASLt, and tables of shapes. Nothing in them is ever executed.

    bench lines   ROCBLAS_LAYER=2, HIPBLASLT_LOG_MASK=32, TILEWRIGHT_LOG    ./rocblas-bench -f gemm -r f32_r -m 7 ...
    profiles      ROCBLAS_LAYER=4, HIPBLASLT_LOG_MASK=64 or 128             - { rocblas_function: "rocblas_sgemm", ... }
    traces        ROCBLAS_LAYER=1, HIPBLASLT_LOG_MASK=2                     rocblas_sgemm,N,T,7,...

What a line leaves out is as in its tool. A profile writes 2 for any scalar but 0, 1 and -1, and is replayed as written.
"""
