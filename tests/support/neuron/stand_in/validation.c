/* The checks of one operation that wait until the model is finished: parameter values, shapes and
 * quantisation. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "stand_in.h"

#define IN(position) input(graph, operation, position)
#define PARAMETER(position, absent) parameter(graph, operation, position, absent)

typedef struct {
    uint32_t rank;
    int64_t size[MAX_RANK];
} Shape;

static Shape shape_of(const Operand *operand) {
    Shape shape = {.rank = operand->rank};
    for (uint32_t axis = 0; axis < shape.rank; axis++) shape.size[axis] = operand->shape[axis];
    return shape;
}

/* Each of the following starts with the first input's shape and leaves the output's. */

static int broadcast_shape(const Operand *a, const Operand *b, Shape *shape) {
    shape->rank = a->rank > b->rank ? a->rank : b->rank;
    for (uint32_t back = 1; back <= shape->rank; back++) {
        uint32_t left = back <= a->rank ? a->shape[a->rank - back] : 1;
        uint32_t right = back <= b->rank ? b->shape[b->rank - back] : 1;
        REQUIRE(left == right || left == 1 || right == 1, "%u and %u do not broadcast", left,
                right);
        shape->size[shape->rank - back] = left == 1 ? right : left;
    }
    return NO_ERROR;
}

static int check_bias(const Operand *bias, int64_t channels) {
    REQUIRE(bias->rank == 1 && bias->shape[0] == channels, "the bias must have shape [%lld]",
            (long long)channels);
    return NO_ERROR;
}

static int window_shape(int32_t code, const Window *window, Shape *shape) {
    REQUIRE(shape->rank == 4, "the input must have rank 4");
    for (int axis = 0; axis < 2; axis++) {
        int64_t before = window->before[axis], after = window->after[axis];
        int64_t stride = window->stride[axis], *size = &shape->size[1 + axis];
        REQUIRE(stride >= 1, "a stride is below 1");
        REQUIRE(window->dilation[axis] >= 1, "a dilation is below 1");
        REQUIRE(window->kernel[axis] >= 1, "a kernel size is below 1");
        REQUIRE(before >= 0 && after >= 0, "negative padding");
        int64_t extent = (window->kernel[axis] - 1) * window->dilation[axis] + 1;
        if (code == TRANSPOSE_CONV_2D) {
            *size = (*size - 1) * stride + extent - before - after;
            continue;
        }
        REQUIRE(code == GROUPED_CONV_2D || (before < extent && after < extent),
                "padding must be smaller than the dilated kernel");
        REQUIRE(*size + before + after >= extent, "the kernel is larger than the padded input");
        *size = (*size + before + after - extent) / stride + 1;
    }
    return NO_ERROR;
}

static int convolution_shape(const Graph *graph, const Operation *operation, Shape *shape) {
    const Operand *filter = IN(1);
    REQUIRE(filter->rank == 4, "the filter must have rank 4");
    Window window = window_of(graph, operation);
    TRY(window_shape(operation->code, &window, shape));
    uint32_t channel_axis = operation->code == DEPTHWISE_CONV_2D ? 3 : 0;
    int64_t depth = shape->size[3], channels = filter->shape[channel_axis];
    if (operation->code == DEPTHWISE_CONV_2D) {
        REQUIRE(filter->shape[0] == 1 && channels == depth * window.multiplier,
                "the filter must be [1, height, width, input channels * multiplier]");
    } else {
        REQUIRE(window.groups >= 1 && channels % window.groups == 0,
                "the groups do not divide the output channels");
        REQUIRE(filter->shape[3] * window.groups == depth,
                "the filter's depth %u does not fit %lld input channels", filter->shape[3],
                (long long)depth);
    }
    REQUIRE(filter->type != TENSOR_PER_CHANNEL || filter->channel_axis == channel_axis,
            "the filter's channel axis must be %u", channel_axis);
    shape->size[3] = channels;
    return check_bias(IN(2), channels);
}

static int fully_connected_shape(const Graph *graph, const Operation *operation, Shape *shape) {
    const Operand *weights = IN(1);
    REQUIRE(shape->rank >= 2, "the input must have rank 2 to 4");
    REQUIRE(weights->rank == 2, "the weights must have rank 2");
    size_t count = element_count(IN(0));
    REQUIRE(count % weights->shape[1] == 0, "the input does not split into rows of %u",
            weights->shape[1]);
    *shape = (Shape){2, {(int64_t)(count / weights->shape[1]), weights->shape[0]}};
    return check_bias(IN(2), weights->shape[0]);
}

static int matmul_shape(const Graph *graph, const Operation *operation, Shape *shape) {
    const Operand *a = IN(0), *b = IN(1);
    REQUIRE(a->rank >= 2 && a->rank == b->rank, "the ranks must be equal and at least 2");
    uint32_t rows = a->rank - 2, flip_a = PARAMETER(2, 0), flip_b = PARAMETER(3, 0);
    for (uint32_t axis = 0; axis < rows; axis++)
        REQUIRE(a->shape[axis] == b->shape[axis], "the batch dimensions differ");
    REQUIRE(a->shape[rows + !flip_a] == b->shape[rows + flip_b], "the inner dimensions differ");
    shape->size[rows] = a->shape[rows + flip_a];
    shape->size[rows + 1] = b->shape[rows + !flip_b];
    return NO_ERROR;
}

static int reshaped_shape(const Operand *x, const Operand *target, Shape *shape) {
    REQUIRE(target->rank == 1 && target->shape[0] <= 4, "the shape must list 1 to 4 sizes");
    const int32_t *sizes = target->value;
    int64_t left = (int64_t)element_count(x), *open = NULL;
    shape->rank = target->shape[0];
    for (uint32_t axis = 0; axis < shape->rank; axis++) {
        shape->size[axis] = sizes[axis];
        if (sizes[axis] == -1 && !open) {
            open = &shape->size[axis];
            continue;
        }
        REQUIRE(sizes[axis] >= 1, "sizes must be positive, except for one -1");
        REQUIRE(left % sizes[axis] == 0, "the number of elements changes");
        left /= sizes[axis];
    }
    if (open) *open = left;
    else REQUIRE(left == 1, "the number of elements changes");
    return NO_ERROR;
}

static int transposed_shape(const Operand *x, const Operand *permutation, Shape *shape) {
    REQUIRE(permutation->rank == 1 && permutation->shape[0] == x->rank,
            "the permutation must list every axis");
    const int32_t *axes = permutation->value;
    bool seen[MAX_RANK] = {false};
    for (uint32_t axis = 0; axis < x->rank; axis++) {
        uint32_t source = (uint32_t)axes[axis];
        REQUIRE(source < x->rank && !seen[source], "the permutation must list every axis");
        seen[source] = true;
        shape->size[axis] = x->shape[source];
    }
    return NO_ERROR;
}

static int joined_shape(const Graph *graph, const Operation *operation, Shape *shape) {
    uint32_t count = operation->input_count - 1, along = (uint32_t)PARAMETER(count, 0);
    REQUIRE(along < shape->rank, "axis %d is out of range", (int32_t)along);
    for (uint32_t i = 1; i < count; i++) {
        REQUIRE(IN(i)->rank == shape->rank, "input %u has another rank", i);
        for (uint32_t axis = 0; axis < shape->rank; axis++)
            REQUIRE(axis == along || IN(i)->shape[axis] == shape->size[axis],
                    "input %u differs on axis %u", i, axis);
        shape->size[along] += IN(i)->shape[along];
    }
    return NO_ERROR;
}

static int padded_shape(const Graph *graph, const Operation *operation, Shape *shape) {
    const Operand *pads = IN(1);
    REQUIRE(pads->rank == 2 && pads->shape[0] == shape->rank && pads->shape[1] == 2,
            "the pads must have shape [rank, 2]");
    const int32_t *amounts = pads->value;
    for (uint32_t i = 0; i < 2 * shape->rank; i++) {
        REQUIRE(amounts[i] >= 0, "negative padding");
        shape->size[i / 2] += amounts[i];
    }
    if (operation->code == PAD_V2 && is_quantized(IN(0))) {
        int32_t lowest = IN(0)->type == TENSOR_INT8 ? INT8_MIN : 0, value = PARAMETER(2, 0);
        REQUIRE(value >= lowest && value <= lowest + 255, "the value %d is out of range", value);
    }
    return NO_ERROR;
}

static int check_axis(int32_t axis, int32_t rank) {
    REQUIRE(axis >= -rank && axis < rank, "axis %d is out of range", axis);
    return NO_ERROR;
}

static int mean_shape(const Graph *graph, const Operation *operation, Shape *shape) {
    REQUIRE(IN(1)->rank == 1, "the axes must have rank 1");
    const int32_t *axes = IN(1)->value;
    int32_t rank = (int32_t)shape->rank;
    bool reduced[MAX_RANK] = {false};
    for (uint32_t i = 0; i < IN(1)->shape[0]; i++) {
        TRY(check_axis(axes[i], rank));
        reduced[(axes[i] + rank) % rank] = true;
    }
    shape->rank = 0;
    for (int32_t axis = 0; axis < rank; axis++) {
        if (!reduced[axis]) shape->size[shape->rank++] = IN(0)->shape[axis];
        else if (PARAMETER(2, 0) > 0) shape->size[shape->rank++] = 1;
    }
    if (!shape->rank) *shape = (Shape){1, {1}};
    return NO_ERROR;
}

static bool is_positive(const Operand *scalar) {
    if (scalar->type == FLOAT32) return *(const float *)scalar->value > 0;
    return *(const int16_t *)scalar->value > 0; /* a float16 has its sign where an int16 does */
}

static int output_shape(const Graph *graph, const Operation *operation, Shape *shape) {
    switch (operation->code) {
    case ADD: case SUB: case MUL: case DIV: case PRELU:
        return broadcast_shape(IN(0), IN(1), shape);
    case CONV_2D: case DEPTHWISE_CONV_2D: case GROUPED_CONV_2D: case TRANSPOSE_CONV_2D:
        return convolution_shape(graph, operation, shape);
    case AVERAGE_POOL_2D: case MAX_POOL_2D: {
        Window window = window_of(graph, operation);
        return window_shape(operation->code, &window, shape);
    }
    case FULLY_CONNECTED: return fully_connected_shape(graph, operation, shape);
    case BATCH_MATMUL: return matmul_shape(graph, operation, shape);
    case RESHAPE: return reshaped_shape(IN(0), IN(1), shape);
    case TRANSPOSE: return transposed_shape(IN(0), IN(1), shape);
    case CONCATENATION: return joined_shape(graph, operation, shape);
    case PAD: case PAD_V2: return padded_shape(graph, operation, shape);
    case MEAN: return mean_shape(graph, operation, shape);
    case SOFTMAX:
        REQUIRE(is_positive(IN(1)), "beta must be positive");
        return check_axis(PARAMETER(2, -1), (int32_t)shape->rank);
    case RESIZE_BILINEAR:
        REQUIRE(shape->rank == 4, "the input must have rank 4");
        REQUIRE(!(PARAMETER(4, 0) && PARAMETER(5, 0)), "both aligned corners and half pixels");
        shape->size[2] = PARAMETER(1, 0);
        shape->size[1] = PARAMETER(2, 0);
        return NO_ERROR;
    default:
        return NO_ERROR;
    }
}

enum { SHAPE_TEXT = 24 * MAX_RANK };

static void spell(const Shape *shape, char text[SHAPE_TEXT]) {
    int length = 0;
    for (uint32_t axis = 0; axis < shape->rank; axis++)
        length += snprintf(text + length, SHAPE_TEXT - length, "%s%lld", axis ? ", " : "",
                           (long long)shape->size[axis]);
}

static int check_shape(const Graph *graph, const Operation *operation) {
    Shape computed = shape_of(IN(0)), declared = shape_of(&graph->operands[operation->output]);
    TRY(output_shape(graph, operation, &computed));
    char computed_text[SHAPE_TEXT] = "", declared_text[SHAPE_TEXT] = "";
    spell(&computed, computed_text);
    spell(&declared, declared_text);
    REQUIRE(!strcmp(computed_text, declared_text), "the output's shape is [%s], not [%s]",
            computed_text, declared_text);
    return NO_ERROR;
}

static int check_output(const Operand *output, float scale, int32_t zero_point) {
    REQUIRE(output->scale == scale && output->zero_point == zero_point,
            "the output must have scale %.9g and zero point %d, not %.9g and %d", scale,
            zero_point, output->scale, output->zero_point);
    return NO_ERROR;
}

static int check_above_product(const Operand *output, const Operand *a, const Operand *b) {
    /* The product may be formed in either precision, so the scale has to exceed both. */
    double product = (double)a->scale * b->scale;
    REQUIRE(output->scale > product && output->scale > (float)product,
            "the output's scale %.9g must exceed the product of the input scales, %.9g",
            output->scale, product);
    return NO_ERROR;
}

static int check_bias_scale(const Operand *x, const Operand *weights, const Operand *bias) {
    double expected = (double)x->scale * weights->scale; /* 0 for per-channel weights */
    REQUIRE(fabs(bias->scale - expected) <= 1e-6 * expected,
            "the bias must have scale %.9g, not %.9g", expected, bias->scale);
    return NO_ERROR;
}

static int check_quantization(const Graph *graph, const Operation *operation) {
    const Operand *x = IN(0), *output = &graph->operands[operation->output];
    int32_t lowest = x->type == TENSOR_INT8 ? INT8_MIN : 0;
    switch (operation->code) {
    case SOFTMAX: case LOGISTIC:
        return check_output(output, 1.0f / 256, lowest);
    case TANH:
        return check_output(output, 1.0f / 128, lowest + 128);
    case AVERAGE_POOL_2D: case MAX_POOL_2D: case RELU: case RELU6: case RESHAPE: case TRANSPOSE:
    case PAD: case PAD_V2: case MEAN: case RESIZE_BILINEAR:
        return check_output(output, x->scale, x->zero_point);
    case CONCATENATION:
        for (uint32_t i = 0; i + 1 < operation->input_count; i++)
            TRY(check_output(output, IN(i)->scale, IN(i)->zero_point));
        return NO_ERROR;
    case MUL:
        return check_above_product(output, x, IN(1));
    case CONV_2D: case DEPTHWISE_CONV_2D: case FULLY_CONNECTED:
        if (IN(1)->type != TENSOR_PER_CHANNEL) TRY(check_above_product(output, x, IN(1)));
        return check_bias_scale(x, IN(1), IN(2));
    case GROUPED_CONV_2D: case TRANSPOSE_CONV_2D:
        return check_bias_scale(x, IN(1), IN(2));
    default:
        return NO_ERROR;
    }
}

int check_operation(const Graph *graph, const Operation *operation) {
    TRY(check_ranks_and_constants(graph, operation));
    int32_t fuse = fuse_code(graph, operation);
    REQUIRE(fuse >= FUSED_NONE && fuse <= FUSED_RELU6, "unknown fuse code %d", fuse);
    if (IN(0)->type == TENSOR_INT32) {
        REQUIRE(fuse == FUSED_NONE, "integers cannot have a fused activation");
        REQUIRE(!IN(0)->scale && !IN(1)->scale && !graph->operands[operation->output].scale,
                "plain integers cannot have a scale");
    }
    TRY(check_shape(graph, operation));
    return is_quantized(IN(0)) ? check_quantization(graph, operation) : NO_ERROR;
}
