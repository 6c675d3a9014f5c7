/* The standard BLAS's own rules, and its way of reporting an error. It is inlined into each symbol of standard.c. */
#include "small.h"

#include <dlfcn.h>
#include <stdio.h>

enum { ROW_MAJOR = 101, COLUMN_MAJOR = 102 };
#define FORTRAN INT64_MIN /* in place of an order, and no int that a caller could pass */

typedef struct {
    const char *in_fortran, *in_c;
    int64_t routine, type;
    struct {
        int uplo, trans_a, trans_b, m, n, k, lda, ldb, ldc;
    } places; /* in Fortran's list of arguments, from 1; 0 for one that it lacks */
} Routine;

typedef struct {
    int64_t uplo, trans_a, trans_b, m, n, k, lda, ldb, ldc;
    const void *a, *b, *c;
    Number alpha, beta;
} Arguments;

/* The program's own handlers, or those of its BLAS. Netlib's C handler swaps some places while its flag is set. */
extern PUBLIC void xerbla_(const char *, const void *, size_t) __attribute__((weak));
extern PUBLIC void xerbla_64_(const char *, const void *, size_t) __attribute__((weak));
extern PUBLIC void cblas_xerbla(int, const char *, const char *, ...) __attribute__((weak));
extern PUBLIC int RowMajorStrg __attribute__((weak));

__attribute__((cold)) static void report(const Routine *r, int64_t order, size_t integer_bytes, int64_t place) {
    __typeof__(&xerbla_) handler = integer_bytes == 8 && xerbla_64_ ? xerbla_64_ : xerbla_;
    if (order != FORTRAN && cblas_xerbla) {
        if (&RowMajorStrg) RowMajorStrg = 0;
        cblas_xerbla(place, r->in_c, "");
    } else if (order == FORTRAN && handler) {
        handler(r->in_fortran, &place, __builtin_strlen(r->in_fortran)); /* which may read half of it */
    } else {
        const char *name = order == FORTRAN ? r->in_fortran : r->in_c;
        fprintf(stderr, " ** On entry to %s parameter number %d had an illegal value\n", name, (int)place);
    }
}

__attribute__((cold)) static void give_up(void) {
    fputs("tilewright: this processor lacks " INSTRUCTION_SET " and the program has no other BLAS, so a product was "
          "not computed: export the library on this machine\n", stderr);
    if (xerbla_) xerbla_("TILEWRIGHT", &(int64_t){0}, 10);
}

/* On a processor that the kernels were not made for, the program's own BLAS does the work. */
__attribute__((cold)) static void *next_symbol(const char *name) { return dlsym(RTLD_NEXT, name) ?: (void *)give_up; }

static inline int64_t operation_of(const char *letter) {
    return (*letter | 32) == 'n' ? N : (*letter | 32) == 't' ? T : (*letter | 32) == 'c' ? C : 0;
}

static inline int64_t fill_of(const char *letter) {
    return (*letter | 32) == 'u' ? tilewright_fill_upper : (*letter | 32) == 'l' ? tilewright_fill_lower : 0;
}

/* The place of the first argument that is wrong, or 0. */
static inline int first_wrong(const Routine *r, bool by_rows, const Arguments *x) {
    int64_t banned = !is_complex(r->type) || r->routine < SYRK ? 0 : r->routine == SYRK ? C : T;
    if (r->places.uplo && x->uplo != tilewright_fill_upper && x->uplo != tilewright_fill_lower) return r->places.uplo;
    if (x->trans_a < N || x->trans_a > C || x->trans_a == banned) return r->places.trans_a;
    if (x->trans_b < N || x->trans_b > C) return r->places.trans_b;
    if (x->m < 0 && r->places.m) return r->places.m;
    if (x->n < 0) return r->places.n;
    if (x->k < 0) return r->places.k;
    if (x->lda < MAX((x->trans_a == N) != by_rows ? x->m : x->k, 1)) return r->places.lda;
    if (x->ldb < MAX((x->trans_b == N) != by_rows ? x->k : x->n, 1)) return r->places.ldb;
    return x->ldc < MAX(by_rows ? x->n : x->m, 1) ? r->places.ldc : 0;
}

__attribute__((cold)) static void log_standard(const Routine *r, Arguments x) {
    Call call = {r->routine, .uplo = x.uplo, x.trans_a, x.trans_b, x.m, x.n, x.k, 1, x.lda, x.ldb, x.ldc, .compute_type = r->type};
    log_call(&call, &(struct tilewright_handle_){0}, (Number[]){{x.alpha[0], x.alpha[1]}, {x.beta[0], x.beta[1]}});
}

__attribute__((always_inline)) static inline void serve_standard(const Routine *r, int64_t order, size_t integer_bytes, Arguments x) {
    if (order != FORTRAN && order != ROW_MAJOR && order != COLUMN_MAJOR) return report(r, order, integer_bytes, 1);
    if (r->routine >= SYRK) x.trans_b = opposite(r->routine, x.trans_a);
    int place = first_wrong(r, order == ROW_MAJOR, &x);
    if (place) return report(r, order, integer_bytes, place + (order != FORTRAN));
    if (order == ROW_MAJOR) /* Cᵀ = Bᵀ Aᵀ */
        x = (Arguments){tilewright_fill_upper + tilewright_fill_lower - x.uplo, x.trans_b, x.trans_a, x.n, x.m, x.k, x.ldb, x.lda, x.ldc,
                        x.b, x.a, x.c, {x.alpha[0], x.alpha[1]}, {x.beta[0], x.beta[1]}};
    if (is_logging) log_standard(r, x);
    Product p = {x.m, x.n, x.k, x.lda, x.ldb, x.ldc, x.ldc, 0, 0, 0, x.a, x.b, x.c, x.c,
                 {x.alpha[0], x.alpha[1]}, {x.beta[0], x.beta[1]}};
    if (r->routine == GEMM && !is_zero(p.alpha) && multiply_small(r->type, x.trans_a, x.trans_b, &p, own_scratch)) return;
    if (!p.k || is_zero(p.alpha)) p.k = p.alpha[0] = p.alpha[1] = 0;
    if (!p.m || !p.n || (!p.k && is_one(p.beta))) return;
    set_domain(&p, r->routine, x.uplo);
    multiply(variant_for(r->type, r->type, x.trans_a, x.trans_b), NULL, (Product[]){p}, NULL); /* a copy, so that `p` stays in registers */
}
