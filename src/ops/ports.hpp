// The tensors that an op reads and writes.
#pragma once

#include <cstddef>
#include <vector>

#include "ops/op.hpp"

namespace twinfuse::core {

enum class Port {
  kX,
  kZ,
  kY,
  kDy,
  kDx,
  kDz,
  kU,
  kW,
  kScaledW,
  kCorrection,
  kDw,
  kFactor,
  kDFactor,
  kScale,
  kBias,
  kZScale,
  kZBias,
  kMoment1,
  kMoment2,
  kGamma,
  kBeta,
  kRunningMean,
  kRunningVar,
  kMean,
  kInvStd,
  kPivot,
  kShift,
  kSums,
  kDGamma,
  kDBeta,
  kCoefDy,
  kCoefX,
  kCoefBias,
  kProducts,
  kWCov,
  kMask,
  kArgmax,
  // For those ports of a group's member that another member has too.
  kSpare1,
  kSpare2,
  kSpare3,
  kSpare4,
  kSpare5,
  kSpare6,
  kSpare7,
  kSpare8,
  kCount,  // No port.
};

inline constexpr int kPortCount = static_cast<int>(Port::kCount);

enum class PortClass {
  kTensor,     // NHWC or KRSC, in the op's type.
  kFactor,     // See Factor.
  kScale,      // One value a channel, in Op::scale_dtype.
  kStatistic,  // One value a channel; a layer norm's mean and invstd have one a row.
  kMatrix,     // As wide as statistics.
  kBytes,
};

TWINFUSE_PORTABLE constexpr PortClass class_of(Port port) {
  switch (port) {
    case Port::kX:
    case Port::kZ:
    case Port::kY:
    case Port::kDy:
    case Port::kDx:
    case Port::kDz:
    case Port::kU:
    case Port::kW:
    case Port::kScaledW:
    case Port::kCorrection:
    case Port::kDw:
      return PortClass::kTensor;
    case Port::kFactor:
    case Port::kDFactor:
      return PortClass::kFactor;
    case Port::kScale:
    case Port::kBias:
    case Port::kZScale:
    case Port::kZBias:
      return PortClass::kScale;
    case Port::kMoment1:
    case Port::kMoment2:
    case Port::kGamma:
    case Port::kBeta:
    case Port::kRunningMean:
    case Port::kRunningVar:
    case Port::kMean:
    case Port::kInvStd:
    case Port::kPivot:
    case Port::kShift:
    case Port::kSums:
    case Port::kDGamma:
    case Port::kDBeta:
    case Port::kCoefDy:
    case Port::kCoefX:
    case Port::kCoefBias:
      return PortClass::kStatistic;
    case Port::kProducts:
    case Port::kWCov:
      return PortClass::kMatrix;
    case Port::kMask:
    case Port::kArgmax:
    case Port::kSpare1:
    case Port::kSpare2:
    case Port::kSpare3:
    case Port::kSpare4:
    case Port::kSpare5:
    case Port::kSpare6:
    case Port::kSpare7:
    case Port::kSpare8:
    case Port::kCount:
      break;
  }
  return PortClass::kBytes;
}

TWINFUSE_PORTABLE bool is_per_channel(Port port) {
  return class_of(port) == PortClass::kScale || class_of(port) == PortClass::kStatistic;
}

TWINFUSE_PORTABLE DType port_dtype(const Op& op, Port port) {
  switch (class_of(port)) {
    case PortClass::kTensor:
      return op.dtype;
    case PortClass::kFactor:
      return op.factor() == Factor::kChannel ? op.stat_dtype() : op.dtype;
    case PortClass::kScale:
      return op.scale_dtype();
    case PortClass::kStatistic:
    case PortClass::kMatrix:
      return op.stat_dtype();
    case PortClass::kBytes:
      break;
  }
  return DType::kU8;
}

// Null for a port that is always dense. `Record` is Slices, const or not.
template <class Record>
TWINFUSE_PORTABLE auto* slice_at(Record& slices, Port port) {
  return port == Port::kX    ? &slices.x
         : port == Port::kZ  ? &slices.z
         : port == Port::kY  ? &slices.y
         : port == Port::kDy ? &slices.dy
         : port == Port::kDx ? &slices.dx
                             : nullptr;
}

enum class Access { kRead, kWrite, kUpdate };

struct PortInfo {
  Port port;
  Access access;
  DType dtype;
  Shape shape;
  Slice slice = {};
  bool transient = false;  // Its pointer may be null. See Made.

  bool reads() const { return access != Access::kWrite; }
  bool writes() const { return access != Access::kRead; }
  std::size_t dense_bytes() const { return element_count(shape) * size_of(dtype); }
  // Of the whole tensor that the port's pointer points at.
  std::size_t bytes() const {
    return slice.pitch == 0 ? dense_bytes() : dense_bytes() / shape.back() * slice.pitch;
  }
};

// One pointer for each of an op's ports, 16-byte aligned, and null for the rest. Outputs overlap nothing,
// though an input and an output may be different slices of one tensor.
struct Args {
  void* pointers[kPortCount] = {};

  TWINFUSE_PORTABLE void*& operator[](Port port) { return pointers[static_cast<int>(port)]; }
  TWINFUSE_PORTABLE void* operator[](Port port) const { return pointers[static_cast<int>(port)]; }

  template <class T>
  TWINFUSE_PORTABLE T* as(Port port) const {
    return static_cast<T*>((*this)[port]);
  }
};

std::vector<PortInfo> ports(const Op& op);

std::string_view name(Port port);

// The bytes that the op must move, per-channel and transient ports aside. An input counts twice if a
// reduction comes first.
std::size_t traffic(const Op& op);

// The multiplications and additions of a convolution. Zero for the other ops, which memory alone bounds.
double flops(const Op& op);

}  // namespace twinfuse::core
