#include "train_demo/ranks/buckets.hpp"

#include <algorithm>
#include <map>

namespace train {
namespace {

// Only the last bucket's sum is not hidden behind the backward pass, so even a small model gets several.
constexpr std::ptrdiff_t kBucketsWanted = 8;
constexpr std::ptrdiff_t kSmallestBucketBytes = 32 << 10;
constexpr std::ptrdiff_t kLargestBucketBytes = 25 << 20;

std::ptrdiff_t bytes_of(const twinfuse::TensorView& view) {
  if (view.data == nullptr) return 0;
  return twinfuse::element_count(view.shape) * static_cast<std::ptrdiff_t>(twinfuse::size_of(view.dtype));
}

}  // namespace

GradientBuckets::GradientBuckets(std::span<const twinfuse::TensorView> gradients, Reducer& reducer)
    : reducer_(reducer), ready_(gradients.size()) {
  std::ptrdiff_t total = 0;
  for (const twinfuse::TensorView& gradient : gradients) total += bytes_of(gradient);
  const std::ptrdiff_t full = std::clamp(total / kBucketsWanted, kSmallestBucketBytes, kLargestBucketBytes);

  std::map<twinfuse::DType, Bucket> open;
  for (std::size_t position = gradients.size(); position-- > 0;) {
    const twinfuse::TensorView& gradient = gradients[position];
    if (gradient.data == nullptr) continue;
    auto* const begin = static_cast<std::byte*>(gradient.data);
    Bucket& bucket =
        open.try_emplace(gradient.dtype, Bucket{.dtype = gradient.dtype, .end = begin + bytes_of(gradient)})
            .first->second;
    bucket.begin = begin;
    bucket.positions.push_back(position);
    if (bucket.end - bucket.begin >= full)
      buckets_.push_back(std::move(open.extract(gradient.dtype).mapped()));
  }
  for (auto& [dtype, bucket] : open) buckets_.push_back(std::move(bucket));
}

void GradientBuckets::begin_pass() {
  ready_.assign(ready_.size(), false);
  started_ = 0;
}

void GradientBuckets::on_gradient(std::size_t position) {
  ready_[position] = true;
  for (; started_ < buckets_.size(); ++started_) {
    const Bucket& next = buckets_[started_];
    if (!std::ranges::all_of(next.positions, [this](std::size_t each) -> bool { return ready_[each]; }))
      return;
    reducer_.start_sum(next.begin, (next.end - next.begin) / twinfuse::size_of(next.dtype), next.dtype);
  }
}

}  // namespace train
