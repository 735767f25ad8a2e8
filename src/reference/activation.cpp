// The activations as textbooks have them. They share nothing with ops/activation.hpp.
#include "reference/activation.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace twinfuse::reference {
namespace {

using std::numbers::pi;

double sigmoid(double u) { return u < 0 ? std::exp(u) / (1 + std::exp(u)) : 1 / (1 + std::exp(-u)); }

}  // namespace

bool is_inside(Activation function, double u) {
  if (function == Activation::kHardswish || function == Activation::kHardsigmoid) return !(std::abs(u) >= 3);
  return !(u <= 0) && (function != Activation::kRelu6 || !(u >= 6));
}

Curve curve_at(const core::ActivationStage& stage, double u, bool inside) {
  const double ramp = std::clamp(u / 6 + 0.5, 0.0, 1.0), step = inside ? 1 : 0;
  switch (stage.function) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return {std::max(u, 0.0), step};
    case Activation::kRelu6:
      return {std::clamp(u, 0.0, 6.0), step};
    case Activation::kLeakyRelu:
      return {u < 0 ? stage.leak * u : u, inside ? 1 : stage.leak};
    case Activation::kHardsigmoid:
      return {ramp, step / 6};
    case Activation::kHardswish:
      return {u * ramp, inside ? (2 * u + 3) / 6 : u > 0 ? 1 : 0};
    case Activation::kSigmoid:
      return {sigmoid(u), sigmoid(u) * sigmoid(-u)};
    case Activation::kSilu:
      return {u * sigmoid(u), sigmoid(u) + u * sigmoid(u) * sigmoid(-u)};
    case Activation::kGelu: {
      const double cdf = (1 + std::erf(u / std::numbers::sqrt2)) / 2;
      return {u * cdf, cdf + u * std::exp(-u * u / 2) / std::sqrt(2 * pi)};
    }
    case Activation::kGeluTanh: {
      const double root = std::sqrt(2 / pi), t = std::tanh(root * (u + 0.044715 * u * u * u));
      return {u * (1 + t) / 2, (1 + t) / 2 + u * (1 - t * t) * root * (1 + 3 * 0.044715 * u * u) / 2};
    }
    case Activation::kMish: {
      const double softplus = std::log1p(std::exp(u)), t = std::tanh(softplus);
      return {u * t, t + u * sigmoid(u) / std::pow(std::cosh(softplus), 2)};
    }
  }
  return {u, 1};
}

}  // namespace twinfuse::reference
