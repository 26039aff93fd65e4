// Releases the GIL around native work.
#pragma once

#include <Python.h>

#include <chrono>
#include <thread>

// If a daemon thread tries to take the GIL while the interpreter shuts down, CPython ends the
// thread by unwinding its stack. Destructors would then release Python objects without holding the
// GIL. This guard stops the unwinding, and blocks the thread until the process exits.
struct ParkIfUnwound {
  bool unwound = true;
  ~ParkIfUnwound() {
    while (unwound)
      std::this_thread::sleep_for(std::chrono::hours(1));
  }
};

inline void take_gil(PyThreadState *thread) {
  ParkIfUnwound guard;
  PyEval_RestoreThread(thread);
  guard.unwound = false;
}

// `work` must not throw.
template <typename Work> auto without_gil(Work work) {
  PyThreadState *thread = PyEval_SaveThread();
  auto result = work();
  take_gil(thread);
  return result;
}
