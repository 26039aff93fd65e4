// A fiber: the stack of a GPU thread that has to wait. swapcontext would cost a system call.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>

extern "C" void __asan_unpoison_memory_region(const volatile void *, size_t);

namespace emulator {

// Saves the registers that the x86-64 ABI preserves, and resumes the context saved in `to`.
__attribute__((naked, noinline)) static void switch_stacks(void **from, void *to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

class Fiber {
public:
  // `entry` must never return.
  explicit Fiber(void (*entry)()) {
    stack_ = static_cast<char *>(
        mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (stack_ == MAP_FAILED || mprotect(stack_, GUARD_BYTES, PROT_NONE) != 0)
      abort();
    // Stacks that all began at the start of a page would compete for the same cache lines.
    static unsigned made = 0;
    char *top = stack_ + STACK_BYTES - made++ % 64 * 320;
    // The frame that switch_stacks expects: six registers, the entry point, and a return address.
    void **frame = reinterpret_cast<void **>(top) - 8;
    frame[6] = reinterpret_cast<void *>(entry);
    paused_at_ = frame;
  }

  Fiber(const Fiber &) = delete;

  ~Fiber() {
#if __has_feature(address_sanitizer)
    __asan_unpoison_memory_region(stack_, STACK_BYTES); // its frames never returned
#endif
    munmap(stack_, STACK_BYTES);
  }

  void resume() { switch_stacks(&resumer_, paused_at_); }
  void pause() { switch_stacks(&paused_at_, resumer_); }

private:
  static constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 16 << 10;
  char *stack_;
  void *paused_at_, *resumer_ = nullptr;
};

} // namespace emulator
