// The C runtime, and what the binding files share.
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

// Turns the tuples of python/fastq4/_primitives.py into C structs.
fq_matrix read_matrix(py::handle matrix);
fq_step read_step(int primitive, py::handle fields);

// The same for a program: `locate(operand)` gives each operand's (buffer, offset).
fq_step read_step(int primitive, py::handle fields, py::handle locate, int64_t step_index,
                  std::vector<fq_binding> &bindings);

// Relabels a DLPack capsule's bfloat16 as uint16, which NumPy can import. True if it did.
bool relabel_bfloat16(const py::capsule &capsule);
