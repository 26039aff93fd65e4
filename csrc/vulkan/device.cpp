// Lists the Vulkan devices and their properties, and opens one.
#include "vulkan/device.h"

#include <stdio.h>
#include <string.h>

#include <algorithm>

namespace fq {
namespace {

// The kernels compute byte offsets in signed 32-bit integers.
constexpr int64_t MAX_OPERAND_BYTES = (int64_t(1) << 31) - (1 << 16);

bool has_extension(const Instance &vk, VkPhysicalDevice device, const char *name) {
  uint32_t count = 0;
  check(vk.vkEnumerateDeviceExtensionProperties(device, nullptr, &count, nullptr), "query a GPU");
  std::vector<VkExtensionProperties> all(count);
  check(vk.vkEnumerateDeviceExtensionProperties(device, nullptr, &count, all.data()),
        "query a GPU");
  return std::any_of(all.begin(), all.end(),
                     [&](const auto &each) { return strcmp(each.extensionName, name) == 0; });
}

// Chooses a compute queue family, preferably one with timestamps. Returns false if there is none.
bool find_queue(const Instance &vk, VkPhysicalDevice device, PhysicalDeviceInfo &gpu) {
  uint32_t count = 0;
  vk.vkGetPhysicalDeviceQueueFamilyProperties(device, &count, nullptr);
  std::vector<VkQueueFamilyProperties> families(count);
  vk.vkGetPhysicalDeviceQueueFamilyProperties(device, &count, families.data());
  bool found = false;
  for (uint32_t i = 0; i < count && gpu.timestamp_bits == 0; i++)
    if (families[i].queueFlags & VK_QUEUE_COMPUTE_BIT) {
      gpu.queue_family = i;
      gpu.timestamp_bits = families[i].timestampValidBits;
      found = true;
    }
  return found;
}

// Fills in the properties that need Vulkan 1.2. Returns a required feature that is missing, or "".
const char *query_features(const Instance &vk, VkPhysicalDevice device, uint32_t version,
                           PhysicalDeviceInfo &gpu) {
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan11Properties v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceVulkan12Properties v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceVulkan13Properties v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  VkPhysicalDeviceExternalMemoryHostPropertiesEXT host{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
  const auto chain = [&](auto &extension) {
    extension.pNext = all.pNext;
    all.pNext = &extension;
  };
  chain(v11);
  chain(v12);
  v13.maxBufferSize = UINT32_MAX;
  if (version >= VK_API_VERSION_1_3)
    chain(v13);
  fq_gpu_properties &properties = gpu.properties;
  // A discrete GPU can import host memory too, but would read the weights over PCIe on every call.
  if (properties.shares_memory &&
      has_extension(vk, device, VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME))
    chain(host);
  vk.vkGetPhysicalDeviceProperties2(device, &all);

  snprintf(properties.architecture, sizeof properties.architecture, "%.60s, %.190s", v12.driverName,
           v12.driverInfo);
  const VkSubgroupFeatureFlags used =
      VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_ARITHMETIC_BIT;
  properties.has_simd_groups = (v11.subgroupSupportedStages & VK_SHADER_STAGE_COMPUTE_BIT) &&
                               (v11.subgroupSupportedOperations & used) == used;
  properties.simd_width = v11.subgroupSize;
  properties.page_bytes = int64_t(host.minImportedHostPointerAlignment);
  // Intel's driver accepts read-only pages, and then loses the device when it pins them.
  properties.wraps_files = !properties.is_hardware;
  const VkDeviceSize largest = std::min(v11.maxMemoryAllocationSize, v13.maxBufferSize);
  properties.max_buffer_bytes = int64_t(std::min<VkDeviceSize>(largest, INT64_MAX)) / 256 * 256;
  // A binding starts up to 255 bytes before its operand, and ends on a multiple of 16.
  const int64_t range = int64_t(gpu.limits.maxStorageBufferRange) - 512;
  properties.max_operand_bytes = std::min({range, properties.max_buffer_bytes, MAX_OPERAND_BYTES});

  if (!find_queue(vk, device, gpu))
    return "a compute queue";
  if (!v12.shaderSignedZeroInfNanPreserveFloat32)
    return "arithmetic that keeps NaN and infinity";
  if (gpu.limits.maxPerStageDescriptorStorageBuffers < FQ_GPU_MAX_OPERANDS)
    return "24 storage buffers for a shader";
  VkPhysicalDeviceFeatures features;
  vk.vkGetPhysicalDeviceFeatures(device, &features);
  if (!features.shaderStorageBufferArrayDynamicIndexing)
    return "arrays of storage buffers";
  return "";
}

VkPhysicalDevice device_at(const Instance &vk, size_t index) {
  const std::vector<VkPhysicalDevice> devices = vk.devices();
  if (index >= devices.size())
    throw VulkanError("the Vulkan device is no longer there");
  return devices[index];
}

} // namespace

PhysicalDeviceInfo::PhysicalDeviceInfo(const Instance &vk, VkPhysicalDevice device) {
  VkPhysicalDeviceProperties core;
  vk.vkGetPhysicalDeviceProperties(device, &core);
  vk.vkGetPhysicalDeviceMemoryProperties(device, &memory);
  limits = core.limits;
  snprintf(properties.name, sizeof properties.name, "%s", core.deviceName);
  properties.is_hardware = core.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU;
  properties.is_discrete = core.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  properties.shares_memory =
      !properties.is_hardware || core.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  for (uint32_t i = 0; i < memory.memoryHeapCount; i++)
    if (properties.shares_memory || memory.memoryHeaps[i].flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
      properties.working_set_bytes =
          std::max(properties.working_set_bytes, int64_t(memory.memoryHeaps[i].size));
  snprintf(properties.lacks, sizeof properties.lacks, "%s",
           core.apiVersion < VK_API_VERSION_1_2
               ? "Vulkan 1.2"
               : query_features(vk, device, core.apiVersion, *this));
}

Device::Device(size_t index) : physical(device_at(vk, index)), gpu(vk, physical) {}

void Device::start() {
  if (*gpu.properties.lacks)
    throw VulkanError(std::string(gpu.properties.name) + " lacks " + gpu.properties.lacks);
  const float priority = 1;
  VkDeviceQueueCreateInfo queues{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO};
  queues.queueFamilyIndex = gpu.queue_family;
  queues.queueCount = 1;
  queues.pQueuePriorities = &priority;
  const char *extension = VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME;
  VkDeviceCreateInfo info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO};
  info.queueCreateInfoCount = 1;
  info.pQueueCreateInfos = &queues;
  info.enabledExtensionCount = gpu.properties.page_bytes ? 1 : 0;
  info.ppEnabledExtensionNames = &extension;
  VkPhysicalDeviceFeatures features{};
  features.shaderStorageBufferArrayDynamicIndexing = VK_TRUE;
  info.pEnabledFeatures = &features;
  VkDevice made;
  check(vk.vkCreateDevice(physical, &info, nullptr, &made), "open the device");
  handle = made;
  vk.vkGetDeviceQueue(handle, gpu.queue_family, 0, &queue);
  if (gpu.properties.page_bytes)
    host_pointer_properties = reinterpret_cast<PFN_vkGetMemoryHostPointerPropertiesEXT>(
        vk.vkGetDeviceProcAddr(handle, "vkGetMemoryHostPointerPropertiesEXT"));

  VkDescriptorSetLayoutBinding bindings[BINDINGS];
  for (uint32_t i = 0; i < BINDINGS; i++)
    bindings[i] = {i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, FQ_GPU_MAX_OPERANDS / BINDINGS,
                   VK_SHADER_STAGE_COMPUTE_BIT};
  VkDescriptorSetLayoutCreateInfo set{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO};
  set.bindingCount = BINDINGS;
  set.pBindings = bindings;
  set_layout = create(vk.vkCreateDescriptorSetLayout, set, "make a layout");

  const VkPushConstantRange constants{VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_CONSTANT_BYTES};
  VkPipelineLayoutCreateInfo layout{VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO};
  layout.setLayoutCount = layout.pushConstantRangeCount = 1;
  layout.pSetLayouts = &set_layout;
  layout.pPushConstantRanges = &constants;
  pipeline_layout = create(vk.vkCreatePipelineLayout, layout, "make a layout");
}

Device::~Device() {
  if (!handle)
    return;
  vk.vkDestroyPipelineLayout(handle, pipeline_layout, nullptr);
  vk.vkDestroyDescriptorSetLayout(handle, set_layout, nullptr);
  vk.vkDestroyDevice(handle, nullptr);
}

} // namespace fq

using namespace fq;

int fq_gpu_list(fq_gpu_properties *properties, fq_gpu_error *error) {
  return catch_errors(error, [&] {
    const Instance vk;
    int count = 0;
    for (VkPhysicalDevice device : vk.devices())
      properties[count++] = PhysicalDeviceInfo(vk, device).properties;
    return count;
  });
}

void *fq_gpu_open(int index, fq_gpu_error *error) {
  return catch_errors(error, [&] {
    auto opened = std::make_unique<DeviceHandle>(std::make_shared<Device>(index));
    opened->device->start();
    return to_handle(std::move(opened));
  });
}

void fq_gpu_release(void *handle) { delete static_cast<Object *>(handle); }
