/* A subclass of kiln.NDArray: float32 elements, and one field of its own. */
#include "kiln_ext.h"

#define ND_SUBCLASS "kiln_ext.NDSubClass"

typedef struct {
    int64_t additional_info;
} Fields;

static int64_t info_of(KilnValue array) { return ((const Fields *)array.data)->additional_info; }

static KilnValue new_array(const KilnTensor *like, int64_t info) {
    Fields *fields = malloc(sizeof *fields);
    if (!fields) return kiln_error("MemoryError", "no memory for an NDSubClass");
    fields->additional_info = info;
    /* With no data, the host allocates it. */
    KilnTensor layout = {NULL, {KILN_CPU, 0}, like->ndim, like->dtype, like->shape, NULL, 0};
    return kiln_tensor(&layout, ND_SUBCLASS, fields, free);
}

static KilnValue nd_create(void *data, const KilnValue *args, size_t count) {
    const KilnTensor *values = args[1].as.tensor;
    KilnValue result = new_array(values, args[0].as.integer);
    if (kiln_failed(result)) return result;
    memcpy(result.as.tensor->data, values->data, (size_t)kiln_elements(values) * sizeof(float));
    return result;
}

static KilnValue nd_info(void *data, const KilnValue *args, size_t count) {
    return kiln_int(info_of(args[0]));
}

static KilnValue nd_add(void *data, const KilnValue *args, size_t count) {
    const KilnTensor *a = args[0].as.tensor, *b = args[1].as.tensor;
    if (a->ndim != b->ndim || memcmp(a->shape, b->shape, (size_t)a->ndim * sizeof(int64_t)))
        return kiln_error("ValueError", "only NDSubClass arrays of one shape can be added");
    int64_t info;
    if (__builtin_add_overflow(info_of(args[0]), info_of(args[1]), &info))
        return kiln_error("OverflowError", "the sum of the infos does not fit in 64 bits");
    KilnValue result = new_array(a, info);
    if (kiln_failed(result)) return result;
    const float *x = a->data, *y = b->data;
    float *sum = result.as.tensor->data;
    for (int64_t i = 0, n = kiln_elements(a); i < n; i++) sum[i] = x[i] + y[i];
    return result;
}

void define_nd_subclass(void) {
    kiln_define("kiln_ext.nd_create", "int info, tensor[float32] values", nd_create);
    kiln_define("kiln_ext.nd_info", ND_SUBCLASS, nd_info);
    kiln_define("kiln_ext.nd_add", ND_SUBCLASS ", " ND_SUBCLASS, nd_add);
}
