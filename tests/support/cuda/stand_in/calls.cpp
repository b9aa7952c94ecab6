// The way in: how functions are found, counted and made to fail, and the tests' controls.
#include <mutex>

#include "driver.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace stand_in {

Settings settings;

struct Function {
    void* address;
    i64 calls = 0, code = 0, after = 0, times = 0;
};

// Never destroyed, since finalisers may call while the process exits.
static auto& functions() {
    static auto& all = *new std::map<std::string, Function>;
    return all;
}
static auto& violations = *new std::string;
static std::mutex turn;

bool publish(const char* name, void* address) {
    functions()[name].address = address;
    return true;
}

void record_violation(const std::string& text) { violations += text + "\n"; }

int call(const char* name, Needs needs, const std::function<void()>& body) {
    std::lock_guard lock(turn);
    Function& function = functions()[name];
    function.calls++;
    if (function.times && function.after-- <= 0) return function.times--, function.code;
    int code = 0;
    try {
        require(needs == NOTHING || initialised, NOT_INITIALIZED, "cuInit has not succeeded");
        if (needs == CONTEXT && current().fault) throw Error{current().fault};
        body();
    } catch (const Error& error) {
        if (!error.misuse.empty()) record_violation(name + (": " + error.misuse));
        code = error.code;
    }
    close_memory();
    return code;
}

// The only symbol that cuda-bindings looks up. It asks for the rest by their unversioned names.
EXPORT int cuGetProcAddress_v2(const char* name, void** address, int, u64, int* status) {
    std::lock_guard lock(turn);
    auto found = functions().find(name);
    *address = found == functions().end() ? nullptr : found->second.address;
    if (status) *status = !*address;
    return 0;
}

EXPORT Settings* StandIn_settings() { return &settings; }

EXPORT void StandIn_reset() {
    std::lock_guard lock(turn);
    settings = {};
    for (auto& [name, function] : functions()) function = {function.address};
    reset_streams(), reset_contexts(), reset_thread_order();
    violations.clear();
}

EXPORT bool StandIn_hasFaulted() {
    std::lock_guard lock(turn);
    return has_faulted();
}

EXPORT i64 StandIn_calls(const char* name) {
    std::lock_guard lock(turn);
    return functions().count(name) ? functions()[name].calls : -1;
}

EXPORT void StandIn_fail(const char* name, int code, int after, int times) {
    std::lock_guard lock(turn);
    Function& function = functions().at(name);
    function.code = code, function.after = after, function.times = times;
}

EXPORT const char* StandIn_takeViolations() {
    std::lock_guard lock(turn);
    static std::string taken;
    taken = violations, violations.clear();
    return taken.c_str();
}

// One line for each thing that the caller has yet to give back.
EXPORT const char* StandIn_live() {
    std::lock_guard lock(turn);
    static std::string kinds;
    kinds.clear();
    for (auto& [handle, object] : objects)
        if (strcmp(object->kind, "function")) kinds += object->kind + std::string("\n");
    for (size_t i = retained_contexts(); i--;) kinds += "context\n";
    for (size_t i = context_depth(); i--;) kinds += "current context\n";
    return kinds.c_str();
}

}  // namespace stand_in
