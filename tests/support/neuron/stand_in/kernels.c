/* The arithmetic of every operation, as plain loops over doubles. Outputs start as zeros. */
#include <math.h>
#include <string.h>

#include "stand_in.h"

#define IN(position) input(graph, operation, position)
#define OUT (&graph->operands[operation->output])
#define PARAMETER(position, absent) parameter(graph, operation, position, absent)
#define KERNEL(name) \
    static void name(const Graph *graph, const Operation *operation, double *const *in, double *out)
#define EACH(index, count) for (int64_t index = 0; index < (int64_t)(count); index++)

bool accumulates(int32_t code) {
    return code == CONV_2D || code == DEPTHWISE_CONV_2D || code == GROUPED_CONV_2D ||
           code == TRANSPOSE_CONV_2D || code == FULLY_CONNECTED || code == BATCH_MATMUL;
}

/* How many elements one step along `axis` passes. */
static int64_t stride_of(const Operand *operand, uint32_t axis) {
    int64_t stride = 1;
    while (++axis < operand->rank) stride *= operand->shape[axis];
    return stride;
}

static int64_t coordinate(const Operand *operand, int64_t index, uint32_t axis) {
    return index / stride_of(operand, axis) % operand->shape[axis];
}

/* The element of `part` that broadcasts to element `index` of `whole`. */
static size_t broadcast_index(const Operand *part, const Operand *whole, size_t index) {
    size_t source = 0, stride = 1;
    for (uint32_t back = 1; back <= part->rank; back++) {
        uint32_t size = whole->shape[whole->rank - back];
        if (part->shape[part->rank - back] != 1) {
            source += index % size * stride;
            stride *= size;
        }
        index /= size;
    }
    return source;
}

KERNEL(binary) {
    size_t count = element_count(OUT);
    bool whole_a = element_count(IN(0)) == count, whole_b = element_count(IN(1)) == count;
    for (size_t i = 0; i < count; i++) {
        double a = in[0][whole_a ? i : broadcast_index(IN(0), OUT, i)];
        double b = in[1][whole_b ? i : broadcast_index(IN(1), OUT, i)];
        switch (operation->code) {
        case ADD: out[i] = a + b; break;
        case SUB: out[i] = a - b; break;
        case MUL: out[i] = a * b; break;
        case DIV: out[i] = a / b; break;
        default: out[i] = a < 0 ? a * b : a; /* PRELU */
        }
    }
}

static double clamp(double x, double lowest, double highest) {
    return x < lowest ? lowest : x > highest ? highest : x;
}

KERNEL(unary) {
    size_t count = element_count(OUT);
    EACH(i, count) {
        double x = in[0][i];
        switch (operation->code) {
        case RELU: out[i] = clamp(x, 0, INFINITY); break;
        case RELU6: out[i] = clamp(x, 0, 6); break;
        case LOGISTIC: out[i] = 1 / (1 + exp(-x)); break;
        case TANH: out[i] = tanh(x); break;
        case HARD_SWISH: out[i] = x * clamp(x + 3, 0, 6) / 6; break;
        default: out[i] = x; /* reshaping and conversions keep the real value */
        }
    }
}

/* Separate sums let the additions overlap, which makes whole networks bearable. */
static inline double dot(const double *a, const double *b, int64_t count) {
    double s0 = 0, s1 = 0, s2 = 0, s3 = 0;
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
        s0 += a[i] * b[i];
        s1 += a[i + 1] * b[i + 1];
        s2 += a[i + 2] * b[i + 2];
        s3 += a[i + 3] * b[i + 3];
    }
    for (; i < count; i++) s0 += a[i] * b[i];
    return (s0 + s2) + (s1 + s3);
}

/* The input position that tap `tap` reads for output position `at`, or -1 if there is none. */
static inline int64_t tap_source(const Window *window, int axis, int64_t at, int64_t tap,
                                 int64_t size, bool transposed) {
    int64_t source;
    if (transposed) {
        source = at + window->before[axis] - tap;
        if (source % window->stride[axis]) return -1;
        source /= window->stride[axis];
    } else {
        source = at * window->stride[axis] - window->before[axis] + tap * window->dilation[axis];
    }
    return source >= 0 && source < size ? source : -1;
}

KERNEL(convolve) {
    const Window window = window_of(graph, operation);
    const uint32_t *from = IN(0)->shape, *to = OUT->shape;
    bool depthwise = operation->code == DEPTHWISE_CONV_2D;
    bool transposed = operation->code == TRANSPOSE_CONV_2D;
    int64_t groups = depthwise ? from[3] : window.groups, depth = from[3] / groups;
    int64_t tap_stride = depthwise ? to[3] : depth;
    int64_t channel_stride = depthwise ? 1 : window.kernel[0] * window.kernel[1] * depth;
    /* A whole row for each channel, so that the filter and the rows it reads stay in cache. */
    EACH(n, to[0]) EACH(y, to[1]) EACH(channel, to[3]) {
        const double *group = in[0] + channel / (to[3] / groups) * depth;
        const double *filter = in[1] + channel * channel_stride;
        EACH(x, to[2]) {
            double sum = in[2][channel];
            EACH(tap_y, window.kernel[0]) {
                int64_t row = tap_source(&window, 0, y, tap_y, from[1], transposed);
                if (row < 0) continue;
                EACH(tap_x, window.kernel[1]) {
                    int64_t column = tap_source(&window, 1, x, tap_x, from[2], transposed);
                    if (column < 0) continue;
                    sum += dot(group + ((n * from[1] + row) * from[2] + column) * from[3],
                               filter + (tap_y * window.kernel[1] + tap_x) * tap_stride, depth);
                }
            }
            out[((n * to[1] + y) * to[2] + x) * to[3] + channel] = sum;
        }
    }
}

KERNEL(pool) {
    const Window window = window_of(graph, operation);
    const uint32_t *from = IN(0)->shape, *to = OUT->shape;
    EACH(n, to[0]) EACH(y, to[1]) EACH(x, to[2]) EACH(channel, to[3]) {
        double sum = 0, largest = -INFINITY, cells = 0;
        EACH(tap_y, window.kernel[0]) EACH(tap_x, window.kernel[1]) {
            int64_t row = tap_source(&window, 0, y, tap_y, from[1], false);
            int64_t column = tap_source(&window, 1, x, tap_x, from[2], false);
            if (row < 0 || column < 0) continue;
            double value = in[0][((n * from[1] + row) * from[2] + column) * from[3] + channel];
            if (value > largest) largest = value;
            sum += value;
            cells++;
        }
        *out++ = operation->code == MAX_POOL_2D ? largest : sum / cells;
    }
}

KERNEL(fully_connected) {
    int64_t depth = IN(1)->shape[1];
    EACH(row, OUT->shape[0]) EACH(unit, OUT->shape[1])
        *out++ = in[2][unit] + dot(in[0] + row * depth, in[1] + unit * depth, depth);
}

KERNEL(batch_matmul) {
    uint32_t last = OUT->rank - 1;
    bool flip_a = PARAMETER(2, 0), flip_b = PARAMETER(3, 0);
    int64_t rows = OUT->shape[last - 1], columns = OUT->shape[last];
    int64_t depth = IN(0)->shape[last - flip_a], batches = element_count(OUT) / (rows * columns);
    EACH(batch, batches) EACH(row, rows) EACH(column, columns) {
        const double *a = in[0] + batch * rows * depth, *b = in[1] + batch * depth * columns;
        double sum = 0;
        EACH(k, depth)
            sum += a[flip_a ? k * rows + row : row * depth + k] *
                   b[flip_b ? column * depth + k : k * columns + column];
        *out++ = sum;
    }
}

KERNEL(softmax) {
    int32_t rank = (int32_t)OUT->rank, axis = (PARAMETER(2, -1) + rank) % rank;
    int64_t length = OUT->shape[axis], step = stride_of(OUT, axis);
    int64_t lines = element_count(OUT) / length;
    EACH(line, lines) {
        int64_t start = line / step * length * step + line % step;
        const double *x = in[0] + start;
        double *y = out + start, largest = -INFINITY, sum = 0;
        EACH(i, length) largest = fmax(largest, x[i * step]);
        EACH(i, length) sum += y[i * step] = exp(in[1][0] * (x[i * step] - largest));
        EACH(i, length) y[i * step] /= sum;
    }
}

KERNEL(transpose) {
    const Operand *x = IN(0), *output = OUT;
    size_t count = element_count(output);
    EACH(i, count) {
        int64_t source = 0;
        EACH(axis, x->rank)
            source += coordinate(output, i, axis) * stride_of(x, (uint32_t)in[1][axis]);
        out[i] = in[0][source];
    }
}

KERNEL(concatenate) {
    uint32_t count = operation->input_count - 1, axis = PARAMETER(count, 0);
    int64_t step = stride_of(OUT, axis), blocks = element_count(OUT) / (step * OUT->shape[axis]);
    EACH(block, blocks) EACH(i, count) {
        int64_t length = step * IN(i)->shape[axis];
        memcpy(out, in[i] + block * length, length * sizeof *out);
        out += length;
    }
}

KERNEL(pad) {
    const Operand *x = IN(0), *output = OUT;
    size_t inner_count = element_count(x), outer_count = element_count(output);
    if (operation->code == PAD_V2) {
        double fill = is_quantized(x) ? (in[2][0] - x->zero_point) * x->scale : in[2][0];
        EACH(i, outer_count) out[i] = fill;
    }
    EACH(i, inner_count) {
        int64_t target = 0;
        EACH(axis, x->rank)
            target += (coordinate(x, i, axis) + (int64_t)in[1][2 * axis]) * stride_of(output, axis);
        out[target] = in[0][i];
    }
}

KERNEL(mean) {
    const Operand *x = IN(0);
    Operand kept = *x;
    EACH(i, IN(1)->shape[0]) kept.shape[((int64_t)in[1][i] + x->rank) % x->rank] = 1;
    size_t count = element_count(x), results = element_count(&kept);
    EACH(i, count) out[broadcast_index(&kept, x, i)] += in[0][i];
    EACH(i, results) out[i] /= (double)(count / results);
}

typedef struct {
    int64_t low, high;
    double share; /* of `high` */
} Neighbours;

static Neighbours neighbours(int64_t at, double from, double to, bool corners, bool half_pixel) {
    double ratio = corners && to > 1 ? (from - 1) / (to - 1) : from / to;
    double place = clamp(half_pixel ? (at + 0.5) * ratio - 0.5 : at * ratio, 0, from - 1);
    return (Neighbours){(int64_t)floor(place), (int64_t)ceil(place), place - floor(place)};
}

static double blend(const double *values, int64_t stride, Neighbours pair) {
    return values[pair.low * stride] * (1 - pair.share) + values[pair.high * stride] * pair.share;
}

KERNEL(resize) {
    const uint32_t *from = IN(0)->shape, *to = OUT->shape;
    bool corners = PARAMETER(4, 0), half_pixel = PARAMETER(5, 0);
    int64_t row_stride = stride_of(IN(0), 1);
    EACH(n, to[0]) EACH(y, to[1]) EACH(x, to[2]) {
        Neighbours rows = neighbours(y, from[1], to[1], corners, half_pixel);
        Neighbours columns = neighbours(x, from[2], to[2], corners, half_pixel);
        EACH(channel, to[3]) {
            const double *plane = in[0] + n * from[1] * row_stride + channel;
            *out++ = blend(plane + rows.low * row_stride, from[3], columns) * (1 - rows.share) +
                     blend(plane + rows.high * row_stride, from[3], columns) * rows.share;
        }
    }
}

void run_kernel(const Graph *graph, const Operation *operation, double *const *in, double *out) {
    void (*kernel)(const Graph *, const Operation *, double *const *, double *);
    switch (operation->code) {
    case ADD: case SUB: case MUL: case DIV: case PRELU: kernel = binary; break;
    case CONV_2D: case DEPTHWISE_CONV_2D: case GROUPED_CONV_2D: case TRANSPOSE_CONV_2D:
        kernel = convolve;
        break;
    case AVERAGE_POOL_2D: case MAX_POOL_2D: kernel = pool; break;
    case FULLY_CONNECTED: kernel = fully_connected; break;
    case BATCH_MATMUL: kernel = batch_matmul; break;
    case SOFTMAX: kernel = softmax; break;
    case TRANSPOSE: kernel = transpose; break;
    case CONCATENATION: kernel = concatenate; break;
    case PAD: case PAD_V2: kernel = pad; break;
    case MEAN: kernel = mean; break;
    case RESIZE_BILINEAR: kernel = resize; break;
    default: kernel = unary;
    }
    kernel(graph, operation, in, out);
}
