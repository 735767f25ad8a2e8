// Moving the channels that a Slice names. The definition knows dense tensors only.
#pragma once

#include "device/device.hpp"
#include "ops/ports.hpp"

namespace twinfuse::compat {

struct SliceAt {
  void* data;  // The whole tensor.
  core::Slice slice = {};
};

// `shape` is that of the slices, with the channels last.
inline void copy_slice(core::Device& device, SliceAt to, SliceAt from, const Shape& shape, DType dtype,
                       Stream stream) {
  const std::int64_t count = element_count(shape), channels = shape.back();
  if (to.slice.pitch == 0 && from.slice.pitch == 0)
    return device.queue_copy(to.data, from.data, count * size_of(dtype), stream);
  const auto side = [&](SliceAt at) {
    return core::Conversion::Side{core::advance(at.data, at.slice.first * size_of(dtype)),
                                  dtype,
                                  {0, 0, at.slice.pitch == 0 ? channels : at.slice.pitch, 1}};
  };
  device.convert({.extents = {1, 1, count / channels, channels}, .from = side(from), .to = side(to)}, stream);
}

}  // namespace twinfuse::compat
