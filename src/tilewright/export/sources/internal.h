/* What the library's parts share. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "generated.h"
#include "tilewright.h"

#define PUBLIC __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { N = tilewright_operation_none, T = tilewright_operation_transpose, C = tilewright_operation_conjugate_transpose };
enum { GO_ON = tilewright_status_continue };

struct tilewright_handle_ {
    int64_t device, pointer_mode, math_mode, atomics_mode;
    void *stream;
    bool has_xf32;
};

/* A number of any type, as its two parts. */
typedef double Number[2];

/* One product on the CPU. Its results are those whose column, less their row, is from `lowest` to `highest`. */
typedef struct {
    int64_t m, n, k, lda, ldb, ldc, ldd, lowest, highest, real_diagonal;
    const char *a, *b, *c, *d;
    Number alpha, beta;
} Product;

/* A product, cut up for a kernel. */
typedef struct {
    const Product *product;
    int64_t tile[2], pitch, splits;
    void *partials, *counters;
} Work;

/* It runs one of a launch's workgroups. */
typedef void Body(const void *arguments, void *scratch, int64_t group, int64_t groups, const int32_t *cancelled);

/* As `CompiledKernel` in kernels.py. */
typedef struct {
    Body *body; /* of a `Work`; null if the variant has no such kernel */
    int32_t index;
    int64_t grain[2], tile[2];
    int stretches;
    bool can_split;
} Kernel;

typedef struct {
    Kernel packed, shallow, few_rows, few_columns, unpacked;
    int64_t factor_bytes, result_bytes, sum_bytes, most_unpacked_k;
    double flop_seconds;
    int64_t type, trans_a, trans_b;
} Variant;

/* As `_Request` in server.py. */
typedef struct {
    Call call;
    int64_t wish, device, pointer_mode, math_mode;
    void *stream;
    Number scalars[2];
    const char *target;
    void *table;
    int64_t table_bytes;
    int64_t (*launch)(const void *table, void *values, void *stream);
    int64_t solution_count;
    int32_t solutions[MOST_SOLUTIONS];
    char cause[CAUSE_BYTES];
} Request;

/* handle.c */
int fail(int status, const char *cause, ...) __attribute__((format(printf, 2, 3)));
int submit(tilewright_handle handle, Call *call, tilewright_int *solutions, tilewright_int *count);
/* rules.c */
int check_types(const Call *call, bool of_operands);
int check_sizes(const Call *call);
int check_operands(const Call *call, const Number *scalars);
/* kernels.c */
const Variant *variant_for(int64_t factors, int64_t results, int64_t trans_a, int64_t trans_b);
/* cpu.c */
extern bool has_instruction_set;
void multiply(const Variant *variant, const Kernel *forced, const Product *product, void *scratch);
int run_on_cpu(const Call *call, const Number *scalars, tilewright_int *solutions, tilewright_int *count);
/* threads.c */
extern __thread void *own_scratch __attribute__((tls_model("initial-exec"))); /* null before a thread's first product */
int64_t threads_for(double seconds);
void run_groups(Body *body, const void *arguments, int64_t groups, int64_t threads);
/* device.c */
int open_device(tilewright_handle handle);
int run_on_device(tilewright_handle handle, const Call *call, const Number *scalars, tilewright_int *solutions,
                  tilewright_int *count);
/* log.c */
extern bool is_logging;
void log_call(const Call *call, const struct tilewright_handle_ *handle, const Number *scalars);

static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static inline bool is_zero(const Number x) { return x[0] == 0 && x[1] == 0; }

static inline bool is_one(const Number x) { return x[0] == 1 && x[1] == 0; }

static inline bool is_complex(int64_t type) {
    return type == tilewright_datatype_f32_c || type == tilewright_datatype_f64_c;
}

/* syrk and herk have A for B, under the opposite operation. */
static inline int64_t opposite(int64_t routine, int64_t operation) {
    return operation != N ? N : routine == HERK ? C : T;
}

/* Make a product one of the triangle that a call wants, or of the whole. */
static inline void set_domain(Product *p, int64_t routine, int64_t uplo) {
    bool is_whole = routine == GEMM, is_upper = uplo == tilewright_fill_upper;
    p->lowest = is_whole || !is_upper ? -p->m : 0;
    p->highest = is_whole || is_upper ? p->n : 0;
    p->real_diagonal = routine == HERK ? 0 : p->m + p->n + 64;
}

/* The mode of the floating-point unit. Products keep subnormals and round to nearest, whatever the program has set. */
#ifdef __x86_64__
enum { IEEE_MODE = 0x1F80, STICKY_FLAGS = 0x3F };
static inline uint64_t get_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_mode(uint64_t mode) { __asm__ volatile("ldmxcsr %0" ::"m"((uint32_t){mode}) : "memory"); }
#else
enum { IEEE_MODE = 0, STICKY_FLAGS = 0 };
static inline uint64_t get_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#endif

static inline uint64_t enter_ieee_mode(void) {
    uint64_t mode = get_mode();
    if ((mode & ~STICKY_FLAGS) != IEEE_MODE) set_mode(IEEE_MODE);
    return mode;
}

static inline void restore_mode(const uint64_t *mode) {
    if ((*mode & ~STICKY_FLAGS) != IEEE_MODE) set_mode(*mode);
}

/* Until the end of the block. */
#define IN_IEEE_MODE uint64_t callers_mode __attribute__((cleanup(restore_mode), unused)) = enter_ieee_mode()
