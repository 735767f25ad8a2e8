// What a thread does with its part of a finished tile: one Pack of channels, in every eighth row.
#pragma once

#include "native/common/channel_sums.cuh"
#include "native/common/long_sums.cuh"
#include "native/common/norm_input.cuh"
#include "native/common/stages.cuh"
#include "native/conv/pointwise/layout.hpp"

namespace twinfuse::native::pointwise {

inline constexpr int kOwnRows = Convolution::kWarpRows / 8;
using Values = float[kOwnRows][kVector];

template <int kFirst = 0, class Body>
__device__ __forceinline__ void with_epilogue_activation(Activation function, const Body& body) {
  constexpr Activation kOwn = kEpilogueActivations[kFirst];
  if (function == kOwn) return body(std::integral_constant<Activation, kOwn>{});
  if constexpr (kFirst + 1 < sizeof(kEpilogueActivations) / sizeof(Activation))
    with_epilogue_activation<kFirst + 1>(function, body);
}

// begin() asks for a tile's operands ahead of its products, and finish() stores it.
template <class T>
class Epilogue {
 public:
  using P = Pack<T, kVector>;
  using Wide = Pack<float, kVector>;

  __device__ Epilogue(const Convolution& conv, const Launch& launch, int pack)
      : conv_(conv), launch_(launch), pack_(min(pack, conv.result.packs - 1)), has_pack_(pack == pack_) {}

  __device__ Wide constants(Port port, double absent = 0) const {
    const void* const data = launch_.args[port];
    return data != nullptr ? Wide::load(data, pack_)
                           : Wide::of([&](int) { return static_cast<float>(absent); });
  }

 protected:
  __device__ bool exists(int i) const { return has_pack_ && first_row_ + 8 * i < conv_.rows; }
  __device__ int row(int i) const { return min(first_row_ + 8 * i, conv_.rows - 1); }
  __device__ std::uint8_t& mask(int i) const {
    return launch_.args.template as<std::uint8_t>(Port::kMask)[1U * row(i) * conv_.result.packs + pack_];
  }

  // Leaves `to` as it is if the op has no such tensor.
  __device__ __forceinline__ void load(const Matrix& from, P (&to)[kOwnRows]) const {
    if (from.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) to[i] = P::load(from.data, from.at(row(i), pack_));
  }

  __device__ __forceinline__ void begin(int first_row) {
    first_row_ = first_row;
    load(conv_.addend, addends_);
  }

  __device__ __forceinline__ void add_to(Values& values) const {
    if (conv_.addend.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kOwnRows * kVector; ++i)
      values[i / kVector][i % kVector] += addends_[i / kVector][i % kVector];
  }

  __device__ __forceinline__ void store(int i, const P& values) const {
    if (exists(i)) values.store(conv_.result.data, conv_.result.at(first_row_ + 8 * i, pack_));
  }

  // A warp's sums, as row `summer` of the workspace.
  template <class Sums>
  __device__ __forceinline__ void store_sums(const Sums (&sums)[kVector], int summer) const {
    if (!launch_.op.epilogue.bn_sums && launch_.op.epilogue.moments == core::Moments::kNone) return;
    auto* const row = static_cast<double2*>(launch_.workspace) + summer * conv_.columns;
    store_warp_sums<32 - 4>(sums, has_pack_ ? row + pack_ * kVector : nullptr);
  }

  const Convolution& conv_;
  const Launch& launch_;
  int pack_;
  bool has_pack_;
  int first_row_ = 0;
  P addends_[kOwnRows] = {};
};

// [add +] statistics. It also serves a prologue without them.
template <class T>
class StatisticsEpilogue : public Epilogue<T> {
  using Base = Epilogue<T>;
  using typename Base::P;

 public:
  static constexpr bool kHasPrologue = true, kHasCorrection = false;

  using Base::Base;
  using Base::begin;

  __device__ __forceinline__ void finish(Values& values) {
    this->add_to(values);
    P stored[kOwnRows];
    int count = 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      stored[i] = P::of(values[i]);
      this->store(i, stored[i]);
      count += int{this->exists(i)};
    }
    statistics_.add(stored, count);
  }

  __device__ __forceinline__ void end(int summer) {
    double2 sums[kVector];
    statistics_.total(sums);
    this->store_sums(sums, summer);
  }

 private:
  LongSums<P> statistics_;
};

// Scale, bias, a factor for each image, a residual, an activation and its mask.
template <class T>
class AffineEpilogue : public Epilogue<T> {
  using Base = Epilogue<T>;
  using typename Base::P;
  using typename Base::Wide;

 public:
  static constexpr bool kHasPrologue = false, kHasCorrection = false;

  using Base::Base;

  __device__ __forceinline__ void begin(int first_row) {
    Base::begin(first_row);
    const T* const factors = this->launch_.args.template as<T>(Port::kFactor);
    if (factors == nullptr) return;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) factors_[i] = factors[this->conv_.pixels.quotient(this->row(i))];
  }

  __device__ __forceinline__ void finish(Values& values) {
    const core::Op& op = this->launch_.op;
    const bool multiplies = op.epilogue.factor != core::Factor::kNone;
#pragma unroll
    for (int i = 0; i < kOwnRows * kVector; ++i) {
      const int row = i / kVector, c = i % kVector;
      values[row][c] =
          fmaf(fmaf(values[row][c], scale_[c], bias_[c]), multiplies ? static_cast<float>(factors_[row]) : 1,
               fmaf(this->addends_[row][c], z_scale_[c], z_bias_[c]));
    }
    P stored[kOwnRows];
    with_epilogue_activation(op.epilogue.activation.function, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i)
        stored[i] = P::of(
            [&](int c) { return core::activate(decltype(function)::value, 0.0F, values[i][c], true).value; });
    });
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) this->store(i, stored[i]);
    if (!op.has_mask()) return;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const std::uint8_t bits = nonzero_bits(stored[i]);
      if (this->exists(i)) this->mask(i) = bits;
    }
  }

  __device__ void end(int /*summer*/) const {}

 private:
  // Adding 0x7fff to a magnitude carries into its sign, unless it is zero.
  __device__ static std::uint8_t nonzero_bits(const P& pack) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      bits |= (((pack.values[i] & 0x7fff7fffU) + 0x7fff7fffU) & 0x80008000U) >> (15 - 2 * i);
    return static_cast<std::uint8_t>(bits | bits >> 15);
  }

  Wide scale_ = this->constants(Port::kScale, this->launch_.op.epilogue.alpha),
       bias_ = this->constants(this->launch_.args[Port::kBias] != nullptr ? Port::kBias : Port::kBeta),
       z_scale_ = this->constants(Port::kZScale, this->launch_.op.epilogue.residual_alpha),
       z_bias_ = this->constants(Port::kZBias);
  T factors_[kOwnRows] = {};
};

// Adding to dx, a gate, and a norm's sums.
template <class T>
class GradientEpilogue : public Epilogue<T> {
  using Base = Epilogue<T>;
  using typename Base::P;

 public:
  static constexpr bool kHasPrologue = false, kHasCorrection = true;

  __device__ GradientEpilogue(const Convolution& conv, const Launch& launch, int pack)
      : Base(conv, launch, pack), norm_([this](Port port) { return this->constants(port); }) {}

  __device__ __forceinline__ void begin(int first_row) {
    Base::begin(first_row);
    this->load(this->conv_.x, x_);
    if (!this->launch_.op.has_mask()) return;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) bits_[i] = this->mask(i);
  }

  __device__ __forceinline__ void finish(Values& values) {
    const core::Op& op = this->launch_.op;
    this->add_to(values);
    if (op.has_mask()) {
#pragma unroll
      for (int i = 0; i < kOwnRows * kVector; ++i) {
        if ((bits_[i / kVector] >> i % kVector & 1U) == 0) values[i / kVector][i % kVector] = 0;
      }
    } else {
      with_epilogue_activation(op.epilogue.activation.function,
                               [&](auto function) { gate<decltype(function)::value>(values); });
    }
    P stored[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      stored[i] = this->exists(i) ? P::of(values[i]) : P{};
      this->store(i, stored[i]);
    }
    if (!op.epilogue.bn_sums) return;
#pragma unroll
    for (int c = 0; c < kVector; ++c) {
      float2 own{};  // A tile is summed first, which keeps the f32 chains short.
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i)
        own = {own.x + stored[i][c], fmaf(stored[i][c], norm_.centred(x_[i][c], c), own.y)};
      totals_[c] = {totals_[c].x + own.x, totals_[c].y + own.y};
    }
  }

  __device__ __forceinline__ void end(int summer) const { this->store_sums(totals_, summer); }

 private:
  template <Activation kFunction>
  __device__ __forceinline__ void gate(Values& values) const {
#pragma unroll
    for (int i = 0; i < kOwnRows * kVector; ++i) {
      const int row = i / kVector, c = i % kVector;
      const float u = norm_.normalized(x_[row][c], c);
      const bool inside = core::kinks_of(kFunction, 0).inside(u);
      values[row][c] =
          core::chain(values[row][c], core::activate(kFunction, 0.0F, u, inside).derivative, inside);
    }
  }

  NormInput<kVector> norm_;
  P x_[kOwnRows] = {};
  unsigned bits_[kOwnRows] = {};
  float2 totals_[kVector] = {};
};

}  // namespace twinfuse::native::pointwise
