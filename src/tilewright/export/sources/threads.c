/* The threads that run a launch's workgroups. They share them out with the native code of targets/host/jobs.py. */
#include "internal.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

void run(void *job, void *scratch, Body *body, const void *arguments, int64_t groups);
void serve(void *job, void *scratch);

static struct {
    _Alignas(64) char job[JOB_BYTES];
    atomic_bool in_use; /* its holder alone may start and wake workers */
    atomic_int awake;
    int workers;
    sem_t gate;
} pool;

__thread void *own_scratch;
static pthread_key_t scratch_key; /* by which a thread's scratch is freed when it ends */
static _Alignas(64) char reserve[SCRATCH_BYTES]; /* so that a product runs even when no memory is left */
static pthread_mutex_t reserve_lock = PTHREAD_MUTEX_INITIALIZER;

static cpu_set_t cores;
static int64_t core_count, asked_for, asked_of_openmp; /* by the environment, or 0 */

static struct {
    int (*in_parallel)(void), (*max_threads)(void);
} openmp;

/* A forked child has none of its parent's other threads. */
static void renew(void) {
    memset(&pool, 0, sizeof pool);
    sem_init(&pool.gate, 0, 0);
    pthread_mutex_init(&reserve_lock, NULL);
}

static void drop_scratch(void *scratch) {
    own_scratch = NULL;
    free(scratch);
}

static int64_t setting(const char *name) {
    const char *text = getenv(name);
    return text ? MAX(atol(text), 0) : 0;
}

__attribute__((constructor(101))) static void prepare(void) {
    renew();
    pthread_atfork(NULL, NULL, renew);
    pthread_key_create(&scratch_key, drop_scratch);
}

static void *find_in_openmp(const char *name) {
    static const char *const libraries[] = {"libgomp.so.1", "libomp.so", "libomp.so.5", "libiomp5.so"};
    void *found = dlsym(RTLD_DEFAULT, name);
    for (int each = 0; !found && each < 4; each++) {
        void *library = dlopen(libraries[each], RTLD_LAZY | RTLD_NOLOAD); /* never closed, so that it stays */
        found = library ? dlsym(library, name) : NULL;
    }
    return found;
}

/* Under OMP_PROC_BIND, OpenMP has narrowed the calling thread to one of its places. */
static void survey(void) {
    asked_for = setting("TILEWRIGHT_NUM_THREADS"), asked_of_openmp = setting("OMP_NUM_THREADS");
    if (sched_getaffinity(0, sizeof cores, &cores)) memset(&cores, 0, sizeof cores);
    int (*places)(void) = find_in_openmp("omp_get_num_places"), (*size_of)(int) = find_in_openmp("omp_get_place_num_procs");
    void (*list)(int, int *) = find_in_openmp("omp_get_place_proc_ids");
    for (int place = 0; places && size_of && list && place < places(); place++) {
        int ids[size_of(place) + 1];
        list(place, ids);
        for (int each = 0; each < size_of(place); each++) CPU_SET(ids[each], &cores);
    }
    core_count = MAX(CPU_COUNT(&cores), 1);
    openmp.in_parallel = find_in_openmp("omp_in_parallel"), openmp.max_threads = find_in_openmp("omp_get_max_threads");
}

/* For work that would take one thread so long. */
int64_t threads_for(double seconds) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, survey);
    if (!openmp.in_parallel) openmp.in_parallel = dlsym(RTLD_DEFAULT, "omp_in_parallel"); /* it may be loaded late */
    if (openmp.in_parallel && openmp.in_parallel()) return 1;
    int64_t limit = asked_for ?: openmp.max_threads ? openmp.max_threads() : asked_of_openmp ?: core_count;
    return MAX(MIN(MIN(limit, core_count), 2 * seconds / SHARE_SECONDS), 1);
}

static void *new_scratch(void) {
    void *scratch = aligned_alloc(HUGE_PAGE, SCRATCH_BYTES);
    if (scratch) madvise(scratch, SCRATCH_BYTES, MADV_HUGEPAGE);
    return scratch;
}

/* It spins a while after its last group, so that the next launch costs it no wake-up. */
static void *work(void *scratch) {
    for (;;) {
        if (sem_wait(&pool.gate)) continue;
        serve(pool.job, scratch);
        pool.awake--;
    }
    return NULL;
}

/* Signals stay with the program's own threads. */
static bool start_worker(void) {
    void *scratch = new_scratch();
    pthread_attr_t attributes;
    if (!scratch || pthread_attr_init(&attributes)) return free(scratch), false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setaffinity_np(&attributes, sizeof cores, &cores);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = !pthread_create(&(pthread_t){0}, &attributes, work, scratch);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (!has_started) free(scratch);
    return has_started;
}

/* While another thread has the workers, or if the system grants none, the caller runs all the groups itself. */
void run_groups(Body *body, const void *arguments, int64_t groups, int64_t threads) {
    void *scratch = own_scratch;
    if (!scratch && (scratch = own_scratch = new_scratch())) pthread_setspecific(scratch_key, scratch);
    if (!scratch) pthread_mutex_lock(&reserve_lock), scratch = reserve;
    if (threads > 1 && groups > 1 && !atomic_exchange(&pool.in_use, true)) {
        int helpers = MIN(threads, groups) - 1;
        while (pool.workers < helpers && start_worker()) pool.workers++;
        for (; pool.awake < MIN(helpers, pool.workers); sem_post(&pool.gate)) pool.awake++;
        run(pool.job, scratch, body, arguments, groups);
        pool.in_use = false;
    } else {
        for (int64_t group = 0; group < groups; group++) body(arguments, scratch, group, groups, &(int32_t){0});
    }
    if (scratch == reserve) pthread_mutex_unlock(&reserve_lock);
}
