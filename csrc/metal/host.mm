// The Metal host: implements runtime/gpu.h.
//
// Python's threads have no autorelease pool, so every function opens its own.
#import <Foundation/Foundation.h>
#import <Metal/Metal.h>

#include <stdio.h>
#include <string.h>

#include <mutex>
#include <new>

#include "runtime/gpu.h"

#if !__has_feature(objc_arc)
#error "compile this file with -fobjc-arc"
#endif

namespace {

const struct {
  const char *name, *source;
} modules[] = {
#include "metal_shaders.inc"
};

template <size_t size> void copy_text(char (&to)[size], const char *text) {
  snprintf(to, size, "%s", text ? text : "");
}

void *fail(fq_gpu_error *error, const char *what, NSError *cause = nil) {
  const char *detail = cause.localizedDescription.UTF8String;
  snprintf(error->text, sizeof error->text, "%s%s%s", what, detail ? ": " : "",
           detail ? detail : "");
  return nullptr;
}

// What a handle points to.
struct Handle {
  id object;    // a library, a pipeline, a buffer, or for a device its command queue
  id residency; // the device's residency set, or the one that the buffer is in, or nil
  bool is_in_set = false;
};

void *own(id object, id residency = nil) {
  return object ? new (std::nothrow) Handle{object, residency} : nullptr;
}

id object_of(void *handle) { return static_cast<Handle *>(handle)->object; }
id<MTLCommandQueue> queue_of(void *device) { return object_of(device); }

// ---- Residency ----
//
// macOS unwires the memory of an idle buffer, and the next command buffer waits while it is wired
// again. From macOS 15, the buffers in a residency set are kept wired.

#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
std::mutex residency_lock; // a set is not thread-safe, and any thread may release a buffer

id make_residency_set(id<MTLCommandQueue> queue) {
  if (@available(macOS 15, *)) {
    if (![queue.device supportsFamily:MTLGPUFamilyApple7])
      return nil;
    id<MTLResidencySet> set =
        [queue.device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new] error:nil];
    [set requestResidency];
    if (set)
      [queue addResidencySet:set];
    return set;
  }
  return nil;
}

// Adds the buffer to the set, unless that would wire more than the device's working set.
void *own_buffer(void *device, id<MTLBuffer> buffer, int64_t bytes) {
  auto *handle = static_cast<Handle *>(own(buffer));
  if (@available(macOS 15, *)) {
    const std::lock_guard held(residency_lock);
    id<MTLResidencySet> set = static_cast<Handle *>(device)->residency;
    const uint64_t limit = queue_of(device).device.recommendedMaxWorkingSetSize;
    if (handle && set && set.allocatedSize + uint64_t(bytes) <= limit) {
      [set addAllocation:buffer];
      [set commit];
      handle->residency = set;
      handle->is_in_set = true;
    }
  }
  return handle;
}

void leave_residency_set(const Handle &buffer) {
  if (@available(macOS 15, *)) {
    const std::lock_guard held(residency_lock);
    id<MTLResidencySet> set = buffer.residency;
    [set removeAllocation:buffer.object];
    [set commit];
  }
}
#else
id make_residency_set(id<MTLCommandQueue>) { return nil; }
void *own_buffer(void *, id<MTLBuffer> buffer, int64_t) { return own(buffer); }
void leave_residency_set(const Handle &) {}
#endif

// ---- Devices ----

// Without a window server (over SSH, say) there is no default device, but the GPU is still listed.
id<MTLDevice> find_device() {
  id<MTLDevice> device = MTLCreateSystemDefaultDevice();
  return device ? device : MTLCopyAllDevices().firstObject;
}

void describe(id<MTLDevice> device, fq_gpu_properties *properties) {
  *properties = {};
  copy_text(properties->name, device.name.UTF8String);
#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 140000
  if (@available(macOS 14, *))
    copy_text(properties->architecture, device.architecture.name.UTF8String);
#endif
  properties->is_apple = [device supportsFamily:MTLGPUFamilyApple1];
  // Metal has no property for this. A virtual machine's paravirtual device counts as hardware.
  properties->is_hardware =
      !strcasestr(properties->name, "software") && !strcasestr(properties->name, "emulat");
  properties->shares_memory = device.hasUnifiedMemory;
  properties->is_discrete = !properties->shares_memory;
  properties->has_simd_groups = [device supportsFamily:MTLGPUFamilyApple7];
  properties->simd_width = properties->has_simd_groups ? 32 : 0;
  properties->max_buffer_bytes = properties->max_operand_bytes = int64_t(device.maxBufferLength);
  properties->working_set_bytes = int64_t(device.recommendedMaxWorkingSetSize);
  properties->page_bytes = int64_t(NSPageSize());
  properties->wraps_files = true;
}

MTLCompileOptions *compile_options() {
  MTLCompileOptions *options = [MTLCompileOptions new];
  options.languageVersion = MTLLanguageVersion2_3; // the default depends on Python's SDK
  // Fast math assumes no NaN or infinity. The newer setting, mathMode, needs macOS 15.
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
  options.fastMathEnabled = NO;
#pragma clang diagnostic pop
  return options;
}

// ---- Command buffers ----

// A long program's first launches are committed on their own, so that the GPU runs them while the
// CPU encodes the rest.
constexpr int64_t EARLY_LAUNCHES = 32;

// Sets what differs from `previous`, the last launch of this encoder, which may be null.
void set_state(id<MTLComputeCommandEncoder> encoder, const fq_gpu_launch &launch,
               const fq_gpu_launch *previous, fq_gpu_operand *bound) {
  if (!previous || previous->pipeline != launch.pipeline)
    [encoder setComputePipelineState:object_of(launch.pipeline)];
  if (!previous || previous->argument_bytes != launch.argument_bytes ||
      memcmp(previous->arguments, launch.arguments, size_t(launch.argument_bytes)) != 0)
    [encoder setBytes:launch.arguments length:NSUInteger(launch.argument_bytes) atIndex:0];
  for (int i = 0; i < launch.operand_count; i++) {
    const fq_gpu_operand &operand = launch.operands[i];
    const auto offset = NSUInteger(operand.offset), index = NSUInteger(i + 1);
    if (bound[i].buffer != operand.buffer)
      [encoder setBuffer:object_of(operand.buffer) offset:offset atIndex:index];
    else if (bound[i].offset != operand.offset)
      [encoder setBufferOffset:offset atIndex:index];
    bound[i] = operand;
  }
}

// Commits the launches as one command buffer, or returns nil. Launches overlap unless a barrier
// separates them. Between command buffers, Metal tracks the hazards itself.
id<MTLCommandBuffer> commit(void *device, const fq_gpu_launch *launches, int64_t count) {
  id<MTLCommandBuffer> commands = [queue_of(device) commandBuffer];
  id<MTLComputeCommandEncoder> encoder =
      [commands computeCommandEncoderWithDispatchType:MTLDispatchTypeConcurrent];
  if (!encoder)
    return nil;
  fq_gpu_operand bound[FQ_GPU_MAX_OPERANDS] = {};
  for (int64_t i = 0; i < count; i++) {
    const fq_gpu_launch &launch = launches[i];
    if (i > 0 && launch.needs_barrier)
      [encoder memoryBarrierWithScope:MTLBarrierScopeBuffers];
    set_state(encoder, launch, i > 0 ? &launch - 1 : nullptr, bound);
    [encoder dispatchThreadgroups:MTLSizeMake(NSUInteger(launch.workgroups), 1, 1)
            threadsPerThreadgroup:MTLSizeMake(NSUInteger(launch.workgroup_size), 1, 1)];
  }
  [encoder endEncoding];
  [commands commit];
  return commands;
}

// Waits for a result of `commit`, and returns whether it succeeded.
bool finish(id<MTLCommandBuffer> commands, fq_gpu_error *error) {
  if (!commands)
    return fail(error, "Metal could not create a command buffer");
  [commands waitUntilCompleted];
  if (commands.status == MTLCommandBufferStatusCompleted)
    return true;
  error->is_out_of_memory = commands.error.code == NSInteger(MTLCommandBufferErrorOutOfMemory);
  return fail(error, "the command buffer failed", commands.error);
}

// The end of the command buffer that starts at launch `first`.
int64_t end_of_submission(const fq_gpu_program &program, int64_t first) {
  const bool is_early = first == 0 && program.count >= 2 * EARLY_LAUNCHES;
  const int64_t limit = is_early ? EARLY_LAUNCHES : program.count;
  int64_t end = first + 1;
  while (end < limit && !program.launches[end].starts_submission)
    end++;
  return end;
}

// Each command buffer is committed before the one before it is waited for, so the GPU never idles.
bool run(void *device, const fq_gpu_program &program, fq_gpu_error *error) {
  id<MTLCommandBuffer> running = nil;
  for (int64_t first = 0, end; first < program.count; first = end) {
    end = end_of_submission(program, first);
    id<MTLCommandBuffer> next = commit(device, program.launches + first, end - first);
    if (first > 0 && !finish(running, error)) {
      [next waitUntilCompleted]; // the caller may free its buffers
      return false;
    }
    running = next;
  }
  return program.count == 0 || finish(running, error);
}

// Apple's GPUs cannot take a timestamp between two dispatches, so each launch gets its own command
// buffer.
bool run_timed(void *device, const fq_gpu_program &program, int64_t *ns, fq_gpu_error *error) {
  ns[0] = ns[program.count + 1] = 0;
  for (int64_t i = 0; i < program.count; i++) {
    @autoreleasepool {
      id<MTLCommandBuffer> commands = commit(device, program.launches + i, 1);
      if (!finish(commands, error))
        return false;
      ns[i + 1] = int64_t((commands.GPUEndTime - commands.GPUStartTime) * 1e9);
    }
  }
  return true;
}

} // namespace

// Only the default device is offered.
int fq_gpu_list(fq_gpu_properties *properties, fq_gpu_error *error) {
  @autoreleasepool {
    id<MTLDevice> device = find_device();
    if (device)
      describe(device, properties);
    else
      fail(error, "Metal found no device");
    return device ? 1 : 0;
  }
}

void *fq_gpu_open(int, fq_gpu_error *error) {
  @autoreleasepool {
    id<MTLDevice> device = find_device();
    if (!device)
      return fail(error, "Metal found no device");
    id<MTLCommandQueue> queue = [device newCommandQueue];
    return queue ? own(queue, make_residency_set(queue))
                 : fail(error, "Metal could not create a command queue");
  }
}

void *fq_gpu_compile(void *device, const char *module, const char *defines, fq_gpu_error *error) {
  @autoreleasepool {
    for (const auto &known : modules) {
      if (strcmp(known.name, module) != 0)
        continue;
      NSString *source = [[NSString stringWithUTF8String:defines]
          stringByAppendingString:[NSString stringWithUTF8String:known.source]];
      NSError *cause = nil; // also set for warnings
      id<MTLLibrary> library = [queue_of(device).device newLibraryWithSource:source
                                                                     options:compile_options()
                                                                       error:&cause];
      return library ? own(library) : fail(error, "the shaders did not compile", cause);
    }
    return fail(error, "there is no such shader module");
  }
}

void *fq_gpu_pipeline(void *device, void *library, const char *kernel, const uint32_t *, int,
                      int64_t *max_threads, int64_t *simd_width, fq_gpu_error *error) {
  @autoreleasepool {
    id<MTLFunction> function = [(id<MTLLibrary>)object_of(library)
        newFunctionWithName:[NSString stringWithUTF8String:kernel]];
    if (!function)
      return fail(error, "the shaders have no such kernel");
    NSError *cause = nil;
    id<MTLComputePipelineState> pipeline =
        [queue_of(device).device newComputePipelineStateWithFunction:function error:&cause];
    if (!pipeline)
      return fail(error, "a kernel did not compile for this device", cause);
    *max_threads = int64_t(pipeline.maxTotalThreadsPerThreadgroup);
    *simd_width = int64_t(pipeline.threadExecutionWidth);
    return own(pipeline);
  }
}

// Every buffer is shared with the CPU, so Metal programs need no staging and no transfers.
void *fq_gpu_allocate(void *device, int64_t bytes, bool, void **contents) {
  @autoreleasepool {
    id<MTLBuffer> buffer =
        [queue_of(device).device newBufferWithLength:NSUInteger(bytes)
                                             options:MTLResourceStorageModeShared];
    *contents = [buffer contents];
    return own_buffer(device, buffer, bytes);
  }
}

void *fq_gpu_wrap(void *device, void *pages, int64_t bytes) {
  @autoreleasepool {
    id<MTLBuffer> buffer =
        [queue_of(device).device newBufferWithBytesNoCopy:pages
                                                   length:NSUInteger(bytes)
                                                  options:MTLResourceStorageModeShared
                                              deallocator:nil];
    return own_buffer(device, buffer, bytes);
  }
}

void fq_gpu_release(void *handle) {
  @autoreleasepool {
    const auto *owned = static_cast<Handle *>(handle);
    if (owned->is_in_set)
      leave_residency_set(*owned);
    delete owned;
  }
}

int64_t fq_gpu_allocated_bytes(void *device) {
  @autoreleasepool {
    return int64_t(queue_of(device).device.currentAllocatedSize);
  }
}

// A Metal command buffer runs only once, so there is no recording to keep.
bool fq_gpu_run(void *device, const fq_gpu_program *program, void **, int64_t *ns,
                fq_gpu_error *error) {
  @autoreleasepool {
    return program->is_timed ? run_timed(device, *program, ns, error)
                             : run(device, *program, error);
  }
}
