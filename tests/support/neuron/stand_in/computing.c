/* Running a graph. Each operation's inputs are widened to double and its result is rounded once to
 * the output's type, so one kernel serves every type. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

/* The nearest float16, ties to even, without relying on a compiler that has the type. */
static float through_float16(float value) {
    float size = fabsf(value);
    if (isnan(value)) return value;
    if (size >= 65520.0f) return copysignf(INFINITY, value);
    if (size < 0x1p-14f) return copysignf(rintf(size * 0x1p24f) * 0x1p-24f, value);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits = (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

/* Quantised elements come out as whole steps from the zero point. */
static double *widen(const Operand *operand, const void *data, bool relaxed) {
    size_t count = element_count(operand);
    double *values = allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        switch (operand->type) {
        case FLOAT32: case TENSOR_FLOAT32: {
            float value = ((const float *)data)[i];
            values[i] = relaxed ? through_float16(value) : value;
            break;
        }
        case INT32: case TENSOR_INT32: values[i] = ((const int32_t *)data)[i]; break;
        case BOOL: case TENSOR_UINT8:
            values[i] = ((const uint8_t *)data)[i] - operand->zero_point;
            break;
        default: values[i] = ((const int8_t *)data)[i] - operand->zero_point;
        }
    }
    return values;
}

static void steps_to_reals(const Operand *operand, double *values) {
    size_t count = element_count(operand);
    if (operand->channel_scales) {
        size_t inner = 1, channels = operand->shape[operand->channel_axis];
        for (uint32_t axis = operand->channel_axis + 1; axis < operand->rank; axis++)
            inner *= operand->shape[axis];
        for (size_t i = 0; i < count; i++)
            values[i] *= operand->channel_scales[i / inner % channels];
    } else if (operand->type != TENSOR_INT32 && operand->scale) {
        for (size_t i = 0; i < count; i++) values[i] *= operand->scale;
    }
}

/* Sums of products of steps are exact in a double; only the finished sum is scaled. */
static void sums_to_reals(const Operand *x, const Operand *weights, const Operand *output,
                          double *sums) {
    size_t count = element_count(output), channels = output->shape[output->rank - 1];
    for (size_t i = 0; i < count; i++) {
        const float *scales = weights->channel_scales;
        sums[i] *= (double)x->scale * (scales ? scales[i % channels] : weights->scale);
    }
}

static double activate(double value, int32_t fuse) {
    static const double lowest[] = {-INFINITY, 0, -1, 0}, highest[] = {INFINITY, INFINITY, 1, 6};
    return value < lowest[fuse] ? lowest[fuse] : value > highest[fuse] ? highest[fuse] : value;
}

static double saturate(double value, double lowest, double highest) {
    return fmin(fmax(value, lowest), highest);
}

static void *narrow(const Operand *operand, const double *values, int32_t fuse, bool relaxed) {
    size_t count = element_count(operand);
    void *data = allocate(byte_count(operand), 1);
    for (size_t i = 0; i < count; i++) {
        double value = activate(values[i], fuse);
        if (operand->type == TENSOR_FLOAT32) {
            ((float *)data)[i] = relaxed ? through_float16((float)value) : (float)value;
        } else if (operand->type == TENSOR_INT32) {
            ((int32_t *)data)[i] = (int32_t)saturate(floor(value), INT32_MIN, INT32_MAX);
        } else {
            double level = round(value / operand->scale) + operand->zero_point;
            if (operand->type == TENSOR_UINT8)
                ((uint8_t *)data)[i] = (uint8_t)saturate(level, 0, UINT8_MAX);
            else
                ((int8_t *)data)[i] = (int8_t)saturate(level, INT8_MIN, INT8_MAX);
        }
    }
    return data;
}

static void *run_operation(const Graph *graph, const Operation *operation, void *const *data) {
    const Operand *x = input(graph, operation, 0), *output = &graph->operands[operation->output];
    bool in_steps = is_quantized(x) && accumulates(operation->code);
    double **in = allocate(operation->input_count, sizeof *in);
    for (uint32_t i = 0; i < operation->input_count; i++) {
        const Operand *operand = input(graph, operation, i);
        if (operand->value) in[i] = widen(operand, operand->value, graph->relaxed && operand->rank);
        else in[i] = widen(operand, data[operation->inputs[i]], false);
        if (!in_steps) steps_to_reals(operand, in[i]);
    }
    double *out = allocate(element_count(output), sizeof *out);
    run_kernel(graph, operation, in, out);
    if (in_steps) sums_to_reals(x, input(graph, operation, 1), output, out);
    void *result = narrow(output, out, fuse_code(graph, operation), graph->relaxed);
    for (uint32_t i = 0; i < operation->input_count; i++) free(in[i]);
    free(in);
    free(out);
    return result;
}

void run_graph(const Graph *graph, const void *const *inputs, void *const *outputs) {
    void **data = allocate(graph->operand_count, sizeof *data);
    /* Copies, because nothing says that the caller's buffers are aligned. */
    for (uint32_t i = 0; i < graph->input_count; i++) {
        uint32_t index = graph->inputs[i];
        data[index] = duplicate(inputs[i], byte_count(&graph->operands[index]));
    }
    for (uint32_t i = 0; i < graph->operation_count; i++) {
        const Operation *operation = &graph->operations[graph->order[i]];
        data[operation->output] = run_operation(graph, operation, data);
    }
    for (uint32_t i = 0; i < graph->output_count; i++) {
        uint32_t index = graph->outputs[i];
        memcpy(outputs[i], data[index], byte_count(&graph->operands[index]));
    }
    for (uint32_t i = 0; i < graph->operand_count; i++) free(data[i]);
    free(data);
}
