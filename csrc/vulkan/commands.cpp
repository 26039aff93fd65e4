// Records a program into Vulkan command buffers on its first run, and submits those on every run.
#include <string.h>

#include <algorithm>
#include <utility>

#include "vulkan/device.h"

namespace fq {
namespace {

constexpr VkPipelineStageFlags COMPUTE = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags TRANSFER = VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr int64_t MAX_PARTS = 16384; // of one launch, so that its rows fit along y
constexpr uint32_t DUMMY_SLOTS = 64, SLOT_BYTES = 256; // of the buffer for unused operands

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct PushConstants {
  uint8_t bases[FQ_GPU_MAX_OPERANDS];
  char arguments[PUSH_CONSTANT_BYTES - sizeof bases];
};

// Each recording has its own pools, so one thread can free a recording while another records.
class Recording : public Object {
public:
  using Object::Object;
  ~Recording() override {
    vk.vkDestroyCommandPool(device->handle, command_pool_, nullptr);
    vk.vkDestroyDescriptorPool(device->handle, descriptor_pool_, nullptr);
    vk.vkDestroyFence(device->handle, fence_, nullptr);
    vk.vkDestroyQueryPool(device->handle, query_pool_, nullptr);
  }

  void record(const fq_gpu_program &program, const Buffer &dummy_buffer) {
    make_pools(program);
    const VkFenceCreateInfo unsignalled{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    fence_ = device->create(vk.vkCreateFence, unsignalled, "record");
    start_submission();
    if (query_pool_)
      vk.vkCmdResetQueryPool(commands_, query_pool_, 0, uint32_t(program.count + 3));
    barrier(COMPUTE | TRANSFER, COMPUTE | TRANSFER); // after earlier submissions
    write_timestamp();
    if (transfer(program.in))
      barrier(TRANSFER, COMPUTE | TRANSFER);
    write_timestamp();
    for (int64_t i = 0; i < program.count; i++) {
      if (program.launches[i].starts_submission)
        start_submission();
      if (program.launches[i].needs_barrier || program.is_timed)
        barrier(COMPUTE, COMPUTE);
      dispatch(program.launches[i], dummy_buffer);
      write_timestamp();
    }
    if (program.out.bytes)
      barrier(COMPUTE, TRANSFER);
    transfer(program.out);
    write_timestamp();
    barrier(COMPUTE | TRANSFER, VK_PIPELINE_STAGE_HOST_BIT);
    check(vk.vkEndCommandBuffer(commands_), "record");
  }

  void submit() const {
    check(vk.vkResetFences(device->handle, 1, &fence_), "run the program");
    VkResult result = VK_SUCCESS;
    for (size_t i = 0; i < submissions_.size() && result == VK_SUCCESS; i++) {
      VkSubmitInfo info{VK_STRUCTURE_TYPE_SUBMIT_INFO};
      info.commandBufferCount = 1;
      info.pCommandBuffers = &submissions_[i];
      // A fence also waits for the queue's earlier submissions.
      const VkFence fence = submissions_[i] == commands_ ? fence_ : VK_NULL_HANDLE;
      result = vk.vkQueueSubmit(device->queue, 1, &info, fence);
    }
    if (result == VK_SUCCESS)
      do
        result = vk.vkWaitForFences(device->handle, 1, &fence_, VK_TRUE, UINT64_MAX);
      while (result == VK_TIMEOUT);
    if (result != VK_SUCCESS)
      vk.vkQueueWaitIdle(device->queue); // the caller may free buffers that are still in use
    check(result, "run the program");
  }

  void read_times(int64_t *ns) const {
    std::vector<uint64_t> ticks(timestamp_count_);
    check(vk.vkGetQueryPoolResults(device->handle, query_pool_, 0, timestamp_count_,
                                   8 * ticks.size(), ticks.data(), 8,
                                   VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
          "read its timestamps");
    const uint64_t valid = ~uint64_t(0) >> (64 - device->gpu.timestamp_bits);
    const double tick_ns = device->gpu.limits.timestampPeriod;
    for (uint32_t i = 1; i < timestamp_count_; i++)
      ns[i - 1] = int64_t(double((ticks[i] - ticks[i - 1]) & valid) * tick_ns);
  }

private:
  void make_pools(const fq_gpu_program &program) {
    VkCommandPoolCreateInfo commands{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
    commands.queueFamilyIndex = device->gpu.queue_family;
    command_pool_ = device->create(vk.vkCreateCommandPool, commands, "record");

    if (const auto sets = uint32_t(program.count)) {
      const VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                      sets * FQ_GPU_MAX_OPERANDS};
      const VkDescriptorPoolCreateInfo descriptors{
          VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO, nullptr, 0, sets, 1, &size};
      descriptor_pool_ = device->create(vk.vkCreateDescriptorPool, descriptors, "record");
    }
    if (program.is_timed) {
      if (device->gpu.timestamp_bits == 0)
        throw VulkanError("the device has no timestamps, so it cannot be profiled");
      const VkQueryPoolCreateInfo queries{VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, nullptr, 0,
                                          VK_QUERY_TYPE_TIMESTAMP, uint32_t(program.count + 3)};
      query_pool_ = device->create(vk.vkCreateQueryPool, queries, "record");
    }
  }

  // Ends the command buffer, if there is one, and begins the next. Barriers reach across them.
  void start_submission() {
    if (commands_)
      check(vk.vkEndCommandBuffer(commands_), "record");
    const VkCommandBufferAllocateInfo one{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr,
                                          command_pool_, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    check(vk.vkAllocateCommandBuffers(device->handle, &one, &commands_), "record");
    submissions_.push_back(commands_);
    const VkCommandBufferBeginInfo begin{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    check(vk.vkBeginCommandBuffer(commands_, &begin), "record");
    bound_pipeline_ = VK_NULL_HANDLE;
  }

  // Later commands in the stages `to` wait for earlier ones in `from`, and see their writes.
  void barrier(VkPipelineStageFlags from, VkPipelineStageFlags to) {
    const auto writes = [](VkPipelineStageFlags stages) -> VkAccessFlags {
      return (stages & COMPUTE ? VK_ACCESS_SHADER_WRITE_BIT : 0) |
             (stages & TRANSFER ? VK_ACCESS_TRANSFER_WRITE_BIT : 0);
    };
    const VkAccessFlags reads = (to & COMPUTE ? VK_ACCESS_SHADER_READ_BIT : 0) |
                                (to & TRANSFER ? VK_ACCESS_TRANSFER_READ_BIT : 0) |
                                (to & VK_PIPELINE_STAGE_HOST_BIT ? VK_ACCESS_HOST_READ_BIT : 0);
    const VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, writes(from),
                                 reads | writes(to)};
    vk.vkCmdPipelineBarrier(commands_, from, to, 0, 1, &memory, 0, nullptr, 0, nullptr);
  }

  // When timing, records the time at which all earlier commands have finished.
  void write_timestamp() {
    if (query_pool_)
      vk.vkCmdWriteTimestamp(commands_, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, query_pool_,
                             timestamp_count_++);
  }

  bool transfer(const fq_gpu_transfer &copy) {
    if (copy.bytes == 0)
      return false;
    const VkBufferCopy region{VkDeviceSize(copy.from_offset), VkDeviceSize(copy.to_offset),
                              VkDeviceSize(copy.bytes)};
    vk.vkCmdCopyBuffer(commands_, from_handle<Buffer>(copy.from).handle,
                       from_handle<Buffer>(copy.to).handle, 1, &region);
    return true;
  }

  // Rounds each operand's offset down to the device's alignment, and puts the remainder in `bases`.
  VkDescriptorSet describe(const fq_gpu_launch &launch, const Buffer &dummy_buffer,
                           uint8_t *bases) {
    const auto alignment =
        std::max<VkDeviceSize>(device->gpu.limits.minStorageBufferOffsetAlignment, 16);
    // Launches take turns at the dummy's slots, so that validation sees no hazard between them.
    const VkDescriptorBufferInfo unused{dummy_buffer.handle,
                                        described_++ % DUMMY_SLOTS * SLOT_BYTES, SLOT_BYTES};
    VkDescriptorBufferInfo ranges[FQ_GPU_MAX_OPERANDS];
    for (int i = 0; i < FQ_GPU_MAX_OPERANDS; i++) {
      const fq_gpu_operand &operand = launch.operands[i];
      ranges[i] = i < BINDINGS ? unused : ranges[i - BINDINGS];
      if (i >= launch.operand_count || operand.bytes == 0)
        continue;
      bases[i] = uint8_t(VkDeviceSize(operand.offset) % alignment);
      ranges[i] = {from_handle<Buffer>(operand.buffer).handle,
                   VkDeviceSize(operand.offset - bases[i]),
                   VkDeviceSize(bases[i] + operand.bytes + 15) / 16 * 16};
    }
    VkDescriptorSet set;
    const VkDescriptorSetAllocateInfo one{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, nullptr,
                                          descriptor_pool_, 1, &device->set_layout};
    check(vk.vkAllocateDescriptorSets(device->handle, &one, &set), "record");
    VkWriteDescriptorSet writes[FQ_GPU_MAX_OPERANDS];
    for (uint32_t i = 0; i < FQ_GPU_MAX_OPERANDS; i++) {
      writes[i] = {
          VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, nullptr, set, i % BINDINGS, i / BINDINGS, 1,
          VK_DESCRIPTOR_TYPE_STORAGE_BUFFER};
      writes[i].pBufferInfo = &ranges[i];
    }
    vk.vkUpdateDescriptorSets(device->handle, FQ_GPU_MAX_OPERANDS, writes, 0, nullptr);
    return set;
  }

  void bind(VkPipeline pipeline, VkDescriptorSet set, const PushConstants &constants) {
    if (std::exchange(bound_pipeline_, pipeline) != pipeline)
      vk.vkCmdBindPipeline(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vk.vkCmdBindDescriptorSets(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, device->pipeline_layout,
                               0, 1, &set, 0, nullptr);
    vk.vkCmdPushConstants(commands_, device->pipeline_layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                          sizeof constants, &constants);
  }

  void dispatch(const fq_gpu_launch &launch, const Buffer &dummy_buffer) {
    PushConstants constants{};
    if (size_t(launch.argument_bytes) > sizeof constants.arguments)
      throw VulkanError("a launch has too many arguments");
    memcpy(constants.arguments, launch.arguments, size_t(launch.argument_bytes));
    const VkDescriptorSet set = describe(launch, dummy_buffer, constants.bases);
    // The grid is folded into rows that fit along x, and each part takes some of the rows. Each
    // axis allows at least 65535, and there are fewer than 2^31 workgroups, so two axes are enough.
    const int64_t max_width = device->gpu.limits.maxComputeWorkGroupCount[0];
    const int64_t parts = std::min(launch.parts, MAX_PARTS);
    const int64_t part_rows = ceil_div(launch.workgroups, parts * max_width);
    const int64_t width = ceil_div(launch.workgroups, parts * part_rows);
    const int64_t rows = ceil_div(launch.workgroups, width);
    for (int64_t row = 0; row < rows; row += part_rows) {
      if (row > 0)
        start_submission();
      bind(from_handle<Pipeline>(launch.pipeline).handle, set, constants);
      const auto height = uint32_t(std::min(part_rows, rows - row));
      if (row == 0) // the validation layer checks only this command for hazards
        vk.vkCmdDispatch(commands_, uint32_t(width), height, 1);
      else
        vk.vkCmdDispatchBase(commands_, 0, uint32_t(row), 0, uint32_t(width), height, 1);
    }
  }

  const Instance &vk = device->vk;
  VkCommandPool command_pool_ = VK_NULL_HANDLE;
  VkDescriptorPool descriptor_pool_ = VK_NULL_HANDLE;
  VkQueryPool query_pool_ = VK_NULL_HANDLE;
  VkFence fence_ = VK_NULL_HANDLE;
  std::vector<VkCommandBuffer> submissions_;
  VkCommandBuffer commands_ = VK_NULL_HANDLE; // the last of them
  VkPipeline bound_pipeline_ = VK_NULL_HANDLE;
  uint32_t timestamp_count_ = 0, described_ = 0;
};

} // namespace
} // namespace fq

using namespace fq;

bool fq_gpu_run(void *handle, const fq_gpu_program *program, void **recording, int64_t *ns,
                fq_gpu_error *error) {
  DeviceHandle &opened = from_handle<DeviceHandle>(handle);
  return catch_errors(error, [&] {
    if (opened.device->is_lost)
      check(VK_ERROR_DEVICE_LOST, "run the program");
    if (!*recording) {
      if (!opened.dummy_buffer)
        opened.dummy_buffer = allocate(opened.device, DUMMY_SLOTS * SLOT_BYTES, false);
      auto made = std::make_unique<Recording>(opened.device);
      made->record(*program, *opened.dummy_buffer);
      *recording = to_handle(std::move(made));
    }
    try {
      from_handle<Recording>(*recording).submit();
      if (program->is_timed)
        from_handle<Recording>(*recording).read_times(ns);
    } catch (const VulkanError &failure) {
      opened.device->is_lost = failure.result == VK_ERROR_DEVICE_LOST;
      throw;
    }
    return true;
  });
}
