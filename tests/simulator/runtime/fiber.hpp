// Fibers on one host thread. swapcontext would make a system call at every switch.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

/// Saves the x86-64 callee-saved registers and the stack pointer, and continues on another stack.
extern "C" void simulator_switch(void** save, void* resume);

namespace simulator {

class fiber {
 public:
  fiber()
      : stack_(mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (stack_ == MAP_FAILED) throw std::bad_alloc();
  }
  fiber(const fiber&) = delete;
  fiber& operator=(const fiber&) = delete;
  ~fiber() { munmap(stack_, stack_bytes); }

  /// The next `resume` calls `entry`, which must not return.
  void restart(void (*entry)()) {
    // Six registers, the address to continue at, and the slot of a return address.
    void** frame = reinterpret_cast<void**>(static_cast<char*>(stack_) + stack_bytes) - 8;
    frame[6] = reinterpret_cast<void*>(entry);
    own_ = static_cast<void*>(frame);
  }

  void resume() { simulator_switch(&caller_, own_); }
  void suspend() { simulator_switch(&own_, caller_); }

 private:
  static constexpr std::size_t stack_bytes = std::size_t{256} << 10;

  void* stack_;
  void* own_ = nullptr;
  void* caller_ = nullptr;
};

}  // namespace simulator
