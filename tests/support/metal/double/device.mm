// The double's device, and the libraries and pipelines that it makes.
#include <dlfcn.h>

#include "double/objects.h"

using control::setting;

@implementation MTLCompileOptions
- (instancetype)init {
  self = [super init];
  _fastMathEnabled = YES;
  return self;
}
@end

@implementation MTLArchitecture
- (NSString *)name {
  return make_string("emulated");
}
@end

@interface FakeFunction : NSObject <MTLFunction> {
@public
  CompiledKernel kernel;
}
@end

@implementation FakeFunction
@end

@implementation FakePipeline
- (NSUInteger)maxTotalThreadsPerThreadgroup {
  return max_threads;
}
- (NSUInteger)threadExecutionWidth {
  return simd_width;
}
@end

@interface FakeLibrary : NSObject <MTLLibrary> {
@public
  void *code; // never unloaded, since pipelines outlive their library
}
@end

@implementation FakeLibrary
// shaders.py generates these two functions for each kernel.
- (id<MTLFunction>)newFunctionWithName:(NSString *)name {
  CompiledKernel kernel{name.UTF8String, nullptr, {}};
  void *run = dlsym(code, ("emulator_run_" + kernel.name).c_str());
  void *describe = dlsym(code, ("emulator_describe_" + kernel.name).c_str());
  if (!run)
    return nil;
  kernel.run = reinterpret_cast<emulator::Kernel>(run);
  reinterpret_cast<void (*)(emulator::Parameter *)>(describe)(kernel.parameters);
  FakeFunction *function = [FakeFunction new];
  function->kernel = kernel;
  return function;
}
@end

static id fail(NSError **error, const std::string &text) {
  if (error)
    *error = make_error(text);
  return nil;
}

@interface FakeDevice : NSObject <MTLDevice>
@end

@implementation FakeDevice
- (NSString *)name {
  return make_string(control::device_name());
}
- (MTLArchitecture *)architecture {
  return [MTLArchitecture new];
}
- (BOOL)hasUnifiedMemory {
  return YES;
}
- (NSUInteger)maxBufferLength {
  return NSUInteger(setting("max_buffer_bytes"));
}
- (uint64_t)recommendedMaxWorkingSetSize {
  return uint64_t(setting("working_set_bytes"));
}
- (NSUInteger)currentAllocatedSize {
  return NSUInteger(control::count("allocated_bytes", 0));
}
- (BOOL)supportsFamily:(MTLGPUFamily)family {
  return family <= (setting("simd_groups") ? MTLGPUFamilyApple7 : MTLGPUFamilyApple5);
}

- (id<MTLCommandQueue>)newCommandQueue {
  FakeQueue *queue = [FakeQueue new];
  queue->device = self;
  return queue;
}

- (id<MTLResidencySet>)newResidencySetWithDescriptor:(MTLResidencySetDescriptor *)descriptor
                                               error:(NSError **)error {
  return setting("residency_sets") ? [FakeResidencySet new] : fail(error, "not supported");
}

- (id<MTLLibrary>)newLibraryWithSource:(NSString *)source
                               options:(MTLCompileOptions *)options
                                 error:(NSError **)error {
  if (!options || options.fastMathEnabled)
    control::violate("fast math is on");
  if (options.languageVersion != MTLLanguageVersion2_3)
    control::violate("the language version is not 2.3");
  if (setting("fails_compile"))
    return fail(error, "program_source:1:1: error: an injected failure");
  std::string result;
  if (!control::compile(source.UTF8String, result))
    return fail(error, result);
  FakeLibrary *library = [FakeLibrary new];
  library->code = dlopen(result.c_str(), RTLD_NOW);
  if (!library->code)
    return fail(error, dlerror());
  control::count("libraries_compiled");
  return library;
}

- (id<MTLComputePipelineState>)newComputePipelineStateWithFunction:(id<MTLFunction>)function
                                                             error:(NSError **)error {
  if (!function)
    control::violate("a pipeline needs a function");
  if (!function || setting("fails_pipeline"))
    return fail(error, "an injected failure");
  FakePipeline *pipeline = [FakePipeline new];
  pipeline->kernel = ((FakeFunction *)function)->kernel;
  pipeline->max_threads = NSUInteger(setting("max_threads"));
  pipeline->simd_width = NSUInteger(setting("simd_width"));
  control::count("pipelines_made");
  return pipeline;
}

- (id<MTLBuffer>)newBufferWithLength:(NSUInteger)length options:(MTLResourceOptions)options {
  return allocate_buffer(length);
}

- (id<MTLBuffer>)newBufferWithBytesNoCopy:(void *)pointer
                                   length:(NSUInteger)length
                                  options:(MTLResourceOptions)options
                              deallocator:(void (^)(void *, NSUInteger))__unsafe_unretained
    deallocator {
  if (deallocator)
    control::violate("the double cannot call a deallocator");
  return wrap_buffer(pointer, length);
}
@end

id<MTLDevice> MTLCreateSystemDefaultDevice(void) {
  return setting("default_device") ? [FakeDevice new] : nil;
}

NSArray<id<MTLDevice>> *MTLCopyAllDevices(void) {
  return make_array(setting("listed_device") ? [FakeDevice new] : nil);
}
