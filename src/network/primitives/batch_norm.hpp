// What the helpers of a batch norm's forms know of it.
#pragma once

#include "network/writer.hpp"

namespace twinfuse::core {

inline bool trains(const Network& network, NodeId norm) {
  return network.as<BatchNormalize>(norm)->mode() == Mode::kTrain;
}

inline bool synchronizes(const Writer& out, NodeId norm) {
  return out.settings().synchronized && out.network().as<BatchNormalize>(norm)->options.mode == Mode::kTrain;
}

// The tensors of its forward pass; and once its backward rule has begun, dgamma and dbeta.
inline const Binding& norm_tensors(const Writer& out, NodeId norm) { return out.saved(norm).tensors; }

}  // namespace twinfuse::core
