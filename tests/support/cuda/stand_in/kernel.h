// What the stand-in driver and a module of kernels built for the host agree on.
#pragma once

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

namespace stand_in {

struct Dim {
    u32 x, y, z;
};

// Where a thread waits for others. The operations after BARRIER involve one warp.
enum Wait { DONE, BARRIER, SHUFFLE, MMA_BF16, MMA_F16, MMA_U8_S8 };

// One thread's part in an operation of its warp.
union Operands {
    struct {
        u64 value;
        u32 members, flip;
    } shuffle;
    struct {
        u32 d[4], a[4], b[2];
    } mma;
};

// The device, as the running thread sees it.
struct Machine {
    Dim thread, block, threads, blocks;
    void* dynamic_shared;
    void (*wait)(Wait, int site, Operands*);
    void* (*shared)(int site, u64 bytes);
    void (*fault)(int code, const char* what, int line);
};

struct Kernel {
    const char* name;
    const char* parameters;  // 'p' for each pointer and 's' for each scalar
    u32 most_threads, shared_bytes;
    void (*run)(Machine*, const u64* arguments);
};

enum { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };

template <class To, class From>
inline To bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

inline float widen_half(u16 half) { return bits<_Float16>(half); }

}  // namespace stand_in
