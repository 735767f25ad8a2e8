#pragma once

#include "gpu/cublas_lt.hpp"
#include "gpu/hardware.hpp"
#include "ops/backend.hpp"

namespace twinfuse::native {

// A plain 1x1 convolution, or one of its gradients, as a matrix product. The op has no fusion but `add`.
core::Offer offer_gemm(const std::shared_ptr<const gpu::CublasLt>& cublas, const core::Op& op);

// For kProducts.
core::Candidate sliced_product(const std::shared_ptr<const gpu::CublasLt>& cublas, const core::Op& op,
                               const gpu::Hardware& hardware);

}  // namespace twinfuse::native
