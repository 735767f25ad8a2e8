// The fused ops by cuDNN's rules, sharing nothing with twinfuse's ops.
#include <cmath>

#include "shim/cases.hpp"

namespace twinfuse::test {
namespace {

using enum core::Port;
using core::Port;

class Definition {
 public:
  Definition(const Case& of, const Tensors& inputs) : case_(of), g_(of.shape), in_(inputs) {}

  Tensors take() { return std::move(out_); }

  void convolve() {
    const bool forward = case_.op == 0;
    each_product([&](std::int64_t x, std::int64_t w, std::int64_t y) {
      const double input = activated(affine(kX, kScale, kBias, x));
      out(forward ? kY : kDw, forward ? y : w) += input * (forward ? in(kW, w) : in(kDy, y));
    });
    for (std::int64_t i = 0; forward && i < g_.output_rows() * g_.k; ++i) {
      out(kMoment1, i % g_.k) += out(kY, i);
      out(kMoment2, i % g_.k) += out(kY, i) * out(kY, i);
    }
  }

  void finalize() {
    for (std::int64_t c = 0; c < g_.c; ++c) {
      const bool training = case_.op == 2;
      const double mean = training ? in(kMoment1, c) / kValueCount : in(kRunningMean, c);
      const double variance = training ? in(kMoment2, c) / kValueCount - mean * mean : in(kRunningVar, c);
      out(kMean, c) = mean;
      out(kInvStd, c) = 1 / std::sqrt(variance + kEps);
      out(kScale, c) = in(kGamma, c, 1) * out(kInvStd, c);
      out(kBias, c) = in(kBeta, c) - mean * out(kScale, c);
      if (!training) continue;
      out(kRunningMean, c) = std::lerp(in(kRunningMean, c), mean, kMomentum);
      out(kRunningVar, c) =
          std::lerp(in(kRunningVar, c), variance * kValueCount / (kValueCount - 1), kMomentum);
    }
  }

  void tail() {
    for (std::int64_t i = 0; i < g_.rows() * g_.c; ++i) {
      const double sum = affine(kX, kScale, kBias, i) + affine(kZ, kZScale, kZBias, i);
      out(kY, i) = activated(sum);
      out(kMask, i) = sum < 0 ? 1 : 0;
    }
  }

  void tail_gradient(std::int64_t c) {
    const auto rows = static_cast<double>(g_.rows());
    const auto each_row = [&](const auto& visit) {
      for (std::int64_t i = c; i < g_.rows() * g_.c; i += g_.c) visit(i);
    };
    double batch_mean = 0, variance = 0;
    each_row([&](auto i) { batch_mean += in(kX, i) / rows; });
    each_row([&](auto i) { variance += std::pow(in(kX, i) - batch_mean, 2) / rows; });
    const double mean = in(kMean, c, batch_mean), invstd = in(kInvStd, c, 1 / std::sqrt(variance + kEps));
    const auto normal = [&](std::int64_t i) { return (in(kX, i) - mean) * invstd; };
    const bool masked = in_.contains(kMask) && (case_.ports.contains(kDz) || !in_.contains(kBeta));
    each_row([&](auto i) {
      const bool blocked = masked ? in(kMask, i) == 1 : normal(i) * in(kGamma, c, 1) + in(kBeta, c) <= 0;
      out(kDz, i) = case_.relu && blocked ? 0 : in(kDy, i);
      out(kDBeta, c) += out(kDz, i);
      out(kDGamma, c) += out(kDz, i) * normal(i);
    });
    each_row([&](auto i) {
      out(kDx, i) =
          in(kGamma, c, 1) * invstd * (out(kDz, i) - (out(kDBeta, c) + normal(i) * out(kDGamma, c)) / rows);
    });
  }

 private:
  double in(Port port, std::int64_t i, double absent = 0) const {
    const auto found = in_.find(port);
    return found == in_.end() ? absent : found->second[i];
  }
  double& out(Port port, std::int64_t i) {
    std::vector<double>& values = out_[port];
    if (values.empty()) values.resize(element_count(shape_of(case_, port)));
    return values[i];
  }
  double affine(Port tensor, Port scale, Port bias, std::int64_t i) const {
    return in(tensor, i) * in(scale, i % g_.c, 1) + in(bias, i % g_.c);
  }
  double activated(double value) const { return case_.relu ? std::max(value, 0.0) : value; }

  // Visits the positions in x, the filter and y.
  template <class Visit>
  void each_product(const Visit& visit) const {
    const std::int64_t taps = g_.r * g_.s, in_group = g_.c / g_.groups;
    for (std::int64_t y = 0; y < g_.output_rows() * g_.k; ++y) {
      const std::int64_t k = y % g_.k, pixel = y / g_.k, image = pixel / (g_.p() * g_.q());
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        const std::int64_t h =
            pixel / g_.q() % g_.p() * g_.stride_h - g_.pad_top + tap / g_.s * g_.dilation_h;
        const std::int64_t w = pixel % g_.q() * g_.stride_w - g_.pad_left + tap % g_.s * g_.dilation_w;
        if (h < 0 || h >= g_.h || w < 0 || w >= g_.w) continue;
        const std::int64_t x = ((image * g_.h + h) * g_.w + w) * g_.c + k / (g_.k / g_.groups) * in_group;
        const std::int64_t filter = (k * taps + (case_.flipped ? taps - 1 - tap : tap)) * in_group;
        for (std::int64_t c = 0; c < in_group; ++c) visit(x + c, filter + c, y);
      }
    }
  }

  const Case& case_;
  const core::Geometry& g_;
  const Tensors& in_;
  Tensors out_;
};

}  // namespace

Tensors outputs_of(const Case& of, const Tensors& inputs) {
  Definition definition(of, inputs);
  if (of.op < 2) definition.convolve();
  if (of.op == 2 || of.op == 3) definition.finalize();
  if (of.op == 5) definition.tail();
  for (std::int64_t c = 0; of.op == 6 && c < of.shape.c; ++c) definition.tail_gradient(c);
  return definition.take();
}

}  // namespace twinfuse::test
