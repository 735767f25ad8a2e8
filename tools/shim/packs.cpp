#include "shim/packs.hpp"

#include <cstring>

namespace twinfuse::shim {
namespace {

// Calls `use` with the member behind the label.
template <class Use>
void with_member(VariantPack& pack, VariantLabel label, const Use& use) {
  require_taken(pack.op, label);
  switch (label) {
    case CUDNN_PTR_WORKSPACE:
      return use(pack.workspace);
    case CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES:
      return use(pack.workspace_bytes);
    case CUDNN_SCALAR_INT64_T_BN_ACCUMULATION_COUNT:
      return use(pack.count);
    case CUDNN_SCALAR_DOUBLE_BN_EXP_AVG_FACTOR:
      return use(pack.momentum);
    case CUDNN_SCALAR_DOUBLE_BN_EPSILON:
      return use(pack.eps);
    default:
      return use(pack.pointers[tensor_at(label)->port]);
  }
}

}  // namespace

void ConstPack::set(const Library& cudnn, ConstLabel label, const void* from) {
  require_taken(op, label);
  descriptors.erase(label);
  values.erase(label);
  if (from == nullptr) return;
  if (is_descriptor(label)) {
    descriptors.emplace(label, read_descriptor(cudnn, label, from));
    return;
  }
  int given = 0;
  std::memcpy(&given, from, sizeof(given));
  if (given != 0) values.emplace(label, given);
}

bool ConstPack::get(const Library& cudnn, ConstLabel label, void* to) const {
  require_taken(op, label);
  if (!is_descriptor(label)) {
    const int held = value(label);
    std::memcpy(to, &held, sizeof(held));
    return true;
  }
  if (!descriptors.contains(label)) return false;
  write_descriptor(cudnn, descriptors.at(label), to);
  return true;
}

void VariantPack::set(VariantLabel label, void* from) {
  with_member(*this, label, [from]<class T>(T& member) {
    if constexpr (std::is_pointer_v<T>) {
      member = from;
    } else {
      member = from == nullptr ? T{} : *static_cast<const T*>(from);
    }
  });
}

void VariantPack::get(VariantLabel label, void* to) {
  with_member(*this, label, [to]<class T>(const T& member) { *static_cast<T*>(to) = member; });
}

}  // namespace twinfuse::shim
