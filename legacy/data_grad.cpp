// Data gradient [+ add]. cudnnFusedOps has no op for it.
#include "legacy/classic.hpp"

namespace twinfuse::legacy {

core::Offer data_grad(const CudnnPtr& cudnn, const Op& op, bool deterministic) {
  if (op.epilogue.bn_sums) return core::refuse("cudnnConvolutionBackwardData cannot take BN sums");
  if (op.has_mask()) return core::refuse("cudnnConvolutionBackwardData cannot apply a mask");
  core::Offer offer;
  add_classic(cudnn, op, deterministic, offer);
  return offer;
}

}  // namespace twinfuse::legacy
