// Every activation: its name, its value, its derivative and its kinks. Kernels use this in f32, and the
// definition in f64. src/reference/ has formulas of its own, as the second opinion.
#pragma once

#include <array>
#include <string_view>
#include <type_traits>

#include "base/numeric.hpp"
#include "twinfuse/layer.hpp"

namespace twinfuse::core {

// As spec text has them, in the order of Activation.
inline constexpr std::array<std::string_view, 11> kActivationNames{
    "none",        "relu",    "relu6", "leaky_relu", "silu", "hardswish",
    "hardsigmoid", "sigmoid", "gelu",  "gelu_tanh",  "mish"};
inline constexpr int kActivationCount = kActivationNames.size();

inline std::string_view name(Activation function) {
  return kActivationNames.at(static_cast<std::size_t>(function));
}

// A derivative that jumps. Strictly between `low` and `high` it is slope + curvature * u. At and beyond them
// it is `below` and `above`.
struct Kinks {
  int count = 0;  // With one, there is no `high`.
  double low = 0, high = 0;
  double below = 0, above = 0;
  double slope = 1, curvature = 0;

  // True of a NaN, which thus lets the gradient through.
  template <class T>
  TWINFUSE_PORTABLE bool inside(T u) const {
    return !(count > 0 && u <= static_cast<T>(low)) && !(count > 1 && u >= static_cast<T>(high));
  }

  TWINFUSE_PORTABLE double distance(double u) const {
    return count > 1 ? fmin(fabs(u - low), fabs(u - high)) : fabs(u - low);
  }
};

// `leak` is a leaky ReLU's slope below zero.
TWINFUSE_PORTABLE Kinks kinks_of(Activation function, double leak) {
  switch (function) {
    case Activation::kRelu:
      return {.count = 1};
    case Activation::kRelu6:
      return {.count = 2, .high = 6};
    case Activation::kLeakyRelu:
      return {.count = 1, .below = leak};
    case Activation::kHardswish:
      return {.count = 2, .low = -3, .high = 3, .above = 1, .slope = 0.5, .curvature = 1.0 / 3};
    case Activation::kHardsigmoid:
      return {.count = 2, .low = -3, .high = 3, .slope = 1.0 / 6};
    case Activation::kNone:
    case Activation::kSilu:
    case Activation::kSigmoid:
    case Activation::kGelu:
    case Activation::kGeluTanh:
    case Activation::kMish:
      break;
  }
  return {};
}

template <class T>
TWINFUSE_PORTABLE T logistic(T t) {
#ifdef __CUDA_ARCH__  // A few ulps, in four instructions. __expf and __fdividef would also mind subnormals.
  if constexpr (std::is_same_v<T, float>) {
    float power, inverse;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(t * -1.4426950408889634F));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
    return inverse;
  }
#endif
  return 1 / (1 + std::exp(-t));
}

// The tanh GELU is u * logistic(kGeluFirst * u + kGeluThird * u^3), since (1 + tanh(t)) / 2 is logistic(2 t).
inline constexpr double kGeluFirst = 1.5957691216057308, kGeluThird = kGeluFirst * 0.044715;

template <class T>
struct Activated {
  T value, derivative;
};

// `inside` is Kinks::inside(u), or what another run made of that. A NaN stays one.
template <class T>
TWINFUSE_PORTABLE Activated<T> activate(Activation function, T leak, T u, bool inside) {
  using std::erfc, std::exp;

  const auto up_to_six = [](T t) { return t >= 6 ? T{6} : relu(t); };
  const Kinks kinks = kinks_of(function, leak);
  const T piecewise = inside ? T(kinks.slope) + (kinks.curvature == 0 ? 0 : T(kinks.curvature) * u)
                             : (kinks.count > 1 && u > 0 ? T(kinks.above) : T(kinks.below));
  switch (function) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return {relu(u), piecewise};
    case Activation::kRelu6:
      return {up_to_six(u), piecewise};
    case Activation::kLeakyRelu:
      return {u > 0 ? u : leak * u, piecewise};
    case Activation::kHardswish:
      return {u * (up_to_six(u + 3) * T(1.0 / 6)), piecewise};
    case Activation::kHardsigmoid:
      return {up_to_six(u + 3) * T(1.0 / 6), piecewise};
    case Activation::kSigmoid: {
      const T s = logistic(u);
      return {s, s * (1 - s)};
    }
    case Activation::kSilu: {
      const T s = logistic(u);
      return {u * s, s * (1 + u * (1 - s))};
    }
    case Activation::kGelu: {
      const T share = T(0.5) * erfc(u * T(-0.70710678118654752));
      return {u * share, share + u * T(0.39894228040143268) * exp(T(-0.5) * u * u)};
    }
    case Activation::kGeluTanh: {
      const T first = T(kGeluFirst), third = T(kGeluThird);
      const T s = logistic(u * (first + third * u * u));
      return {u * s, s + u * s * (1 - s) * (first + 3 * third * u * u)};
    }
    case Activation::kMish: {  // tanh(softplus(u)), written with the logistic function, which cannot
                               // overflow.
      const T s = logistic(u), t = s * (2 - s) / (1 + (1 - s) * (1 - s));
      return {u * t, t + u * s * (1 - t * t)};
    }
  }
  return {u, 1};
}

// A derivative of zero also stops an Inf or a NaN.
template <class T>
TWINFUSE_PORTABLE T chain(T gradient, T derivative, bool inside) {
  return !inside && derivative == 0 ? T{0} : gradient * derivative;
}

// No activation's first or second derivative is larger, but for a leaky ReLU's slope.
inline constexpr double kSteepest = 1.5;

}  // namespace twinfuse::core
