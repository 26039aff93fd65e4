// Misuses of Metal, which the host code never makes, to test that the double reports them.
#import <Metal/Metal.h>

#include <string_view>

extern "C" void misuse_without_pool() { [NSString stringWithUTF8String:"leaked"]; }

// Makes the named mistake. With any other name, it uses the API correctly.
extern "C" void misuse(const char *name) {
  const std::string_view mistake = name;
  @autoreleasepool {
    id<MTLDevice> device = MTLCreateSystemDefaultDevice();
    MTLCompileOptions *options = [MTLCompileOptions new];
    if (mistake != "fast math")
      options.fastMathEnabled = NO;
    if (mistake != "no language version")
      options.languageVersion = MTLLanguageVersion2_3;
    [device newLibraryWithSource:[NSString stringWithUTF8String:""] options:options error:nil];

    id<MTLCommandBuffer> commands = [[device newCommandQueue] commandBuffer];
    id<MTLComputeCommandEncoder> encoder =
        [commands computeCommandEncoderWithDispatchType:MTLDispatchTypeSerial];
    const char bytes[4097] = {};
    [encoder setBytes:bytes
               length:mistake == "long bytes" ? 4097 : 4096
              atIndex:mistake == "high index" ? 31 : 30];
    if (mistake == "offset alone")
      [encoder setBufferOffset:4 atIndex:1];
    if (mistake == "serial barrier")
      [encoder memoryBarrierWithScope:MTLBarrierScopeBuffers];
    if (mistake == "no pipeline")
      [encoder dispatchThreadgroups:MTLSizeMake(1, 1, 1)
              threadsPerThreadgroup:MTLSizeMake(1, 1, 1)];
    if (mistake == "two encoders")
      [[commands computeCommandEncoderWithDispatchType:MTLDispatchTypeSerial] endEncoding];
    if (mistake != "no end")
      [encoder endEncoding];
    if (mistake != "no commit")
      [commands commit];
    if (mistake == "two commits")
      [commands commit];
    [commands waitUntilCompleted];
  }
}

// Whether a command buffer is complete before anyone has waited for it.
extern "C" bool completes_without_a_wait() {
  @autoreleasepool {
    id<MTLCommandBuffer> commands =
        [[MTLCreateSystemDefaultDevice() newCommandQueue] commandBuffer];
    [commands commit];
    const bool is_complete = commands.status == MTLCommandBufferStatusCompleted;
    [commands waitUntilCompleted];
    return is_complete;
  }
}
