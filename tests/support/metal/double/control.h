// The double's settings, counters and violations. rig.py lists them. All are thread-safe.
#pragma once

#include <mutex>
#include <string>

namespace control {

long setting(const char *name);
std::string device_name();

// Adds to a counter, and returns its new value.
long count(const char *name, long change = 1);

// Records a misuse of Metal, even one that Apple's implementation would not report.
void violate(const std::string &message);

// Returns whether `source` compiled; `result` is then the library's path, and otherwise the log.
bool compile(const char *source, std::string &result);

// The lock that is held while a kernel runs.
std::mutex &device_lock();

} // namespace control
