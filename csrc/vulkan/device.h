// The Vulkan host's device, and the objects that the handles of runtime/gpu.h point to.
#pragma once

#include <atomic>
#include <memory>

#include "vulkan/api.h"

namespace fq {

// The size that every device supports. It holds the operands' offsets, then the kernel's arguments.
constexpr uint32_t PUSH_CONSTANT_BYTES = 128;
// Operand i is element i / 8 of binding i % 8, so a shader can choose among sets of 8 operands.
constexpr int BINDINGS = 8;

// The properties and limits of a physical device, which can be queried without opening it.
struct PhysicalDeviceInfo {
  PhysicalDeviceInfo(const Instance &vk, VkPhysicalDevice device);

  fq_gpu_properties properties{};
  VkPhysicalDeviceLimits limits{};
  VkPhysicalDeviceMemoryProperties memory{};
  uint32_t queue_family = 0, timestamp_bits = 0;
};

// Every object shares ownership of its device, so Python may release the handles in any order.
struct Device {
  Device(const Device &) = delete;
  explicit Device(size_t index);
  ~Device();
  void start(); // not in the constructor, so that the destructor cleans up after a failure

  // Calls a vkCreate function, and returns the handle only on success: on failure it is undefined.
  template <typename Info, typename Made>
  Made create(VkResult (*function)(VkDevice, const Info *, const VkAllocationCallbacks *, Made *),
              const Info &info, const char *action) const {
    Made made;
    check(function(handle, &info, nullptr, &made), action);
    return made;
  }

  const Instance vk;
  const VkPhysicalDevice physical;
  const PhysicalDeviceInfo gpu;
  VkDevice handle = VK_NULL_HANDLE;
  VkQueue queue = VK_NULL_HANDLE;
  VkDescriptorSetLayout set_layout = VK_NULL_HANDLE; // all kernels share these two
  VkPipelineLayout pipeline_layout = VK_NULL_HANDLE;
  PFN_vkGetMemoryHostPointerPropertiesEXT host_pointer_properties = nullptr;
  std::atomic<int64_t> allocations{0}, allocated_bytes{0};
  bool is_lost = false;
};

// The base class of everything that a handle points to.
struct Object {
  explicit Object(std::shared_ptr<Device> device) : device(std::move(device)) {}
  Object(const Object &) = delete;
  virtual ~Object() = default;

  const std::shared_ptr<Device> device;
};

template <typename Kind> Kind &from_handle(void *handle) {
  return static_cast<Kind &>(*static_cast<Object *>(handle));
}

inline void *to_handle(std::unique_ptr<Object> object) { return object.release(); }

struct Buffer : Object {
  using Object::Object;
  ~Buffer() override;

  VkBuffer handle = VK_NULL_HANDLE;
  VkDeviceMemory memory = VK_NULL_HANDLE;
  VkDeviceSize bytes = 0;
  void *contents = nullptr;
};

std::unique_ptr<Buffer> allocate(const std::shared_ptr<Device> &device, int64_t bytes,
                                 bool is_staging);

// What fq_gpu_open returns.
struct DeviceHandle : Object {
  using Object::Object;

  std::unique_ptr<Buffer> dummy_buffer; // fills the bindings that a launch does not use
};

struct Pipeline : Object {
  using Object::Object;
  ~Pipeline() override { device->vk.vkDestroyPipeline(device->handle, handle, nullptr); }

  VkPipeline handle = VK_NULL_HANDLE;
};

} // namespace fq
