/* A Vulkan driver that forwards its work to lavapipe. It sits below the validation layer, so the
 * layer checks the host against the limits and memory types that this driver reports. */
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

/* The settings. rig.py sets and explains them. */
long device_type, api_minor, has_subgroups, has_timestamps, refuses_imports;
long max_range, max_allocation, max_groups, max_threads, memory_bytes;
long carve_out_bytes, fails_pipelines, loses_device;

/* The counters that rig.py reads. */
long live_allocations, allocations, imports, recordings, submissions, dispatches, copied_bytes;
long repeated_state, local_allocations;

static void *lavapipe;
static VkPipeline bound_pipeline;

void use_driver(const char *path) { lavapipe = dlopen(path, RTLD_NOW); }

#define OVERRIDDEN(X)                                                                              \
  X(GetPhysicalDeviceProperties)                                                                   \
  X(GetPhysicalDeviceProperties2)                                                                  \
  X(GetPhysicalDeviceMemoryProperties)                                                             \
  X(GetPhysicalDeviceQueueFamilyProperties)                                                        \
  X(GetDeviceProcAddr)                                                                             \
  X(GetBufferMemoryRequirements)                                                                   \
  X(AllocateMemory)                                                                                \
  X(FreeMemory)                                                                                    \
  X(CreateComputePipelines)                                                                        \
  X(BeginCommandBuffer)                                                                            \
  X(CmdDispatch)                                                                                   \
  X(CmdBindPipeline)                                                                               \
  X(CmdCopyBuffer)                                                                                 \
  X(QueueSubmit)

#define X(name) static PFN_vk##name real_##name;
OVERRIDDEN(X)
#undef X

static int is_discrete(void) { return device_type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU; }

static uint32_t memory_types(void) { return is_discrete() ? 2 : carve_out_bytes ? 3 : 1; }

static void disguise(VkPhysicalDeviceProperties *properties) {
  strcpy(properties->deviceName, "Stand-in GPU 900");
  properties->deviceType = (VkPhysicalDeviceType)device_type;
  properties->apiVersion = VK_MAKE_API_VERSION(0, 1, api_minor, 0);
  VkPhysicalDeviceLimits *limits = &properties->limits;
  limits->minStorageBufferOffsetAlignment = 64;
  limits->maxStorageBufferRange = (uint32_t)max_range;
  limits->maxComputeWorkGroupCount[0] = (uint32_t)max_groups;
  limits->maxComputeWorkGroupInvocations = (uint32_t)max_threads;
}

static void GetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties *out) {
  real_GetPhysicalDeviceProperties(device, out);
  disguise(out);
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice device,
                                         VkPhysicalDeviceProperties2 *out) {
  real_GetPhysicalDeviceProperties2(device, out);
  disguise(&out->properties);
  for (VkBaseOutStructure *more = out->pNext; more; more = more->pNext) {
    if (more->sType != VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES)
      continue;
    VkPhysicalDeviceVulkan11Properties *v11 = (void *)more;
    v11->maxMemoryAllocationSize = (VkDeviceSize)max_allocation;
    if (!has_subgroups)
      v11->subgroupSupportedOperations = VK_SUBGROUP_FEATURE_BASIC_BIT;
  }
}

/* A discrete GPU has memory that the CPU cannot map, and staging memory. An integrated GPU with
 * a carve-out has those two, and local memory that the CPU can map but does not cache. */
static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice device,
                                              VkPhysicalDeviceMemoryProperties *out) {
  real_GetPhysicalDeviceMemoryProperties(device, out);
  out->memoryTypeCount = memory_types();
  if (memory_types() == 1)
    return;
  out->memoryTypes[2] = out->memoryTypes[1] = out->memoryTypes[0];
  out->memoryTypes[2].propertyFlags &= ~VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  out->memoryTypes[1].propertyFlags &= ~VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  out->memoryTypes[0].propertyFlags = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
}

static void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice device, uint32_t *count,
                                                   VkQueueFamilyProperties *out) {
  real_GetPhysicalDeviceQueueFamilyProperties(device, count, out);
  for (uint32_t i = 0; out && !has_timestamps && i < *count; i++)
    out[i].timestampValidBits = 0;
}

static void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer,
                                        VkMemoryRequirements *out) {
  real_GetBufferMemoryRequirements(device, buffer, out);
  out->memoryTypeBits = (1u << memory_types()) - 1;
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info,
                               const VkAllocationCallbacks *callbacks, VkDeviceMemory *out) {
  const int is_import = info->pNext != NULL;
  if (is_import && refuses_imports)
    return VK_ERROR_INVALID_EXTERNAL_HANDLE;
  if ((long)info->allocationSize > memory_bytes || (long)info->allocationSize > max_allocation)
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  const int is_carved_out = info->memoryTypeIndex == 2;
  if (is_carved_out && (long)info->allocationSize > carve_out_bytes)
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  VkMemoryAllocateInfo plain = *info;
  plain.memoryTypeIndex = 0;
  const VkResult result = real_AllocateMemory(device, &plain, callbacks, out);
  if (result == VK_SUCCESS) {
    __atomic_add_fetch(&live_allocations, 1, __ATOMIC_RELAXED);
    allocations++;
    imports += is_import;
    local_allocations += is_carved_out;
  }
  return result;
}

static void FreeMemory(VkDevice device, VkDeviceMemory memory,
                       const VkAllocationCallbacks *callbacks) {
  __atomic_sub_fetch(&live_allocations, memory != VK_NULL_HANDLE, __ATOMIC_RELAXED);
  real_FreeMemory(device, memory, callbacks);
}

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *infos,
                                       const VkAllocationCallbacks *callbacks, VkPipeline *out) {
  if (!fails_pipelines)
    return real_CreateComputePipelines(device, cache, count, infos, callbacks, out);
  memset(out, 0, count * sizeof *out);
  return VK_ERROR_UNKNOWN;
}

static VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo *info) {
  recordings++;
  bound_pipeline = VK_NULL_HANDLE;
  return real_BeginCommandBuffer(commands, info);
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  dispatches++;
  real_CmdDispatch(commands, x, y, z);
}

static void CmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint point,
                            VkPipeline pipeline) {
  repeated_state += pipeline == bound_pipeline;
  real_CmdBindPipeline(commands, point, bound_pipeline = pipeline);
}

static void CmdCopyBuffer(VkCommandBuffer commands, VkBuffer from, VkBuffer to, uint32_t count,
                          const VkBufferCopy *regions) {
  for (uint32_t i = 0; i < count; i++)
    copied_bytes += (long)regions[i].size;
  real_CmdCopyBuffer(commands, from, to, count, regions);
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *infos,
                            VkFence fence) {
  submissions++;
  return loses_device ? VK_ERROR_DEVICE_LOST : real_QueueSubmit(queue, count, infos, fence);
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name);

static PFN_vkVoidFunction override(const char *name, PFN_vkVoidFunction real) {
#define X(own)                                                                                     \
  if (real && strcmp(name, "vk" #own) == 0) {                                                      \
    real_##own = (PFN_vk##own)real;                                                                \
    return (PFN_vkVoidFunction)own;                                                                \
  }
  OVERRIDDEN(X)
#undef X
  return real;
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
  return override(name, real_GetDeviceProcAddr(device, name));
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
  const PFN_vkGetInstanceProcAddr real = dlsym(lavapipe, __func__);
  return override(name, real(instance, name));
}

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
  VkResult (*real)(uint32_t *) = dlsym(lavapipe, __func__);
  *version = *version < 5 ? *version : 5; /* later interfaces add other function lookups */
  return real(version);
}
