/* What c_speed.py runs: `c_speed ROUTINE N...` prints the least time, in seconds, of each size. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void dgemm_(char *, char *, int *, int *, int *, double *, double *, int *, double *, int *, double *, double *, int *);
void dgetrf_(int *, int *, double *, int *, int *, int *);
void dpotrf_(char *, int *, double *, int *, int *, size_t);

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

int main(int count, char **words) {
    for (char **size = words + 2, *routine = words[1]; *size; size++) {
        int n = atoi(*size), *pivots = malloc(n * sizeof(int)), info = 0, is_gemm = !strncmp(routine, "dgemm", 5);
        size_t bytes = sizeof(double) * n * n;
        double *a = malloc(bytes), *b = malloc(bytes), *c = malloc(bytes), one = 1, zero = 0, least = 1e9;
        for (int i = 0; i < n * n; i++) a[i] = drand48() - 0.5, b[i] = drand48() - 0.5;
        for (int i = 0; routine[1] == 'p' && i < n; i++) a[i * n + i] = n;
        int calls = is_gemm ? 1 + 3e6 / (1e3 + 1.0 * n * n * n) : 1, turn = 0;
        for (double end = now() + (is_gemm ? 0.02 : 0.2); turn < 3 || now() < end; turn++) {
            memcpy(c, a, bytes);
            double start = now();
            for (int call = 0; is_gemm && call < calls; call++)
                dgemm_(routine + 6, routine + 7, &n, &n, &n, &one, a, &n, b, &n, &zero, c, &n);
            if (!strcmp(routine, "dgetrf")) dgetrf_(&n, &n, c, &n, pivots, &info);
            if (!strncmp(routine, "dpotrf", 6)) dpotrf_(routine + 7, &n, c, &n, &info, 1);
            double seconds = (now() - start) / calls;
            if (turn && seconds < least) least = seconds;
        }
        printf("%g\n", least);
        free(a), free(b), free(c), free(pivots);
        if (info) return 1;
    }
    return 0;
}
