/* Handles, and the way of a call from its checks to its device. */
#include "internal.h"

#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static pthread_key_t cause_key; /* not a __thread array, which would take the loader's scarce static TLS */

__attribute__((constructor(101))) static void make_cause_key(void) { pthread_key_create(&cause_key, free); }

int fail(int status, const char *cause, ...) {
    char *text = pthread_getspecific(cause_key) ?: malloc(CAUSE_BYTES);
    if (!text || pthread_setspecific(cause_key, text)) return status;
    va_list arguments;
    va_start(arguments, cause);
    vsnprintf(text, CAUSE_BYTES, cause, arguments);
    va_end(arguments);
    return status;
}

const char *tilewright_last_error(void) { return pthread_getspecific(cause_key) ?: ""; }

static int no_handle(void) { return fail(tilewright_status_invalid_handle, "the handle is a null pointer"); }

tilewright_status tilewright_create_handle(tilewright_handle *handle) {
    if (!handle) return no_handle();
    if (ON_CPU && !has_instruction_set)
        return fail(tilewright_status_arch_mismatch, "this processor lacks " INSTRUCTION_SET ": export the library here");
    if (!(*handle = calloc(1, sizeof **handle))) return fail(tilewright_status_memory_error, "there is no memory left");
    int status = ON_CPU ? tilewright_status_success : open_device(*handle);
    if (status) {
        free(*handle);
        *handle = NULL;
    }
    return status;
}

tilewright_status tilewright_destroy_handle(tilewright_handle handle) {
    if (!handle) return no_handle();
    free(handle);
    return tilewright_status_success;
}

#define SETTING(name, Type, Place, may_take)                                                                           \
    tilewright_status tilewright_set_##name(tilewright_handle handle, Type value) {                                    \
        if (!handle) return no_handle();                                                                               \
        if (may_take) handle->name = value;                                                                            \
        return tilewright_status_success;                                                                              \
    }                                                                                                                  \
    tilewright_status tilewright_get_##name(tilewright_handle handle, Place *place) {                                  \
        if (!handle) return no_handle();                                                                               \
        if (!place) return fail(tilewright_status_invalid_pointer, "there is no place for the " #name);                \
        *(Type *)place = handle->name;                                                                                 \
        return tilewright_status_success;                                                                              \
    }

SETTING(stream, void *, void, true)
SETTING(pointer_mode, tilewright_pointer_mode, tilewright_pointer_mode, true)
SETTING(atomics_mode, tilewright_atomics_mode, tilewright_atomics_mode, true)
SETTING(math_mode, tilewright_math_mode, tilewright_math_mode,
        value == tilewright_default_math || (value == tilewright_xf32_xdl_math_op && handle->has_xf32))

static double widen_half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                 : (exponent ? 1024 + fraction : 2 * fraction) * 0x1p-25 * (1 << exponent);
    return bits >> 15 ? -size : size;
}

/* One that is not there is NaN: neither zero nor one. */
static void read_scalar(const Call *call, const void *place, Number x) {
    bool has_two_parts = is_complex(call->compute_type) && call->routine != HERK;
    x[0] = NAN, x[1] = 0;
    for (int part = 0; place && part <= has_two_parts; part++) {
        switch (call->compute_type) {
        case tilewright_datatype_f16_r: x[part] = widen_half(*(const uint16_t *)place); break;
        case tilewright_datatype_i32_r: x[part] = *(const int32_t *)place; break;
        case tilewright_datatype_f32_r:
        case tilewright_datatype_f32_c: x[part] = ((const float *)place)[part]; break;
        default: x[part] = ((const double *)place)[part];
        }
    }
}

/* Fill in what the function's arguments only imply. The matrices that have the axis which is cut are one for all groups. */
static void complete(Call *call) {
    if (call->routine >= SYRK) call->trans_b = opposite(call->routine, call->trans_a);
    if (call->cut) call->stride_b = 0;
    if (call->cut == tilewright_cut_n) call->stride_c = call->stride_d = 0;
    if (call->cut == tilewright_cut_k) call->stride_a = 0;
}

/* With a `count`, it lists the call's solutions and computes nothing. */
int submit(tilewright_handle handle, Call *call, tilewright_int *solutions, tilewright_int *count) {
    IN_IEEE_MODE;
    if (!handle) return no_handle();
    int status = check_types(call, false);
    if (status != GO_ON) return status;
    complete(call);

    Number scalars[2];
    bool can_read = ON_CPU || handle->pointer_mode != tilewright_pointer_mode_device;
    bool is_empty = call->m <= 0 || call->n <= 0 || call->batch_count <= 0; /* then no pointer need be valid */
    read_scalar(call, can_read && !is_empty && call->k > 0 ? call->alpha : NULL, scalars[0]);
    read_scalar(call, can_read && !is_empty ? call->beta : NULL, scalars[1]);
    if (call->k == 0) scalars[0][0] = 0;
    if (is_logging && !count) log_call(call, handle, can_read ? scalars : NULL);

    tilewright_int room = count && solutions ? *count : 0, found = 0;
    status = check_sizes(call);
    if (status == GO_ON && can_read) status = check_operands(call, scalars);
    if (status == GO_ON && can_read) status = check_types(call, true);
    if (status == GO_ON) {
        tilewright_int indices[MOST_SOLUTIONS], *wanted = count ? indices : NULL;
        status = ON_CPU ? run_on_cpu(call, scalars, wanted, &found) : run_on_device(handle, call, scalars, wanted, &found);
        if (room > 0) memcpy(solutions, indices, MIN(room, found) * sizeof *indices);
    }
    if (count && !status) *count = solutions ? MIN(MAX(room, 0), found) : found;
    return status;
}
