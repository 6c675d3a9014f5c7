/* Pointer arrays, device scalars and 64-bit sizes through a handle. With -DCUDA it runs on a card, through the driver's
 * own functions, and then again in a captured graph. Otherwise the host's memory stands for the device's. */
#include <assert.h>
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tilewright.h>

#define CHECK(call) ((call) == tilewright_status_success || (puts(tilewright_last_error()), exit(1), 0))

#ifdef CUDA
enum { M = 200, N = 136, K = 4100, BATCH = 3 };
static void *driver, *stream;
#define CU(name, ...) assert(!((int (*)())dlsym(driver, name))(__VA_ARGS__))

static void start(void) {
    void *context;
    assert((driver = dlopen("libcuda.so.1", RTLD_NOW)));
    CU("cuInit", 0);
    CU("cuDevicePrimaryCtxRetain", &context, 0);
    CU("cuCtxSetCurrent", context);
    CU("cuStreamCreate", &stream, 1);
}

static void copy(void *to, const void *from, size_t size) {
    CU("cuCtxSynchronize", 0);
    CU("cuMemcpy", to, from, size);
    CU("cuCtxSynchronize", 0);
}

static void *allocate(size_t size) {
    void *block;
    CU("cuMemAlloc_v2", &block, size);
    return block;
}
#else
enum { M = 20, N = 12, K = 40, BATCH = 3 };
static void *stream;
#define start()
#define copy memcpy
#define allocate malloc
#endif

static float a[BATCH][M * K], b[BATCH][K * N], c[BATCH][M * N], *on_device[3][BATCH], **tables, *scalars;
static tilewright_handle handle;

static void *sent(const void *from, size_t size) {
    void *block = allocate(size);
    copy(block, from, size);
    return block;
}

static void multiply(void) {
    CHECK(tilewright_sgemm_batched_64(handle, tilewright_operation_transpose, tilewright_operation_none, M, N, K, scalars,
                                      (const float *const *)tables, K, (const float *const *)tables + BATCH, K,
                                      scalars + 1, tables + 2 * BATCH, M, BATCH));
}

/* Small integers keep every sum exact. */
static void check(float alpha, float beta) {
    static float found[M * N];
    for (int p = 0; p < BATCH; p++) {
        copy(found, on_device[2][p], sizeof found);
        for (int at = 0; at < M * N; at++) {
            double sum = 0;
            for (int k = 0; k < K; k++) sum += a[p][at % M * K + k] * b[p][at / M * K + k];
            assert(found[at] == (c[p][at] = alpha * sum + (beta ? beta * c[p][at] : 0)));
        }
    }
}

int main(void) {
    start();
    signal(SIGINT, SIG_DFL);
    for (int p = BATCH; p--;) {
        for (int i = 0; i < M * K; i++) a[p][i] = rand() % 7 - 3;
        for (int i = 0; i < K * N; i++) b[p][i] = rand() % 7 - 3;
        for (int i = 0; i < M * N; i++) c[p][i] = NAN;
        on_device[0][p] = sent(a[p], sizeof *a), on_device[1][p] = sent(b[p], sizeof *b);
        on_device[2][p] = sent(c[p], sizeof *c);
    }
    tables = sent(on_device, sizeof on_device), scalars = sent((float[]){2, 0}, 8);
    CHECK(tilewright_create_handle(&handle));
    CHECK(tilewright_set_stream(handle, stream));
    CHECK(tilewright_set_pointer_mode(handle, tilewright_pointer_mode_device));
    multiply(), check(2, 0);
    copy(scalars, (float[]){1, -2}, 8);
    multiply(), check(1, -2);
#ifdef CUDA
    void *graph, *ready;
    CU("cuStreamBeginCapture_v2", stream, 0);
    multiply();
    CU("cuStreamEndCapture", stream, &graph);
    CU("cuGraphInstantiateWithFlags", &ready, graph, 0L);
    for (float beta = 0; beta < 2; beta++) {
        copy(scalars, (float[]){3, beta}, 8);
        CU("cuGraphLaunch", ready, stream);
        check(3, beta);
    }
#endif
    tilewright_status status = tilewright_sgemm(handle, 111, 111, M, N, K, scalars, NULL, M, NULL, K, scalars + 1, NULL, M);
    assert(status == tilewright_status_invalid_pointer);
    assert(signal(SIGINT, SIG_DFL) == SIG_DFL); /* Python has not taken Ctrl-C */
    CHECK(tilewright_destroy_handle(handle));
    puts("right");
    return 0;
}
