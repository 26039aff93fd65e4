// Creates Vulkan buffers: device-local, host-visible, or imported from the caller's pages.
#include "vulkan/device.h"

namespace fq {
namespace {

constexpr VkMemoryPropertyFlags LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags VISIBLE =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr VkMemoryPropertyFlags CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr auto HOST_PAGES = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

// The first type that has the flags of one of `choices`, tried in order, or -1. Drivers list the
// types with the fewest extra flags first.
int find_type(const Device &device, uint32_t allowed,
              std::initializer_list<VkMemoryPropertyFlags> choices) {
  const VkPhysicalDeviceMemoryProperties &memory = device.gpu.memory;
  for (const auto wanted : choices)
    for (uint32_t i = 0; i < memory.memoryTypeCount; i++)
      if (allowed >> i & 1 && (memory.memoryTypes[i].propertyFlags & wanted) == wanted)
        return int(i);
  return -1;
}

// Host memory should be cached, or the CPU reads results from it slowly.
int host_type(const Device &device, uint32_t allowed) {
  return find_type(device, allowed, {VISIBLE | CACHED, VISIBLE});
}

int local_type(const Device &device, uint32_t allowed) {
  if (device.gpu.properties.shares_memory)
    return find_type(device, allowed, {LOCAL | VISIBLE | CACHED, LOCAL | VISIBLE, LOCAL});
  return find_type(device, allowed, {LOCAL});
}

// A buffer with no memory bound yet. Its size is rounded up to 16 bytes, the widest load.
std::unique_ptr<Buffer> make_buffer(const std::shared_ptr<Device> &device, int64_t bytes,
                                    const void *extension, VkMemoryRequirements &requirements) {
  auto buffer = std::make_unique<Buffer>(device);
  VkBufferCreateInfo info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, extension};
  info.size = buffer->bytes = VkDeviceSize(bytes + 15) / 16 * 16;
  info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
               VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  buffer->handle = device->create(device->vk.vkCreateBuffer, info, "make a buffer");
  device->vk.vkGetBufferMemoryRequirements(device->handle, buffer->handle, &requirements);
  return buffer;
}

void allocate_and_bind(Buffer &buffer, VkDeviceSize bytes, int type, const void *extension) {
  Device &device = *buffer.device;
  if (type < 0)
    throw VulkanError("the device has no memory of the right type");
  if (device.allocations >= device.gpu.limits.maxMemoryAllocationCount ||
      bytes > device.gpu.memory.memoryHeaps[device.gpu.memory.memoryTypes[type].heapIndex].size)
    check(VK_ERROR_OUT_OF_DEVICE_MEMORY, "allocate"); // exceeding these is undefined behaviour
  const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, extension, bytes,
                                  uint32_t(type)};
  buffer.memory = device.create(device.vk.vkAllocateMemory, info, "allocate");
  device.allocations++;
  device.allocated_bytes += int64_t(buffer.bytes);
  check(device.vk.vkBindBufferMemory(device.handle, buffer.handle, buffer.memory, 0), "allocate");
}

std::unique_ptr<Buffer> wrap(const std::shared_ptr<Device> &device, void *pages, int64_t bytes) {
  if (!device->host_pointer_properties)
    return nullptr;
  VkMemoryHostPointerPropertiesEXT host{VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  check(device->host_pointer_properties(device->handle, HOST_PAGES, pages, &host), "import");
  const VkExternalMemoryBufferCreateInfo external{
      VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, nullptr, HOST_PAGES};
  VkMemoryRequirements requirements;
  auto buffer = make_buffer(device, bytes, &external, requirements);
  if (requirements.size > VkDeviceSize(bytes))
    return nullptr;
  const VkImportMemoryHostPointerInfoEXT import{
      VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT, nullptr, HOST_PAGES, pages};
  const int type = host_type(*device, requirements.memoryTypeBits & host.memoryTypeBits);
  allocate_and_bind(*buffer, VkDeviceSize(bytes), type, &import);
  return buffer;
}

std::unique_ptr<Buffer> allocate_in(const std::shared_ptr<Device> &device, int64_t bytes,
                                    bool is_local) {
  VkMemoryRequirements requirements;
  auto buffer = make_buffer(device, bytes, nullptr, requirements);
  const int type = (is_local ? local_type : host_type)(*device, requirements.memoryTypeBits);
  allocate_and_bind(*buffer, requirements.size, type, nullptr);
  // Local memory that the CPU does not cache stays unmapped: a staging buffer is faster to read.
  const VkMemoryPropertyFlags flags = device->gpu.memory.memoryTypes[type].propertyFlags;
  if (!is_local || (flags & (VISIBLE | CACHED)) == (VISIBLE | CACHED))
    check(device->vk.vkMapMemory(device->handle, buffer->memory, 0, VK_WHOLE_SIZE, 0,
                                 &buffer->contents),
          "map memory");
  return buffer;
}

} // namespace

std::unique_ptr<Buffer> allocate(const std::shared_ptr<Device> &device, int64_t bytes,
                                 bool is_staging) {
  if (is_staging || !device->gpu.properties.shares_memory)
    return allocate_in(device, bytes, !is_staging);
  // An integrated GPU's local heap may be a small carve-out. Once it is full, host memory serves.
  auto local = catch_errors(nullptr, [&] { return allocate_in(device, bytes, true); });
  return local ? std::move(local) : allocate_in(device, bytes, false);
}

Buffer::~Buffer() {
  device->vk.vkDestroyBuffer(device->handle, handle, nullptr);
  if (!memory)
    return;
  device->vk.vkFreeMemory(device->handle, memory, nullptr);
  device->allocations--;
  device->allocated_bytes -= int64_t(bytes);
}

} // namespace fq

using namespace fq;

void *fq_gpu_allocate(void *device, int64_t bytes, bool is_staging, void **contents) {
  return catch_errors(nullptr, [&] {
    auto buffer = allocate(from_handle<DeviceHandle>(device).device, bytes, is_staging);
    *contents = buffer->contents;
    return to_handle(std::move(buffer));
  });
}

void *fq_gpu_wrap(void *device, void *pages, int64_t bytes) {
  return catch_errors(nullptr, [&] {
    return to_handle(wrap(from_handle<DeviceHandle>(device).device, pages, bytes));
  });
}

int64_t fq_gpu_allocated_bytes(void *device) {
  return from_handle<DeviceHandle>(device).device->allocated_bytes;
}
