// The classes and helpers that the double's files share.
#pragma once

#import <Metal/Metal.h>

#include <string>
#include <vector>

#include "double/control.h"
#include "emulator/emulator.h"

NSString *make_string(const std::string &text);
NSError *make_error(const std::string &text, NSInteger code = 1);
NSArray *make_array(id only_object_or_nil);

@interface FakeBuffer : NSObject <MTLBuffer> {
@public
  char *bytes;
  NSUInteger length;
  bool owns_bytes;
}
// Whether anything wrote to the margin after the buffer's end.
- (bool)wasOverrun;
@end

// These return nil in the cases where a real device does.
FakeBuffer *allocate_buffer(NSUInteger length) __attribute__((ns_returns_retained));
FakeBuffer *wrap_buffer(void *pages, NSUInteger length) __attribute__((ns_returns_retained));

@interface FakeResidencySet : NSObject <MTLResidencySet> {
@public
  std::vector<FakeBuffer *> buffers, committed;
  bool is_requested, is_on_a_queue;
}
@end

struct CompiledKernel {
  std::string name;
  emulator::Kernel run;
  emulator::Parameter parameters[emulator::BUFFER_SLOTS];
};

@interface FakePipeline : NSObject <MTLComputePipelineState> {
@public
  CompiledKernel kernel;
  NSUInteger max_threads, simd_width;
}
@end

@interface FakeQueue : NSObject <MTLCommandQueue> {
@public
  id<MTLDevice> device;
}
@end
