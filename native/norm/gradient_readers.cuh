// What the gradient kernels read dy through: the op's prologue, with x beside it if the op has an x.
#pragma once

#include "native/common/stages.cuh"
#include "ops/mask.hpp"

namespace twinfuse::native {

// For a ReLU or nothing.
template <class P, core::Gate kGate>
class GatedReader {
 public:
  using Packed = P;
  static constexpr unsigned kInFlight = 4;

  struct Loaded {
    P dy, x;
    unsigned mask;
  };

  __device__ GatedReader(const Sweep& sweep, const Launch& launch) : sweep_(sweep), launch_(launch) {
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
    const float* const values = launch_.args.template as<float>(port);
    return values == nullptr ? 0 : values[sweep_.pack() * P::kSize + i];
  }

  __device__ __forceinline__ Loaded load(unsigned row) const {
    return {fetch(Port::kDy, row, launch_.op.slices.dy), fetch(Port::kX, row, launch_.op.slices.x),
            mask_bits(kGate, row)};
  }

  __device__ float centred(const Loaded& loaded, int i) const { return loaded.x[i] - mean_[i]; }

  // `g` becomes dy after the prologue. Returns it as the fork has it.
  __device__ __forceinline__ P gradient(const Loaded& loaded, unsigned /*row*/, float (&g)[P::kSize]) const {
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      const bool passes =
          kGate == core::Gate::kRecompute ? !(recomputed(loaded, i) <= 0) : (loaded.mask >> i & 1U) != 0;
      g[i] = kGate == core::Gate::kNone || passes ? loaded.dy[i] : 0;
    }
    return P::of(g);
  }

 protected:
  __device__ __forceinline__ P fetch(Port port, unsigned row, const core::Slice& slice) const {
    const void* const data = launch_.args[port];
    return port == Port::kDy || data != nullptr ? P::load(data, sweep_.template at<P>(row, slice)) : P{};
  }

  __device__ float recomputed(const Loaded& loaded, int i) const {
    return fmaf(centred(loaded, i), scale_[i], beta_[i]);
  }

  // The lowest is that of the Pack's first channel.
  __device__ __forceinline__ unsigned mask_bits(core::Gate gate, unsigned row) const {
    unsigned bits = 0;
    if (gate == core::Gate::kBits) {
      const auto* bytes = launch_.args.template as<std::uint8_t>(Port::kMask);
      const unsigned index = sweep_.template at<P>(row);
      bits = P::kSize == 8 ? bytes[index] : bytes[index / 8] >> (index % 8);
    } else if (gate == core::Gate::kLegacyWords) {
      const std::int64_t first =
          core::mask_position(gate, sweep_.rows, sweep_.packs * P::kSize, row, sweep_.pack() * P::kSize);
      // Neighbouring channels take turns among four words.
      const std::uint32_t* words = launch_.args.template as<std::uint32_t>(Port::kMask) + (first >> 5);
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) bits |= (~words[i % 4] >> ((first & 31) + i / 4) & 1U) << i;
    }
    return bits;
  }

  const Sweep& sweep_;
  const Launch& launch_;

 private:
  float mean_[P::kSize], scale_[P::kSize], beta_[P::kSize];
};

// For any activation that is recomputed.
template <class P>
class RecomputingReader : public GatedReader<P, core::Gate::kRecompute> {
  using Base = GatedReader<P, core::Gate::kRecompute>;

 public:
  using Base::Base;

  __device__ __forceinline__ P gradient(const typename Base::Loaded& loaded, unsigned /*row*/,
                                        float (&g)[P::kSize]) const {
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) g[i] = loaded.dy[i];
    gate(loaded, g);
    return round_all<P>(g);
  }

 protected:
  __device__ __forceinline__ void gate(const typename Base::Loaded& loaded, float (&g)[P::kSize]) const {
    float u[P::kSize];
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) u[i] = this->recomputed(loaded, i);
    chain_all(this->launch_.op.activation().with(core::Gate::kRecompute), u, 0, g);
  }
};

// For Prologue::excited, before no activation or one that is recomputed.
template <class P>
class ExcitedReader : public RecomputingReader<P> {
  using Base = RecomputingReader<P>;

 public:
  static constexpr unsigned kInFlight = 3;

  struct Loaded : Base::Loaded {
    P factor, pooled;
  };

  using Base::Base;

  __device__ __forceinline__ Loaded load(unsigned row) const {
    const unsigned image = this->sweep_.pixels.quotient(row);
    return {Base::load(row), P::load(this->launch_.args[Port::kFactor], this->sweep_.template at<P>(image)),
            P::load(this->launch_.args[Port::kZ], this->sweep_.template at<P>(image))};
  }

  __device__ __forceinline__ P gradient(const Loaded& loaded, unsigned /*row*/, float (&g)[P::kSize]) const {
    if (this->launch_.op.kind == core::OpKind::kBnApply) {
#pragma unroll
      for (int i = 0; i < P::kSize; ++i)
        g[i] = fmaf(loaded.dy[i], loaded.factor[i], loaded.pooled[i] * per_pixel_);
    } else {
      const P product = P::of([&](int i) { return loaded.dy[i] * loaded.factor[i]; }),
              share = P::of([&](int i) { return loaded.pooled[i] * per_pixel_; });
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) g[i] = product[i] + share[i];
      round_all<P>(g);
    }
    this->gate(loaded, g);
    return this->launch_.op.kind == core::OpKind::kBnApply ? P{} : round_all<P>(g);
  }

 private:
  float per_pixel_ = 1 / static_cast<float>(this->sweep_.pixels.value());
};

// For any activation and gate, and a factor.
template <class P>
class GeneralReader : public GatedReader<P, core::Gate::kRecompute> {
  using Base = GatedReader<P, core::Gate::kRecompute>;

 public:
  static constexpr unsigned kInFlight = 3;

  struct Loaded : Base::Loaded {
    typename Factors<P>::Loaded factor;  // With u in `each`, if that is free.
  };

  __device__ GeneralReader(const Sweep& sweep, const Launch& launch)
      : Base(sweep, launch), stage_(launch.op.activation()), factors_(sweep, launch) {}

  __device__ __forceinline__ Loaded load(unsigned row) const {
    Loaded loaded{Base::load(row), factors_.load(row, this->launch_.args[Port::kU])};
    loaded.mask = this->mask_bits(stage_.gate, row);
    return loaded;
  }

  __device__ __forceinline__ P gradient(const Loaded& loaded, unsigned row, float (&g)[P::kSize]) const {
    const P input = factors_.has_each() ? this->fetch(Port::kU, row, {}) : loaded.factor.each;
    float u[P::kSize];
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      g[i] = loaded.dy[i];
      u[i] = stage_.gate == core::Gate::kRecompute ? this->recomputed(loaded, i) : input[i];
    }
    chain_all(stage_, u, loaded.mask, g);
    const P forked = round_all<P>(g);
    if (this->launch_.op.factor() == core::Factor::kNone) return forked;
    factors_.multiply(loaded.factor, g);
    round_all<P>(g);
    return forked;
  }

 private:
  core::ActivationStage stage_;
  Factors<P> factors_;
};

// One thread's sums of g and of g * (x - mean).
template <int kWidth>
struct GradientSums {
  float first[kWidth] = {}, second[kWidth] = {};

  // Returns the gradient as Reader::gradient does.
  template <class Reader>
  __device__ __forceinline__ auto add(const Reader& reader, const typename Reader::Loaded& loaded,
                                      unsigned row) {
    float g[kWidth];
    const auto gated = reader.gradient(loaded, row, g);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      first[i] += g[i];
      second[i] = fmaf(g[i], reader.centred(loaded, i), second[i]);
    }
    return gated;
  }
};

}  // namespace twinfuse::native
