// The double's command buffers. They run only when waited for, which exposes a premature read.
//
// Metal silently skips an invalid dispatch. Here it is a violation, and fails its command buffer.
//
// Launches that no barrier separates run from last to first. That reverses every pair of them, so
// a missing barrier gives a wrong result.
#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "double/objects.h"

using control::setting;
using emulator::BUFFER_SLOTS;
using std::to_string;

namespace {

struct Binding {
  FakeBuffer *buffer;
  NSUInteger offset;
  std::vector<char> bytes; // from setBytes, in place of a buffer

  size_t length() const { return buffer ? buffer->length : bytes.size(); }
  const char *start() const { return buffer ? buffer->bytes : bytes.data(); }
  bool operator==(const Binding &other) const {
    return buffer == other.buffer && offset == other.offset && bytes == other.bytes;
  }
};

struct Launch {
  FakePipeline *pipeline;
  Binding bindings[BUFFER_SLOTS];
  MTLSize groups, threads;
  bool follows_barrier;
};

// These return an error message, or an empty string.

std::string check_binding(const Binding &binding, emulator::Parameter parameter) {
  if (binding.length() == 0)
    return "is not bound";
  if (binding.offset % std::max(4ul, parameter.alignment) != 0)
    return "has the misaligned offset " + to_string(binding.offset);
  if (binding.offset >= binding.length())
    return "has an offset beyond its end";
  if (binding.length() - binding.offset < parameter.bytes)
    return "has " + to_string(binding.length() - binding.offset) + " bytes, but the kernel takes " +
           to_string(parameter.bytes);
  return "";
}

std::string check_launch(const Launch &launch) {
  const MTLSize groups = launch.groups, threads = launch.threads;
  if (groups.width == 0 || threads.width == 0)
    return "the grid is empty";
  if (groups.height != 1 || groups.depth != 1 || threads.height != 1 || threads.depth != 1)
    return "the emulator's grids have one dimension";
  if (threads.width > launch.pipeline->max_threads)
    return "a threadgroup of " + to_string(threads.width) + " is over the pipeline's limit of " +
           to_string(launch.pipeline->max_threads);
  if (groups.width > (1ul << 32) / threads.width)
    return "the grid has more threads than a uint can number";
  for (int slot = 0; slot < BUFFER_SLOTS; slot++) {
    const emulator::Parameter parameter = launch.pipeline->kernel.parameters[slot];
    const std::string wrong =
        parameter.bytes ? check_binding(launch.bindings[slot], parameter) : "";
    if (!wrong.empty())
      return "buffer " + to_string(slot) + " " + wrong;
  }
  return "";
}

std::string run(const Launch &launch) {
  if (std::string wrong = check_launch(launch); !wrong.empty())
    return wrong;
  emulator::Dispatch dispatch{};
  dispatch.kernel = launch.pipeline->kernel.run;
  for (int slot = 0; slot < BUFFER_SLOTS; slot++)
    dispatch.buffers[slot] =
        uintptr_t(launch.bindings[slot].start()) + launch.bindings[slot].offset;
  dispatch.groups = unsigned(launch.groups.width);
  dispatch.group_threads = unsigned(launch.threads.width);
  dispatch.simd_width = unsigned(launch.pipeline->simd_width);
  dispatch.has_simd_groups = setting("simd_groups");
  dispatch.flushes_subnormals = setting("flushes_subnormals");
  dispatch.is_reversed = setting("reversed_order");
  control::count("dispatches");
  control::count("threads", long(dispatch.groups) * dispatch.group_threads);
  const std::string mistake = emulator::run(dispatch);
  for (int slot = 0; slot < BUFFER_SLOTS; slot++)
    if ([launch.bindings[slot].buffer wasOverrun])
      return "it wrote past the end of buffer " + to_string(slot);
  return mistake;
}

void count_state(bool is_repeated) {
  control::count("state_changes");
  control::count("repeated_state", is_repeated);
}

CFTimeInterval now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

} // namespace

@interface FakeCommandBuffer : NSObject <MTLCommandBuffer> {
@public
  std::vector<Launch> launches;
  bool is_encoding;
  std::string failure;
  NSInteger failure_code;
  MTLCommandBufferStatus status;
  CFTimeInterval start, end;
}
@end

// Records a violation unless `holds`, which it returns.
static bool require(FakeCommandBuffer *commands, bool holds, const std::string &otherwise) {
  if (!holds) {
    control::violate(otherwise);
    commands->failure = otherwise;
  }
  return holds;
}

@interface FakeEncoder : NSObject <MTLComputeCommandEncoder> {
@public
  FakeCommandBuffer *commands;
  Launch next;
  bool is_concurrent, has_ended;
}
@end

@implementation FakeEncoder
- (void)bind:(const Binding &)binding atIndex:(NSUInteger)index {
  if (!require(commands, index < BUFFER_SLOTS, "a buffer index is over 30"))
    return;
  count_state(next.bindings[index] == binding);
  next.bindings[index] = binding;
}
- (void)setComputePipelineState:(id<MTLComputePipelineState>)state {
  count_state(next.pipeline == state);
  next.pipeline = (FakePipeline *)state;
}
- (void)setBytes:(const void *)bytes length:(NSUInteger)length atIndex:(NSUInteger)index {
  const char *first = static_cast<const char *>(bytes);
  if (require(commands, length <= 4096, "setBytes takes at most 4 KB"))
    [self bind:Binding {
      nil, 0, { first, first + length }
    }
        atIndex:index];
}
- (void)setBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
  [self bind:Binding {
    (FakeBuffer *)buffer, offset, {}
  }
      atIndex:index];
}
- (void)setBufferOffset:(NSUInteger)offset atIndex:(NSUInteger)index {
  if (require(commands, index < BUFFER_SLOTS && next.bindings[index].buffer,
              "an offset was set where no buffer is bound"))
    [self setBuffer:next.bindings[index].buffer offset:offset atIndex:index];
}
- (void)memoryBarrierWithScope:(MTLBarrierScope)scope {
  require(commands, is_concurrent, "a serial encoder was given a barrier");
  next.follows_barrier |= control::count("barriers") != setting("ignored_barrier");
}
- (void)dispatchThreadgroups:(MTLSize)groups threadsPerThreadgroup:(MTLSize)threads {
  next.groups = groups;
  next.threads = threads;
  if (require(commands, !has_ended, "a dispatch came after endEncoding") &&
      require(commands, next.pipeline, "a dispatch has no pipeline"))
    commands->launches.push_back(next);
  next.follows_barrier = !is_concurrent;
}
- (void)endEncoding {
  require(commands, !has_ended, "endEncoding came twice");
  has_ended = true;
  commands->is_encoding = false;
}
- (void)dealloc {
  require(commands, has_ended, "an encoder was released without endEncoding");
}
@end

@implementation FakeCommandBuffer
- (MTLCommandBufferStatus)status {
  return status;
}
- (NSError *)error {
  return status == MTLCommandBufferStatusError ? make_error(failure, failure_code) : nil;
}
- (CFTimeInterval)GPUStartTime {
  return start;
}
- (CFTimeInterval)GPUEndTime {
  return end;
}

- (id<MTLComputeCommandEncoder>)computeCommandEncoderWithDispatchType:(MTLDispatchType)type {
  require(self, !is_encoding, "a command buffer has two encoders open");
  require(self, status == MTLCommandBufferStatusNotEnqueued, "an encoder came after commit");
  is_encoding = true;
  FakeEncoder *encoder = [FakeEncoder new];
  encoder->commands = self;
  encoder->is_concurrent = type == MTLDispatchTypeConcurrent;
  return encoder;
}

- (void)commit {
  require(self, !is_encoding, "commit came before endEncoding");
  require(self, status == MTLCommandBufferStatusNotEnqueued, "commit came twice");
  status = MTLCommandBufferStatusCommitted;
  control::count("command_buffers");
  control::count("unfinished_command_buffers");
}

- (void)waitUntilCompleted {
  require(self, status != MTLCommandBufferStatusNotEnqueued, "a wait before commit never ends");
  if (status != MTLCommandBufferStatusCommitted)
    return;
  if (control::count("unfinished_command_buffers", -1) > 0)
    control::count("overlapping_command_buffers");
  if ((failure_code = setting("fails_commands")))
    failure = "an injected failure";
  std::lock_guard held(control::device_lock());
  start = now();
  for (auto first = launches.begin(); first != launches.end();) {
    const auto next = std::find_if(first + 1, launches.end(),
                                   [](const Launch &launch) { return launch.follows_barrier; });
    std::reverse(std::exchange(first, next), next);
  }
  for (size_t i = 0; i < launches.size() && failure.empty(); i++) {
    const std::string wrong = run(launches[i]);
    require(self, wrong.empty(), launches[i].pipeline->kernel.name + ": " + wrong);
  }
  end = now();
  status = failure.empty() ? MTLCommandBufferStatusCompleted : MTLCommandBufferStatusError;
}
@end

@implementation FakeQueue
- (id<MTLDevice>)device {
  return device;
}
- (id<MTLCommandBuffer>)commandBuffer {
  return [FakeCommandBuffer new];
}
- (void)addResidencySet:(id<MTLResidencySet>)set {
  ((FakeResidencySet *)set)->is_on_a_queue = true;
}
@end
