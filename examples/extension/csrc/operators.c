/* Functions that generated code calls, and an ONNX operator that is defined wholly in C. */
#include "kiln_ext.h"

/* For te.call_extern. */
KILN_EXPORT float kiln_ext_smoothstep(float x) {
    float t = x < 0 ? 0 : x > 1 ? 1 : x;
    return t * t * (3 - 2 * t);
}

/* NaN counts as the largest value, since qsort needs a total order. */
static int ascending(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return a != a || b != b ? (a != a) - (b != b) : (a > b) - (a < b);
}

static int descending(const void *left, const void *right) { return ascending(right, left); }

/* For te.extern. The tensors are the input, whether to descend, and the output. */
KILN_EXPORT const char *kiln_ext_sort_rows(const KilnTensor *tensors, size_t count) {
    if (count != 3) return "kiln_ext_sort_rows takes two inputs and gives one output";
    const KilnTensor *x = &tensors[0];
    if (x->ndim == 0 || !kiln_has_dtype(x, KILN_DTYPE_FLOAT, 32))
        return "SortRows takes float32 with at least one axis";
    int is_descending = *(const int64_t *)tensors[1].data != 0;
    int64_t size = kiln_elements(x), width = x->shape[x->ndim - 1];
    for (int64_t start = 0; start < size; start += width) {
        float *row = (float *)tensors[2].data + start;
        memcpy(row, (const float *)x->data + start, (size_t)width * sizeof(float));
        qsort(row, (size_t)width, sizeof(float), is_descending ? descending : ascending);
    }
    return NULL;
}

/* The shape rule: te.extern(x.shape, [x, descending], "kiln_ext_sort_rows"). */
static KilnValue sort_rows_rule(void *data, const KilnValue *args, size_t count) {
    KilnValue arguments[] = {
        kiln_call_global("te.shape", args, 1),
        kiln_list(args, 2),
        kiln_string("kiln_ext_sort_rows"),
    };
    return kiln_call_global("te.extern", arguments, 3);
}

void define_operators(void) {
    const char *signature = "node x, *, int descending=0";
    kiln_register_op("kiln_ext", "SortRows",
                     kiln_function("SortRows", signature, sort_rows_rule, NULL, NULL));
}
