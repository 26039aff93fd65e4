// Python bindings of runtime/gpu.h, built as fastq4._metal or fastq4._vulkan (FQ_GPU_MODULE). They
// are separate from fastq4._fastq4 so that a process which never uses a GPU never loads its driver.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/gil.h"
#include "bindings/no_memory.h"
#include "formats/grids.h"
#include "runtime/gpu.h"
#include "system/system.h"

namespace py = pybind11;

namespace {

// Owns a device, library, pipeline, buffer or recording. In a forked child the driver's state is
// invalid, so a handle inherited from the parent is leaked and not released.
class Handle {
public:
  explicit Handle(void *object) : object_(object), process_(fq_process_id()) {}
  Handle(const Handle &) = delete;
  ~Handle() {
    if (fq_process_id() == process_)
      fq_gpu_release(object_);
  }
  void *get() const { return object_; }

private:
  void *object_;
  int64_t process_;
};

using Owned = std::shared_ptr<Handle>;

// A driver's message may have been truncated in the middle of a UTF-8 character.
py::str decode(const char *text) {
  PyObject *decoded = PyUnicode_DecodeUTF8(text, Py_ssize_t(strlen(text)), "replace");
  if (!decoded)
    throw py::error_already_set();
  return py::reinterpret_steal<py::str>(decoded);
}

// Returns `work(&error)`, run without the GIL. If that is null or false, raises the error.
template <typename Work> auto call_or_raise(Work work) {
  fq_gpu_error error{};
  auto result = without_gil([&] { return work(&error); });
  if (!result) {
    py::set_error(error.is_out_of_memory ? PyExc_MemoryError : PyExc_RuntimeError,
                  decode(error.text));
    throw py::error_already_set();
  }
  return result;
}

Owned own(void *object) { return object ? std::make_shared<Handle>(object) : nullptr; }

py::list devices() {
  using py::literals::operator""_a;
  std::vector<fq_gpu_properties> all(FQ_GPU_MAX_DEVICES);
  all.resize(call_or_raise([&](fq_gpu_error *error) { return fq_gpu_list(all.data(), error); }));
  py::list described;
  for (const fq_gpu_properties &p : all)
    described.append(py::dict(
        "name"_a = decode(p.name), "architecture"_a = decode(p.architecture),
        "lacks"_a = decode(p.lacks), "is_apple"_a = p.is_apple, "is_hardware"_a = p.is_hardware,
        "is_discrete"_a = p.is_discrete, "shares_memory"_a = p.shares_memory,
        "has_simd_groups"_a = p.has_simd_groups, "simd_width"_a = p.simd_width,
        "working_set_bytes"_a = p.working_set_bytes, "max_buffer_bytes"_a = p.max_buffer_bytes,
        "max_operand_bytes"_a = p.max_operand_bytes, "page_bytes"_a = p.page_bytes,
        "wraps_files"_a = p.wraps_files));
  return described;
}

Owned open_device(int index) {
  return own(call_or_raise([&](fq_gpu_error *error) { return fq_gpu_open(index, error); }));
}

Owned compile(const Handle &device, const std::string &module, const std::string &defines) {
  return own(call_or_raise([&](fq_gpu_error *error) {
    return fq_gpu_compile(device.get(), module.c_str(), defines.c_str(), error);
  }));
}

py::tuple pipeline(const Handle &device, const Handle &library, const std::string &kernel,
                   const std::vector<uint32_t> &constants) {
  int64_t max_threads = 0, simd_width = 0;
  Owned made = own(call_or_raise([&](fq_gpu_error *error) {
    return fq_gpu_pipeline(device.get(), library.get(), kernel.c_str(), constants.data(),
                           int(constants.size()), &max_threads, &simd_width, error);
  }));
  return py::make_tuple(made, max_threads, simd_width);
}

py::tuple allocate(const Handle &device, int64_t bytes, bool is_staging) {
  void *contents = nullptr;
  Owned buffer =
      own(without_gil([&] { return fq_gpu_allocate(device.get(), bytes, is_staging, &contents); }));
  return py::make_tuple(buffer, reinterpret_cast<uintptr_t>(contents));
}

Owned wrap(const Handle &device, uintptr_t pages, int64_t bytes) {
  return own(without_gil(
      [&] { return fq_gpu_wrap(device.get(), reinterpret_cast<void *>(pages), bytes); }));
}

// By format, for shaders that read the grid from a buffer.
std::map<std::string, std::vector<uint32_t>> grids() {
#define WORD(word) word,
  return {{"iq1_s", {IQ1_S_GRID(WORD)}},     {"iq1_m", {IQ1_S_GRID(WORD)}},
          {"iq2_xxs", {IQ2_XXS_GRID(WORD)}}, {"iq2_xs", {IQ2_XS_GRID(WORD)}},
          {"iq2_s", {IQ2_S_GRID(WORD)}},     {"iq3_xxs", {IQ3_XXS_GRID(WORD)}},
          {"iq3_s", {IQ3_S_GRID(WORD)}}};
#undef WORD
}

using BufferView = std::pair<Owned, int64_t>;                                // buffer, offset
using Transfer = std::optional<std::tuple<BufferView, BufferView, int64_t>>; // from, to, bytes
using Operands = std::vector<std::tuple<size_t, int64_t, int64_t>>; // resource, offset, bytes
using Order = std::tuple<bool, bool, int64_t>; // needs_barrier, starts_submission, parts

// The launches of a plan. Operands name resources by index, and a Recording supplies the buffers.
struct Commands {
  void add(const Owned &pipeline, int64_t workgroups, int64_t workgroup_size, const Order &order,
           const std::string &arguments, const Operands &bindings) {
    if (arguments.size() > FQ_GPU_MAX_ARGUMENT_BYTES || bindings.size() > FQ_GPU_MAX_OPERANDS)
      throw py::value_error("a launch has too many arguments or operands");
    fq_gpu_launch launch{};
    launch.pipeline = pipeline->get();
    launch.workgroups = workgroups;
    launch.workgroup_size = workgroup_size;
    std::tie(launch.needs_barrier, launch.starts_submission, launch.parts) = order;
    launch.operand_count = int(bindings.size());
    launch.argument_bytes = int(arguments.copy(launch.arguments, arguments.size()));
    launches.push_back(launch);
    operands.push_back(bindings);
    pipelines.push_back(pipeline);
  }

  std::vector<fq_gpu_launch> launches;
  std::vector<Operands> operands;
  std::vector<Owned> pipelines;
};

// Commands bound to a buffer for each resource, which can be run any number of times. It keeps
// their pipelines and buffers alive.
class Recording {
public:
  Recording(const Commands &commands, const std::vector<BufferView> &views, const Transfer &in,
            const Transfer &out, bool is_timed)
      : launches_(commands.launches), dependencies_(commands.pipelines) {
    std::vector<void *> buffers;
    for (const BufferView &view : views)
      buffers.push_back(keep(view.first));
    for (size_t i = 0; i < launches_.size(); i++)
      for (size_t k = 0; k < commands.operands[i].size(); k++) {
        const auto [resource, offset, bytes] = commands.operands[i][k];
        launches_[i].operands[k] = {buffers.at(resource), views.at(resource).second + offset,
                                    bytes};
      }
    program_ = {keep(in), keep(out), launches_.data(), int64_t(launches_.size()), is_timed};
  }
  Recording(const Recording &) = delete;

  // If it is timed, returns the nanoseconds of the transfer in, each launch and the transfer out.
  std::vector<int64_t> run(const Handle &device) {
    std::vector<int64_t> ns(program_.is_timed ? launches_.size() + 2 : 0);
    call_or_raise([&](fq_gpu_error *error) {
      void *recorded = recorded_ ? recorded_->get() : nullptr;
      const bool ran = fq_gpu_run(device.get(), &program_, &recorded, ns.data(), error);
      if (recorded && !recorded_)
        recorded_.emplace(recorded);
      return ran;
    });
    return ns;
  }

private:
  void *keep(const Owned &buffer) {
    if (!buffer)
      throw py::value_error("a resource has no buffer");
    dependencies_.push_back(buffer);
    return buffer->get();
  }

  fq_gpu_transfer keep(const Transfer &transfer) {
    if (!transfer)
      return {};
    const auto &[from, to, bytes] = *transfer;
    return {keep(from.first), keep(to.first), from.second, to.second, bytes};
  }

  std::vector<fq_gpu_launch> launches_;
  std::vector<Owned> dependencies_;
  fq_gpu_program program_;
  std::optional<Handle> recorded_; // last, so that it is destroyed before its buffers
};

} // namespace

PYBIND11_MODULE(FQ_GPU_MODULE, module, py::mod_gil_not_used()) {
  py::class_<Handle, Owned>(module, "Handle", py::module_local(), no_memory::checked_allocation());
  py::class_<Commands>(module, "Commands", py::module_local(), no_memory::checked_allocation())
      .def(py::init<>())
      .def("add", &Commands::add);
  py::class_<Recording>(module, "Recording", py::module_local(), no_memory::checked_allocation())
      .def(py::init<const Commands &, const std::vector<BufferView> &, const Transfer &,
                    const Transfer &, bool>())
      .def("run", &Recording::run);
  module.def("devices", devices);
  module.def("grids", grids);
  module.def("open", open_device);
  module.def("compile", compile);
  module.def("pipeline", pipeline);
  module.def("allocate", allocate);
  module.def("wrap", wrap);
  module.def("allocated_bytes",
             [](const Handle &device) { return fq_gpu_allocated_bytes(device.get()); });
  no_memory::guard(module);
}
