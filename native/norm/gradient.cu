// The ReLU and batch norm gradients: one pass that sums, and one that writes.
#include "native/common/channel_sums.cuh"
#include "native/common/coefficients.cuh"
#include "ops/mask.hpp"

namespace twinfuse::native {
namespace {

using core::Gate;

// Reads dy through the op's gate, and x beside it if the op has an x.
template <class P, Gate kGate>
class GatedReader {
 public:
  struct Loaded {
    P dy, x;
    unsigned mask;
  };

  __device__ GatedReader(const Sweep& sweep, const Launch& launch) : sweep_(sweep), args_(launch.args) {
    if constexpr (kGate == Gate::kRecompute) {
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) {
        scale_[i] = channel_value(Port::kGamma, i) * channel_value(Port::kInvStd, i);
        beta_[i] = channel_value(Port::kBeta, i);
      }
    }
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) mean_[i] = channel_value(Port::kMean, i);
  }

  // Zero if the op has no such port.
  __device__ float channel_value(Port port, int i) const {
    return args_[port] == nullptr ? 0 : args_.template as<float>(port)[sweep_.pack() * P::kSize + i];
  }

  __device__ Loaded load(unsigned index) const {
    Loaded loaded{P::load(args_[Port::kDy], index), {}, 0};
    if (args_[Port::kX] != nullptr) loaded.x = P::load(args_[Port::kX], index);
    if constexpr (kGate == Gate::kBits) {
      const auto* bytes = args_.template as<std::uint8_t>(Port::kMask);
      loaded.mask = P::kSize == 8 ? bytes[index] : bytes[index / 8] >> (index % 8);
    } else if constexpr (kGate == Gate::kLegacyWords) {
      const std::int64_t first = core::mask_position(kGate, sweep_.rows, sweep_.packs * P::kSize,
                                                     index / sweep_.packs, sweep_.pack() * P::kSize);
      // Neighbouring channels take turns among four words.
      const std::uint32_t* words = args_.template as<std::uint32_t>(Port::kMask) + (first >> 5);
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) loaded.mask |= (~words[i % 4] >> ((first & 31) + i / 4) & 1U) << i;
    }
    return loaded;
  }

  __device__ float centred(const Loaded& loaded, int i) const { return loaded.x[i] - mean_[i]; }

  __device__ float gradient(const Loaded& loaded, int i) const {
    if constexpr (kGate == Gate::kNone) {
      return loaded.dy[i];
    } else if constexpr (kGate == Gate::kRecompute) {
      return fmaf(centred(loaded, i), scale_[i], beta_[i]) <= 0 ? 0 : loaded.dy[i];
    } else {
      return ((loaded.mask >> i) & 1U) != 0 ? loaded.dy[i] : 0;
    }
  }

 private:
  const Sweep& sweep_;
  const core::Args& args_;
  float mean_[P::kSize], scale_[P::kSize], beta_[P::kSize];
};

template <class P, Gate kGate>
__global__ void __launch_bounds__(gpu::kThreads, 2) sums_kernel(Sweep sweep, Launch launch) {
  float first[P::kSize] = {}, second[P::kSize] = {};
  if (sweep.active()) {
    const GatedReader<P, kGate> reader(sweep, launch);
    sweep.run([&](unsigned index) { return reader.load(index); },
              [&](const auto& loaded, unsigned /*index*/) {
#pragma unroll
                for (int i = 0; i < P::kSize; ++i) {
                  const float g = reader.gradient(loaded, i);
                  first[i] += g;
                  second[i] = fmaf(g, reader.centred(loaded, i), second[i]);
                }
              });
  }
  store_block_sums(sweep, first, second, launch.workspace);
}

template <class P, Gate kGate>
struct EpilogueInputs {
  typename GatedReader<P, kGate>::Loaded loaded;
  P old;
};

// dx = the gated dy [+ dx], and its sums.
template <class P, Gate kGate>
__global__ void __launch_bounds__(gpu::kThreads, 2) epilogue_kernel(Sweep sweep, Launch launch) {
  float first[P::kSize] = {}, second[P::kSize] = {};
  if (sweep.active()) {
    const GatedReader<P, kGate> reader(sweep, launch);
    void* const dx = launch.args[Port::kDx];
    sweep.run(
        [&](unsigned index) {
          return EpilogueInputs<P, kGate>{reader.load(index), launch.op.add ? P::load(dx, index) : P{}};
        },
        [&](EpilogueInputs<P, kGate> in, unsigned index) {
          P gated;
#pragma unroll
          for (int i = 0; i < P::kSize; ++i) {
            in.loaded.dy.set(i, in.loaded.dy[i] + in.old[i]);
            const float g = reader.gradient(in.loaded, i);
            gated.set(i, g);
            first[i] += g;
            second[i] = fmaf(g, reader.centred(in.loaded, i), second[i]);
          }
          gated.store(dx, index);
        });
  }
  if (launch.op.bn_sums) store_block_sums(sweep, first, second, launch.workspace);
}

struct WriteGradients {
  __device__ static void write(const Launch& launch, unsigned c, double2 total) {
    const auto at = [&](Port port) -> float& { return launch.args.as<float>(port)[c]; };
    const auto dbeta = static_cast<float>(total.x);
    at(Port::kDBeta) = dbeta;
    if (launch.op.kind == core::OpKind::kBiasGrad) return;
    const auto dgamma = static_cast<float>(total.y * at(Port::kInvStd));
    at(Port::kDGamma) = dgamma;
    if (launch.args[Port::kCoefDy] == nullptr) return;
    const Coefficients result = coefficients(at(Port::kGamma), at(Port::kMean), at(Port::kInvStd), dgamma,
                                             dbeta, static_cast<float>(launch.op.shape.rows()));
    at(Port::kCoefDy) = result.dy;
    at(Port::kCoefX) = result.x;
    at(Port::kCoefBias) = result.constant;
  }
};

template <class P, Gate kGate>
__global__ void __launch_bounds__(gpu::kThreads, 2) apply_kernel(Sweep sweep, Launch launch) {
  if (!sweep.active()) return;
  const core::Op& op = launch.op;
  const GatedReader<P, kGate> reader(sweep, launch);
  const bool uses_x = op.kind != core::OpKind::kReluGrad && op.mode == Mode::kTrain;
  Coefficients each[P::kSize];
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    const auto value = [&](Port port) { return reader.channel_value(port, i); };
    if (op.kind == core::OpKind::kBnApply) {
      each[i] = {value(Port::kCoefDy), value(Port::kCoefX), value(Port::kCoefBias)};
    } else if (op.kind == core::OpKind::kTailGrad) {
      each[i] = coefficients(value(Port::kGamma), value(Port::kMean), value(Port::kInvStd),
                             value(Port::kDGamma), value(Port::kDBeta), static_cast<float>(sweep.rows));
    } else {
      each[i] = {static_cast<float>(op.alpha1), 0, 0};
    }
  }
  sweep.run([&](unsigned index) { return reader.load(index); },
            [&](const auto& loaded, unsigned index) {
              P dx, dz;
#pragma unroll
              for (int i = 0; i < P::kSize; ++i) {
                const float g = reader.gradient(loaded, i);
                dz.set(i, g);
                dx.set(i, fmaf(g, each[i].dy, uses_x ? fmaf(loaded.x[i], each[i].x, each[i].constant) : 0));
              }
              dx.store(launch.args[Port::kDx], index);
              if (op.fork) dz.store(launch.args[Port::kDz], index);
            });
}

// Calls body(pack, gate) with both as types.
template <class Body>
void with_pack_and_gate(const core::Op& op, const Body& body) {
  with_pack(op, [&](auto pack) {
    switch (op.gate) {
      case Gate::kNone:
        return body(pack, std::integral_constant<Gate, Gate::kNone>{});
      case Gate::kRecompute:
        return body(pack, std::integral_constant<Gate, Gate::kRecompute>{});
      case Gate::kBits:
        return body(pack, std::integral_constant<Gate, Gate::kBits>{});
      case Gate::kLegacyWords:
        return body(pack, std::integral_constant<Gate, Gate::kLegacyWords>{});
    }
  });
}

}  // namespace

void finish_gradient_sums(const Launch& launch, unsigned blocks) {
  finish_sums<WriteGradients>(launch, blocks);
}

void launch_gradient_epilogue(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    const auto kernel =
        launch.op.has_mask() ? epilogue_kernel<P, Gate::kBits> : epilogue_kernel<P, Gate::kRecompute>;
    const unsigned blocks = launch_sweep(kernel, P::kSize, Direction::kReverse, launch);
    if (launch.op.bn_sums) finish_gradient_sums(launch, blocks);
  });
}

void launch_gradient_sums(const Launch& launch) {
  with_pack_and_gate(launch.op, [&](auto pack, auto gate) {
    using P = decltype(pack);
    finish_gradient_sums(
        launch, launch_sweep(sums_kernel<P, decltype(gate)::value>, P::kSize, Direction::kReverse, launch));
  });
}

void launch_gradient_apply(const Launch& launch) {
  const bool after_sums = launch.op.kind == core::OpKind::kTailGrad && launch.op.mode == Mode::kTrain;
  with_pack_and_gate(launch.op, [&](auto pack, auto gate) {
    using P = decltype(pack);
    launch_sweep(apply_kernel<P, decltype(gate)::value>, P::kSize,
                 after_sums ? Direction::kForward : Direction::kReverse, launch);
  });
}

}  // namespace twinfuse::native
