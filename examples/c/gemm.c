/* rocBLAS's sgemm under Tilewright's prefix, and the standard cblas_dgemm. For a library that was exported for the CPU:
 *
 *     cc gemm.c $(PKG_CONFIG_PATH=DIR/lib/pkgconfig pkg-config --cflags --libs tilewright) && ./a.out
 */
#include <stdio.h>
#include <tilewright.h>

/* As in cblas.h */
void cblas_dgemm(int order, int trans_a, int trans_b, int m, int n, int k, double alpha, const double *a, int lda,
                 const double *b, int ldb, double beta, double *c, int ldc);

int main(void) {
    const float a[] = {1, 2, 3, 4, 5, 6}, alpha = 1, beta = 0; /* 2 by 3, column by column */
    float c[4];

    tilewright_handle handle;
    tilewright_status status = tilewright_create_handle(&handle);
    if (status == tilewright_status_success)
        status = tilewright_sgemm(handle, tilewright_operation_none, tilewright_operation_transpose, 2, 2, 3, &alpha, a,
                                  2, a, 2, &beta, c, 2);
    if (status != tilewright_status_success) {
        fprintf(stderr, "%s: %s\n", tilewright_status_to_string(status), tilewright_last_error());
        return 1;
    }
    tilewright_destroy_handle(handle);
    printf("%g %g %g %g\n", c[0], c[1], c[2], c[3]);

    const double x[] = {1, 2, 3, 4}; /* 2 by 2, row by row */
    double square[4];
    cblas_dgemm(101, 111, 111, 2, 2, 2, 1, x, 2, x, 2, 0, square, 2);
    printf("%g %g %g %g\n", square[0], square[1], square[2], square[3]);
    return 0;
}
