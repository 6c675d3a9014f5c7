/* A call on a GPU. Python plans one that is new. From then on it is a look-up, and the native launcher. */
#include "internal.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 7, BORROWED_SLOTS = 2, PLANS = 4096, WAYS = 4, ALIGNMENT = 16 };

/* All that a plan depends on. Each pointer of the call stands for its alignment, and each scalar for its kind. */
typedef struct {
    Call call;
    int64_t device, pointer_mode, math_mode, in_place;
} Signature;

static struct {
    Signature signature;
    void *table;
} plans[PLANS / WAYS][WAYS];
static pthread_rwlock_t plans_lock = PTHREAD_RWLOCK_INITIALIZER;
static int64_t (*launch)(const void *table, void *values, void *stream);

static int (*serve_in_python)(Request *);
static bool (*python_is_alive)(void);
static char why_not[CAUSE_BYTES];
static atomic_bool is_forked, is_exiting;

static void note_fork(void) { is_forked = true; }

static void note_exit(void) { is_exiting = true; }

/* A process that runs Python already lends us its interpreter. */
static void start_python(void) {
    char path[PATH_MAX + 32];
    Dl_info ours;
    dladdr(start_python, &ours);
    snprintf(path, sizeof path, "%.*s_python.so", (int)strlen(ours.dli_fname) - 3, ours.dli_fname);
    bool has_python = dlsym(RTLD_DEFAULT, "Py_IsInitialized") || dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL);
    void *bridge = has_python ? dlopen(path, RTLD_LAZY) : NULL;
    if (!bridge) return (void)snprintf(why_not, sizeof why_not, "cannot start Python: %s", dlerror());
    pthread_atfork(NULL, NULL, note_fork);
    python_is_alive = dlsym(bridge, "tilewright_python_is_alive");
    serve_in_python = ((void *(*)(char *))dlsym(bridge, "tilewright_python_start"))(why_not);
    atexit(note_exit); /* which runs before the destructors of the libraries that Python has loaded */
}

static int ask_python(Request *request) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_python);
    if (!serve_in_python) return fail(tilewright_status_internal_error, "%s", why_not);
    if (is_exiting || !python_is_alive())
        return fail(tilewright_status_internal_error, "the process is ending, and it is too late to plan a new product");
    request->target = TARGET;
    int status = serve_in_python(request);
    return status ? fail(status, "%s", request->cause) : status;
}

static int forked(void) {
    return fail(tilewright_status_internal_error, "a forked child cannot use the GPU that its parent has used");
}

int open_device(tilewright_handle handle) {
    Request request = {.wish = OPEN};
    int status = is_forked ? forked() : ask_python(&request);
    handle->device = request.device, handle->has_xf32 = request.math_mode;
    return status;
}

static Signature signature_of(tilewright_handle handle, const Call *call, const Number *scalars) {
    Signature s = {*call, handle->device, handle->pointer_mode, handle->math_mode, call->c == call->d};
    const void **pointers = &s.call.a;
    for (int slot = 0; slot < SLOTS; slot++) {
        uintptr_t address = (uintptr_t)pointers[slot], kind = (address | ALIGNMENT) & -(address | ALIGNMENT);
        if ((slot == 4 || slot == 5) && handle->pointer_mode != tilewright_pointer_mode_device) {
            const double *x = scalars[slot - 4];
            kind = is_zero(x) ? 1 : is_one(x) ? 2 : x[1] ? 3 : 4;
        }
        pointers[slot] = (void *)(address ? kind : 0);
    }
    return s;
}

static size_t hash_of(const Signature *signature) {
    uint64_t hash = 0, word;
    for (size_t at = 0; at < sizeof *signature; at += sizeof word)
        memcpy(&word, (const char *)signature + at, sizeof word), hash = (hash + word) * 0x9E3779B97F4A7C15 ^ hash >> 29;
    return (hash >> 32) % (PLANS / WAYS);
}

/* The launcher's status, or -1 if there is no plan yet. Below zero it needs Python, as for a stream's first workspace. */
static int64_t repeat(const Signature *signature, const Call *call, const Number *scalars, void *stream) {
    struct {
        const void *whole;
        Number number;
    } values[SLOTS + BORROWED_SLOTS] = {
        {call->a}, {call->b}, {call->c}, {call->d}, {call->alpha, {scalars[0][0], scalars[0][1]}},
        {call->beta, {scalars[1][0], scalars[1][1]}}, {call->sizes}};
    int64_t status = -1;
    size_t set = hash_of(signature);
    pthread_rwlock_rdlock(&plans_lock);
    for (int way = 0; way < WAYS; way++)
        if (plans[set][way].table && !memcmp(&plans[set][way].signature, signature, sizeof *signature))
            status = launch(plans[set][way].table, values, stream);
    pthread_rwlock_unlock(&plans_lock);
    return status;
}

/* It takes the place of its own last plan, or else of the oldest in its set. */
static void keep(const Signature *signature, const Request *request) {
    size_t set = hash_of(signature), way = 0;
    pthread_rwlock_wrlock(&plans_lock);
    while (way < WAYS - 1 && memcmp(&plans[set][way].signature, signature, sizeof *signature)) way++;
    free(plans[set][way].table);
    memmove(plans[set] + 1, plans[set], way * sizeof **plans);
    plans[set][0].signature = *signature, plans[set][0].table = request->table, launch = request->launch;
    pthread_rwlock_unlock(&plans_lock);
}

int run_on_device(tilewright_handle handle, const Call *call, const Number *scalars, tilewright_int *solutions,
                  tilewright_int *count) {
    if (is_forked) return forked();
    Signature signature = signature_of(handle, call, scalars);
    int64_t launched = solutions ? -1 : repeat(&signature, call, scalars, handle->stream);
    if (launched > 0) return fail(tilewright_status_internal_error, "the GPU's driver reported error %d", (int)launched);
    if (launched == 0) return tilewright_status_success;

    Request request = {*call, solutions ? SURVEY : RUN, handle->device, handle->pointer_mode, handle->math_mode, handle->stream};
    memcpy(request.scalars, scalars, sizeof request.scalars);
    int status = ask_python(&request);
    if (request.table) keep(&signature, &request);
    if (solutions) memcpy(solutions, request.solutions, (*count = request.solution_count) * sizeof *solutions);
    return status;
}
