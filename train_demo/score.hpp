// How well a model classifies a set of images.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace train {

struct Score {
  static constexpr std::size_t kTop = 5;

  std::int64_t images = 0;  // Those that could be read.
  std::int64_t correct = 0;
  std::int64_t in_top = 0;      // Whose class is among the kTop likeliest.
  std::int64_t non_finite = 0;  // Whose outputs have a NaN or an infinite maximum.
  double loss_sum = 0;          // Of the cross-entropy, without label smoothing.

  void add(std::span<const float> logits, std::size_t label);
  Score& operator+=(const Score& other);
  // These refuse a score of no images.
  double accuracy() const { return mean(static_cast<double>(correct)); }
  double top_accuracy() const { return mean(static_cast<double>(in_top)); }
  double loss() const { return mean(loss_sum); }
  // Such as "88.20% (top-5 99.90%, loss 0.3312)". With five classes or fewer, top-5 says nothing and is left
  // out.
  std::string describe(std::size_t classes) const;

 private:
  double mean(double sum) const;
};

}  // namespace train
