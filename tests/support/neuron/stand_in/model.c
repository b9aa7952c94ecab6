/* Building a model, and the checks of its structure as a whole. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

/* Zero for a type that the stand-in does not know. */
static size_t element_size(int32_t type) {
    switch (type) {
    case FLOAT32: case INT32: case UINT32: case TENSOR_FLOAT32: case TENSOR_INT32:
        return 4;
    case FLOAT16: case TENSOR_FLOAT16: case TENSOR_INT16: case TENSOR_UINT16:
        return 2;
    case BOOL: case TENSOR_BOOL: case TENSOR_UINT8: case TENSOR_INT8: case TENSOR_SYMMETRIC8:
    case TENSOR_PER_CHANNEL:
        return 1;
    default:
        return 0;
    }
}

static bool is_scalar(int32_t type) {
    return type == FLOAT32 || type == INT32 || type == UINT32 || type == BOOL || type == FLOAT16;
}

size_t element_count(const Operand *operand) {
    size_t count = 1;
    for (uint32_t axis = 0; axis < operand->rank; axis++) count *= operand->shape[axis];
    return count;
}

size_t byte_count(const Operand *operand) {
    return element_count(operand) * element_size(operand->type);
}

static bool is_scale(float scale) { return isfinite(scale) && scale > 0; }

static bool quantization_fits(const OperandType *type) {
    float scale = type->scale;
    int32_t zero = type->zero_point;
    switch (type->type) {
    case TENSOR_UINT8: return is_scale(scale) && zero >= 0 && zero <= UINT8_MAX;
    case TENSOR_INT8: return is_scale(scale) && zero >= INT8_MIN && zero <= INT8_MAX;
    case TENSOR_UINT16: return is_scale(scale) && zero >= 0 && zero <= UINT16_MAX;
    case TENSOR_SYMMETRIC8: case TENSOR_INT16: return is_scale(scale) && zero == 0;
    case TENSOR_INT32: return (scale == 0 || is_scale(scale)) && zero == 0; /* a bias has one */
    default: return scale == 0 && zero == 0;
    }
}

int add_operand(Graph *graph, const OperandType *type) {
    REQUIRE_POINTER(type);
    uint64_t size = element_size(type->type);
    REQUIRE(size, "unknown type %d", type->type);
    if (is_scalar(type->type)) {
        REQUIRE(!type->rank && !type->dimensions, "a scalar has dimensions");
    } else {
        REQUIRE(type->rank >= 1 && type->rank <= MAX_RANK, "a tensor has rank %u", type->rank);
        REQUIRE_POINTER(type->dimensions);
    }
    for (uint32_t axis = 0; axis < type->rank; axis++) {
        size *= type->dimensions[axis];
        REQUIRE(size, "dimension %u is 0", axis);
        REQUIRE(size <= UINT32_MAX, "the operand needs 4 GiB or more");
    }
    REQUIRE(quantization_fits(type), "type %d cannot have scale %g and zero point %d", type->type,
            type->scale, type->zero_point);

    graph->operands = grow(graph->operands, graph->operand_count, sizeof(Operand));
    Operand *operand = &graph->operands[graph->operand_count++];
    memset(operand, 0, sizeof *operand); /* padding too, because operands are stored whole */
    operand->type = type->type;
    operand->rank = type->rank;
    for (uint32_t axis = 0; axis < type->rank; axis++)
        operand->shape[axis] = type->dimensions[axis];
    operand->scale = type->scale;
    operand->zero_point = type->zero_point;
    return NO_ERROR;
}

static int check_index(const Graph *graph, int64_t index) {
    REQUIRE(index >= 0 && index < graph->operand_count, "there is no operand %lld",
            (long long)index);
    return NO_ERROR;
}

static bool contains(const uint32_t *list, uint32_t count, uint32_t index) {
    for (uint32_t i = 0; i < count; i++)
        if (list[i] == index) return true;
    return false;
}

static void drop_value(Operand *operand) {
    if (byte_count(operand) <= COPIED_AT_ONCE) free((void *)operand->value);
}

int set_value(Graph *graph, int32_t index, const void *value, size_t size) {
    REQUIRE_POINTER(value);
    TRY(check_index(graph, index));
    Operand *operand = &graph->operands[index];
    REQUIRE(size == byte_count(operand), "operand %d has %zu bytes, not %zu", index,
            byte_count(operand), size);
    REQUIRE(!contains(graph->inputs, graph->input_count, index) &&
                !contains(graph->outputs, graph->output_count, index),
            "operand %d is an input or output of the model", index);
    drop_value(operand);
    operand->value = size <= COPIED_AT_ONCE ? duplicate(value, size) : value;
    operand->checksum = checksum(value, size);
    return NO_ERROR;
}

int set_channel_scales(Graph *graph, int32_t index, const ChannelScales *channels) {
    REQUIRE_POINTER(channels);
    REQUIRE_POINTER(channels->scales);
    TRY(check_index(graph, index));
    Operand *operand = &graph->operands[index];
    REQUIRE(operand->type == TENSOR_PER_CHANNEL, "operand %d is not per-channel", index);
    REQUIRE(channels->axis < operand->rank, "channel axis %u is out of range", channels->axis);
    REQUIRE(channels->count == operand->shape[channels->axis], "%u scales for %u channels",
            channels->count, operand->shape[channels->axis]);
    for (uint32_t i = 0; i < channels->count; i++)
        REQUIRE(is_scale(channels->scales[i]), "channel %u has scale %g", i, channels->scales[i]);
    free(operand->channel_scales);
    operand->channel_scales = duplicate(channels->scales, channels->count * sizeof(float));
    operand->channel_axis = channels->axis;
    return NO_ERROR;
}

static int check_lists(const Graph *graph, uint32_t input_count, const uint32_t *inputs,
                       uint32_t output_count, const uint32_t *outputs) {
    if (input_count) REQUIRE_POINTER(inputs);
    if (output_count) REQUIRE_POINTER(outputs);
    for (uint32_t i = 0; i < input_count; i++) TRY(check_index(graph, inputs[i]));
    for (uint32_t i = 0; i < output_count; i++) TRY(check_index(graph, outputs[i]));
    return NO_ERROR;
}

int add_operation(Graph *graph, int32_t code, uint32_t input_count, const uint32_t *inputs,
                  uint32_t output_count, const uint32_t *outputs) {
    REQUIRE(operation_name(code), "unknown operation %d", code);
    set_subject(operation_name(code));
    TRY(check_lists(graph, input_count, inputs, output_count, outputs));
    REQUIRE(output_count == 1, "%u outputs, not 1", output_count);
    Operation operation = {code, outputs[0], input_count, (uint32_t *)inputs};
    TRY(check_signature(graph, &operation));
    operation.inputs = duplicate(inputs, input_count * sizeof *inputs);
    graph->operations = grow(graph->operations, graph->operation_count, sizeof operation);
    graph->operations[graph->operation_count++] = operation;
    return NO_ERROR;
}

static int check_ends(const Graph *graph, const uint32_t *list, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        REQUIRE(!graph->operands[list[i]].value, "operand %u is a constant", list[i]);
        REQUIRE(!contains(list, i, list[i]), "operand %u is listed twice", list[i]);
    }
    return NO_ERROR;
}

int identify(Graph *graph, uint32_t input_count, const uint32_t *inputs, uint32_t output_count,
             const uint32_t *outputs) {
    TRY(check_lists(graph, input_count, inputs, output_count, outputs));
    TRY(check_ends(graph, inputs, input_count));
    TRY(check_ends(graph, outputs, output_count));
    for (uint32_t i = 0; i < input_count; i++)
        REQUIRE(!contains(outputs, output_count, inputs[i]),
                "operand %u is both an input and an output", inputs[i]);
    graph->inputs = duplicate(inputs, input_count * sizeof *inputs);
    graph->outputs = duplicate(outputs, output_count * sizeof *outputs);
    graph->input_count = input_count;
    graph->output_count = output_count;
    return NO_ERROR;
}

typedef enum { UNDEFINED, PENDING, AVAILABLE } Progress;

static int check_sources(const Graph *graph, Progress *progress) {
    for (uint32_t i = 0; i < graph->operand_count; i++)
        if (graph->operands[i].value) progress[i] = AVAILABLE;
    for (uint32_t i = 0; i < graph->input_count; i++) progress[graph->inputs[i]] = AVAILABLE;
    for (uint32_t i = 0; i < graph->operation_count; i++) {
        uint32_t output = graph->operations[i].output;
        REQUIRE(progress[output] != AVAILABLE, "operation %u writes to an input or constant", i);
        REQUIRE(progress[output] != PENDING, "operand %u is written twice", output);
        progress[output] = PENDING;
    }
    for (uint32_t i = 0; i < graph->operand_count; i++) {
        const Operand *operand = &graph->operands[i];
        REQUIRE(progress[i] != UNDEFINED, "operand %u is not an input, a constant or a result", i);
        REQUIRE(operand->type != TENSOR_PER_CHANNEL || operand->channel_scales,
                "operand %u has no channel scales", i);
    }
    return NO_ERROR;
}

static int sort_operations(Graph *graph, Progress *progress) {
    free(graph->order);
    graph->order = allocate(graph->operation_count, sizeof *graph->order);
    for (uint32_t placed = 0; placed < graph->operation_count;) {
        uint32_t placed_before = placed;
        for (uint32_t i = 0; i < graph->operation_count; i++) {
            const Operation *operation = &graph->operations[i];
            bool can_run = progress[operation->output] == PENDING;
            for (uint32_t j = 0; can_run && j < operation->input_count; j++)
                can_run = progress[operation->inputs[j]] == AVAILABLE;
            if (!can_run) continue;
            progress[operation->output] = AVAILABLE;
            graph->order[placed++] = i;
        }
        REQUIRE(placed > placed_before, "the operations form a cycle");
    }
    return NO_ERROR;
}

int finish_graph(Graph *graph) {
    REQUIRE(graph->operation_count, "the model has no operations");
    REQUIRE(graph->output_count, "the model has no outputs");
    Progress *progress = allocate(graph->operand_count, sizeof *progress);
    int result = check_sources(graph, progress);
    if (!result) result = sort_operations(graph, progress);
    free(progress);
    TRY(result);
    for (uint32_t i = 0; i < graph->operation_count; i++) {
        set_subject(operation_name(graph->operations[i].code));
        TRY(check_operation(graph, &graph->operations[i]));
    }
    return NO_ERROR;
}

void free_model(Model *model) {
    Graph *graph = &model->graph;
    for (uint32_t i = 0; i < graph->operand_count; i++) {
        drop_value(&graph->operands[i]);
        free(graph->operands[i].channel_scales);
    }
    for (uint32_t i = 0; i < graph->operation_count; i++) free(graph->operations[i].inputs);
    free(graph->operands);
    free(graph->operations);
    free(graph->inputs);
    free(graph->outputs);
    free(graph->order);
    free(model);
}
