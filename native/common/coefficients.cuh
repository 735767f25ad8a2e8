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
  // Null where the op lacks the port.
  struct Given {
    __host__ __device__ explicit Given(const Launch& launch)
        : gamma(launch.args.as<float>(core::Port::kGamma)),
          mean(launch.args.as<float>(core::Port::kMean)),
          invstd(launch.args.as<float>(core::Port::kInvStd)),
          dbeta(launch.args.as<float>(core::Port::kDBeta)),
          dgamma(launch.args.as<float>(core::Port::kDGamma)),
          coef_dy(launch.args.as<float>(core::Port::kCoefDy)),
          coef_x(launch.args.as<float>(core::Port::kCoefX)),
          coef_bias(launch.args.as<float>(core::Port::kCoefBias)),
          rows(static_cast<float>(launch.op.shape.rows())) {}

    const float *gamma, *mean, *invstd;
    float *dbeta, *dgamma, *coef_dy, *coef_x, *coef_bias;
    float rows;
  };

  __device__ GradientFinisher(const Given& given, unsigned channel) : given_(given), channel_(channel) {}
  __device__ GradientFinisher(const Launch& launch, unsigned channel)
      : GradientFinisher(Given(launch), channel) {}

  __device__ Coefficients coefficients_of(double2 total) const {
    return coefficients(gamma_, mean_, invstd_, static_cast<float>(total.y * invstd_),
                        static_cast<float>(total.x), given_.rows);
  }

  __device__ void write(double2 total) const {
    const Coefficients result = coefficients_of(total);
    store(given_.dbeta, static_cast<float>(total.x));
    store(given_.dgamma, static_cast<float>(total.y * invstd_));
    store(given_.coef_dy, result.dy);
    store(given_.coef_x, result.x);
    store(given_.coef_bias, result.constant);
  }

 private:
  __device__ float load(const float* values) const { return values == nullptr ? 0 : values[channel_]; }
  __device__ void store(float* values, float value) const {
    if (values != nullptr) values[channel_] = value;
  }

  Given given_;
  unsigned channel_;
  float gamma_ = load(given_.gamma), mean_ = load(given_.mean), invstd_ = load(given_.invstd);
};

}  // namespace twinfuse::native
