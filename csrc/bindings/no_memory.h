// Raises MemoryError in the places where pybind11 or glibc would crash when out of memory.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdlib>
#include <exception>

#include "system/system.h"

namespace no_memory {

namespace py = pybind11;

inline fq_thread_key is_prepared;

// glibc allocates the thread-local variables of a dlopen'ed library when a thread first uses one,
// and aborts if that fails. Every pybind11 call uses this module's thread-locals, and every throw
// uses libstdc++'s. So on a thread's first call, check that memory is available by allocating and
// freeing some, and then use a thread-local of each. Returns false if there is no memory.
inline bool prepare_thread() {
  if (fq_thread_value(is_prepared))
    return true;
  void *volatile room = std::malloc(64 << 10);
  if (!room)
    return false;
  std::free(room);
  static thread_local volatile int touched;
  touched = touched + std::uncaught_exceptions();
  fq_set_thread_value(is_prepared, &is_prepared);
  return true;
}

inline PyObject *call_prepared(PyObject *function, PyObject *const *arguments, Py_ssize_t count) {
  return prepare_thread() ? PyObject_Vectorcall(function, arguments, size_t(count), nullptr)
                          : PyErr_NoMemory();
}

inline py::object checked(PyObject *made) {
  if (!made)
    throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

// Wraps each function and method of a module or class, so that it calls `prepare_thread` first.
inline void guard_functions(py::handle scope) {
  for (auto [name, value] : py::dict(scope.attr("__dict__").attr("copy")())) {
    const bool is_method = PyInstanceMethod_Check(value.ptr());
    PyObject *function = is_method ? PyInstanceMethod_GET_FUNCTION(value.ptr()) : value.ptr();
    if (!PyCFunction_Check(function) || py::str(name).equal(py::str("__new__")))
      continue;
    // Never freed: it must live as long as the module.
    auto *definition = new PyMethodDef(*reinterpret_cast<PyCFunctionObject *>(function)->m_ml);
    definition->ml_meth = PyCFunction(reinterpret_cast<void (*)()>(call_prepared));
    definition->ml_flags = METH_FASTCALL;
    py::object guarded = checked(PyCFunction_New(definition, function));
    py::setattr(scope, name, is_method ? checked(PyInstanceMethod_New(guarded.ptr())) : guarded);
  }
}

// Replaces pybind11's tp_new, which does not check whether the allocation succeeded.
inline PyObject *new_instance(PyTypeObject *type, PyObject *, PyObject *) {
  PyObject *self = prepare_thread() ? type->tp_alloc(type, 0) : PyErr_NoMemory();
  if (self)
    reinterpret_cast<py::detail::instance *>(self)->allocate_layout();
  return self;
}

// Pass this to py::class_ to make the class use `new_instance`.
inline py::custom_type_setup checked_allocation() {
  return py::custom_type_setup([](PyHeapTypeObject *type) { type->ht_type.tp_new = new_instance; });
}

// Protects all the functions and classes of a module, so call it after defining them. The wrappers
// accept positional arguments only.
inline void guard(py::module_ &module) {
  if (!fq_create_thread_key(&is_prepared, nullptr))
    throw std::bad_alloc();
  // pybind11 raises RuntimeError if it cannot allocate a tuple or list. Keep Python's MemoryError.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    if (!PyErr_ExceptionMatches(PyExc_MemoryError))
      std::rethrow_exception(thrown);
  });
  guard_functions(module);
  for (auto [name, value] : py::dict(module.attr("__dict__")))
    if (PyType_Check(value.ptr()))
      guard_functions(value);
}

} // namespace no_memory
