// Stacks that take turns on one thread. `swapcontext` makes a system call, so x86-64 does without.
#pragma once
#include <ucontext.h>

#include <cstddef>

#ifdef __x86_64__

extern "C" void stand_in_switch(void** from, void* to);
asm(R"(
    .pushsection .text
stand_in_switch:
    .irp r, rbp, rbx, r12, r13, r14, r15
    push %\r
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp r, r15, r14, r13, r12, rbx, rbp
    pop %\r
    .endr
    pop %rax
    jmp *%rax
    .popsection
)");

struct Fiber {
    void* pointer;
    void prepare(char* stack, size_t bytes, void (*entry)()) {
        // As if `entry` had been called, and had at once switched away.
        void** top = (void**)(stack + bytes);
        top[-1] = nullptr, top[-2] = (void*)entry, pointer = top - 8;
    }
    void switch_to(Fiber& other) { stand_in_switch(&pointer, other.pointer); }
};

#else

struct Fiber {
    ucontext_t context;
    void prepare(char* stack, size_t bytes, void (*entry)()) {
        getcontext(&context);
        context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = bytes, context.uc_link = nullptr;
        makecontext(&context, entry, 0);
    }
    void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#endif
