/* Uses every part of the header, so that the tests can see what C sees. */
#include <pthread.h>
#include <tensorkiln.h>

#define BODY(name) static KilnValue name(void *data, const KilnValue *args, size_t count)

BODY(all) { return kiln_list(args, count); }
BODY(echo) { return args[0]; }
BODY(kind) { return kiln_int(args[0].kind); }
BODY(call) { return kiln_call(args[0], args + 1, count - 1); }
BODY(call_global) { return kiln_call_global(args[0].as.text, args + 1, count - 1); }
BODY(publish) { return kiln_register(args[0].as.text, args[1]); }
BODY(fail) { return kiln_error(args[0].as.text, "%s", args[1].as.text); }
BODY(declare) { return kiln_function("declared", args[0].as.text, all, NULL, NULL); }

/* A value made anew from its fields, where echo would only hand the host's handle back. */
BODY(rebuild) {
    KilnValue x = args[0], items[8];
    switch (x.kind) {
    case KILN_NONE: return kiln_none();
    case KILN_BOOL: return kiln_bool((int)x.as.integer);
    case KILN_INT: return kiln_int(x.as.integer);
    case KILN_FLOAT: return kiln_float(x.as.real);
    case KILN_STRING: return kiln_string(x.as.text);
    case KILN_BYTES: return kiln_bytes(x.as.text, x.size);
    case KILN_LIST:
        for (size_t i = 0; i < x.size; i++) items[i] = rebuild(data, &x.as.items[i], 1);
        return kiln_list(items, x.size);
    default: return kiln_tensor(x.as.tensor, NULL, NULL, NULL);
    }
}

BODY(attempt) {
    KilnValue result = kiln_call(args[0], NULL, 0);
    if (!kiln_failed(result)) return kiln_none();
    KilnValue seen[] = {kiln_string(result.type_key), kiln_string(result.as.text)};
    return kiln_list(seen, 2);
}

BODY(describe) {
    const KilnTensor *t = args[0].as.tensor;
    KilnValue shape[8], strides[8];
    for (int i = 0; i < t->ndim; i++)
        shape[i] = kiln_int(t->shape[i]), strides[i] = kiln_int(t->strides[i]);
    KilnValue seen[] = {kiln_int((int64_t)(intptr_t)t->data), kiln_list(shape, (size_t)t->ndim),
                        kiln_list(strides, (size_t)t->ndim), kiln_int(t->dtype.code),
                        kiln_int(t->dtype.bits), kiln_bool(args[0].read_only)};
    return kiln_list(seen, 6);
}

BODY(fill) {
    for (int64_t i = 0; i < kiln_elements(args[0].as.tensor); i++)
        ((float *)args[0].as.tensor->data)[i] = (float)args[1].as.real;
    return kiln_none();
}

/* ---- Things whose destruction is counted, each by itself. ---- */

enum { CAPACITY = 1 << 21 };
static unsigned char destructions[CAPACITY];
static int64_t made;

typedef struct {
    int64_t serial;
    KilnValue held;
    float elements[4];
} Counted;

static Counted *counted(KilnValue held) {
    Counted *it = calloc(1, sizeof *it);
    it->serial = __atomic_fetch_add(&made, 1, __ATOMIC_RELAXED);
    it->held = kiln_retain(held);
    return it;
}

static void destroy(void *data) {
    Counted *it = data;
    __atomic_fetch_add(&destructions[it->serial], 1, __ATOMIC_RELAXED);
    kiln_release(it->held);
    free(it);
}

/* How many have been destroyed never, once, and more than once. */
BODY(census) {
    int64_t counts[3] = {0, 0, 0};
    for (int64_t i = 0; i < made; i++) counts[destructions[i] < 2 ? destructions[i] : 2]++;
    KilnValue items[] = {kiln_int(counts[0]), kiln_int(counts[1]), kiln_int(counts[2])};
    return kiln_list(items, 3);
}

BODY(box) { return kiln_object(args[1].as.text, counted(args[0]), destroy); }
BODY(unbox) { return ((Counted *)args[0].data)->held; }
BODY(is_box) { return kiln_bool(kiln_data(args[0], "probe.Box") != NULL); }
BODY(forward) { return kiln_call(((Counted *)data)->held, args, count); }
BODY(wrap) { return kiln_function("wrapped", args[1].as.text, forward, counted(args[0]), destroy); }

BODY(tensor) {
    Counted *it = counted(args[0]);
    int64_t shape[] = {args[2].as.integer};
    for (int i = 0; i < 4; i++) it->elements[i] = (float)i;
    KilnTensor t = {it->elements, {(int32_t)args[3].as.integer, 0}, 1,
                    {KILN_DTYPE_FLOAT, (uint8_t)args[4].as.integer, 1}, shape, NULL, sizeof(float)};
    return kiln_tensor(&t, args[1].as.text, it, destroy);
}

BODY(remember_without_retaining) {
    static KilnValue kept;
    KilnValue before = kept;
    kept = args[0];
    return before;
}

/* ---- Threads that Python did not start. Each sums function(box(i)) over its rounds. ---- */

typedef struct {
    pthread_t thread;
    KilnValue function;
    int64_t rounds, sum;
} Worker;

static void *work(void *data) {
    Worker *worker = data;
    for (int64_t i = 0; i < worker->rounds; i++) {
        KilnValue boxed = kiln_object("probe.Box", counted(kiln_int(i)), destroy);
        KilnValue result = kiln_call(worker->function, &boxed, 1);
        if (result.kind == KILN_INT) worker->sum += result.as.integer;
        kiln_release(result);
        kiln_release(boxed);
    }
    return NULL;
}

BODY(on_threads) {
    Worker workers[4];
    KilnValue sums[4];
    for (int i = 0; i < 4; i++) {
        workers[i].function = args[0], workers[i].rounds = args[1].as.integer, workers[i].sum = 0;
        pthread_create(&workers[i].thread, NULL, work, &workers[i]);
    }
    for (int i = 0; i < 4; i++) {
        pthread_join(workers[i].thread, NULL);
        sums[i] = kiln_int(workers[i].sum);
    }
    return kiln_list(sums, 4);
}

/* ---- IR and operators ---- */

BODY(doubled_element) {
    KilnValue product[] = {kiln_call(*(const KilnValue *)data, args, count), kiln_int(2)};
    return kiln_call_global("te.mul", product, 2);
}

BODY(doubled) {
    KilnValue input = args[0];
    KilnValue arguments[] = {kiln_call_global("te.shape", args, 1),
                             kiln_function("element", "node|int...", doubled_element, &input, NULL)};
    return kiln_call_global("te.compute", arguments, 2);
}

KILN_EXPORT float probe_cube(float x) { return x * x * x; }

KILN_EXPORT const char *probe_running_sum(const KilnTensor *tensors, size_t count) {
    const float *x = tensors[0].data;
    float *y = tensors[2].data, sum = *(const float *)tensors[1].data;
    for (int64_t i = 0; i < kiln_elements(&tensors[0]); i++) {
        if (x[i] != x[i]) return "a running sum takes no NaN";
        y[i] = sum += x[i];
    }
    return NULL;
}

BODY(running_sum) {
    KilnValue arguments[] = {kiln_call_global("te.shape", args, 1), kiln_list(args, 2),
                             kiln_string("probe_running_sum")};
    return kiln_call_global("te.extern", arguments, 3);
}

#define DEFINE(name, signature) kiln_define("probe." #name, signature, name)

static KilnValue init(void) {
    DEFINE(echo, "any");
    DEFINE(kind, "any");
    DEFINE(rebuild, "any");
    DEFINE(call, "any, any...");
    DEFINE(call_global, "str, any...");
    DEFINE(publish, "str, any");
    DEFINE(fail, "str kind, str message");
    DEFINE(attempt, "function");
    DEFINE(declare, "str");
    DEFINE(describe, "tensor");
    DEFINE(fill, "out[float32], float");
    DEFINE(census, "");
    DEFINE(box, "any, str key='probe.Box'");
    DEFINE(unbox, "probe.Box|probe.Tensor");
    DEFINE(is_box, "any");
    DEFINE(wrap, "function, str signature='any...'");
    DEFINE(tensor, "any, str key='probe.Tensor', int size=3, int device=1, int bits=32");
    DEFINE(remember_without_retaining, "any");
    DEFINE(on_threads, "function, int");
    DEFINE(doubled, "node");
    kiln_register_op("probe", "Doubled", kiln_get_global("probe.doubled"));
    return kiln_register_op(
        "probe", "RunningSum",
        kiln_function("RunningSum", "node x, *, float start=0", running_sum, NULL, NULL));
}

KILN_EXTENSION("probe", init)
