// Runs a grid, one block at a time. Each thread, and each warp, goes as far as it can before the
// next starts, and the order is reversed from block to block, so that a missing barrier shows.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <cstdio>

#include "driver.h"
#include "fibers.h"

namespace stand_in {

constexpr size_t STACK = 1 << 20, GAP = 1 << 18;

struct Thread {
    Fiber fiber;
    Dim index;
    char* stack;
    Wait wait;
    int line;
    Operands* operands;
};
struct SharedArray {
    int site;
    char* start;
};

static Machine machine;
static Thread threads[1024], *running;
static Fiber scheduler;
static const Kernel* kernel;
static const u64* arguments;
static bool descending;
static std::vector<char*> spare_stacks, shared_slots;
static std::vector<SharedArray> shared_arrays;

static pthread_t host_thread;
static sigjmp_buf escape;
static char message[256];
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
static struct sigaction former[NSIG];

// A NaN in every floating-point type, and a large number in every integer type.
void fill_with_garbage(void* start, size_t bytes) {
    for (size_t i = 0; i < bytes / 2; i++) ((u16*)start)[i] = 0x7ff7;
    if (bytes % 2) ((u8*)start)[bytes - 1] = 0xf7;
}

void reset_thread_order() { descending = false; }

static char* map_between_guards(size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char* start = (char*)mmap(nullptr, bytes + 2 * GAP, PROT_NONE, flags, -1, 0) + GAP;
    mprotect(start, bytes, PROT_READ | PROT_WRITE);
    return start;
}

[[noreturn]] static void fault(int code, const char* what, int line) {
    Dim t = machine.thread, b = machine.block;
    int n = snprintf(message, sizeof message, "%s, in thread (%u, %u, %u) of block (%u, %u, %u)",
                     what, t.x, t.y, t.z, b.x, b.y, b.z);
    if (line) snprintf(message + n, sizeof message - n, ", at line %d", line);
    siglongjmp(escape, code);
}

static void on_signal(int signal) {
    // Another thread's fault happens again on return, and goes to the former handler.
    if (pthread_self() != host_thread) return (void)sigaction(signal, &former[signal], nullptr);
    if (signal == SIGFPE) fault(LAUNCH_FAILED, "an integer division that is undefined", 0);
    if (signal == SIGILL) fault(LAUNCH_FAILED, "an illegal instruction", 0);
    fault(ILLEGAL_ADDRESS, "an access outside its allocation", 0);
}

static void wait(Wait kind, int line, Operands* operands) {
    running->wait = kind, running->line = line, running->operands = operands;
    running->fiber.switch_to(scheduler);
}

// Each array ends at a guard.
static void* shared(int site, u64 bytes) {
    for (SharedArray& array : shared_arrays)
        if (array.site == site) return array.start;
    bytes = (bytes + 15) / 16 * 16;
    if (shared_slots.size() == shared_arrays.size())
        shared_slots.push_back(map_between_guards(GAP));
    char* start = shared_slots[shared_arrays.size()] + GAP - bytes;
    fill_with_garbage(start, bytes);
    shared_arrays.push_back({site, start});
    return start;
}

static void thread_main() {
    kernel->run(&machine, arguments);
    wait(DONE, 0, nullptr);
}

static void resume(Thread& thread) {
    if (!thread.stack) {
        if (spare_stacks.empty()) spare_stacks.push_back(map_between_guards(STACK));
        thread.stack = spare_stacks.back(), spare_stacks.pop_back();
        // Staggered, or the tops of all stacks would compete for the same lines of the cache.
        thread.fiber.prepare(thread.stack, STACK - (&thread - threads) % 64 * 320, thread_main);
    }
    running = &thread, machine.thread = thread.index;
    scheduler.switch_to(thread.fiber);
    if (thread.wait == DONE) spare_stacks.push_back(thread.stack), thread.stack = nullptr;
}

static void require_together(Thread* group, u32 count) {
    for (u32 i = 1; i < count; i++) {
        if (group[i].wait == group->wait && group[i].line == group->line) continue;
        Thread& waiter = group[i].wait > group->wait ? group[i] : *group;
        machine.thread = waiter.index;
        fault(LAUNCH_FAILED,
              waiter.wait == BARRIER ? "a barrier that not all threads reach"
                                     : "a warp operation that not all threads reach",
              waiter.line);
    }
}

static void shuffle(Thread* lanes, u32 count) {
    u64 values[32];
    for (u32 i = 0; i < count; i++) values[i] = lanes[i].operands->shuffle.value;
    for (u32 i = 0; i < count; i++) {
        auto& mine = lanes[i].operands->shuffle;
        machine.thread = lanes[i].index;
        if (mine.members != ~0u) fault(LAUNCH_FAILED, "a shuffle in part of a warp", lanes->line);
        if ((i ^ mine.flip) >= count)
            fault(LAUNCH_FAILED, "a shuffle with a missing lane", lanes->line);
        mine.value = values[i ^ mine.flip];
    }
}

// Until the whole warp has ended or come to a barrier.
static void run_warp(Thread* lanes, u32 count) {
    for (;;) {
        for (u32 i = 0; i < count; i++) resume(lanes[descending ? count - 1 - i : i]);
        require_together(lanes, count);
        if (lanes->wait <= BARRIER) return;
        if (lanes->wait == SHUFFLE) {
            shuffle(lanes, count);
            continue;
        }
        if (count < 32) fault(LAUNCH_FAILED, "a matrix product in part of a warp", lanes->line);
        Operands* operands[32];
        for (u32 i = 0; i < 32; i++) operands[i] = lanes[i].operands;
        multiply_fragments(lanes->wait, operands);
    }
}

static void run_block(u32 count, u32 shared_bytes) {
    shared_arrays.clear();
    machine.dynamic_shared = shared(-1, shared_bytes);
    u32 warps = (count + 31) / 32;
    do {
        for (u32 i = 0; i < warps; i++) {
            u32 first = 32 * (descending ? warps - 1 - i : i);
            run_warp(threads + first, std::min(32u, count - first));
        }
        require_together(threads, count);
    } while (threads->wait != DONE);
    descending = !descending;
}

void run_grid(const Kernel& launched, Dim blocks, Dim shape, u32 shared_bytes, const u64* words) {
    kernel = &launched, arguments = words, host_thread = pthread_self();
    machine = {{}, {}, shape, blocks, nullptr, wait, shared, fault};
    const u32 count = shape.x * shape.y * shape.z;
    for (u32 i = 0; i < count; i++)
        threads[i].index = {i % shape.x, i / shape.x % shape.y, i / shape.x / shape.y};
    struct sigaction action = {};
    action.sa_handler = on_signal, action.sa_flags = SA_ONSTACK;
    for (int signal : SIGNALS) sigaction(signal, &action, &former[signal]);
    int code = sigsetjmp(escape, 1);
    if (!code) {
        Dim& b = machine.block;
        for (b.z = 0; b.z < blocks.z; b.z++)
            for (b.y = 0; b.y < blocks.y; b.y++)
                for (b.x = 0; b.x < blocks.x; b.x++) run_block(count, shared_bytes);
    }
    for (int signal : SIGNALS) sigaction(signal, &former[signal], nullptr);
    if (!code) return;
    for (Thread& thread : threads)
        if (thread.stack) spare_stacks.push_back(thread.stack), thread.stack = nullptr;
    throw Error{code, message};
}

}  // namespace stand_in
