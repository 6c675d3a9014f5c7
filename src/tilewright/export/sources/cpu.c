/* A call on the CPU: which kernel it gets, and how it is cut into tiles. No sum's order depends on the threads. */
#include "small.h"

#include <stdlib.h>

enum { CACHE_LINE = 64, MAX_STRETCHED = 4096 };
#define BYTE_SECONDS 5e-11
#define UNPACKED_BYTES (1 << 20) /* beyond that the operands come from afar, and packing fetches them ahead */

bool has_instruction_set;

__attribute__((constructor(101))) static void examine_processor(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
#endif
    has_instruction_set = HAS_INSTRUCTION_SET;
}

static double bytes_of(const Variant *v, const Product *p) {
    return (double)p->k * (p->m + p->n) * v->factor_bytes + (double)p->m * p->n * v->result_bytes;
}

static bool is_whole(const Product *p) { return p->lowest && p->highest; }

static double seconds_of(const Variant *v, const Product *p) {
    return (1.0 + is_whole(p)) * p->m * p->n * p->k * v->flop_seconds + bytes_of(v, p) * BYTE_SECONDS;
}

static bool takes(const Variant *v, const Kernel *kernel, const Product *p) {
    if (kernel == &v->unpacked) return kernel->body && p->k <= v->most_unpacked_k;
    return kernel == &v->packed || (kernel == &v->few_rows ? p->m : p->n) <= FEW;
}

static const Kernel *choose(const Variant *v, const Product *p) {
    bool is_panel = p->k <= 2 * FEW && MIN(p->m, p->n) <= 4 * FEW;
    if (takes(v, &v->unpacked, p) && (is_panel || bytes_of(v, p) <= UNPACKED_BYTES)) return &v->unpacked;
    if (MIN(p->m, p->n) <= FEW) return p->m < p->n ? &v->few_rows : &v->few_columns;
    return v->shallow.body && p->k * v->sum_bytes <= SHALLOW_BYTES ? &v->shallow : &v->packed;
}

/* As `Blocked.split_choices`: slices of K, for a result that is too small to share out. */
static int64_t splits_for(const Variant *v, const Product *p) {
    int64_t tiles = ceil_div(p->n, 96) * ceil_div(p->m, 128), splits = 1;
    while (tiles < 8 && 2 * splits <= MIN(MIN(p->k / 2048, bytes_of(v, p) / (1 << 19)), 64 / tiles)) splits *= 2;
    return splits;
}

static int64_t even_side(int64_t size, int64_t parts, int64_t grain) {
    return ceil_div(ceil_div(size, parts), grain) * grain;
}

/* Tiles that are even, as large as the kernel takes them, and so many that the threads finish together. Gives their number. */
static int64_t cut(const Variant *v, const Kernel *kernel, Work *work, int64_t threads) {
    const int64_t sizes[2] = {work->product->m, work->product->n}, *grain = kernel->grain, *most = kernel->tile;
    int64_t parts[2], *tile = work->tile, wide = kernel->stretches, tall = !wide;
    tile[tall] = even_side(sizes[tall], parts[tall] = ceil_div(sizes[tall], most[tall]), grain[tall]);
    int64_t widest = MIN(most[tall] / tile[tall], MAX(MAX_STRETCHED / most[wide], 1)) * most[wide];
    tile[wide] = even_side(sizes[wide], parts[wide] = ceil_div(sizes[wide], widest), grain[wide]);
    for (;;) {
        int64_t tiles = ceil_div(sizes[0], tile[0]) * ceil_div(sizes[1], tile[1]), groups = tiles * work->splits;
        bool is_even = is_whole(work->product) ? groups % threads == 0 || groups >= 6 * threads : groups >= 8 * threads;
        int longer = tile[0] == grain[0] || (tile[1] > grain[1] && tile[1] > tile[0]);
        if (threads == 1 || is_even || tile[longer] == grain[longer]) {
            work->pitch = (ceil_div(tile[wide] * v->sum_bytes, CACHE_LINE) | 1) * CACHE_LINE / v->sum_bytes;
            return tiles;
        }
        tile[longer] = even_side(sizes[longer], ++parts[longer], grain[longer]);
    }
}

/* With a `scratch`, the caller is one of the pool's threads. */
void multiply(const Variant *v, const Kernel *forced, const Product *p, void *scratch) {
    if (!forced && is_whole(p) && multiply_small(v->type, v->trans_a, v->trans_b, p, scratch ?: own_scratch)) return;
    const Kernel *kernel = forced ?: choose(v, p);
    Work work = {p, {kernel->tile[0], kernel->tile[1]}, .splits = 1};
    double seconds = seconds_of(v, p);
    int64_t threads = scratch || seconds < SHARE_SECONDS ? 1 : threads_for(seconds), groups = 1;
    if (kernel->can_split || threads > 1 || p->m > work.tile[0] || p->n > work.tile[1]) {
        work.splits = kernel->can_split ? splits_for(v, p) : 1;
        groups = cut(v, kernel, &work, threads);
    }
    if (work.splits > 1) {
        size_t size = groups * work.splits * work.tile[!kernel->stretches] * work.pitch * v->sum_bytes;
        work.partials = aligned_alloc(CACHE_LINE, size), work.counters = calloc(groups, sizeof(int32_t));
        if (!work.partials || !work.counters) work.splits = 1;
        groups *= work.splits;
    }
    for (int64_t group = 0; scratch && group < groups; group++) kernel->body(&work, scratch, group, groups, &(int32_t){0});
    if (!scratch) run_groups(kernel->body, &work, groups, threads);
    if (work.partials || work.counters) free(work.partials), free(work.counters);
}

/* The products of a batch, or of groups. */
typedef struct {
    const Call *call;
    const Variant *variant;
    const Kernel *forced;
    Product whole;
    const int64_t *starts; /* of the groups */
    double brief;          /* products that take no longer are shared out whole, and the others by tiles */
} Batch;

static const char *matrix(const Call *call, const void *first, int64_t stride, int64_t bytes, int64_t number) {
    if (!first) return NULL;
    return call->batching == BATCHED ? ((const char *const *)first)[number] : (const char *)first + number * stride * bytes;
}

/* Past the last group of columns comes one more, whose results are zeros. */
static Product member(const Batch *batch, int64_t number) {
    const Call *call = batch->call;
    int64_t in = batch->variant->factor_bytes, out = batch->variant->result_bytes;
    Product p = batch->whole;
    bool is_blank = number == call->batch_count, multiplies = !is_blank && p.k && !is_zero(p.alpha);
    if (is_blank) p.beta[0] = p.beta[1] = 0;
    p.a = matrix(call, multiplies ? call->a : NULL, call->stride_a, in, number);
    p.b = matrix(call, multiplies ? call->b : NULL, call->stride_b, in, number);
    p.c = matrix(call, is_zero(p.beta) ? NULL : call->c, call->stride_c, out, number);
    p.d = matrix(call, call->d, call->stride_d, out, number);
    if (call->cut) {
        int64_t start = batch->starts[number], size = batch->starts[number + 1] - start;
        bool is_along_lines = (call->cut == tilewright_cut_k) == (call->trans_b == N);
        p.b += start * in * (is_along_lines ? 1 : p.ldb);
        if (call->cut == tilewright_cut_n)
            p.n = size, p.c += start * out * p.ldc, p.d += start * out * p.ldd;
        else
            p.k = size, p.a += start * in * (call->trans_a == N ? p.lda : 1);
    }
    if (!multiplies || !p.k) p.k = p.alpha[0] = p.alpha[1] = 0;
    return p;
}

static int64_t members(const Call *call) { return call->batch_count + (call->cut == tilewright_cut_n); }

static void run_brief_members(const void *given, void *scratch, int64_t group, int64_t groups, const int32_t *flag) {
    const Batch *batch = given;
    int64_t count = members(batch->call), each = ceil_div(count, groups);
    for (int64_t number = group * each; number < MIN((group + 1) * each, count); number++) {
        Product p = member(batch, number);
        if (p.n && seconds_of(batch->variant, &p) <= batch->brief) multiply(batch->variant, batch->forced, &p, scratch);
    }
}

static void run_batch(Batch *batch) {
    const Call *call = batch->call;
    int64_t count = members(call);
    double seconds = seconds_of(batch->variant, &batch->whole) * (call->cut ? 1 : count);
    int64_t threads = seconds < SHARE_SECONDS ? 1 : threads_for(seconds);
    batch->brief = threads == 1 ? __builtin_inf() : MAX(seconds / (4 * threads), SHARE_SECONDS);
    run_groups(run_brief_members, batch, threads == 1 ? 1 : MIN(count, 16 * threads), threads);
    for (int64_t number = 0; threads > 1 && (call->cut || seconds / count > batch->brief / 2) && number < count; number++) {
        Product p = member(batch, number);
        if (p.n && seconds_of(batch->variant, &p) > batch->brief) multiply(batch->variant, batch->forced, &p, NULL);
    }
}

/* What can be read without waiting is not taken on trust, as it is on a GPU. */
static int check_memory(const Batch *batch) {
    const Call *call = batch->call;
    const Variant *v = batch->variant;
    int64_t parts = 1 + is_complex(call->a_type), in = v->factor_bytes / parts - 1, out = v->result_bytes / parts - 1;
    for (int64_t number = 0; number < (call->batching == BATCHED ? call->batch_count : 1); number++) {
        Product p = member(batch, number);
        if (!p.d || (!p.c && !is_zero(p.beta)) || (p.k && !(p.a && p.b)))
            return fail(tilewright_status_invalid_pointer, "matrix %lld of a batch is a null pointer", (long long)number);
        if ((((uintptr_t)p.a | (uintptr_t)p.b) & in) || (((uintptr_t)p.c | (uintptr_t)p.d) & out))
            return fail(tilewright_status_invalid_size, "a matrix is not aligned to its elements");
    }
    bool is_strided = call->batching == STRIDED_BATCHED || call->cut == tilewright_cut_k;
    for (int64_t distance = 1; is_strided && distance < call->batch_count; distance++) {
        int64_t gap = distance * llabs(call->stride_d), column = gap / call->ldd, row = gap % call->ldd;
        if (column >= call->n) break;
        if (row < call->m || (call->ldd - row < call->m && column + 1 < call->n))
            return fail(tilewright_status_invalid_size, "with this stride the results overlap each other");
    }
    return GO_ON;
}

static int find_starts(const Call *call, int64_t *starts) {
    int64_t whole = call->cut == tilewright_cut_n ? call->n : call->k;
    for (int64_t number = starts[0] = 0; number < call->batch_count; number++) {
        int32_t size = ((const int32_t *)call->sizes)[number];
        if (size < 0 || (starts[number + 1] = starts[number] + size) > whole)
            return fail(tilewright_status_invalid_size, "sizes[%lld] is %d, which is negative or runs past the end",
                        (long long)number, size);
    }
    starts[call->batch_count + 1] = whole;
    return GO_ON;
}

/* The kernels that take a product, the chosen one first. */
static int usable(const Variant *v, const Product *p, const Kernel **found) {
    const Kernel *all[] = {&v->packed, &v->unpacked, p->m < p->n ? &v->few_rows : &v->few_columns};
    int count = 1;
    found[0] = choose(v, p);
    for (int each = 0; each < 3; each++)
        if (all[each]->index != found[0]->index && takes(v, all[each], p)) found[count++] = all[each];
    return count;
}

int run_on_cpu(const Call *call, const Number *scalars, tilewright_int *solutions, tilewright_int *count) {
    Batch batch = {call, variant_for(call->a_type, call->c_type, call->trans_a, call->trans_b)};
    batch.whole = (Product){call->m, call->n, call->k, call->lda, call->ldb, call->ldc, call->ldd,
                            .alpha = {scalars[0][0], scalars[0][1]}, .beta = {scalars[1][0], scalars[1][1]}};
    set_domain(&batch.whole, call->routine, call->uplo);
    int64_t starts[call->cut ? call->batch_count + 2 : 1];
    batch.starts = starts;
    int status = call->cut ? find_starts(call, starts) : GO_ON;
    if (status != GO_ON || (status = check_memory(&batch)) != GO_ON) return status;

    bool names_one = call->algo == tilewright_gemm_algo_solution_index && call->solution_index > 0;
    if (solutions || names_one) {
        const Kernel *found[4];
        for (int each = *count = usable(batch.variant, &batch.whole, found); each--;) {
            if (solutions) solutions[each] = found[each]->index;
            if (found[each]->index == call->solution_index) batch.forced = found[each];
        }
        if (names_one && !batch.forced)
            return fail(tilewright_status_invalid_value, "no kernel with this solution_index takes this product");
    }
    if (!solutions && !(call->flags & tilewright_gemm_flags_check_solution_index)) run_batch(&batch);
    return tilewright_status_success;
}
