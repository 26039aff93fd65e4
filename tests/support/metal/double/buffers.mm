// The double's buffers and residency sets, and the accounting of device memory.
#include <stdlib.h>
#include <string.h>

#include <algorithm>

#include "double/objects.h"

namespace {

// A new buffer is filled with NaN. So is a margin after it, unless ASan guards its end instead.
constexpr char GARBAGE = char(0xff);
constexpr size_t MARGIN_BYTES = __has_feature(address_sanitizer) ? 0 : 256;

FakeBuffer *reserve(NSUInteger length) __attribute__((ns_returns_retained)) {
  if (length == 0 || length > NSUInteger(control::setting("max_buffer_bytes"))) {
    control::violate("a buffer of " + std::to_string(length) +
                     " bytes is empty or over maxBufferLength");
    return nil;
  }
  if (control::count("allocated_bytes", long(length)) > control::setting("memory_bytes")) {
    control::count("allocated_bytes", -long(length));
    return nil;
  }
  control::count("buffers_made");
  control::count("live_buffers");
  FakeBuffer *buffer = [FakeBuffer new];
  buffer->length = length;
  return buffer;
}

} // namespace

@implementation FakeBuffer
- (void *)contents {
  return bytes;
}
- (bool)wasOverrun {
  return owns_bytes && std::any_of(bytes + length, bytes + length + MARGIN_BYTES,
                                   [](char byte) { return byte != GARBAGE; });
}
- (void)dealloc {
  control::count("allocated_bytes", -long(length));
  control::count("live_buffers", -1);
  if (owns_bytes)
    free(bytes);
}
@end

@implementation MTLResidencySetDescriptor
@end

// The counter "resident_buffers" has those that are committed to a set that is in force.
@implementation FakeResidencySet
- (uint64_t)allocatedSize {
  uint64_t bytes = 0;
  for (FakeBuffer *buffer : committed)
    bytes += buffer->length;
  return bytes;
}
- (void)addAllocation:(id<MTLAllocation>)allocation {
  buffers.push_back((FakeBuffer *)allocation);
}
- (void)removeAllocation:(id<MTLAllocation>)allocation {
  const auto found = std::find(buffers.begin(), buffers.end(), (FakeBuffer *)allocation);
  if (found == buffers.end())
    control::violate("a buffer was removed from a residency set that does not have it");
  else
    buffers.erase(found);
}
- (void)commit {
  if (is_requested && is_on_a_queue)
    control::count("resident_buffers", long(buffers.size()) - long(committed.size()));
  committed = buffers;
}
- (void)requestResidency {
  is_requested = true;
}
@end

FakeBuffer *allocate_buffer(NSUInteger length) {
  FakeBuffer *buffer = reserve(length);
  void *bytes;
  if (!buffer || posix_memalign(&bytes, 256, length + MARGIN_BYTES) != 0)
    return nil;
  buffer->bytes = static_cast<char *>(memset(bytes, GARBAGE, length + MARGIN_BYTES));
  buffer->owns_bytes = true;
  return buffer;
}

// Linux's pages are smaller than Apple's, so the range's ends may be unmapped. We never read them.
FakeBuffer *wrap_buffer(void *pages, NSUInteger length) {
  if (uintptr_t(pages) % NSPageSize() != 0 || length % NSPageSize() != 0) {
    control::violate("a no-copy buffer is not whole pages");
    return nil;
  }
  FakeBuffer *buffer = control::setting("refuses_no_copy") ? nil : reserve(length);
  if (!buffer)
    return nil;
  control::count("no_copy_buffers_made");
  buffer->bytes = static_cast<char *>(pages);
  return buffer;
}
