// Converts steps from Python tuples to C structs. The Python layer has already checked their
// shapes.
#include <type_traits>

#include "bindings/native.h"

namespace {

// visit_fields(s, visitor) calls visitor.field(name, s.name) for each field, in Python's order.
#define FQ_FIELD(type, name) visitor.field(#name, s.name);
#define FQ_LIST(type, name, capacity) visitor.field(#name, s.name);
#define FQ_LENGTH(name) visitor.length_of_next(s.name);
#define FQ_PRIMITIVE(name, fields)                                                                 \
  template <typename Visitor> void visit_fields(fq_##name &s, Visitor &visitor) { fields }
#include "runtime/primitives.def"
#undef FQ_PRIMITIVE

// The structs inside steps. A structured binding fails to compile if it leaves out a member.
#define VISIT(name) visitor.field(#name, name)

template <typename Visitor> void visit_fields(fq_matrix &w, Visitor &visitor) {
  auto &[format, packed, first_row, rows, cols, row_bytes, group_size, scale_type, data, scales,
         biases] = w;
  VISIT(format), VISIT(packed), VISIT(first_row), VISIT(rows), VISIT(cols), VISIT(row_bytes);
  VISIT(group_size), VISIT(scale_type), VISIT(data), VISIT(scales), VISIT(biases);
}

template <typename Visitor> void visit_fields(fq_activations &x, Visitor &visitor) {
  auto &[floats, values, scales] = x;
  VISIT(floats), VISIT(values), VISIT(scales);
}

// Collects the names of a struct's fields.
struct NameLister {
  py::list names;
  template <typename T> void field(const char *name, T &) { names.append(name); }
  void length_of_next(int64_t &) {}
};

template <typename Struct> py::tuple field_names() {
  Struct unused{};
  NameLister lister;
  visit_fields(unused, lister);
  return py::tuple(lister.names);
}

Py_ssize_t length(py::handle tuple) {
  if (!PyTuple_Check(tuple.ptr()))
    throw py::type_error("a step, and each list or struct in it, must be a tuple");
  return PyTuple_GET_SIZE(tuple.ptr());
}

class StepReader {
public:
  // For a direct call: operands are NumPy arrays, and become pointers.
  StepReader() = default;
  // For step number `index` of a program: operands become entries of `bindings`.
  StepReader(py::handle locate, int64_t index, std::vector<fq_binding> &bindings)
      : locate_(locate), index_(index), bindings_(&bindings) {}

  fq_step read_step(int primitive, py::handle from) {
    step_.primitive = static_cast<fq_primitive>(primitive);
    switch (primitive) {
#define FQ_PRIMITIVE(name, fields)                                                                 \
  case FQ_STEP_##name: read(from, step_.name); return step_;
#include "runtime/primitives.def"
#undef FQ_PRIMITIVE
    }
    throw py::value_error("unknown primitive");
  }

  template <typename T> void read(py::handle from, T &into) {
    if constexpr (std::is_array_v<T>) {
      if (length(from) > Py_ssize_t{std::extent_v<T>})
        throw py::type_error("a list in a step is longer than its C array");
      for (Py_ssize_t i = 0; i < length(from); i++)
        read(PyTuple_GET_ITEM(from.ptr(), i), into[i]);
    } else if constexpr (std::is_class_v<T>) {
      TupleReader tuple{*this, from, length(from)};
      visit_fields(into, tuple);
      if (tuple.next != tuple.size)
        throw py::type_error("a step has too many fields");
    } else if constexpr (std::is_pointer_v<T>) {
      into = static_cast<T>(read_operand(from, &into));
    } else if constexpr (std::is_floating_point_v<T>) {
      into = from.cast<double>();
    } else {
      into = static_cast<T>(read_integer(from));
    }
  }

private:
  // Reads each field that it visits from the next item of a tuple.
  struct TupleReader {
    StepReader &reader;
    py::handle tuple;
    Py_ssize_t size, next = 0;

    py::handle item(Py_ssize_t index) const {
      if (index >= size)
        throw py::type_error("a step has too few fields");
      return PyTuple_GET_ITEM(tuple.ptr(), index);
    }
    template <typename T> void field(const char *, T &into) { reader.read(item(next++), into); }
    void length_of_next(int64_t &into) { into = length(item(next)); }
  };

  void *read_operand(py::handle from, const void *field) {
    if (from.is_none())
      return nullptr;
    if (!bindings_)
      return address_of(from);
    auto [buffer, offset] = locate_(from).cast<std::pair<int64_t, int64_t>>();
    int64_t field_offset = static_cast<const char *>(field) - reinterpret_cast<char *>(&step_);
    bindings_->push_back({index_, field_offset, buffer, offset});
    return nullptr;
  }

  fq_step step_{};
  py::handle locate_;
  int64_t index_ = 0;
  std::vector<fq_binding> *bindings_ = nullptr;
};

} // namespace

fq_matrix read_matrix(py::handle matrix) {
  fq_matrix w{};
  StepReader().read(matrix, w);
  return w;
}

fq_step read_step(int primitive, py::handle fields) {
  return StepReader().read_step(primitive, fields);
}

fq_step read_step(int primitive, py::handle fields, py::handle locate, int64_t step_index,
                  std::vector<fq_binding> &bindings) {
  return StepReader(locate, step_index, bindings).read_step(primitive, fields);
}

void export_step_fields(py::module_ &module) {
  py::list primitives;
  py::dict fields;
  fields["matrix"] = field_names<fq_matrix>();
  fields["activations"] = field_names<fq_activations>();
#define FQ_PRIMITIVE(name, unused)                                                                 \
  primitives.append(#name);                                                                        \
  fields[#name] = field_names<fq_##name>();
#include "runtime/primitives.def"
#undef FQ_PRIMITIVE
  module.attr("PRIMITIVES") = primitives;
  module.attr("FIELDS") = fields;
}
