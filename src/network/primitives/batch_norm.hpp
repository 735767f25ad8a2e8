// What the helpers of a batch norm's forms know of it.
#pragma once

#include "network/writer.hpp"

namespace twinfuse::core {

inline bool trains(const Network& network, NodeId norm) {
  return network.as<BatchNormalize>(norm)->options.mode == Mode::kTrain;
}

inline bool synchronizes(const Writer& out, NodeId norm) {
  return out.settings().synchronized && trains(out.network(), norm);
}

// The tensors of its forward pass, with dgamma and dbeta.
inline Binding norm_tensors(const Writer& out, NodeId norm) {
  return out.saved(norm).tensors.with(
      {{Port::kDGamma, out.gradient(norm, 0)}, {Port::kDBeta, out.gradient(norm, 1)}});
}

}  // namespace twinfuse::core
