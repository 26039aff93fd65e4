/* A Python extension with one function, best_row(format, data, rows, cols, x), which returns
 * argmax(w @ x) for the quantized matrix w that is stored in `data`. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fastq4.h>

static fastq4_status multiply(const fastq4_storage *storage, const Py_buffer *x, float *y) {
  fastq4_tensor *w;
  fastq4_status status = fastq4_view(storage, &w);
  if (status == FASTQ4_OK)
    status = fastq4_matvec(w, x->buf, (size_t)x->len / sizeof(float), y, (size_t)storage->rows,
                           FASTQ4_FAST);
  fastq4_free(w);
  return status;
}

static PyObject *argmax_of_product(const fastq4_storage *storage, const Py_buffer *x) {
  float *y = PyMem_New(float, storage->rows);
  if (!y)
    return PyErr_NoMemory();
  PyThreadState *thread = PyEval_SaveThread();
  fastq4_status status = multiply(storage, x, y);
  PyEval_RestoreThread(thread);

  Py_ssize_t best = 0;
  for (Py_ssize_t row = 1; status == FASTQ4_OK && row < storage->rows; row++)
    best = y[row] > y[best] ? row : best;
  PyMem_Free(y);
  if (status == FASTQ4_OK)
    return PyLong_FromSsize_t(best);
  PyObject *error = status == FASTQ4_NO_MEMORY ? PyExc_MemoryError : PyExc_ValueError;
  return PyErr_Format(error, "%s", fastq4_last_error());
}

static PyObject *best_row(PyObject *module, PyObject *arguments) {
  const char *format;
  Py_buffer data, x;
  Py_ssize_t rows, cols;
  if (!PyArg_ParseTuple(arguments, "sy*nny*", &format, &data, &rows, &cols, &x))
    return NULL;
  fastq4_storage storage = {format, rows, cols, .data = data.buf, .data_bytes = (size_t)data.len};
  PyObject *best = argmax_of_product(&storage, &x);
  PyBuffer_Release(&data);
  PyBuffer_Release(&x);
  return best;
}

static PyMethodDef methods[] = {{"best_row", best_row, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_greedy", .m_methods = methods};

PyMODINIT_FUNC PyInit__greedy(void) { return PyModuleDef_Init(&definition); }
