/* An object: a vector of integers. */
#include <inttypes.h>

#include "kiln_ext.h"

#define INT_VEC "kiln_ext.IntVec"

typedef struct {
    int64_t size;
    int64_t items[];
} IntVec;

/* The host owns the vector from here on, so no later error can leak it. */
static KilnValue new_vector(size_t size) {
    IntVec *vector = calloc(1, sizeof *vector + size * sizeof(int64_t));
    if (!vector) return kiln_error("MemoryError", "no memory for %zu integers", size);
    vector->size = (int64_t)size;
    return kiln_object(INT_VEC, vector, free);
}

static KilnValue ivec_create(void *data, const KilnValue *args, size_t count) {
    KilnValue result = new_vector(count);
    if (kiln_failed(result)) return result;
    IntVec *vector = result.data;
    for (size_t i = 0; i < count; i++) vector->items[i] = args[i].as.integer;
    return result;
}

static KilnValue ivec_size(void *data, const KilnValue *args, size_t count) {
    const IntVec *vector = args[0].data;
    return kiln_int(vector->size);
}

static KilnValue ivec_get(void *data, const KilnValue *args, size_t count) {
    const IntVec *vector = args[0].data;
    int64_t i = args[1].as.integer;
    if (i < -vector->size || i >= vector->size)
        return kiln_error("IndexError", "index %" PRId64 " is outside an IntVec of size %" PRId64,
                          i, vector->size);
    return kiln_int(vector->items[i < 0 ? i + vector->size : i]);
}

/* Calls back: the function, or the global one that is named, may be Python's or C's. */
static KilnValue ivec_map(void *data, const KilnValue *args, size_t count) {
    const IntVec *from = args[0].data;
    KilnValue function = args[1].kind == KILN_STRING ? kiln_get_global(args[1].as.text) : args[1];
    if (kiln_failed(function)) return function;
    KilnValue result = new_vector((size_t)from->size);
    if (kiln_failed(result)) return result;
    IntVec *to = result.data;
    for (int64_t i = 0; i < from->size; i++) {
        KilnValue item = kiln_int(from->items[i]), mapped = kiln_call(function, &item, 1);
        if (kiln_failed(mapped)) return mapped;
        if (mapped.kind != KILN_INT)
            return kiln_error("TypeError", "the function of ivec_map must give an int");
        to->items[i] = mapped.as.integer;
    }
    return result;
}

void define_int_vec(void) {
    kiln_define("kiln_ext.ivec_create", "int...", ivec_create);
    kiln_define("kiln_ext.ivec_size", INT_VEC " vec", ivec_size);
    kiln_define("kiln_ext.ivec_get", INT_VEC " vec, int i", ivec_get);
    kiln_define("kiln_ext.ivec_map", INT_VEC " vec, function|str function", ivec_map);
}
