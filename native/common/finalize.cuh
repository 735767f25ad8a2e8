// kFinalize, for whichever kernel has a channel's moments.
#pragma once

#include "base/numeric.hpp"
#include "native/kernels.hpp"

namespace twinfuse::native {

// From the sums of x and x^2.
__device__ inline float2 centred_moments(double2 sums, unsigned rows) {
  const double mean = sums.x / rows;
  return {static_cast<float>(mean), static_cast<float>(core::relu(sums.y - sums.x * mean))};
}

class Finalizer {
 public:
  // What a channel reads but for its moments. A kernel asks for that early, and waits for it late.
  struct Channel {
    float gamma, beta, running_mean, running_var;
  };

  struct Result {
    float running_mean, running_var, mean, invstd, scale, bias;
  };

  // Of a kFinalize or a kNorm. It does nothing without a `launch`.
  explicit Finalizer(const Launch* launch) {
    if (launch == nullptr) return;
    const core::Op& op = launch->op;
    const auto floats = [&](core::Port port) { return launch->args.as<float>(port); };
    using enum core::Port;
    gamma_ = floats(kGamma);
    beta_ = floats(kBeta);
    running_mean_ = floats(kRunningMean);
    running_var_ = floats(kRunningVar);
    mean_ = floats(kMean);
    invstd_ = floats(kInvStd);
    scale_ = launch->args[kScale];
    bias_ = launch->args[kBias];
    scale_dtype_ = op.scale_dtype();
    moments_ = op.kind == core::OpKind::kNorm ? core::Moments::kCentred : op.moments();
    trains_ = op.mode == Mode::kTrain;
    rows_ = static_cast<double>(op.shape.rows());
    per_row_ = 1 / rows_;
    unbiased_momentum_ = op.momentum * rows_ / (rows_ - 1);
    momentum_ = op.momentum;
    eps_ = op.eps;
  }

  __device__ bool is_idle() const { return gamma_ == nullptr; }

  __device__ Channel load(unsigned c) const {
    return is_idle() ? Channel{} : Channel{gamma_[c], beta_[c], running_mean_[c], running_var_[c]};
  }

  // Unless it trains, it takes the running values in the place of the moments.
  __device__ Result compute(const Channel& own, float2 moments, float shift = 0) const {
    double mean = own.running_mean, variance = own.running_var;
    if (trains_) {
      mean = moments.x;
      variance = moments.y * per_row_;
    }
    if (moments_ == core::Moments::kRaw) {
      mean *= per_row_;
      variance = core::relu(variance - mean * mean);
    }
    const auto saved_mean = static_cast<float>(mean), invstd = static_cast<float>(rsqrt(variance + eps_));
    const float scale = core::is_constant(moments_, variance) ? 0 * own.gamma : own.gamma * invstd;
    return {static_cast<float>((1 - momentum_) * own.running_mean + momentum_ * (mean + shift)),
            static_cast<float>((1 - momentum_) * own.running_var + unbiased_momentum_ * variance),
            saved_mean,
            invstd,
            scale,
            fmaf(-saved_mean, scale, own.beta)};
  }

  __device__ void store(unsigned c, const Result& result) const {
    if (trains_) {
      running_mean_[c] = result.running_mean;
      running_var_[c] = result.running_var;
    }
    if (mean_ != nullptr) {
      mean_[c] = result.mean;
      invstd_[c] = result.invstd;
    }
    if (scale_ == nullptr) return;
    core::store(scale_, scale_dtype_, c, result.scale);
    core::store(bias_, scale_dtype_, c, result.bias);
  }

 private:
  const float *gamma_ = nullptr, *beta_ = nullptr;
  float *running_mean_ = nullptr, *running_var_ = nullptr, *mean_ = nullptr, *invstd_ = nullptr;
  void *scale_ = nullptr, *bias_ = nullptr;
  DType scale_dtype_ = DType::kF32;
  core::Moments moments_ = core::Moments::kNone;
  bool trains_ = false;
  double rows_ = 0, per_row_ = 0, momentum_ = 0, unbiased_momentum_ = 0, eps_ = 0;
};

}  // namespace twinfuse::native
