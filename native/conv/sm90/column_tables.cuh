// An epilogue's constants in shared memory, for products that have a column for each channel.
#pragma once

#include "native/kernels.hpp"

namespace twinfuse::native {

// Factors and constants for two neighbouring columns.
struct alignas(16) ColumnPair {
  float2 scale, bias;
};

template <int kColumns>
struct ColumnTables {
  ColumnPair
      main[kColumns / 2];  // Forward, the epilogue's; backward, those that recompute the activation's input.
  ColumnPair other[kColumns / 2];  // Forward, the residual's; backward, the correction's.
  float2 means[kColumns / 2];      // Backward, the batch norm's.

  // Unless they are kept `apart`, the residual's bias is added to the other one.
  __device__ void fill(const Launch& launch, int columns, int first_column, int i, bool apart) {
    using enum core::Port;
    const core::Op& op = launch.op;
    const auto value = [&](core::Port port, float absent) {
      const float* values = launch.args.as<float>(port);
      return values != nullptr && first_column + i < columns ? values[first_column + i] : absent;
    };
    const auto set = [&](ColumnPair* table, float scale, float bias) {
      (&table[i / 2].scale.x)[i % 2] = scale;
      (&table[i / 2].bias.x)[i % 2] = bias;
    };
    if (op.kind == core::OpKind::kConvForward) {
      const float bias = value(kBias, 0) + value(kBeta, 0), z_bias = value(kZBias, 0);
      set(main, value(kScale, static_cast<float>(op.epilogue.alpha)), apart ? bias : bias + z_bias);
      set(other, value(kZScale, static_cast<float>(op.epilogue.residual_alpha)), z_bias);
      return;
    }
    const bool recomputes = op.gate() == core::Gate::kRecompute;
    set(main, recomputes ? value(kGamma, 0) * value(kInvStd, 0) : 0, recomputes ? value(kBeta, 0) : 1);
    (&means[i / 2].x)[i % 2] = value(kMean, 0);
    set(other, value(kScale, 0), value(kBias, 0));
  }
};

}  // namespace twinfuse::native
