// The scheduler of GPU threads. Each simdgroup runs alone up to the next barrier, and each lane in
// it up to the next SIMD operation. That is the most uneven progress that Metal allows.
#include "emulator/emulator.h"

#include <math.h>
#include <string.h>
#include <xmmintrin.h>

#include <algorithm>
#include <vector>

#include "emulator/fiber.h"

namespace emulator {
namespace {

constexpr unsigned long THREADGROUP_BYTES = 32 << 10;
constexpr unsigned FLUSH_SUBNORMALS = 0x8040; // MXCSR's flush-to-zero and denormals-are-zero bits

struct Thread {
  Place place;
  bool has_ended;
  Fiber *fiber; // set only while the thread has started and not ended
  Meeting meeting;
  unsigned line, mask;
  float value;
  unsigned long matrix_history; // a hash of its matrix operations
};

// The lanes of one simdgroup, in the order that they run.
struct Lanes {
  Thread *first, *last;
  Thread *begin() const { return first; }
  Thread *end() const { return last; }
  unsigned size() const { return unsigned(last - first); }
};

const Dispatch *dispatch;
Thread *current, *current_end;

// Never destroyed, since a daemon thread may be using them when the process ends.
auto &mistake = *new std::string;
auto &threads = *new std::vector<Thread>;
auto &idle_fibers = *new std::vector<Fiber *>;
auto &shared_variables = *new std::vector<unsigned long>;
unsigned long shared_bytes;

bool report(const std::string &what) {
  if (mistake.empty())
    mistake = what;
  return false;
}

// A thread that ends passes its fiber to the next, so only a wait switches stacks.
void run_threads() {
  for (;;) {
    dispatch->kernel(dispatch->buffers, &current->place);
    current->has_ended = true;
    Fiber *fiber = current->fiber;
    current->fiber = nullptr;
    if (current + 1 < current_end && !current[1].fiber) {
      (++current)->fiber = fiber;
    } else {
      idle_fibers.push_back(fiber);
      fiber->pause();
    }
  }
}

Fiber *take_fiber() {
  if (idle_fibers.empty())
    return new Fiber(run_threads);
  Fiber *fiber = idle_fibers.back();
  idle_fibers.pop_back();
  return fiber;
}

// Runs each lane until it waits or ends. No lane has ended on entry.
void advance(Lanes lanes) {
  current_end = lanes.last;
  for (current = lanes.first; current < lanes.last; current++) {
    if (!current->fiber)
      current->fiber = take_fiber();
    current->fiber->resume();
  }
}

bool check_together(const Thread &one, const Thread &other) {
  if (one.has_ended == other.has_ended &&
      (one.has_ended || (one.meeting == other.meeting && one.line == other.line)))
    return true;
  const Thread &waiting = one.has_ended ? other : one;
  const char *what = waiting.meeting == Meeting::barrier ? "barrier" : "SIMD operation";
  return report(std::string("divergent ") + what + " at line " + std::to_string(waiting.line));
}

bool check_whole(Lanes lanes) {
  if (!dispatch->has_simd_groups)
    return report("a SIMD operation on a device that has none");
  return lanes.size() == dispatch->simd_width || report("a SIMD operation in a partial SIMD group");
}

// Replaces each lane's value with its result.
void exchange(Lanes lanes) {
  float values[64];
  for (Thread &lane : lanes)
    values[lane.place.thread_index_in_simdgroup] = lane.value;
  const Meeting meeting = lanes.first->meeting;
  if (meeting == Meeting::sum || meeting == Meeting::max)
    for (unsigned half = lanes.size() / 2; half > 0; half /= 2)
      for (unsigned i = 0; i < half; i++)
        values[i] = meeting == Meeting::sum ? values[i] + values[i + half]
                                            : fmaxf(values[i], values[i + half]);
  for (Thread &lane : lanes) {
    const unsigned other = lane.place.thread_index_in_simdgroup ^ lane.mask;
    if (meeting != Meeting::shuffle_xor)
      lane.value = values[0];
    else
      lane.value = other < lanes.size() ? values[other] : NAN;
  }
}

// Runs a simdgroup to its next barrier or its end.
bool run_simd_group(Lanes lanes) {
  for (;;) {
    advance(lanes);
    const Thread &first = *lanes.first;
    for (const Thread &lane : lanes) {
      if (!check_together(first, lane))
        return false;
      if (lane.matrix_history != first.matrix_history)
        return report("divergent matrix operation: lanes differ in their calls or addresses");
    }
    if (first.matrix_history && !check_whole(lanes))
      return false;
    if (first.matrix_history && lanes.size() != 32)
      return report("a matrix operation in a SIMD group that is not 32 wide");
    if (first.has_ended || first.meeting == Meeting::barrier)
      return true;
    if (!check_whole(lanes))
      return false;
    exchange(lanes);
  }
}

void place_threads(unsigned group) {
  const unsigned count = dispatch->group_threads, width = dispatch->simd_width;
  threads.assign(count, Thread{});
  for (unsigned i = 0; i < count; i++)
    threads[dispatch->is_reversed ? count - 1 - i : i].place = {
        group * count + i, group, i, i % width, i / width, count};
}

Lanes simd_group_from(Thread *first) {
  const unsigned index = first->place.simdgroup_index_in_threadgroup, width = dispatch->simd_width;
  return {first, first + std::min(width, dispatch->group_threads - index * width)};
}

bool run_threadgroup(unsigned group) {
  place_threads(group);
  forget_loads();
  shared_variables.clear();
  shared_bytes = 0;
  do {
    for (Thread *next = threads.data(); next < threads.data() + threads.size();) {
      const Lanes lanes = simd_group_from(next);
      if (!run_simd_group(lanes) || !check_together(threads[0], *lanes.first))
        return false;
      next = lanes.last;
    }
  } while (!threads[0].has_ended);
  return shared_bytes <= THREADGROUP_BYTES || report("more than 32 KiB of threadgroup memory");
}

} // namespace

const Place &current_place() { return current->place; }

float emulator_meet(Meeting meeting, float value, unsigned mask, unsigned line) {
  Thread *self = current;
  self->meeting = meeting;
  self->value = value;
  self->mask = mask;
  self->line = line;
  self->fiber->pause();
  return self->value;
}

bool emulator_leads(unsigned line, unsigned long address, unsigned long stride) {
  current->matrix_history =
      current->matrix_history * 1000003 + line + (address << 16) + (stride << 48);
  return current->place.thread_index_in_simdgroup == 0;
}

void emulator_share(unsigned long address, unsigned long bytes) {
  if (std::count(shared_variables.begin(), shared_variables.end(), address))
    return;
  shared_variables.push_back(address);
  shared_bytes += bytes;
  memset(reinterpret_cast<void *>(address), 0xff, bytes); // NaN, as a float or a half
}

std::string run(const Dispatch &given) {
  dispatch = &given;
  mistake.clear();
  const unsigned float_mode = _mm_getcsr();
  _mm_setcsr(given.flushes_subnormals ? float_mode | FLUSH_SUBNORMALS : float_mode);
  for (unsigned i = 0; i < given.groups; i++)
    if (!run_threadgroup(given.is_reversed ? given.groups - 1 - i : i))
      break;
  _mm_setcsr(float_mode);
  for (Thread &thread : threads)
    delete thread.fiber; // a violation may have left the thread waiting
  threads.clear();
  return mistake;
}

} // namespace emulator
