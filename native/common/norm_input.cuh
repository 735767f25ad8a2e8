// What a gradient kernel recomputes from a batch norm's input x.
#pragma once

#include "native/common/pack.cuh"

namespace twinfuse::native {

// For a thread's kWidth channels.
template <int kWidth>
class NormInput {
 public:
  using Wide = Pack<float, kWidth>;

  // load(port) gives their values in a port.
  template <class Load>
  __device__ explicit NormInput(const Load& load) : mean_(load(Port::kMean)), beta_(load(Port::kBeta)) {
    const Wide gamma = load(Port::kGamma), invstd = load(Port::kInvStd);
    scale_ = Wide::of([&](int c) { return gamma[c] * invstd[c]; });
  }

  __device__ float scale(int c) const { return scale_[c]; }
  __device__ float centred(float x, int c) const { return x - mean_[c]; }
  // What the activation was applied to.
  __device__ float normalized(float x, int c) const { return fmaf(centred(x, c), scale_[c], beta_[c]); }

 private:
  Wide mean_, beta_, scale_;
};

}  // namespace twinfuse::native
