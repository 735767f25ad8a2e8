// The two parameter packs. As in cuDNN, setting null restores the default, and values are judged only when
// they are used. Every call throws Refusal for a label that the op does not take.
#pragma once

#include <map>

#include "shim/descriptors.hpp"

namespace twinfuse::shim {

struct ConstPack {
  cudnnFusedOps_t op;
  std::map<ConstLabel, Descriptor> descriptors = {};
  std::map<ConstLabel, int> values = {};  // The placeholders and the BN mode, unless they are 0.

  void set(const Library& cudnn, ConstLabel label, const void* from);
  // False, with nothing written, for a descriptor that is not there.
  bool get(const Library& cudnn, ConstLabel label, void* to) const;

  int value(ConstLabel label) const { return values.contains(label) ? values.at(label) : 0; }
  // NOLINTNEXTLINE(modernize-use-nullptr): it misreads the 0 in a defaulted comparison.
  auto operator<=>(const ConstPack&) const = default;
};

struct VariantPack {
  cudnnFusedOps_t op;
  core::Args pointers = {};
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  std::int64_t count = 0;
  double momentum = 0;
  double eps = 0;

  void set(VariantLabel label, void* from);
  void get(VariantLabel label, void* to);
};

}  // namespace twinfuse::shim
