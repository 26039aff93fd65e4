// Loads Vulkan, creates the instance, and turns VkResults into error messages.
#include "vulkan/api.h"

#include <stdio.h>

#include <new>

#include "system/system.h"

namespace fq {
namespace {

bool is_out_of_memory(VkResult result) {
  return result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

std::string describe(VkResult result) {
  if (is_out_of_memory(result))
    return "out of memory";
  switch (result) {
  case VK_ERROR_DEVICE_LOST: return "the device was lost; it stays so until the process restarts";
  case VK_ERROR_INCOMPATIBLE_DRIVER: return "no driver is installed";
  case VK_ERROR_INITIALIZATION_FAILED: return "no driver found a GPU that it can start";
  default: return "VkResult " + std::to_string(result);
  }
}

// The library is never closed, since a driver's threads may still be running its code.
PFN_vkGetInstanceProcAddr open_loader() {
  const fq_function entry = fq_load_function(fq_vulkan_loader, "vkGetInstanceProcAddr");
  if (!entry)
    throw VulkanError(std::string("the Vulkan loader, ") + fq_vulkan_loader +
                      ", is missing or does not load");
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);
}

} // namespace

void check(VkResult result, const char *action) {
  if (result < 0)
    throw VulkanError(std::string("Vulkan could not ") + action + ": " + describe(result), result);
}

void store_error(const std::exception &cause, fq_gpu_error *error) {
  const auto *failure = dynamic_cast<const VulkanError *>(&cause);
  error->is_out_of_memory = failure ? is_out_of_memory(failure->result)
                                    : dynamic_cast<const std::bad_alloc *>(&cause) != nullptr;
  snprintf(error->text, sizeof error->text, "%s", cause.what());
}

Instance::Instance() {
  const PFN_vkGetInstanceProcAddr find = open_loader();
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));
  if (!create || !find(nullptr, "vkEnumerateInstanceVersion"))
    throw VulkanError("the Vulkan loader is older than version 1.1");
  VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
  application.pEngineName = "fastq4";
  application.apiVersion = VK_API_VERSION_1_3; // the highest version used; 1.2 is enough
  VkInstanceCreateInfo info{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO};
  info.pApplicationInfo = &application;
  check(create(&info, nullptr, &handle_), "start");
#define X(name) name = reinterpret_cast<PFN_##name>(find(handle_, #name));
  FQ_VULKAN_FUNCTIONS(X)
#undef X
}

std::vector<VkPhysicalDevice> Instance::devices() const {
  uint32_t count = FQ_GPU_MAX_DEVICES;
  std::vector<VkPhysicalDevice> found(count);
  check(vkEnumeratePhysicalDevices(handle_, &count, found.data()), "list its devices");
  if (count == 0)
    throw VulkanError("Vulkan found no device");
  found.resize(count);
  return found;
}

} // namespace fq
