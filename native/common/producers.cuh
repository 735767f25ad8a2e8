// A Producer's arithmetic, for a thread that keeps to one Pack of channels. Every kernel that runs the same
// transient op has to get the same bits, so they all take it from here.
#pragma once

#include "native/common/members.hpp"
#include "native/common/stages.cuh"

namespace twinfuse::native {

__device__ __forceinline__ float bn_applied(float dy, float x, float of_dy, float of_x, float constant) {
  return fmaf(dy, of_dy, fmaf(x, of_x, constant));
}

template <class T>
__device__ __forceinline__ float pivot_of(float beta) {
  return static_cast<float>(static_cast<T>(core::relu(beta)));
}

__device__ __forceinline__ float pivoted(float x, float scale, float bias, float pivot) {
  return core::relu(fmaf(x, scale, bias)) - pivot;
}

template <class P>
class BnApply {
  using Wide = Pack<float, P::kSize>;

 public:
  static constexpr bool kReadsX = true;

  __device__ BnApply(const Producer& producer, int pack)
      : of_dy_(Wide::load(producer.constants[0], pack)),
        of_x_(Wide::load(producer.constants[1], pack)),
        constant_(Wide::load(producer.constants[2], pack)) {}

  // An excited one is a plain one within an image, with that image's own coefficients.
  __device__ BnApply(const Producer& producer, int pack, int image, float per_pixel)
      : BnApply(producer, pack) {
    const unsigned place = image * (producer.channels / P::kSize) + pack;
    const P factor = P::load(producer.factor, place), pooled = P::load(producer.pooled, place);
    constant_ = Wide::of([&](int i) { return fmaf(of_dy_[i], pooled[i] * per_pixel, constant_[i]); });
    of_dy_ = Wide::of([&](int i) { return of_dy_[i] * factor[i]; });
  }

  __device__ __forceinline__ P operator()(const P& dy, const P& x) const {
    return P::of([&](int i) { return bn_applied(dy[i], x[i], of_dy_[i], of_x_[i], constant_[i]); });
  }

 private:
  Wide of_dy_, of_x_, constant_;
};

template <class P>
class PivotedTail {
  using Wide = Pack<float, P::kSize>;

 public:
  static constexpr bool kReadsX = false;

  // For each Pack, some thread has to write the pivots.
  __device__ PivotedTail(const Producer& producer, int pack, bool writes_pivots)
      : scale_(Wide::load(producer.constants[0], pack)), bias_(Wide::load(producer.constants[1], pack)) {
    const Wide beta = Wide::load(producer.constants[2], pack);
    pivot_ = Wide::of([&](int i) { return pivot_of<typename P::Scalar>(beta[i]); });
    if (writes_pivots && producer.pivot != nullptr) pivot_.store(producer.pivot, pack);
  }

  __device__ __forceinline__ P operator()(const P& x, const P& /*none*/) const {
    return P::of([&](int i) { return pivoted(x[i], scale_[i], bias_[i], pivot_[i]); });
  }

 private:
  Wide scale_, bias_, pivot_;
};

// An op's own prologue, in the same form.
template <class P>
class Normalize {
 public:
  static constexpr bool kReadsX = false;

  __device__ Normalize(const Launch& launch, int pack)
      : activation_(launch.op.prologue.activation),
        scale_(Wide::load(launch.args[Port::kScale], pack)),
        bias_(Wide::load(launch.args[Port::kBias], pack)) {}

  __device__ __forceinline__ P operator()(const P& x, const P& /*none*/) const {
    return normalized(x, scale_, bias_, activation_);
  }

 private:
  using Wide = Pack<float, P::kSize>;

  const core::ActivationStage& activation_;
  Wide scale_, bias_;
};

}  // namespace twinfuse::native
