// The arithmetic of an exchange (Op::is_exchange) on either side of the sum over ranks. It is the same code
// whichever backend runs the ops around it, so equal sums give equal bits on all ranks.
#pragma once

#include "ops/range_guard.hpp"

namespace twinfuse::core {

// For each channel the sum of x, or dbeta; for each the sum of x^2, or dgamma; the number of rows.
inline std::size_t exchanged_values(const Op& op) { return 2 * op.shape.c + 1; }

struct ExchangeHalf {
  Op op;
  Args args;
  double* values;
  bool summed;  // False writes this rank's share into `values`. True writes the op's outputs from them.
  RangeGuard guard = {};

  TWINFUSE_PORTABLE std::int64_t count() const { return op.shape.c; }

  TWINFUSE_PORTABLE void apply(std::int64_t c) const {
    if (!summed) return share(c);
    const double first = values[c], second = values[count() + c], rows = values[2 * count()];
    if (op.kind == OpKind::kSyncFinalize) return finalize(c, first, second, rows);
    write_coefficients(c, first, second, rows);
  }

 private:
  TWINFUSE_PORTABLE double read(Port port, std::int64_t c) const {
    return load(args[port], op.stat_dtype(), c);
  }

  // Returns the value as it is stored.
  TWINFUSE_PORTABLE double write(Port port, std::int64_t c, double value) const {
    store(args[port], op.stat_dtype(), c, value);
    return round_to(op.stat_dtype(), value);
  }

  // In f64, raw sums keep the variance of f32 values whatever their mean.
  TWINFUSE_PORTABLE void share(std::int64_t c) const {
    const bool forward = op.kind == OpKind::kSyncFinalize;
    const auto rows = static_cast<double>(op.shape.rows());
    double first = forward ? read(Port::kMoment1, c) : read(Port::kDBeta, c);
    double second = forward ? read(Port::kMoment2, c) : read(Port::kDGamma, c);
    if (op.moments() == Moments::kCentred) {
      second += rows * first * first;
      first *= rows;
    }
    values[c] = first;
    values[count() + c] = second;
    if (c == 0) values[2 * count()] = rows;
  }

  TWINFUSE_PORTABLE void finalize(std::int64_t c, double sum, double squares, double rows) const {
    const double mean = sum / fmax(rows, 1.0), gamma = read(Port::kGamma, c);
    const double variance = guard(op, c, mean, relu(squares / fmax(rows, 1.0) - mean * mean), gamma);
    if (rows > 1) {
      blend(Port::kRunningMean, c, mean + (op.prologue.shifted ? read(Port::kShift, c) : 0));
      blend(Port::kRunningVar, c, variance * rows / (rows - 1));
    }
    // Backward recomputes the ReLU from the stored values.
    const double stored_mean = write(Port::kMean, c, mean);
    const double invstd = write(Port::kInvStd, c, 1 / sqrt(variance + op.eps));
    const double scale =
        round_to(op.stat_dtype(), gamma * (is_constant(op.prologue.moments, variance) ? 0 : invstd));
    store(args[Port::kScale], op.scale_dtype(), c, scale);
    store(args[Port::kBias], op.scale_dtype(), c, read(Port::kBeta, c) - stored_mean * scale);
  }

  TWINFUSE_PORTABLE void blend(Port running, std::int64_t c, double value) const {
    write(running, c, (1 - op.momentum) * read(running, c) + op.momentum * value);
  }

  TWINFUSE_PORTABLE void write_coefficients(std::int64_t c, double dbeta, double dgamma, double rows) const {
    const double invstd = read(Port::kInvStd, c);
    const double per_row = -write(Port::kCoefDy, c, read(Port::kGamma, c) * invstd) / fmax(rows, 1.0);
    // The constant is made for the slope as stored, or a large mean would magnify that rounding.
    const double slope = write(Port::kCoefX, c, per_row * invstd * dgamma);
    write(Port::kCoefBias, c, per_row * dbeta - slope * read(Port::kMean, c));
  }
};

}  // namespace twinfuse::core
