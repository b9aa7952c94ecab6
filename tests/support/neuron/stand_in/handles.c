/* Handles are numbers that are never reused and never dereferenced, so a stale or made-up one is
 * reported where the real library would crash. */
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

typedef struct {
    Kind kind;
    void *object; /* NULL once freed */
    const void *parent;
    size_t children;
} Slot;

static Slot *slots;
static size_t slot_count;
static int live_count;
static const char *const kind_names[] = {"model", "compilation", "execution"};

const char *const device_names[DEVICE_COUNT] = {"mtk-gpu", "mtk-dsp", "mtk-mdla"};

/* Counting from an address makes a handle that was cut to 32 bits an unknown one. */
#define FIRST_HANDLE ((uintptr_t)&slots)

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size ? size : 1);
    if (!memory) abort();
    return memory;
}

void *duplicate(const void *data, size_t size) {
    void *copy = allocate(size, 1);
    return size ? memcpy(copy, data, size) : copy;
}

/* Makes room for element `count`, doubling whenever the count reaches a power of two. */
void *grow(void *array, size_t count, size_t size) {
    if (count & (count - 1)) return array;
    array = realloc(array, (count ? 2 * count : 1) * size);
    if (!array) abort();
    return array;
}

static Slot *slot_of(const void *handle) {
    uintptr_t index = (uintptr_t)handle - FIRST_HANDLE;
    return index < slot_count ? &slots[index] : NULL;
}

void *open_handle(Kind kind, void *object, const void *parent) {
    slots = grow(slots, slot_count, sizeof *slots);
    slots[slot_count] = (Slot){kind, object, parent, 0};
    if (parent) slot_of(parent)->children++;
    live_count++;
    return (void *)(FIRST_HANDLE + slot_count++);
}

int find_handle(const void *handle, Kind kind, void **object) {
    if (!handle) return misuse(UNEXPECTED_NULL, "the %s is NULL", kind_names[kind]);
    const Slot *slot = slot_of(handle);
    REQUIRE(slot, "unknown %s handle", kind_names[kind]);
    REQUIRE(slot->kind == kind, "wrong kind of handle: %s given for %s", kind_names[slot->kind],
            kind_names[kind]);
    REQUIRE(slot->object, "the %s was already freed", kind_names[kind]);
    *object = slot->object;
    return NO_ERROR;
}

void close_handle(const void *handle) {
    Slot *slot = slot_of(handle);
    if (slot->children)
        misuse(BAD_STATE, "the %s was freed before its %s", kind_names[slot->kind],
               kind_names[slot->kind + 1]);
    if (slot->parent) slot_of(slot->parent)->children--;
    slot->object = NULL;
    live_count--;
}

const void *device_handle(uint32_t device) { return &device_names[device]; }

int find_device(const void *handle, uint32_t *device) {
    if (!handle) return misuse(UNEXPECTED_NULL, "the device is NULL");
    for (*device = 0; *device < DEVICE_COUNT; ++*device)
        if (handle == device_handle(*device)) return NO_ERROR;
    return misuse(BAD_DATA, "unknown device");
}

EXPORT int StandIn_liveHandles(void) {
    lock();
    int count = live_count;
    unlock();
    return count;
}
