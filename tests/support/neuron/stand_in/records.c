/* What tests can read (calls, violations, the last model) and arrange (faults, refusals). */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

typedef struct {
    char name[64];
    int calls;
    int fault, calls_to_spare, faults_left; /* faults_left < 0: for ever */
} Function;

static struct {
    Function *functions;
    char **violations;
    int32_t *refused, *operations;
    size_t function_count, violation_count, refused_count;
    uint32_t operation_count, devices[DEVICE_COUNT], device_count, store_version;
    int compilations;
    bool relaxed, store_version_set;
} records;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static const char *current_call, *current_subject;

void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(void) { pthread_mutex_unlock(&mutex); }

static Function *function_named(const char *name) {
    for (size_t i = 0; i < records.function_count; i++)
        if (!strcmp(records.functions[i].name, name)) return &records.functions[i];
    records.functions = grow(records.functions, records.function_count, sizeof(Function));
    Function *function = &records.functions[records.function_count++];
    memset(function, 0, sizeof *function);
    snprintf(function->name, sizeof function->name, "%s", name);
    return function;
}

/* Counts the call and gives the fault arranged for it, if any. */
int begin_call(const char *name) {
    current_call = name;
    current_subject = NULL;
    Function *function = function_named(name);
    function->calls++;
    if (function->calls_to_spare > 0) {
        function->calls_to_spare--;
        return NO_ERROR;
    }
    if (function->faults_left == 0) return NO_ERROR;
    if (function->faults_left > 0) function->faults_left--;
    return function->fault;
}

void set_subject(const char *operation_name) { current_subject = operation_name; }

int misuse(int code, const char *format, ...) {
    char reason[512], line[700];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    if (current_subject)
        snprintf(line, sizeof line, "%s: %s: %s", current_call, current_subject, reason);
    else
        snprintf(line, sizeof line, "%s: %s", current_call, reason);
    records.violations = grow(records.violations, records.violation_count, sizeof(char *));
    records.violations[records.violation_count++] = duplicate(line, strlen(line) + 1);
    return code;
}

bool is_refused(int32_t code) {
    for (size_t i = 0; i < records.refused_count; i++)
        if (records.refused[i] == code) return true;
    return false;
}

uint32_t store_version(void) { return records.store_version_set ? records.store_version : 1; }

void record_model(const Graph *graph) {
    free(records.operations);
    records.operations = allocate(graph->operation_count, sizeof(int32_t));
    records.operation_count = graph->operation_count;
    for (uint32_t i = 0; i < graph->operation_count; i++)
        records.operations[i] = graph->operations[i].code;
    records.relaxed = graph->relaxed;
}

void record_devices(const uint32_t *devices, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) records.devices[i] = devices[i];
    records.device_count = count;
}

void record_compilation(void) { records.compilations++; }

#define RETURN_LOCKED(type, expression) \
    lock();                             \
    type value = (expression);          \
    unlock();                           \
    return value

EXPORT void StandIn_reset(void) {
    lock();
    for (size_t i = 0; i < records.violation_count; i++) free(records.violations[i]);
    free(records.violations);
    free(records.functions);
    free(records.refused);
    free(records.operations);
    memset(&records, 0, sizeof records);
    unlock();
}

EXPORT void StandIn_fail(const char *name, int code, int after, int times) {
    lock();
    Function *function = function_named(name);
    function->fault = code;
    function->calls_to_spare = after;
    function->faults_left = times;
    unlock();
}

EXPORT void StandIn_refuse(int32_t code) {
    lock();
    records.refused = grow(records.refused, records.refused_count, sizeof code);
    records.refused[records.refused_count++] = code;
    unlock();
}

EXPORT void StandIn_setStoreVersion(uint32_t version) {
    lock();
    records.store_version = version;
    records.store_version_set = true;
    unlock();
}

EXPORT int StandIn_calls(const char *name) { RETURN_LOCKED(int, function_named(name)->calls); }
EXPORT int StandIn_compilations(void) { RETURN_LOCKED(int, records.compilations); }
EXPORT int StandIn_relaxed(void) { RETURN_LOCKED(int, records.relaxed); }
EXPORT int StandIn_operationCount(void) { RETURN_LOCKED(int, (int)records.operation_count); }

EXPORT int StandIn_operation(uint32_t i) {
    RETURN_LOCKED(int, i < records.operation_count ? records.operations[i] : 0);
}

/* These two give NULL past the end. */
EXPORT const char *StandIn_violation(uint32_t i) {
    RETURN_LOCKED(const char *, i < records.violation_count ? records.violations[i] : NULL);
}

EXPORT const char *StandIn_device(uint32_t i) {
    RETURN_LOCKED(const char *, i < records.device_count ? device_names[records.devices[i]] : NULL);
}
