// Includes the C runtime, and declares the functions that the binding files share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <vector>

extern "C" {
#include "api/internals.h"
}

namespace py = pybind11;

inline void *address_of(py::handle array) {
  if (!py::isinstance<py::array>(array))
    throw py::type_error("an operand is not a NumPy array");
  return const_cast<void *>(py::reinterpret_borrow<py::array>(array).data());
}

// Faster than value.cast<int64_t>(), which matters because each call reads a dozen integers.
inline int64_t read_integer(py::handle value) {
  if (!PyLong_Check(value.ptr())) // such as a NumPy bool
    return value.cast<int64_t>();
  const int64_t integer = PyLong_AsLongLong(value.ptr());
  if (integer == -1 && PyErr_Occurred())
    throw py::error_already_set();
  return integer;
}

// Convert the NamedTuples of python/fastq4/_core/primitives.py to C structs.
fq_matrix read_matrix(py::handle matrix);
fq_step read_step(int primitive, py::handle fields);

// Converts one step of a program. Its pointers stay null: for each operand, the (buffer, offset)
// that `locate(operand)` returns is appended to `bindings`.
fq_step read_step(int primitive, py::handle fields, py::handle locate, int64_t step_index,
                  std::vector<fq_binding> &bindings);

// Adds PRIMITIVES, the primitives' names in order, and FIELDS, the field names of each struct.
void export_step_fields(py::module_ &module);

// If a DLPack capsule holds bfloat16, changes its type to uint16 so that NumPy can import it, and
// returns true.
bool relabel_bfloat16(const py::capsule &capsule);

// Makes NumPy reuse the memory of freed arrays, for those made in the current Python context.
void use_recycling_allocator();
