// An open device, and the objects behind the handles of runtime/gpu.h.
#pragma once

#include <atomic>
#include <memory>

#include "vulkan/api.h"

namespace fq {

// Every device has so many. The offsets of a launch's operands come first, and then its arguments.
constexpr uint32_t PUSH_CONSTANT_BYTES = 128;

// What a physical device has and can do.
struct Survey {
  Survey(const Instance &vk, VkPhysicalDevice device);

  fq_gpu_facts facts{};
  VkPhysicalDeviceLimits limits{};
  VkPhysicalDeviceMemoryProperties memory{};
  uint32_t queue_family = 0, timestamp_bits = 0;
};

// It lasts until every object made from it is gone, in whatever order Python lets go of them.
struct Device {
  Device(const Device &) = delete;
  explicit Device(size_t index);
  ~Device();
  void start(); // apart from the constructor, so that a failure is cleaned up

  // Calls one of the vkCreate functions, whose result is garbage if it fails.
  template <typename Info, typename Made>
  Made create(VkResult (*function)(VkDevice, const Info *, const VkAllocationCallbacks *, Made *),
              const Info &info, const char *action) const {
    Made made;
    check(function(handle, &info, nullptr, &made), action);
    return made;
  }

  const Instance vk;
  const VkPhysicalDevice physical;
  const Survey survey;
  VkDevice handle = VK_NULL_HANDLE;
  VkQueue queue = VK_NULL_HANDLE;
  VkDescriptorSetLayout set_layout = VK_NULL_HANDLE; // all kernels share these two
  VkPipelineLayout pipeline_layout = VK_NULL_HANDLE;
  PFN_vkGetMemoryHostPointerPropertiesEXT host_pointer_properties = nullptr;
  std::atomic<int64_t> allocations{0}, allocated_bytes{0};
  bool is_lost = false;
};

// A handle is a pointer to one of these.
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

// The device's own handle.
struct Opened : Object {
  using Object::Object;

  std::unique_ptr<Buffer> unused; // for the bindings that a launch has no use for
};

struct Pipeline : Object {
  using Object::Object;
  ~Pipeline() override { device->vk.vkDestroyPipeline(device->handle, handle, nullptr); }

  VkPipeline handle = VK_NULL_HANDLE;
};

} // namespace fq
