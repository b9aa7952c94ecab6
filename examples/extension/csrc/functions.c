/* A closure, and a function that builds IR. */
#include "kiln_ext.h"

static double as_real(KilnValue number) {
    return number.kind == KILN_INT ? (double)number.as.integer : number.as.real;
}

static KilnValue add_bound(void *data, const KilnValue *args, size_t count) {
    KilnValue a = *(KilnValue *)data, b = args[0];
    if (a.kind == KILN_FLOAT || b.kind == KILN_FLOAT) return kiln_float(as_real(a) + as_real(b));
    int64_t sum;
    if (__builtin_add_overflow(a.as.integer, b.as.integer, &sum))
        return kiln_error("OverflowError", "the sum does not fit in 64 bits");
    return kiln_int(sum);
}

static KilnValue bind_add(void *data, const KilnValue *args, size_t count) {
    KilnValue *a = malloc(sizeof *a);
    if (!a) return kiln_error("MemoryError", "no memory for a closure");
    *a = args[0]; /* a number is just its bits; any other value would need kiln_retain */
    return kiln_function("kiln_ext.add_bound", "int|float b", add_bound, a, free);
}

static KilnValue sym_add(void *data, const KilnValue *args, size_t count) {
    return kiln_call_global("te.add", args, 2);
}

void define_functions(void) {
    kiln_define("kiln_ext.bind_add", "int|float a", bind_add);
    kiln_define("kiln_ext.sym_add", "node x, node y", sym_add);
}
