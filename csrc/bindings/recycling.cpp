// An allocator for NumPy that keeps a few freed blocks for reuse, as glibc's malloc does. Windows
// takes a large block back at once, so each page of each new result would cost a page fault.
#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "bindings/native.h"

namespace {

constexpr size_t min_block_bytes = 32 << 10, max_spare_bytes = 64 << 20, max_spares = 8;

struct Block {
  void *memory;
  size_t bytes;
};

std::mutex mutex;
Block spares[max_spares]; // the oldest first
size_t spare_count, spare_bytes;

bool is_recycled(size_t bytes) { return bytes >= min_block_bytes && bytes <= max_spare_bytes / 2; }

void *take_spare(size_t index) {
  const Block block = spares[index];
  std::copy(spares + index + 1, spares + spare_count, spares + index);
  spare_count--;
  spare_bytes -= block.bytes;
  return block.memory;
}

void *allocate(void *, size_t bytes) {
  if (is_recycled(bytes)) {
    const std::lock_guard lock(mutex);
    for (size_t index = spare_count; index-- > 0;)
      if (spares[index].bytes == bytes)
        return take_spare(index);
  }
  return std::malloc(bytes);
}

void release(void *, void *memory, size_t bytes) {
  if (!memory || !is_recycled(bytes))
    return std::free(memory);
  const std::lock_guard lock(mutex);
  while (spare_count == max_spares || spare_bytes + bytes > max_spare_bytes)
    std::free(take_spare(0));
  spares[spare_count++] = {memory, bytes};
  spare_bytes += bytes;
}

void *allocate_zeros(void *, size_t count, size_t each) { return std::calloc(count, each); }
void *reallocate(void *, void *memory, size_t bytes) { return std::realloc(memory, bytes); }

// NumPy's PyDataMem_Handler. We build without NumPy's headers, as pybind11 does.
struct {
  char name[127] = "fastq4";
  uint8_t version = 1;
  void *context = nullptr;
  void *(*malloc)(void *, size_t) = allocate;
  void *(*calloc)(void *, size_t, size_t) = allocate_zeros;
  void *(*realloc)(void *, void *, size_t) = reallocate;
  void (*free)(void *, void *, size_t) = release;
} handler;

constexpr int set_handler_index = 304; // of PyDataMem_SetHandler in NumPy's table of functions

} // namespace

void use_recycling_allocator() {
  const py::capsule table =
      py::detail::import_numpy_core_submodule("multiarray").attr("_ARRAY_API");
  const auto set_handler = table.get_pointer<PyObject *(*)(PyObject *)>()[set_handler_index];
  PyObject *previous = set_handler(py::capsule(&handler, "mem_handler").ptr());
  if (!previous)
    throw py::error_already_set();
  Py_DECREF(previous);
}
