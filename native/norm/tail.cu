// Scale, bias, residual, ReLU and mask in one pass.
#include "native/common/sweep.cuh"
#include "ops/mask.hpp"

namespace twinfuse::native {
namespace {

template <class P>
struct TailInputs {
  P x, z;
};

// Where a port is null, the op's alphas stand in for the scales, and zero for a bias.
template <class P, bool kResidual>
__global__ void __launch_bounds__(gpu::kThreads) tail_kernel(Sweep sweep, Launch launch) {
  if (!sweep.active()) return;
  const core::Args& args = launch.args;
  const auto channel_value = [&](Port port, int i, float absent) {
    const unsigned c = sweep.pack() * P::kSize + i;
    if (args[port] == nullptr) return absent;
    return launch.op.half_scale ? static_cast<float>(args.as<__half>(port)[c]) : args.as<float>(port)[c];
  };
  float scale[P::kSize], bias[P::kSize], z_scale[P::kSize], pivot[P::kSize] = {};
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    scale[i] = channel_value(Port::kScale, i, static_cast<float>(launch.op.alpha1));
    z_scale[i] = channel_value(Port::kZScale, i, static_cast<float>(launch.op.alpha2));
    bias[i] = channel_value(Port::kBias, i, 0) + channel_value(Port::kZBias, i, 0);
    if (kResidual || !launch.op.pivoted) continue;
    pivot[i] = static_cast<float>(core::pivot_of(launch.op.dtype, channel_value(Port::kBeta, i, 0)));
    if (sweep.first() == 0) args.as<float>(Port::kPivot)[sweep.pack() * P::kSize + i] = pivot[i];
  }
  sweep.run(
      [&](unsigned index) {
        return TailInputs<P>{P::load(args[Port::kX], index),
                             kResidual ? P::load(args[Port::kZ], index) : P{}};
      },
      [&](const TailInputs<P>& in, unsigned index) {
        P y;
        unsigned passes = 0;
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) {
          float value = fmaf(in.x[i], scale[i], bias[i]);
          if constexpr (kResidual) value = fmaf(in.z[i], z_scale[i], value);
          passes |= (value <= 0 ? 0U : 1U) << i;
          y.set(i, (launch.op.relu ? core::relu(value) : value) - pivot[i]);
        }
        y.store(args[Port::kY], index);
        if (launch.op.has_mask())
          args.as<std::uint8_t>(Port::kMask)[index] = static_cast<std::uint8_t>(passes);
      });
}

// One thread a 32-bit word.
template <class T>
struct ReluMask {
  core::Op op;
  core::Args args;

  __host__ __device__ std::int64_t count() const {
    return core::mask_bytes(op.gate, op.shape.rows(), op.shape.c) / 4;
  }

  __device__ void apply(std::int64_t word) const {
    const std::int64_t rows = op.shape.rows(), channels = op.shape.c;
    const auto blocked = [&](std::int64_t i) { return static_cast<float>(args.as<T>(Port::kY)[i]) <= 0; };
    std::uint32_t bits = 0;
    if (op.gate == core::Gate::kBits && word * 32 + 32 <= rows * channels) {
#pragma unroll
      for (int part = 0; part < 32 / kVector; ++part) {
        const auto y = Pack<T, kVector>::load(args[Port::kY], word * (32 / kVector) + part);
#pragma unroll
        for (int i = 0; i < kVector; ++i) bits |= (y[i] <= 0 ? 0U : 1U) << (part * kVector + i);
      }
    } else if (op.gate == core::Gate::kBits) {
      for (int bit = 0; bit < 32 && word * 32 + bit < rows * channels; ++bit) {
        bits |= (blocked(word * 32 + bit) ? 0U : 1U) << bit;
      }
    } else {  // The inverse of core::mask_position.
      const std::int64_t span = 2 * core::round_up(rows, 32);
      const std::int64_t first_row = word % span / 4 * 2, first_channel = word / span * 64 + word % 4;
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        const std::int64_t row = first_row + bit / 16, channel = first_channel + bit % 16 * 4;
        if (row < rows && channel < channels && blocked(row * channels + channel)) bits |= 1U << bit;
      }
    }
    args.as<std::uint32_t>(Port::kMask)[word] = bits;
  }
};

}  // namespace

void launch_tail(const Launch& launch) {
  Launch tail = launch;
  if (launch.op.kind == core::OpKind::kAdd) tail.args[Port::kZ] = launch.args[Port::kY];
  if (launch.op.kind == core::OpKind::kBias) tail.args[Port::kBias] = launch.args[Port::kBeta];
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    launch_sweep(tail.args[Port::kZ] != nullptr ? tail_kernel<P, true> : tail_kernel<P, false>, P::kSize,
                 Direction::kReverse, tail);
  });
}

void launch_relu_mask(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    gpu::for_each(ReluMask<typename decltype(pack)::Scalar>{launch.op, launch.args}, "The mask kernel",
                  launch.stream);
  });
}

}  // namespace twinfuse::native
