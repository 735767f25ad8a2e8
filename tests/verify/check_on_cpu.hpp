#pragma once

#include "twinfuse/twinfuse.hpp"

namespace twinfuse {

inline LayerCheck check_on_cpu(const Spec& spec, const TensorFile& file, const PlantedFault& fault = {}) {
  return check_layer(spec, file, {{BackendChoice::kReference}, {.fault = fault}});
}

}  // namespace twinfuse
