// Devices, their primary contexts, and each thread's stack of current contexts.
#include <cstdio>

#include "driver.h"

namespace stand_in {

bool initialised;
std::map<Handle, std::shared_ptr<Object>>& objects = *new std::map<Handle, std::shared_ptr<Object>>;
static Context contexts[16];
static thread_local Context* stack[64];
static thread_local size_t depth;

Handle new_handle() {
    static Handle last = 4096;
    return last += 16;
}

Context& current() {
    require(depth, INVALID_CONTEXT, "no context is current");
    require(stack[depth - 1]->retained, INVALID_CONTEXT, "the current context was released");
    return *stack[depth - 1];
}

size_t context_depth() { return depth; }

size_t retained_contexts() {
    size_t count = 0;
    for (Context& context : contexts) count += context.retained;
    return count;
}

bool has_faulted() {
    for (Context& context : contexts)
        if (context.fault) return true;
    return false;
}

void reset_contexts() {
    objects.clear();
    for (Context& context : contexts) context = {};
    initialised = false, depth = 0;
}

static Context& primary(int device) {
    require(0 <= device && device < settings.devices && device < 16, INVALID_DEVICE,
            "no such device");
    contexts[device].device = device;
    return contexts[device];
}

static void push(Context* context) {
    require(contexts <= context && context < contexts + 16 && context->retained, INVALID_CONTEXT,
            "not a live context");
    require(depth < 64, INVALID_VALUE, "contexts are pushed and never popped");
    stack[depth++] = context;
}

API(cuInit, NOTHING, u32 flags) {
    require(!flags, INVALID_VALUE, "the flags must be 0");
    if (!settings.active) throw Error{STUB_LIBRARY};
    if (!settings.devices) throw Error{NO_DEVICE};
    initialised = true;
}

API(cuDriverGetVersion, NOTHING, int* version) { *version = settings.version; }
API(cuDeviceGetCount, INIT, int* count) { *count = settings.devices; }

API(cuDeviceGet, INIT, int* device, int ordinal) {
    if (ordinal < 0 || ordinal >= settings.devices) throw Error{INVALID_DEVICE};
    *device = ordinal;
}

API(cuDeviceGetName, INIT, char* name, int room, int device) {
    snprintf(name, room, "Stand-in GPU %d", primary(device).device);
}

API(cuDeviceTotalMem, INIT, size_t* bytes, int device) {
    primary(device), *bytes = settings.memory;
}

API(cuDeviceGetAttribute, INIT, int* value, int attribute, int device) {
    primary(device);
    const std::map<int, i64> values = {
        {2, 1024},  // threads along x
        {3, 1024},  // y
        {4, 64},    // z
        {75, settings.capability / 10},
        {76, settings.capability % 10},
        {97, most_shared()},
    };
    require(values.count(attribute), INVALID_VALUE, "the stand-in lacks this attribute");
    *value = values.at(attribute);
}

API(cuDevicePrimaryCtxRetain, INIT, Context** context, int device) {
    (*context = &primary(device))->retained++;
}

API(cuDevicePrimaryCtxRelease, INIT, int device) {
    Context& context = primary(device);
    require(context.retained, INVALID_CONTEXT, "the context is not retained");
    if (--context.retained) return;
    for (auto i = objects.begin(); i != objects.end();)
        i = i->second->context == &context ? objects.erase(i) : std::next(i);
    context.fault = 0;
}

API(cuCtxPushCurrent, INIT, Context* context) { push(context); }

API(cuCtxPopCurrent, INIT, Context** context) {
    require(depth, INVALID_CONTEXT, "no context is current");
    depth--;
    if (context) *context = stack[depth];
}

API(cuCtxSetCurrent, INIT, Context* context) {
    if (depth) depth--;
    if (context) push(context);
}

API(cuCtxGetCurrent, INIT, Context** context) { *context = depth ? stack[depth - 1] : nullptr; }

}  // namespace stand_in
