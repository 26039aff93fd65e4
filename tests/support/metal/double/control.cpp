// Implements control.h, and the C functions that rig.py calls.
#include "double/control.h"

#include <pthread.h>

#include <deque>
#include <map>

namespace {

// rig.py's compiler callback. It passes its text back by calling double_reply.
using Compiler = bool (*)(const char *source, std::string *result);

struct State {
  std::mutex lock, device_lock;
  std::map<std::string, long> settings, counters;
  std::deque<std::string> violations;
  std::string device_name;
  Compiler compiler = nullptr;
};

State &state = *new State; // never destroyed, since daemon threads outlive static objects

// Takes the locks around fork, so that a child never inherits one that another thread holds.
void lock_all() { state.device_lock.lock(), state.lock.lock(); }
void unlock_all() { state.lock.unlock(), state.device_lock.unlock(); }
[[maybe_unused]] const int guards_forks = pthread_atfork(lock_all, unlock_all, unlock_all);

} // namespace

long control::setting(const char *name) {
  std::lock_guard held(state.lock);
  return state.settings.at(name);
}

std::string control::device_name() {
  std::lock_guard held(state.lock);
  return state.device_name;
}

long control::count(const char *name, long change) {
  std::lock_guard held(state.lock);
  return state.counters[name] += change;
}

void control::violate(const std::string &message) {
  std::lock_guard held(state.lock);
  state.violations.push_back(message);
}

bool control::compile(const char *source, std::string &result) {
  return state.compiler(source, &result);
}

std::mutex &control::device_lock() { return state.device_lock; }

extern "C" {

void double_set(const char *name, long value) {
  std::lock_guard held(state.lock);
  state.settings[name] = value;
}

void double_set_name(const char *name) {
  std::lock_guard held(state.lock);
  state.device_name = name;
}

void double_set_compiler(Compiler compiler) { state.compiler = compiler; }

void double_reply(std::string *result, const char *text) { *result = text; }

long double_count(const char *name, long change) { return control::count(name, change); }

// Removes and returns the oldest violation, or null. It is valid until this thread's next call.
const char *double_take_violation() {
  thread_local std::string taken;
  std::lock_guard held(state.lock);
  if (state.violations.empty())
    return nullptr;
  taken = state.violations.front();
  state.violations.pop_front();
  return taken.c_str();
}

} // extern "C"
