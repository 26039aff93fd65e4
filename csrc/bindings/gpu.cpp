// runtime/gpu.h as the extension module FQ_GPU_MODULE, such as fastq4._metal. It is apart from
// fastq4._fastq4 so that a process which never asks for a GPU never loads its framework.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/gil.h"
#include "bindings/no_memory.h"
#include "runtime/gpu.h"

namespace py = pybind11;

namespace {

// A device, library, pipeline, buffer or recording. A forked child must not touch its parent's.
class Handle {
public:
  explicit Handle(void *object) : object_(object), process_(getpid()) {}
  Handle(const Handle &) = delete;
  ~Handle() {
    if (getpid() == process_)
      fq_gpu_release(object_);
  }
  void *get() const { return object_; }

private:
  void *object_;
  pid_t process_;
};

using Owned = std::shared_ptr<Handle>;

// A driver's text may be cut off in the middle of a character.
py::str decode(const char *text) {
  PyObject *decoded = PyUnicode_DecodeUTF8(text, Py_ssize_t(strlen(text)), "replace");
  if (!decoded)
    throw py::error_already_set();
  return py::reinterpret_steal<py::str>(decoded);
}

// Returns `work(&error)`, and raises RuntimeError or MemoryError if that is null or false.
template <typename Work> auto attempt(Work work) {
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
  std::vector<fq_gpu_facts> all(FQ_GPU_MAX_DEVICES);
  all.resize(attempt([&](fq_gpu_error *error) { return fq_gpu_list(all.data(), error); }));
  py::list described;
  for (const fq_gpu_facts &f : all)
    described.append(py::dict(
        "name"_a = decode(f.name), "architecture"_a = decode(f.architecture),
        "lacks"_a = decode(f.lacks), "is_apple"_a = f.is_apple, "is_hardware"_a = f.is_hardware,
        "is_discrete"_a = f.is_discrete, "shares_memory"_a = f.shares_memory,
        "has_simd_groups"_a = f.has_simd_groups, "simd_width"_a = f.simd_width,
        "working_set_bytes"_a = f.working_set_bytes, "max_buffer_bytes"_a = f.max_buffer_bytes,
        "max_operand_bytes"_a = f.max_operand_bytes, "page_bytes"_a = f.page_bytes,
        "wraps_files"_a = f.wraps_files));
  return described;
}

Owned open_device(int index) {
  return own(attempt([&](fq_gpu_error *error) { return fq_gpu_open(index, error); }));
}

Owned compile(const Handle &device, const std::string &module, const std::string &defines) {
  return own(attempt([&](fq_gpu_error *error) {
    return fq_gpu_compile(device.get(), module.c_str(), defines.c_str(), error);
  }));
}

py::tuple pipeline(const Handle &device, const Handle &library, const std::string &kernel,
                   const std::vector<uint32_t> &constants) {
  int64_t max_threads = 0, simd_width = 0;
  Owned made = own(attempt([&](fq_gpu_error *error) {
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

using Place = std::pair<Owned, int64_t>;                            // a buffer and an offset
using Transfer = std::optional<std::tuple<Place, Place, int64_t>>;  // from, to and bytes
using Operands = std::vector<std::tuple<size_t, int64_t, int64_t>>; // a place, an offset and bytes

// Launches over numbered places.
struct Commands {
  void add(const Owned &pipeline, int64_t groups, int64_t group_threads, bool waits,
           const std::string &arguments, const Operands &uses) {
    if (arguments.size() > FQ_GPU_MAX_ARGUMENT_BYTES || uses.size() > FQ_GPU_MAX_OPERANDS)
      throw py::value_error("a launch has too many arguments or operands");
    fq_gpu_launch launch{};
    launch.pipeline = pipeline->get();
    launch.groups = groups;
    launch.group_threads = group_threads;
    launch.waits = waits;
    launch.operand_count = int(uses.size());
    launch.argument_bytes = int(arguments.copy(launch.arguments, arguments.size()));
    launches.push_back(launch);
    operands.push_back(uses);
    pipelines.push_back(pipeline);
  }

  std::vector<fq_gpu_launch> launches;
  std::vector<Operands> operands;
  std::vector<Owned> pipelines;
};

// Commands with a buffer for each place, to be run any number of times. It keeps what they use.
class Recording {
public:
  Recording(const Commands &commands, const std::vector<Place> &places, const Transfer &in,
            const Transfer &out, bool is_timed)
      : launches_(commands.launches), kept_(commands.pipelines) {
    std::vector<void *> buffers;
    for (const Place &place : places)
      buffers.push_back(keep(place.first));
    for (size_t i = 0; i < launches_.size(); i++)
      for (size_t k = 0; k < commands.operands[i].size(); k++) {
        const auto [place, offset, bytes] = commands.operands[i][k];
        launches_[i].operands[k] = {buffers.at(place), places.at(place).second + offset, bytes};
      }
    program_ = {keep(in), keep(out), launches_.data(), int64_t(launches_.size()), is_timed};
  }
  Recording(const Recording &) = delete;

  // If it is timed, returns the nanoseconds of the transfer in, each launch and the transfer out.
  std::vector<int64_t> run(const Handle &device) {
    std::vector<int64_t> ns(program_.is_timed ? launches_.size() + 2 : 0);
    attempt([&](fq_gpu_error *error) {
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
      throw py::value_error("a place has no buffer");
    kept_.push_back(buffer);
    return buffer->get();
  }

  fq_gpu_transfer keep(const Transfer &transfer) {
    if (!transfer)
      return {};
    const auto &[from, to, bytes] = *transfer;
    return {keep(from.first), keep(to.first), from.second, to.second, bytes};
  }

  std::vector<fq_gpu_launch> launches_;
  std::vector<Owned> kept_;
  fq_gpu_program program_;
  std::optional<Handle> recorded_; // last, so that it goes before what it refers to
};

} // namespace

PYBIND11_MODULE(FQ_GPU_MODULE, module, py::mod_gil_not_used()) {
  py::class_<Handle, Owned>(module, "Handle", py::module_local(), no_memory::checked_allocation());
  py::class_<Commands>(module, "Commands", py::module_local(), no_memory::checked_allocation())
      .def(py::init<>())
      .def("add", &Commands::add);
  py::class_<Recording>(module, "Recording", py::module_local(), no_memory::checked_allocation())
      .def(py::init<const Commands &, const std::vector<Place> &, const Transfer &,
                    const Transfer &, bool>())
      .def("run", &Recording::run);
  module.def("devices", devices);
  module.def("open", open_device);
  module.def("compile", compile);
  module.def("pipeline", pipeline);
  module.def("allocate", allocate);
  module.def("wrap", wrap);
  module.def("allocated_bytes",
             [](const Handle &device) { return fq_gpu_allocated_bytes(device.get()); });
  no_memory::guard(module);
}
