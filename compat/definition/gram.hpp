// A batch norm after a 1x1 convolution, worked out from products of the convolution's input. op.hpp has the
// formulas.
#pragma once

#include "compat/definition/problem.hpp"

namespace twinfuse::core {

// A sum, and its terms' magnitudes before any of them cancel.
struct SizedSum {
  double value = 0;
  double size = 0;

  TWINFUSE_PORTABLE void add(double term) { add({term, fabs(term)}, 1); }
  TWINFUSE_PORTABLE void add(SizedSum term, double factor) {
    value += factor * term.value;
    size += fabs(factor) * term.size;
  }
};

class GramDefinition {
 public:
  TWINFUSE_PORTABLE explicit GramDefinition(const Problem& problem)
      : problem_(problem),
        c_(static_cast<int>(problem.op.shape.c)),
        k_(static_cast<int>(problem.op.shape.k)),
        rows_(static_cast<double>(problem.op.shape.rows())),
        per_row_(1 / rows_) {}

  // An output that builds on another takes it as the op wrote it, since that one is judged on its own.
  TWINFUSE_PORTABLE Expected operator()(Port port, int i) const {
    SizedSum sum;
    if (problem_.op.kind == OpKind::kGramMoments) {
      sum = port == Port::kWCov ? weighted_covariance(i / c_, i % c_) : moment(port, i);
    } else if (problem_.op.kind == OpKind::kGramWeights) {
      sum = port == Port::kDGamma ? dgamma(i) : weights(port, i / c_, i % c_);
    } else {
      sum = port == Port::kCorrection ? correction(i / c_, i % c_) : correction_vector(port, i);
    }
    const double stored =
        class_of(port) == PortClass::kTensor ? problem_.storage(sum.value) : smallest(DType::kF32);
    return {sum.value, stored + 64 * problem_.math_unit() * sum.size};
  }

 private:
  TWINFUSE_PORTABLE double w(int k, int c) const { return problem_.input(Port::kW, k * c_ + c); }
  TWINFUSE_PORTABLE double mu(int c) const { return problem_.input(Port::kSums, c) * per_row_; }
  TWINFUSE_PORTABLE double scale(int k) const {
    return problem_.input(Port::kGamma, k) * problem_.input(Port::kInvStd, k);
  }
  // b, without its dgamma.
  TWINFUSE_PORTABLE double slope(int k) const {
    return -scale(k) * problem_.input(Port::kInvStd, k) * per_row_;
  }

  TWINFUSE_PORTABLE SizedSum weighted_covariance(int k, int c) const {
    SizedSum products, mean;
    TWINFUSE_UNROLL(8)
    for (int j = 0; j < c_; ++j) {
      const double weight = w(k, j);
      products.add(weight * problem_.input(Port::kProducts, j * c_ + c));
      mean.add(weight * problem_.input(Port::kSums, j));
    }
    SizedSum sum;
    sum.add(products, per_row_);
    sum.add(mean, -mu(c) * per_row_);
    return sum;
  }

  // The mean, the variance or the shift.
  TWINFUSE_PORTABLE SizedSum moment(Port port, int k) const {
    SizedSum sum;
    if (port == Port::kMoment2) {
      TWINFUSE_UNROLL(8)
      for (int c = 0; c < c_; ++c) sum.add(w(k, c) * problem_.output(Port::kWCov, k * c_ + c));
    } else if (port == Port::kShift) {
      TWINFUSE_UNROLL(8)
      for (int c = 0; c < c_; ++c) sum.add(w(k, c) * problem_.input(Port::kPivot, c));
    } else {
      TWINFUSE_UNROLL(8)
      for (int c = 0; c < c_; ++c) sum.add(w(k, c) * mu(c));
    }
    return {port == Port::kMoment2 ? relu(sum.value) : sum.value, sum.size};
  }

  TWINFUSE_PORTABLE SizedSum centred_product(int k, int c) const {
    SizedSum sum;
    sum.add(problem_.input(Port::kProducts, k * c_ + c));
    sum.add(-problem_.input(Port::kDBeta, k) * mu(c));
    return sum;
  }

  TWINFUSE_PORTABLE SizedSum dgamma(int k) const {
    SizedSum sum;
    TWINFUSE_UNROLL(8)
    for (int c = 0; c < c_; ++c) sum.add(centred_product(k, c), w(k, c) * problem_.input(Port::kInvStd, k));
    return sum;
  }

  // dw or scaled_w.
  TWINFUSE_PORTABLE SizedSum weights(Port port, int k, int c) const {
    SizedSum sum;
    if (port == Port::kScaledW) {
      sum.add(scale(k) * w(k, c));
    } else {
      sum.add(centred_product(k, c), scale(k));
      sum.add(rows_ * slope(k) * problem_.output(Port::kDGamma, k) * problem_.input(Port::kWCov, k * c_ + c));
    }
    return sum;
  }

  TWINFUSE_PORTABLE double sloped_w(int k, int c) const {
    return slope(k) * problem_.input(Port::kDGamma, k) * w(k, c);
  }

  TWINFUSE_PORTABLE SizedSum correction(int c, int j) const {
    SizedSum q, sum;
    TWINFUSE_UNROLL(8)
    for (int k = 0; k < k_; ++k) q.add(sloped_w(k, c) * w(k, j));
    sum.add(q, 1 / problem_.output(Port::kScale, c));
    return sum;
  }

  // The correction's scale or bias.
  TWINFUSE_PORTABLE SizedSum correction_vector(Port port, int c) const {
    SizedSum sum;
    if (port == Port::kScale) {
      const double weight = 1 / sqrt(static_cast<double>(k_));
      TWINFUSE_UNROLL(8)
      for (int k = 0; k < k_; ++k) sum.add(fabs(sloped_w(k, c)) * weight);
      sum.add(smallest(DType::kF32));
      return sum;
    }
    TWINFUSE_UNROLL(8)
    for (int k = 0; k < k_; ++k)
      sum.add(-problem_.input(Port::kDBeta, k) * per_row_ * problem_.input(Port::kScaledW, k * c_ + c));
    TWINFUSE_UNROLL(8)
    for (int j = 0; j < c_; ++j)
      sum.add(-problem_.output(Port::kScale, c) * problem_.output(Port::kCorrection, c * c_ + j) * mu(j));
    return sum;
  }

  const Problem& problem_;
  int c_, k_;
  double rows_, per_row_;
};

}  // namespace twinfuse::core
