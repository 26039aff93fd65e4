// The Metal host: implements runtime/gpu.h.
//
// Python's threads have no autorelease pool, so every function opens its own.
#import <Foundation/Foundation.h>
#import <Metal/Metal.h>

#include <stdio.h>
#include <string.h>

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

// A device's handle is its command queue.
id<MTLCommandQueue> queue_of(void *handle) { return (__bridge id<MTLCommandQueue>)handle; }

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

void encode(id<MTLComputeCommandEncoder> encoder, const fq_gpu_launch &launch) {
  [encoder setComputePipelineState:(__bridge id<MTLComputePipelineState>)launch.pipeline];
  [encoder setBytes:launch.arguments length:NSUInteger(launch.argument_bytes) atIndex:0];
  for (int i = 0; i < launch.operand_count; i++)
    [encoder setBuffer:(__bridge id<MTLBuffer>)launch.operands[i].buffer
                offset:NSUInteger(launch.operands[i].offset)
               atIndex:NSUInteger(i + 1)];
  [encoder dispatchThreadgroups:MTLSizeMake(NSUInteger(launch.workgroups), 1, 1)
          threadsPerThreadgroup:MTLSizeMake(NSUInteger(launch.workgroup_size), 1, 1)];
}

// Runs the launches as one command buffer. The encoder is serial, so no barriers are needed.
bool submit(void *device, const fq_gpu_launch *launches, int64_t count, int64_t *ns,
            fq_gpu_error *error) {
  @autoreleasepool {
    id<MTLCommandBuffer> commands = [queue_of(device) commandBuffer];
    id<MTLComputeCommandEncoder> encoder = [commands computeCommandEncoder];
    if (!encoder)
      return fail(error, "Metal could not create a command buffer");
    for (int64_t i = 0; i < count; i++)
      encode(encoder, launches[i]);
    [encoder endEncoding];
    [commands commit];
    [commands waitUntilCompleted];
    if (commands.status != MTLCommandBufferStatusCompleted)
      return fail(error, "the command buffer failed", commands.error);
    if (ns)
      *ns = int64_t((commands.GPUEndTime - commands.GPUStartTime) * 1e9);
    return true;
  }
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
    return queue ? (__bridge_retained void *)queue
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
      return library ? (__bridge_retained void *)library
                     : fail(error, "the shaders did not compile", cause);
    }
    return fail(error, "there is no such shader module");
  }
}

void *fq_gpu_pipeline(void *device, void *library, const char *kernel, const uint32_t *, int,
                      int64_t *max_threads, int64_t *simd_width, fq_gpu_error *error) {
  @autoreleasepool {
    id<MTLFunction> function = [(__bridge id<MTLLibrary>)library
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
    return (__bridge_retained void *)pipeline;
  }
}

// Every buffer is shared with the CPU, so Metal programs need no staging and no transfers.
void *fq_gpu_allocate(void *device, int64_t bytes, bool, void **contents) {
  @autoreleasepool {
    id<MTLBuffer> buffer =
        [queue_of(device).device newBufferWithLength:NSUInteger(bytes)
                                             options:MTLResourceStorageModeShared];
    *contents = [buffer contents];
    return (__bridge_retained void *)buffer;
  }
}

void *fq_gpu_wrap(void *device, void *pages, int64_t bytes) {
  @autoreleasepool {
    return (__bridge_retained void *)[queue_of(device).device
        newBufferWithBytesNoCopy:pages
                          length:NSUInteger(bytes)
                         options:MTLResourceStorageModeShared
                     deallocator:nil];
  }
}

void fq_gpu_release(void *handle) {
  @autoreleasepool {
    (void)(__bridge_transfer id)handle;
  }
}

int64_t fq_gpu_allocated_bytes(void *device) {
  @autoreleasepool {
    return int64_t(queue_of(device).device.currentAllocatedSize);
  }
}

// A Metal command buffer runs only once, so there is no recording to keep.
// Apple's GPUs cannot take a timestamp between two dispatches, so when timing, each launch gets its
// own command buffer.
bool fq_gpu_run(void *device, const fq_gpu_program *program, void **, int64_t *ns,
                fq_gpu_error *error) {
  if (!program->is_timed)
    return submit(device, program->launches, program->count, nullptr, error);
  ns[0] = ns[program->count + 1] = 0;
  for (int64_t i = 0; i < program->count; i++)
    if (!submit(device, program->launches + i, 1, ns + 1 + i, error))
      return false;
  return true;
}
