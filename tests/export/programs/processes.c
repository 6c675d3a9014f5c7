/* The library among threads, OpenMP, forks, exits, other floating-point modes and a want of memory. It prints the
 * threads that the process has after each stage. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

void cblas_dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int, double, double *, int);

enum { N = 260 };
static double a[N * N], results[8][N * N];

static void *multiply(void *given) {
    double *c = given;
    for (int i = 0; i < N * N; i++) c[i] = __builtin_nan("");
    cblas_dgemm(102, 111, 111, N, N, N, 1, a, N, a, N, 0, c, N);
    for (int i = 0; i < N * N; i++) assert(c[i] == 4 * N);
    return NULL;
}

static void *keep_multiplying(void *c) {
    for (;;) multiply(c);
    return NULL;
}

static void multiply_at_exit(void) { multiply(results[0]), puts("exit"); }

static int threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = -2;
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

static void in_child(void (*work)(void)) {
    int status;
    pid_t child = fork();
    if (!child) alarm(60), work(), _exit(0);
    assert(waitpid(child, &status, 0) == child && status == 0);
}

static void once(void) { multiply(results[0]); }

static void without_memory(void) {
    assert(!setrlimit(RLIMIT_AS, &(struct rlimit){0, 0}));
    once();
}

static void in_another_mode(void) {
    double tiny = 0x1p-1060, large = 0x1p1000, c;
    fesetround(FE_UPWARD);
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#endif
    cblas_dgemm(102, 111, 111, 1, 1, 1, 1, &tiny, 1, &large, 1, 0, &c, 1);
    assert(c == 0x1p-60 && fegetround() == FE_UPWARD);
#ifdef __x86_64__
    assert((__builtin_ia32_stmxcsr() & 0xE040) == 0xC040);
#endif
}

int main(void) {
    atexit(multiply_at_exit);
    for (int i = 0; i < N * N; i++) a[i] = 2;
    in_child(without_memory);
    in_child(in_another_mode);

#pragma omp parallel for num_threads(2)
    for (int i = 0; i < 4; i++) multiply(results[i]);
    printf("%d\n", threads());
    once();
    printf("%d\n", threads());

    pthread_t others[4];
    for (int i = 0; i < 4; i++) pthread_create(others + i, NULL, i ? multiply : keep_multiplying, results[4 + i]);
    for (int i = 1; i < 4; i++) pthread_join(others[i], NULL);
    for (int i = 0; i < 10; i++) in_child(once);
    return 0; /* while one thread is still at it */
}
