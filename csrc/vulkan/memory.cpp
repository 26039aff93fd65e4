// Buffers: in the device's own memory, in memory that the CPU sees, or over the caller's pages.
#include "vulkan/device.h"

namespace fq {
namespace {

constexpr VkMemoryPropertyFlags LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags VISIBLE =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr VkMemoryPropertyFlags CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr auto HOST_PAGES = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

// Drivers list the plainest types first. The CPU reads results slowly from one that is not cached.
uint32_t find_type(const Device &device, uint32_t allowed, bool is_visible) {
  const VkPhysicalDeviceMemoryProperties &memory = device.survey.memory;
  for (const auto wanted : {is_visible ? VISIBLE | CACHED : LOCAL, is_visible ? VISIBLE : LOCAL})
    for (uint32_t i = 0; i < memory.memoryTypeCount; i++)
      if (allowed >> i & 1 && (memory.memoryTypes[i].propertyFlags & wanted) == wanted)
        return i;
  throw Failure("the device has no memory of the right type");
}

// With no memory yet. Kernels load up to 16 bytes at a time, so it has a multiple of that.
std::unique_ptr<Buffer> make_buffer(const std::shared_ptr<Device> &device, int64_t bytes,
                                    const void *more, VkMemoryRequirements &needs) {
  auto buffer = std::make_unique<Buffer>(device);
  VkBufferCreateInfo info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, more};
  info.size = buffer->bytes = VkDeviceSize(bytes + 15) / 16 * 16;
  info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
               VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  buffer->handle = device->create(device->vk.vkCreateBuffer, info, "make a buffer");
  device->vk.vkGetBufferMemoryRequirements(device->handle, buffer->handle, &needs);
  return buffer;
}

void give_memory(Buffer &buffer, VkDeviceSize bytes, uint32_t type, const void *more) {
  Device &device = *buffer.device;
  if (device.allocations >= device.survey.limits.maxMemoryAllocationCount ||
      bytes >
          device.survey.memory.memoryHeaps[device.survey.memory.memoryTypes[type].heapIndex].size)
    check(VK_ERROR_OUT_OF_DEVICE_MEMORY, "allocate"); // asking would be undefined
  const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, more, bytes, type};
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
  VkMemoryRequirements needs;
  auto buffer = make_buffer(device, bytes, &external, needs);
  if (needs.size > VkDeviceSize(bytes))
    return nullptr;
  const VkImportMemoryHostPointerInfoEXT import{
      VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT, nullptr, HOST_PAGES, pages};
  const uint32_t type = find_type(*device, needs.memoryTypeBits & host.memoryTypeBits, true);
  give_memory(*buffer, VkDeviceSize(bytes), type, &import);
  return buffer;
}

} // namespace

std::unique_ptr<Buffer> allocate(const std::shared_ptr<Device> &device, int64_t bytes,
                                 bool is_staging) {
  const bool is_visible = is_staging || device->survey.facts.shares_memory;
  VkMemoryRequirements needs;
  auto buffer = make_buffer(device, bytes, nullptr, needs);
  give_memory(*buffer, needs.size, find_type(*device, needs.memoryTypeBits, is_visible), nullptr);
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
  return guarded(nullptr, [&] {
    auto buffer = allocate(from_handle<Opened>(device).device, bytes, is_staging);
    *contents = buffer->contents;
    return to_handle(std::move(buffer));
  });
}

void *fq_gpu_wrap(void *device, void *pages, int64_t bytes) {
  return guarded(nullptr,
                 [&] { return to_handle(wrap(from_handle<Opened>(device).device, pages, bytes)); });
}

int64_t fq_gpu_allocated_bytes(void *device) {
  return from_handle<Opened>(device).device->allocated_bytes;
}
