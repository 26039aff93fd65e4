// Creates Vulkan compute pipelines from the embedded SPIR-V.
#include <string.h>

#include <algorithm>

#include "vulkan/device.h"

namespace fq {
namespace {

struct Embedded {
  const char *name;
  const uint32_t *words;
  size_t bytes;
};

#include "vulkan_shaders.inc"

struct Library : Object {
  using Object::Object;
  ~Library() override { device->vk.vkDestroyShaderModule(device->handle, handle, nullptr); }

  VkShaderModule handle = VK_NULL_HANDLE;
};

} // namespace
} // namespace fq

using namespace fq;

void *fq_gpu_compile(void *opened, const char *module, const char *, fq_gpu_error *error) {
  return catch_errors(error, [&] {
    const auto found = std::find_if(std::begin(EMBEDDED), std::end(EMBEDDED),
                                    [&](const auto &each) { return !strcmp(each.name, module); });
    if (found == std::end(EMBEDDED))
      throw VulkanError("there is no such shader module");
    auto library = std::make_unique<Library>(from_handle<DeviceHandle>(opened).device);
    const Device &device = *library->device;
    const VkShaderModuleCreateInfo info{VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr, 0,
                                        found->bytes, found->words};
    library->handle = device.create(device.vk.vkCreateShaderModule, info, "load a shader");
    return to_handle(std::move(library));
  });
}

// The first constant is the workgroup size, which is clamped to the device's limit.
void *fq_gpu_pipeline(void *opened, void *library, const char *kernel, const uint32_t *constants,
                      int constant_count, int64_t *max_threads, int64_t *simd_width,
                      fq_gpu_error *error) {
  return catch_errors(error, [&] {
    auto pipeline = std::make_unique<Pipeline>(from_handle<DeviceHandle>(opened).device);
    const Device &device = *pipeline->device;
    const VkPhysicalDeviceLimits &limits = device.gpu.limits;
    std::vector<uint32_t> values(constants, constants + constant_count);
    values.at(0) = std::min(
        {values.at(0), limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]});
    std::vector<VkSpecializationMapEntry> entries;
    for (uint32_t id = 0; id < values.size(); id++)
      entries.push_back({id, 4 * id, 4});
    const VkSpecializationInfo specialization{uint32_t(entries.size()), entries.data(),
                                              4 * values.size(), values.data()};

    VkComputePipelineCreateInfo info{VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO};
    info.flags = VK_PIPELINE_CREATE_DISPATCH_BASE_BIT; // a long launch is submitted in parts
    info.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
    info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
    info.stage.module = from_handle<Library>(library).handle;
    info.stage.pName = kernel;
    info.stage.pSpecializationInfo = &specialization;
    info.layout = device.pipeline_layout;
    check(device.vk.vkCreateComputePipelines(device.handle, VK_NULL_HANDLE, 1, &info, nullptr,
                                             &pipeline->handle),
          "compile a kernel for this device");
    *max_threads = values[0];
    *simd_width = device.gpu.properties.simd_width;
    return to_handle(std::move(pipeline));
  });
}
