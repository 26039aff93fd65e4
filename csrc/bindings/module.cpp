// The extension module fastq4._fastq4. It is private, and trusts python/fastq4 to check arguments.
#include "bindings/gil.h"
#include "bindings/native.h"
#include "bindings/no_memory.h"
#include "bindings/signals.h"

namespace {

const fq_internals *runtime; // set once, on import

// Uses PyErr_Format, which tolerates invalid UTF-8: the message may quote an environment variable.
void raise_unless_ok(fastq4_status status) {
  if (status == FASTQ4_OK)
    return;
  PyErr_Format(PyExc_ValueError, "%s", fastq4_last_error());
  throw py::error_already_set();
}

int process_threads() {
  int threads = 0;
  raise_unless_ok(fastq4_get_threads(&threads));
  return threads;
}

// `settings` is a Settings tuple: (isa, threads or 0 for the process's count, strategy, ...).
fq_context read_settings(const py::tuple &settings) {
  if (settings.size() < 3)
    throw py::type_error("settings must be a Settings tuple");
  auto setting = [&](int index) {
    return int(read_integer(PyTuple_GET_ITEM(settings.ptr(), index)));
  };
  fq_context context{};
  context.isa = &runtime->isas[setting(0)];
  context.threads = setting(1);
  if (!context.threads)
    context.threads = process_threads();
  context.strategy = static_cast<fq_strategy>(setting(2));
  return context;
}

// Runs `work(context)` without the GIL, and turns a failure into a Python exception.
template <typename Work> void compute(fq_context &context, Work work) {
  fq_interrupt interrupt = signals::make_interrupt();
  context.interrupt = signals::on_main_thread() ? &interrupt : nullptr;
  const fq_status status = without_gil([&] { return work(&context); });
  context.interrupt = nullptr;
  switch (status) {
  case FQ_OK: return;
  case FQ_NO_MEMORY: throw std::bad_alloc();
  case FQ_INTERRUPTED: break; // the signal handler's exception is already set
  case FQ_BAD_INDEX:
    py::set_error(PyExc_IndexError,
                  py::make_tuple(context.fault.what, context.fault.value, context.fault.limit));
    break;
  case FQ_UNQUANTIZABLE: py::set_error(PyExc_OverflowError, py::int_(context.fault.value)); break;
  }
  throw py::error_already_set();
}

// `compute` for `steps` steps. Returns each step's (kernel, ns, bytes) if `timed`, else None.
template <typename Work>
py::object compute_steps(const py::tuple &settings, size_t steps, bool timed, Work work) {
  fq_context context = read_settings(settings);
  std::vector<fq_timing> timings(timed ? steps : 0);
  context.timing = timed ? timings.data() : nullptr;
  compute(context, work);
  if (!timed)
    return py::none();
  py::list report;
  for (const fq_timing &timing : timings)
    report.append(py::make_tuple(+timing.kernel, timing.ns, timing.bytes));
  return report;
}

py::object run(int primitive, py::handle fields, const py::tuple &settings, bool timed) {
  fq_step step = read_step(primitive, fields);
  return compute_steps(settings, 1, timed,
                       [&](fq_context *c) { return runtime->run_step(&step, c); });
}

// The fast path of q4_matvec, which saves the few microseconds of the Python layer. It takes one
// contiguous, aligned float32 vector. For anything else it returns None, and Python takes over.
py::object plain_matvec(py::handle matrix, py::handle x, const py::tuple &settings) {
  using Vector = py::array_t<float, py::array::c_style>;
  if (!Vector::check_(x))
    return py::none();
  auto vector = py::reinterpret_borrow<py::array>(x);
  fq_step step{};
  step.primitive = FQ_STEP_matvec;
  fq_matvec &product = step.matvec;
  product.w[0] = read_matrix(matrix);
  if (vector.ndim() != 1 || vector.shape(0) != product.w[0].cols ||
      reinterpret_cast<uintptr_t>(vector.data()) % alignof(float) != 0)
    return py::none();

  Vector y(product.w[0].rows);
  product.count = product.vectors = 1;
  product.rounding = FQ_ROUND_FINELY;
  product.x.floats = static_cast<const float *>(vector.data());
  product.y[0] = y.mutable_data();
  fq_context context = read_settings(settings);
  compute(context, [&](fq_context *c) { return runtime->run_step(&step, c); });
  return y;
}

// A program in the CPU runtime's form, converted once and run many times.
class NativeProgram {
public:
  NativeProgram(const py::list &steps, const py::function &locate, int64_t arena_bytes)
      : arena_bytes_(arena_bytes) {
    for (py::handle entry : steps) {
      auto [primitive, fields] = entry.cast<std::pair<int, py::tuple>>();
      steps_.push_back(read_step(primitive, fields, locate, int64_t(steps_.size()), bindings_));
    }
  }

  // `arrays` become buffers 1, 2, ...; buffer 0 is the arena.
  py::object run(const py::tuple &arrays, const py::tuple &settings, bool timed) const {
    std::vector<void *> buffers(1);
    buffers.reserve(1 + arrays.size());
    for (py::handle array : arrays)
      buffers.push_back(address_of(array));
    fq_program program{steps_.data(), int64_t(steps_.size()), bindings_.data(),
                       int64_t(bindings_.size()), arena_bytes_};
    return compute_steps(settings, steps_.size(), timed, [&](fq_context *context) {
      return runtime->run_program(&program, buffers.data(), context);
    });
  }

  // Returns (steps, bindings, arena size) as raw data, for tests that run it on an emulated CPU.
  py::tuple dump() const {
    auto raw = [](const auto &items) {
      return py::bytes(reinterpret_cast<const char *>(items.data()),
                       items.size() * sizeof items[0]);
    };
    return py::make_tuple(raw(steps_), raw(bindings_), arena_bytes_);
  }

private:
  std::vector<fq_step> steps_;
  std::vector<fq_binding> bindings_;
  int64_t arena_bytes_;
};

void encode(py::handle matrix, py::handle x, const py::tuple &settings) {
  fq_matrix w = read_matrix(matrix);
  auto *floats = static_cast<const float *>(address_of(x));
  fq_context context = read_settings(settings);
  compute(context, [&](fq_context *c) { return runtime->encode(&w, floats, c); });
}

void repack(py::handle source, py::handle target, const py::tuple &settings) {
  fq_matrix from = read_matrix(source), to = read_matrix(target);
  fq_context context = read_settings(settings);
  compute(context, [&](fq_context *c) { return runtime->repack(&from, &to, c); });
}

uint8_t *bytes_of(py::handle array) { return static_cast<uint8_t *>(address_of(array)); }

float *floats_of(py::handle array) {
  return array.is_none() ? nullptr : static_cast<float *>(address_of(array));
}

fq_storage read_storage(const py::tuple &fields) {
  return {int(read_integer(fields[0])), fields[1].cast<float>(), fields[2].cast<float>(),
          fields[3].cast<float>()};
}

// `codebook` is a Codebook. `arrays` are those of fq_calibration, in order.
void calibrate(const py::tuple &codebook, const py::tuple &arrays, const py::tuple &settings) {
  const py::array levels = codebook[0], w = arrays[0];
  const fq_calibration job{{floats_of(levels), int(levels.size()), int(read_integer(codebook[1])),
                            codebook[2].cast<float>(), codebook[3].cast<float>(),
                            read_storage(codebook[4]), read_storage(codebook[5])},
                           w.shape(0),
                           w.shape(1),
                           floats_of(w),
                           floats_of(arrays[1]),
                           floats_of(arrays[2]),
                           floats_of(arrays[3]),
                           floats_of(arrays[4]),
                           bytes_of(arrays[5])};
  fq_context context = read_settings(settings);
  compute(context, [&](fq_context *c) { return runtime->calibrate(&job, c); });
}

void transpose_codes(py::handle from, const py::array &to, bool is_awq, const py::tuple &settings) {
  const fq_transposition job{bytes_of(from), bytes_of(to), to.shape(0), to.shape(1), is_awq};
  fq_context context = read_settings(settings);
  compute(context, [&](fq_context *c) { return runtime->transpose_codes(&job, c); });
}

void reorder_codes(const py::array &from, py::handle to, const py::array &order, int bits,
                   const py::tuple &settings) {
  auto *indices = static_cast<const int32_t *>(order.data());
  const fq_reordering job{bytes_of(from), bytes_of(to), from.shape(0), from.shape(1),
                          indices,        order.size(), bits};
  fq_context context = read_settings(settings);
  compute(context, [&](fq_context *c) { return runtime->reorder_codes(&job, c); });
}

void join_blocks(py::handle codes, py::handle scales, const py::array &to, bool is_nvfp4,
                 const py::tuple &settings) {
  const fq_joining job{bytes_of(codes), bytes_of(scales), bytes_of(to), to.shape(0), is_nvfp4};
  fq_context context = read_settings(settings);
  compute(context, [&](fq_context *c) { return runtime->join_blocks(&job, c); });
}

int64_t read_memory(const py::array_t<uint8_t, py::array::c_style> &data, int streams,
                    int prefetch_bytes, const py::tuple &settings) {
  const uint8_t *start = data.data();
  const int64_t bytes = data.nbytes();
  const fq_context context = read_settings(settings);
  return without_gil(
      [&] { return runtime->read_memory(start, bytes, streams, prefetch_bytes, &context); });
}

int64_t multiply_in_registers(int64_t rounds, const py::tuple &settings) {
  const fq_context context = read_settings(settings);
  return without_gil([&] { return runtime->multiply_in_registers(rounds, &context); });
}

// (name, scaling, weights in a block, bytes in a block, GGUF type, and whether it has an encoder,
// biases, row factors and int8 kernels) of each format, in order of id.
py::list formats() {
  py::list all;
  for (int id = 0; id < FQ_FORMAT_COUNT; id++) {
    const fq_format *f = runtime->format_of(static_cast<fq_format_id>(id));
    all.append(py::make_tuple(f->name, int{f->scaling}, f->block_weights, f->block_bytes,
                              f->ggml_type, f->has_encoder, f->has_biases, f->has_factors,
                              f->has_int8_kernels));
  }
  return all;
}

// (name, whether it was built, whether this CPU has it) of each instruction set, in order of id.
py::list isas() {
  py::list all;
  for (const fq_isa *isa = runtime->isas; isa < runtime->isas + *runtime->isa_count; isa++)
    all.append(py::make_tuple(isa->name, isa->kernels != nullptr, isa->cpu_has()));
  return all;
}

} // namespace

PYBIND11_MODULE(_fastq4, module, py::mod_gil_not_used()) {
  if (std::string(fastq4_version()) != FQ_VERSION)
    throw py::import_error(std::string("this is fastq4 " FQ_VERSION ", but the process has already "
                                       "loaded libfastq4 ") +
                           fastq4_version());
  runtime = fastq4_internals();
  signals::find_main_thread();
  // pybind11 looks up NumPy's API on first use, under a lock. Do it now, so that a later fork
  // cannot copy that lock while it is held.
  py::dtype::of<float>();

  module.attr("VERSION") = FQ_VERSION;
  module.attr("PANEL_ROWS") = int{FQ_PANEL_ROWS};
  module.attr("MAX_THREADS") = int{FQ_MAX_THREADS};
  module.attr("MAX_CONCATENATED") = int{FQ_MAX_CONCATENATED};
  module.attr("MAX_PRODUCTS") = int{FQ_MAX_PRODUCTS};
  module.attr("MAX_AXES") = int{FQ_MAX_AXES};
  module.attr("MAX_HEAD_DIM") = int{FQ_MAX_HEAD_DIM};
  module.attr("MAX_ROPE_DIM") = int{FQ_MAX_ROPE_DIM};
  module.attr("MAX_REORDERED_WORDS") = int{FQ_MAX_REORDERED_WORDS};
  export_step_fields(module);

  module.def("formats", formats);
  module.def("isas", isas);
  module.def("fastest_isa", [] { return runtime->fastest_isa() - runtime->isas; });
  module.def("usable_cpus", runtime->usable_cpus);
  module.def("forget_defaults", runtime->forget_defaults);
  module.def("threads", process_threads);
  module.def("set_threads", [](int threads) { raise_unless_ok(fastq4_set_threads(threads)); });
  module.def("relabel_bfloat16", relabel_bfloat16);
  module.def("use_recycling_allocator", use_recycling_allocator);
  module.def("encode", encode);
  module.def("calibrate", calibrate);
  module.def("repack", repack);
  module.def("transpose_codes", transpose_codes);
  module.def("reorder_codes", reorder_codes);
  module.def("join_blocks", join_blocks);
  module.def("read_memory", read_memory);
  module.def("multiply_in_registers", multiply_in_registers);
  module.def("run", run);
  module.def("plain_matvec", plain_matvec);
  py::class_<NativeProgram>(module, "NativeProgram", py::module_local(),
                            no_memory::checked_allocation())
      .def(py::init<const py::list &, const py::function &, int64_t>())
      .def("run", &NativeProgram::run)
      .def("dump", &NativeProgram::dump);
  no_memory::guard(module);
}
