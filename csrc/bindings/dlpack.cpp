// Checks and adjusts a DLPack capsule before NumPy imports it.
#include <algorithm>
#include <string_view>

#include "bindings/native.h"

namespace {

// The first fields of DLPack's DLTensor, which a "dltensor" capsule points to.
struct TensorHead {
  void *data;
  int32_t device_type, device_id, ndim;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t *shape;
};

// DLManagedTensorVersioned, as it is laid out in major version 1.
struct VersionedHead {
  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  TensorHead tensor;
};

constexpr uint8_t unsigned_code = 1, bfloat_code = 4;

TensorHead *tensor_in(const py::capsule &capsule) {
  std::string_view name = capsule.name() ? capsule.name() : "";
  if (name == "dltensor")
    return capsule.get_pointer<TensorHead>();
  if (name != "dltensor_versioned")
    return nullptr;
  auto *versioned = capsule.get_pointer<VersionedHead>();
  return versioned->major == 1 ? &versioned->tensor : nullptr;
}

} // namespace

bool relabel_bfloat16(const py::capsule &capsule) {
  TensorHead *tensor = tensor_in(capsule);
  if (!tensor)
    return false; // NumPy will raise the error
  // For a null data pointer, NumPy would allocate an array and leave it uninitialized.
  if (!tensor->data && !std::count(tensor->shape, tensor->shape + tensor->ndim, 0))
    throw py::buffer_error("it has no memory of its own");
  if (tensor->type_code != bfloat_code || tensor->bits != 16)
    return false;
  tensor->type_code = unsigned_code;
  return true;
}
