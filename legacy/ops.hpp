// One function, and one file, for each op. graph/ has the same files.
#pragma once

#include "gpu/cudnn.hpp"

namespace twinfuse::legacy {

using core::Op;
using core::Port;
using gpu::CudnnPtr;

core::Offer conv_forward(const CudnnPtr& cudnn, const Op& op, bool deterministic);
core::Offer conv_bias(const CudnnPtr& cudnn, const Op& op);
core::Offer weight_grad(const CudnnPtr& cudnn, const Op& op, bool deterministic);
core::Offer data_grad(const CudnnPtr& cudnn, const Op& op, bool deterministic);
core::Offer finalize(const CudnnPtr& cudnn, const Op& op);
core::Offer tail(const CudnnPtr& cudnn, const Op& op);
core::Offer norm(const CudnnPtr& cudnn, const Op& op);
core::Offer tail_grad(const CudnnPtr& cudnn, const Op& op);
core::Offer copy(const CudnnPtr& cudnn, const Op& op);
core::Offer activation_grad(const CudnnPtr& cudnn, const Op& op);
core::Offer shuffle(const CudnnPtr& cudnn, const Op& op);
core::Offer pooling(const CudnnPtr& cudnn, const Op& op);  // Max and average, in both directions.

}  // namespace twinfuse::legacy
