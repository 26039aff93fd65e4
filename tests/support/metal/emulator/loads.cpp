// Counts how often each byte of a watched array is loaded, in shaders that shaders.py has traced.
//
// A GPU runs a simdgroup's lanes in step, so lanes that load the same address in the same turn of
// the same instruction share one load. The count here does the same.
#include <map>
#include <set>
#include <tuple>

#include "emulator/emulator.h"

namespace {

using Address = unsigned long;

Address watched, watched_bytes;
unsigned *counts;

// Of the current threadgroup. `turns` is by thread and instruction, and `issued` has each load's
// simdgroup, instruction, turn and address.
auto &turns = *new std::map<std::pair<unsigned, void *>, unsigned>;
auto &issued = *new std::set<std::tuple<unsigned, void *, unsigned, Address>>;

void count_load(Address address, unsigned bytes, void *instruction) {
  if (address + bytes <= watched || address >= watched + watched_bytes)
    return;
  const emulator::Place &place = emulator::current_place();
  const unsigned turn = turns[{place.thread_index_in_threadgroup, instruction}]++;
  if (!issued.insert({place.simdgroup_index_in_threadgroup, instruction, turn, address}).second)
    return;
  for (Address byte = address - watched; bytes > 0; byte++, bytes--)
    if (byte < watched_bytes)
      counts[byte]++;
}

} // namespace

void emulator::forget_loads() {
  turns.clear();
  issued.clear();
}

extern "C" void double_watch(Address first, Address bytes, unsigned *results) {
  watched = first;
  watched_bytes = bytes;
  counts = results;
}

// Clang calls these before each load. They are wrapped, since a sanitizer defines the plain names.
#define LOAD_HOOK(bytes)                                                                           \
  extern "C" void __wrap___sanitizer_cov_load##bytes(Address address) {                            \
    count_load(address, bytes, __builtin_return_address(0));                                       \
  }
LOAD_HOOK(1)
LOAD_HOOK(2)
LOAD_HOOK(4)
LOAD_HOOK(8)
LOAD_HOOK(16)
