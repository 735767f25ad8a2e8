// From a batch norm's gradient sums to its dx.
#pragma once

#include "native/kernels.hpp"

namespace twinfuse::native {

// The factors of g and of x, and the constant, whose sum is a training batch norm's dx.
struct Coefficients {
  float dy, x, constant;
};

__device__ inline Coefficients coefficients(float gamma, float mean, float invstd, float dgamma, float dbeta,
                                            float rows) {
  const float scale = gamma * invstd, slope = -scale * invstd * dgamma / rows;
  return {scale, slope, -scale * dbeta / rows - slope * mean};
}

// One channel's results, from its sums of g and of g * (x - mean). It asks for all else before those are in.
class GradientFinisher {
 public:
  __device__ GradientFinisher(const Launch& launch, unsigned channel) : launch_(launch), channel_(channel) {}

  __device__ Coefficients coefficients_of(double2 total) const {
    return coefficients(gamma_, mean_, invstd_, static_cast<float>(total.y * invstd_),
                        static_cast<float>(total.x), static_cast<float>(launch_.op.shape.rows()));
  }

  __device__ void write(double2 total) const {
    const Coefficients result = coefficients_of(total);
    store(core::Port::kDBeta, static_cast<float>(total.x));
    store(core::Port::kDGamma, static_cast<float>(total.y * invstd_));
    store(core::Port::kCoefDy, result.dy);
    store(core::Port::kCoefX, result.x);
    store(core::Port::kCoefBias, result.constant);
  }

 private:
  // These two pass over a port that the op lacks.
  __device__ float load(core::Port port) const {
    return launch_.args[port] == nullptr ? 0 : launch_.args.as<float>(port)[channel_];
  }
  __device__ void store(core::Port port, float value) const {
    if (launch_.args[port] != nullptr) launch_.args.as<float>(port)[channel_] = value;
  }

  const Launch& launch_;
  unsigned channel_;
  float gamma_ = load(core::Port::kGamma), mean_ = load(core::Port::kMean),
        invstd_ = load(core::Port::kInvStd);
};

}  // namespace twinfuse::native
