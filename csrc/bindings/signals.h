// Runs Python's signal handlers during a long native call, so that Ctrl-C can end it.
#pragma once

#include <atomic>

#include "bindings/gil.h"
#include "bindings/native.h"
#include "system/system.h"

namespace signals {

// Each check takes the GIL, which a busy Python thread gives up only after its switch interval of
// 5 ms. This period keeps that wait to 5% of the call.
constexpr int64_t check_period_ns = 100'000'000;

// Python runs signal handlers only on its main thread, so calls on other threads never check.
inline std::atomic<unsigned long> main_thread;

inline bool on_main_thread() { return main_thread == PyThread_get_thread_ident(); }

inline void set_main_thread() { main_thread = PyThread_get_thread_ident(); }

// Call it on import, which may happen on any thread. Python runs pending calls on its main thread,
// and makes a thread that forks the main thread of the child.
inline void find_main_thread() {
  Py_AddPendingCall([](void *) { return set_main_thread(), 0; }, nullptr);
  fq_after_fork(set_main_thread);
}

// Returns true if a handler raised an exception, which then stays set in the thread state.
inline bool run_handlers(void *thread) {
  take_gil(static_cast<PyThreadState *>(thread));
  const bool raised = PyErr_CheckSignals() != 0;
  PyEval_SaveThread();
  return raised;
}

// The fq_interrupt for one call. Make it while holding the GIL.
inline fq_interrupt make_interrupt() {
  fq_interrupt interrupt{};
  interrupt.should_stop = run_handlers;
  interrupt.argument = PyThreadState_Get();
  interrupt.period_ns = check_period_ns;
  return interrupt;
}

} // namespace signals
