// cudnnFusedOps' labels: their names, which ops take them, and the port that each tensor stands at.
#pragma once

#include <cudnn.h>

#include <span>
#include <string_view>

#include "ops/ports.hpp"

namespace twinfuse::shim {

using ConstLabel = cudnnFusedOpsConstParamLabel_t;
using VariantLabel = cudnnFusedOpsVariantParamLabel_t;

// The three labels of one tensor.
struct TensorLabels {
  core::Port port;
  VariantLabel pointer;
  ConstLabel placeholder;
  ConstLabel descriptor;
  std::string_view stem;  // Of the first two's names.
  std::string_view ops;   // A digit for each op that takes it.
};

std::span<const TensorLabels> all_tensors();
// Only for a port that all_tensors() has.
const TensorLabels& labels_of(core::Port port);
// Null for the workspace and the scalars.
const TensorLabels* tensor_at(VariantLabel pointer);

bool is_descriptor(ConstLabel label);

// As in cuDNN's header.
std::string name(ConstLabel label);
std::string name(VariantLabel label);
std::string name(cudnnFusedOps_t op);

// Each throws Refusal where cuDNN refuses.
void require_known(cudnnFusedOps_t op);
void require_taken(cudnnFusedOps_t op, ConstLabel label);
void require_taken(cudnnFusedOps_t op, VariantLabel label);

}  // namespace twinfuse::shim
