// Creates Vulkan buffers: device-local, host-visible, or imported from the caller's pages.
#include "vulkan/device.h"

namespace fq {
namespace {

constexpr VkMemoryPropertyFlags LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags VISIBLE =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr VkMemoryPropertyFlags CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr auto HOST_PAGES = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

// Drivers list the memory types with the fewest extra flags first. Host-visible memory should also
// be cached, or the CPU reads results from it slowly.
uint32_t find_type(const Device &device, uint32_t allowed, bool is_visible) {
  const VkPhysicalDeviceMemoryProperties &memory = device.gpu.memory;
  for (const auto wanted : {is_visible ? VISIBLE | CACHED : LOCAL, is_visible ? VISIBLE : LOCAL})
    for (uint32_t i = 0; i < memory.memoryTypeCount; i++)
      if (allowed >> i & 1 && (memory.memoryTypes[i].propertyFlags & wanted) == wanted)
        return i;
  throw VulkanError("the device has no memory of the right type");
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

void allocate_and_bind(Buffer &buffer, VkDeviceSize bytes, uint32_t type, const void *extension) {
  Device &device = *buffer.device;
  if (device.allocations >= device.gpu.limits.maxMemoryAllocationCount ||
      bytes > device.gpu.memory.memoryHeaps[device.gpu.memory.memoryTypes[type].heapIndex].size)
    check(VK_ERROR_OUT_OF_DEVICE_MEMORY, "allocate"); // exceeding these is undefined behaviour
  const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, extension, bytes, type};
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
  const uint32_t type = find_type(*device, requirements.memoryTypeBits & host.memoryTypeBits, true);
  allocate_and_bind(*buffer, VkDeviceSize(bytes), type, &import);
  return buffer;
}

} // namespace

std::unique_ptr<Buffer> allocate(const std::shared_ptr<Device> &device, int64_t bytes,
                                 bool is_staging) {
  const bool is_visible = is_staging || device->gpu.properties.shares_memory;
  VkMemoryRequirements requirements;
  auto buffer = make_buffer(device, bytes, nullptr, requirements);
  allocate_and_bind(*buffer, requirements.size,
                    find_type(*device, requirements.memoryTypeBits, is_visible), nullptr);
  if (is_visible)
    check(device->vk.vkMapMemory(device->handle, buffer->memory, 0, VK_WHOLE_SIZE, 0,
                                 &buffer->contents),
          "map memory");
  return buffer;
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
