// What the gradient kernels read dy through: the op's prologue, with x beside it if the op has an x.
#pragma once

#include "native/common/stages.cuh"
#include "ops/mask.hpp"

namespace twinfuse::native {

// For a ReLU or nothing, on dense tensors.
template <class P, core::Gate kGate>
class GatedReader {
 public:
  using Packed = P;
  static constexpr unsigned kInFlight = 4;

  struct Loaded {
    P dy, x;
    unsigned mask;
  };

  __device__ GatedReader(const Sweep& sweep, const Launch& launch) : sweep_(sweep), args_(launch.args) {
    if constexpr (kGate == core::Gate::kRecompute) {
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

  __device__ unsigned place(const core::Slice& /*slice*/, unsigned index) const { return index; }

  __device__ Loaded load(unsigned index) const {
    Loaded loaded{P::load(args_[Port::kDy], index), {}, 0};
    if (args_[Port::kX] != nullptr) loaded.x = P::load(args_[Port::kX], index);
    loaded.mask = mask_bits(kGate, index);
    return loaded;
  }

  __device__ float centred(const Loaded& loaded, int i) const { return loaded.x[i] - mean_[i]; }

  // `g` becomes dy after the prologue. Returns it as the fork has it.
  __device__ P gradient(const Loaded& loaded, float (&g)[P::kSize]) const {
    P forked;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      const bool passes =
          kGate == core::Gate::kRecompute ? !(recomputed(loaded, i) <= 0) : (loaded.mask >> i & 1U) != 0;
      g[i] = kGate == core::Gate::kNone || passes ? loaded.dy[i] : 0;
      forked.set(i, g[i]);
    }
    return forked;
  }

 protected:
  __device__ float recomputed(const Loaded& loaded, int i) const {
    return fmaf(centred(loaded, i), scale_[i], beta_[i]);
  }

  // The lowest is that of the Pack's first channel.
  __device__ __forceinline__ unsigned mask_bits(core::Gate gate, unsigned index) const {
    unsigned bits = 0;
    if (gate == core::Gate::kBits) {
      const auto* bytes = args_.template as<std::uint8_t>(Port::kMask);
      bits = P::kSize == 8 ? bytes[index] : bytes[index / 8] >> (index % 8);
    } else if (gate == core::Gate::kLegacyWords) {
      const std::int64_t first = core::mask_position(gate, sweep_.rows, sweep_.packs * P::kSize,
                                                     index / sweep_.packs, sweep_.pack() * P::kSize);
      // Neighbouring channels take turns among four words.
      const std::uint32_t* words = args_.template as<std::uint32_t>(Port::kMask) + (first >> 5);
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) bits |= (~words[i % 4] >> ((first & 31) + i / 4) & 1U) << i;
    }
    return bits;
  }

  const Sweep& sweep_;
  const core::Args& args_;

 private:
  float mean_[P::kSize], scale_[P::kSize], beta_[P::kSize];
};

// For any activation and gate, a factor, and slices.
template <class P>
class GeneralReader : public GatedReader<P, core::Gate::kRecompute> {
  using Base = GatedReader<P, core::Gate::kRecompute>;

 public:
  static constexpr unsigned kInFlight = 2;

  struct Loaded : Base::Loaded {
    P u, factor;
  };

  __device__ GeneralReader(const Sweep& sweep, const Launch& launch)
      : Base(sweep, launch), op_(launch.op), stage_(launch.op.activation()), factors_(sweep, launch) {}

  __device__ unsigned place(const core::Slice& slice, unsigned index) const {
    return this->sweep_.template place<P>(slice, index);
  }

  __device__ Loaded load(unsigned index) const {
    const auto at = [&](Port port, const core::Slice& slice) {
      return this->args_[port] != nullptr ? P::load(this->args_[port], place(slice, index)) : P{};
    };
    return {{at(Port::kDy, op_.slices.dy), at(Port::kX, op_.slices.x), this->mask_bits(stage_.gate, index)},
            at(Port::kU, {}),
            factors_.load(index)};
  }

  __device__ P gradient(const Loaded& loaded, float (&g)[P::kSize]) const {
    float u[P::kSize];
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      g[i] = loaded.dy[i];
      u[i] = stage_.gate == core::Gate::kRecompute ? this->recomputed(loaded, i) : loaded.u[i];
    }
    chain_all(stage_, u, loaded.mask, g);
    const P forked = round_all<P>(g);
    if (op_.factor() == core::Factor::kNone) return forked;
    factors_.multiply(loaded.factor, g);
    round_all<P>(g);
    return forked;
  }

 private:
  const core::Op& op_;
  core::ActivationStage stage_;
  Factors<P> factors_;
};

}  // namespace twinfuse::native
