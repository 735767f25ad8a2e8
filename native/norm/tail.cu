// Scale, bias, factor, residual, activation and mask in one pass.
#include "native/common/stages.cuh"
#include "ops/mask.hpp"

namespace twinfuse::native {
namespace {

template <class P>
struct TailInputs {
  P x, z;
  typename Factors<P>::Loaded factor;
};

// Where a port is null, the op's alphas stand in for the scales, and zero for a bias.
template <class P>
struct TailCoefficients {
  __device__ TailCoefficients(const Sweep& sweep, const Launch& launch) {
    const core::Op& op = launch.op;
    const auto value = [&](Port port, int i, double absent) {
      const unsigned c = sweep.pack() * P::kSize + i;
      if (launch.args[port] == nullptr) return static_cast<float>(absent);
      return op.half_scale ? static_cast<float>(launch.args.as<__half>(port)[c])
                           : launch.args.as<float>(port)[c];
    };
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      scale[i] = value(Port::kScale, i, op.epilogue.alpha);
      bias[i] = value(Port::kBias, i, 0);
      z_scale[i] = value(Port::kZScale, i, op.epilogue.residual_alpha);
      z_bias[i] = value(Port::kZBias, i, 0);
    }
  }

  float scale[P::kSize], bias[P::kSize], z_scale[P::kSize], z_bias[P::kSize];
};

template <class P, bool kResidual>
__global__ void __launch_bounds__(gpu::kThreads) tail_kernel(Sweep sweep, Launch launch) {
  if (!sweep.active()) return;
  const core::Args& args = launch.args;
  TailCoefficients<P> each(sweep, launch);
  float pivot[P::kSize] = {};
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    each.bias[i] += each.z_bias[i];
    if (kResidual || !launch.op.epilogue.pivoted) continue;
    const unsigned c = sweep.pack() * P::kSize + i;
    pivot[i] = static_cast<float>(core::pivot_of(launch.op.dtype, args.as<float>(Port::kBeta)[c]));
    if (sweep.first() == 0) args.as<float>(Port::kPivot)[c] = pivot[i];
  }
  const core::Slices& slices = launch.op.slices;
  sweep.run(
      [&](unsigned row) {
        return TailInputs<P>{P::load(args[Port::kX], sweep.at<P>(row, slices.x)),
                             kResidual ? P::load(args[Port::kZ], sweep.at<P>(row, slices.z)) : P{}};
      },
      [&](const TailInputs<P>& in, unsigned row) {
        unsigned passes = 0;
        P::of([&](int i) {
          float value = fmaf(in.x[i], each.scale[i], each.bias[i]);
          if constexpr (kResidual) value = fmaf(in.z[i], each.z_scale[i], value);
          passes |= (value <= 0 ? 0U : 1U) << i;
          return (launch.op.has_relu() ? core::relu(value) : value) - pivot[i];
        }).store(args[Port::kY], sweep.at<P>(row, slices.y));
        if (launch.op.has_mask())
          args.as<std::uint8_t>(Port::kMask)[sweep.at<P>(row)] = static_cast<std::uint8_t>(passes);
      });
}

// `kOperands` is whether there is a residual or a factor.
template <class P, bool kOperands>
__global__ void __launch_bounds__(gpu::kThreads, kOperands ? 2 : 3)
    general_tail_kernel(Sweep sweep, Launch launch) {
  if (!sweep.active()) return;
  const core::Args& args = launch.args;
  const core::Op& op = launch.op;
  const TailCoefficients<P> each(sweep, launch);
  const Factors<P> factors(sweep, launch);
  sweep.run<kOperands ? 3 : 4>(
      [&](unsigned row) {
        TailInputs<P> in{P::load(args[Port::kX], sweep.at<P>(row, op.slices.x))};
        if (kOperands && args[Port::kZ] != nullptr)
          in.z = P::load(args[Port::kZ], sweep.at<P>(row, op.slices.z));
        if (kOperands) in.factor = factors.load(row);
        return in;
      },
      [&](const TailInputs<P>& in, unsigned row) {
        float values[P::kSize];
        const auto multiply_and_add = [&] {
          factors.multiply(in.factor, values);
#pragma unroll
          for (int i = 0; i < P::kSize; ++i)
            values[i] = fmaf(in.z[i], each.z_scale[i], values[i] + each.z_bias[i]);
        };
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) values[i] = fmaf(in.x[i], each.scale[i], each.bias[i]);
        if (kOperands && !op.epilogue.activates_first) multiply_and_add();
        if (args[Port::kU] != nullptr) round_all<P>(values).store(args[Port::kU], sweep.at<P>(row));
        if (op.has_mask()) {
          unsigned passes = 0;
#pragma unroll
          for (int i = 0; i < P::kSize; ++i) passes |= (values[i] <= 0 ? 0U : 1U) << i;
          args.as<std::uint8_t>(Port::kMask)[sweep.at<P>(row)] = static_cast<std::uint8_t>(passes);
        }
        activate_all(op.epilogue.activation, values);
        if (kOperands && op.epilogue.activates_first) multiply_and_add();
        P::of(values).store(args[Port::kY], sweep.at<P>(row, op.slices.y));
      });
}

// One thread a 32-bit word.
template <class T>
struct MaskWords {
  core::Op op;
  core::Args args;

  __host__ __device__ std::int64_t count() const {
    return core::mask_bytes(op.gate(), op.shape.rows(), op.shape.c) / 4;
  }

  __device__ void apply(std::int64_t word) const {
    const std::int64_t rows = op.shape.rows(), channels = op.shape.c;
    const core::Kinks kinks = op.activation().kinks();
    const auto blocked = [&](std::int64_t i) {
      return !kinks.inside(static_cast<float>(args.as<T>(Port::kY)[i]));
    };
    std::uint32_t bits = 0;
    if (op.gate() == core::Gate::kBits && word * 32 + 32 <= rows * channels) {
#pragma unroll
      for (int part = 0; part < 32 / kVector; ++part) {
        const auto y = Pack<T, kVector>::load(args[Port::kY], word * (32 / kVector) + part);
#pragma unroll
        for (int i = 0; i < kVector; ++i) bits |= (kinks.inside(y[i]) ? 1U : 0U) << (part * kVector + i);
      }
    } else if (op.gate() == core::Gate::kBits) {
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
  if (launch.op.kind == core::OpKind::kAdd) {
    tail.args[Port::kZ] = launch.args[Port::kY];
    tail.op.slices.z = launch.op.slices.y;
  }
  if (launch.op.kind == core::OpKind::kBias) tail.args[Port::kBias] = launch.args[Port::kBeta];
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    const bool adds = tail.args[Port::kZ] != nullptr, multiplies = launch.op.factor() != core::Factor::kNone;
    const auto quick = adds ? tail_kernel<P, true> : tail_kernel<P, false>;
    const auto general = adds || multiplies ? general_tail_kernel<P, true> : general_tail_kernel<P, false>;
    launch_sweep(launch.op.has_general_stages() ? general : quick, P::kSize, Direction::kReverse, tail);
  });
}

void launch_mask(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    start_each(launch, MaskWords<typename decltype(pack)::Scalar>{launch.op, launch.args});
  });
}

}  // namespace twinfuse::native
