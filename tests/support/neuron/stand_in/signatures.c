/* The operands that each operation takes, and how to read its parameters. */
#include <string.h>

#include "stand_in.h"

enum {
    FLOATS = 1 << TENSOR_FLOAT32 | 1 << TENSOR_FLOAT16,
    BYTES = 1 << TENSOR_UINT8 | 1 << TENSOR_INT8,
    INTEGERS = 1 << TENSOR_INT32,
    USUAL = FLOATS | BYTES,
};

/* One letter for each input. Tensors, which may be computed:
 *   x  data, all of one type       w  a filter: like x, or per-channel if x is quantised
 *   c  a bias
 * Parameters, which must be constant:
 *   i  INT32      f  the fuse code      b  BOOL      n  BOOL that asks for NCHW
 *   t  TENSOR_INT32      s  a scalar like x's elements (INT32 if x is quantised)
 *   r  a real scalar: FLOAT16 if x is, otherwise FLOAT32
 * The list may end at a bar. Only the forms with explicit padding are accepted. */
typedef struct {
    int32_t code;
    const char *name, *inputs;
    uint32_t types, max_rank;
} Signature;

#define ROW(code, inputs, types, max_rank) {code, #code, inputs, types, max_rank}
static const Signature signatures[] = {
    ROW(ADD, "xxf", USUAL | INTEGERS, 4),
    ROW(MUL, "xxf", USUAL | INTEGERS, 4),
    ROW(SUB, "xxf", USUAL | INTEGERS, 4),
    ROW(DIV, "xxf", FLOATS | INTEGERS, 4),
    ROW(CONV_2D, "xwciiiiiif|n|ii", USUAL, 4),
    ROW(DEPTHWISE_CONV_2D, "xwciiiiiiif|n|ii", USUAL, 4),
    ROW(GROUPED_CONV_2D, "xwciiiiiiifn", USUAL, 4),
    ROW(TRANSPOSE_CONV_2D, "xwciiiiiifn", USUAL, 4),
    ROW(FULLY_CONNECTED, "xxcf", USUAL, 4),
    ROW(AVERAGE_POOL_2D, "xiiiiiiiif|n", USUAL, 4),
    ROW(MAX_POOL_2D, "xiiiiiiiif|n", USUAL, 4),
    ROW(RELU, "x", USUAL, 4),
    ROW(RELU6, "x", USUAL, 4),
    ROW(LOGISTIC, "x", USUAL, 4),
    ROW(TANH, "x", USUAL, 4),
    ROW(HARD_SWISH, "x", USUAL, MAX_RANK),
    ROW(SOFTMAX, "xr|i", USUAL, 4),
    ROW(RESHAPE, "xt", USUAL, 4),
    ROW(TRANSPOSE, "xt", USUAL, 4),
    ROW(CONCATENATION, "xi", USUAL, 4), /* x repeats */
    ROW(PAD, "xt", USUAL, 4),
    ROW(PAD_V2, "xts", USUAL, 4),
    ROW(MEAN, "xti", USUAL, 4),
    ROW(RESIZE_BILINEAR, "xii|n|b|b", USUAL, 4),
    ROW(PRELU, "xx", USUAL, MAX_RANK),
    ROW(QUANTIZE, "x", FLOATS, MAX_RANK),
    ROW(DEQUANTIZE, "x", BYTES | 1 << TENSOR_PER_CHANNEL | 1 << TENSOR_SYMMETRIC8, 4),
    ROW(BATCH_MATMUL, "xxbb", FLOATS | INTEGERS | 1 << TENSOR_INT8, 4),
    ROW(REQUANTIZE, "x", 1 << TENSOR_UINT8, 4),
};

static const Signature *signature_of(int32_t code) {
    for (size_t i = 0; i < COUNT(signatures); i++)
        if (signatures[i].code == code) return &signatures[i];
    return NULL;
}

const char *operation_name(int32_t code) {
    const Signature *signature = signature_of(code);
    return signature ? signature->name : NULL;
}

static char role(const Operation *operation, uint32_t position) {
    if (operation->code == CONCATENATION) return position + 1 < operation->input_count ? 'x' : 'i';
    const char *letter = signature_of(operation->code)->inputs;
    while (*letter == '|' || position--) letter++;
    return *letter;
}

static bool count_fits(const Operation *operation) {
    if (operation->code == CONCATENATION) return operation->input_count >= 2;
    uint32_t count = 0;
    for (const char *letter = signature_of(operation->code)->inputs; *letter; letter++) {
        if (*letter != '|') count++;
        else if (count == operation->input_count) return true;
    }
    return count == operation->input_count;
}

bool is_quantized(const Operand *operand) { return BYTES >> operand->type & 1; }

static bool type_fits(char letter, int32_t type, const Operand *x) {
    int32_t real = x->type == TENSOR_FLOAT16 ? FLOAT16 : FLOAT32;
    switch (letter) {
    case 'x': return type == x->type;
    case 'w': return type == x->type || (is_quantized(x) && type == TENSOR_PER_CHANNEL);
    case 'c': return type == (is_quantized(x) ? TENSOR_INT32 : x->type);
    case 'b': case 'n': return type == BOOL;
    case 't': return type == TENSOR_INT32;
    case 's': return type == (is_quantized(x) ? INT32 : real);
    case 'r': return type == real;
    default: return type == INT32;
    }
}

const Operand *input(const Graph *graph, const Operation *operation, uint32_t position) {
    return &graph->operands[operation->inputs[position]];
}

int check_signature(const Graph *graph, const Operation *operation) {
    REQUIRE(count_fits(operation), "cannot take %u inputs", operation->input_count);
    const Operand *x = input(graph, operation, 0);
    REQUIRE(signature_of(operation->code)->types >> x->type & 1, "input 0 cannot have type %d",
            x->type);
    for (uint32_t i = 1; i < operation->input_count; i++) {
        int32_t type = input(graph, operation, i)->type;
        REQUIRE(type_fits(role(operation, i), type, x), "input %u cannot have type %d", i, type);
    }
    uint32_t results = operation->code == QUANTIZE     ? BYTES
                       : operation->code == DEQUANTIZE ? FLOATS
                                                       : 1 << x->type;
    int32_t type = graph->operands[operation->output].type;
    REQUIRE(results >> type & 1, "the output cannot have type %d", type);
    return NO_ERROR;
}

int check_ranks_and_constants(const Graph *graph, const Operation *operation) {
    uint32_t max_rank = signature_of(operation->code)->max_rank;
    for (uint32_t i = 0; i < operation->input_count; i++) {
        const Operand *operand = input(graph, operation, i);
        char letter = role(operation, i);
        REQUIRE(operand->rank <= max_rank, "input %u has rank %u", i, operand->rank);
        if (strchr("xwc", letter)) continue;
        REQUIRE(operand->value, "input %u must be a constant", i);
        /* A longer one has not been copied, and may not be read before compiling. */
        REQUIRE(byte_count(operand) <= COPIED_AT_ONCE, "input %u is too long", i);
        if (letter == 'n') REQUIRE(!parameter(graph, operation, i, 0), "the layout must be NHWC");
    }
    uint32_t rank = graph->operands[operation->output].rank;
    REQUIRE(rank <= max_rank, "the output has rank %u", rank);
    return NO_ERROR;
}

/* An INT32 or BOOL parameter, or `absent` where the list ends before it. */
int32_t parameter(const Graph *graph, const Operation *operation, uint32_t position,
                  int32_t absent) {
    if (position >= operation->input_count) return absent;
    const Operand *operand = input(graph, operation, position);
    if (operand->type == BOOL) return *(const uint8_t *)operand->value != 0;
    return *(const int32_t *)operand->value;
}

int32_t fuse_code(const Graph *graph, const Operation *operation) {
    for (uint32_t i = 0; i < operation->input_count; i++)
        if (role(operation, i) == 'f') return parameter(graph, operation, i, 0);
    return FUSED_NONE;
}

Window window_of(const Graph *graph, const Operation *operation) {
    int32_t code = operation->code;
    bool pool = code == AVERAGE_POOL_2D || code == MAX_POOL_2D;
    uint32_t pads = pool ? 1 : 3;
    Window window = {.groups = 1, .multiplier = 1, .dilation = {1, 1}};
    for (uint32_t axis = 0; axis < 2; axis++) {
        uint32_t turn = 1 - axis; /* parameters give the width first */
        window.before[axis] = parameter(graph, operation, pads + 2 * turn, 0);
        window.after[axis] = parameter(graph, operation, pads + 2 * turn + 1, 0);
        window.stride[axis] = parameter(graph, operation, pads + 4 + turn, 0);
        if (pool) window.kernel[axis] = parameter(graph, operation, 7 + turn, 0);
        else window.kernel[axis] = input(graph, operation, 1)->shape[1 + axis];
        if (code == CONV_2D) window.dilation[axis] = parameter(graph, operation, 11 + turn, 1);
        if (code == DEPTHWISE_CONV_2D)
            window.dilation[axis] = parameter(graph, operation, 12 + turn, 1);
    }
    if (code == GROUPED_CONV_2D) window.groups = parameter(graph, operation, 9, 0);
    if (code == DEPTHWISE_CONV_2D) window.multiplier = parameter(graph, operation, 9, 0);
    return window;
}
