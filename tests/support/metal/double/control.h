// The double's settings, counters and violations. rig.py names them, and any thread may use them.
#pragma once

#include <mutex>
#include <string>

namespace control {

long setting(const char *name);
std::string device_name();

// Adds to a counter, and returns its new value.
long count(const char *name, long change = 1);

// Records a use of Metal that is wrong, whether or not Apple's would say so.
void violate(const std::string &message);

// Returns whether `source` compiled; `result` is then the library's path, and otherwise the log.
bool compile(const char *source, std::string &result);

// Held while kernels run.
std::mutex &device_lock();

} // namespace control
