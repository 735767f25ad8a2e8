// The launches for a network's stem, in f16 and bf16. offer.cpp says which ops each one takes.
#pragma once

#include "native/kernels.hpp"

namespace twinfuse::native {

inline constexpr int kStemChannels = 4;  // The most that the input may have, and what it is padded to.
inline constexpr int kStemFilter = 7;    // The longest side of a filter.
inline constexpr int kStemStride = 2;    // The largest.
inline constexpr int kStemWindow = 3;    // The longest side of a pooling window.

std::size_t stem_forward_bytes(const core::Op& op, int multiprocessors);
void launch_stem_forward(const Launch& launch);

std::size_t stem_weight_gradient_bytes(const core::Op& op, const gpu::Hardware& hardware);
void launch_stem_weight_gradient(const Launch& launch);

void launch_stem_pool(const Launch& launch);
void launch_stem_pool_gradient(
    const Launch& launch);  // kTailGrad or kBnSums. Its workspace is partial_sum_bytes.

}  // namespace twinfuse::native
