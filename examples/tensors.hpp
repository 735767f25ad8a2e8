// Moves values to and from where a twinfuse context computes, in memory order.
#pragma once

#include "check.hpp"
#include "twinfuse/twinfuse.hpp"

namespace example {

inline void write(const twinfuse::Context& context, const twinfuse::TensorView& to, const Values& values) {
  const auto host = twinfuse::HostTensor::from_values(values, to.shape, to.dtype);
  context.copy(to.data, host.bytes.data(), host.bytes.size());
}

inline Values read(const twinfuse::Context& context, const twinfuse::TensorView& from) {
  twinfuse::HostTensor host{from.dtype, from.shape};
  host.bytes.resize(twinfuse::element_count(from.shape) * twinfuse::size_of(from.dtype));
  context.copy(host.bytes.data(), from.data, host.bytes.size());
  return host.values();
}

// A view that owns its memory.
struct Tensor : twinfuse::TensorView {
  twinfuse::Buffer buffer;
};

inline Tensor make_tensor(const twinfuse::Context& context, const twinfuse::Shape& shape,
                          twinfuse::DType dtype, const Values& values) {
  const twinfuse::Buffer buffer = context.allocate(values.size() * twinfuse::size_of(dtype));
  Tensor tensor{{buffer.data(), dtype, shape}, buffer};
  write(context, tensor, values);
  return tensor;
}

}  // namespace example
