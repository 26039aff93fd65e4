// The Vulkan functions that the host calls, loaded at run time, and the host's error handling.
#pragma once

#define VK_NO_PROTOTYPES
#include "vulkan_core.h"

#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/gpu.h"

// clang-format off
#define FQ_VULKAN_FUNCTIONS(X)                                                                     \
  X(vkDestroyInstance) X(vkEnumeratePhysicalDevices) X(vkEnumerateDeviceExtensionProperties)       \
  X(vkGetPhysicalDeviceProperties) X(vkGetPhysicalDeviceProperties2)                               \
  X(vkGetPhysicalDeviceFeatures)                                                                   \
  X(vkGetPhysicalDeviceMemoryProperties) X(vkGetPhysicalDeviceQueueFamilyProperties)               \
  X(vkCreateDevice) X(vkDestroyDevice) X(vkGetDeviceProcAddr) X(vkGetDeviceQueue)                  \
  X(vkCreateBuffer) X(vkDestroyBuffer) X(vkGetBufferMemoryRequirements) X(vkBindBufferMemory)      \
  X(vkAllocateMemory) X(vkFreeMemory) X(vkMapMemory)                                               \
  X(vkCreateShaderModule) X(vkDestroyShaderModule) X(vkCreateComputePipelines)                     \
  X(vkDestroyPipeline) X(vkCreatePipelineLayout) X(vkDestroyPipelineLayout)                        \
  X(vkCreateDescriptorSetLayout) X(vkDestroyDescriptorSetLayout) X(vkCreateDescriptorPool)         \
  X(vkDestroyDescriptorPool) X(vkAllocateDescriptorSets) X(vkUpdateDescriptorSets)                 \
  X(vkCreateCommandPool) X(vkDestroyCommandPool) X(vkAllocateCommandBuffers)                       \
  X(vkBeginCommandBuffer) X(vkEndCommandBuffer) X(vkCmdBindPipeline) X(vkCmdBindDescriptorSets)    \
  X(vkCmdPushConstants) X(vkCmdDispatch) X(vkCmdCopyBuffer) X(vkCmdPipelineBarrier)                \
  X(vkCreateQueryPool) X(vkDestroyQueryPool) X(vkCmdResetQueryPool) X(vkCmdWriteTimestamp)         \
  X(vkGetQueryPoolResults) X(vkCreateFence) X(vkDestroyFence) X(vkResetFences) X(vkWaitForFences)  \
  X(vkQueueSubmit) X(vkQueueWaitIdle) X(vkCmdDispatchBase)
// clang-format on

namespace fq {

struct VulkanError : std::runtime_error {
  explicit VulkanError(const std::string &text, VkResult result = VK_ERROR_UNKNOWN)
      : std::runtime_error(text), result(result) {}
  VkResult result;
};

// If the result is an error, throws "Vulkan could not <action>: <cause>".
void check(VkResult result, const char *action);

void store_error(const std::exception &cause, fq_gpu_error *error);

// Returns `work()`. If that throws, returns null or false, and fills `error` unless it is null.
template <typename Work> auto catch_errors(fq_gpu_error *error, Work work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::exception &cause) {
    if (error)
      store_error(cause, error);
    return {};
  }
}

// A VkInstance and its function pointers. The drivers stay loaded while an instance exists.
class Instance {
public:
  Instance();
  Instance(const Instance &) = delete;
  ~Instance() { vkDestroyInstance(handle_, nullptr); }

  std::vector<VkPhysicalDevice> devices() const;

#define X(name) PFN_##name name = nullptr;
  FQ_VULKAN_FUNCTIONS(X)
#undef X

private:
  VkInstance handle_ = VK_NULL_HANDLE;
};

} // namespace fq
