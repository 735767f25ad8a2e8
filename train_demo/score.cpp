#include "train_demo/score.hpp"

#include <cmath>

#include "train_demo/classifier.hpp"
#include "train_demo/console.hpp"
#include "train_demo/errors.hpp"

namespace train {

void Score::add(std::span<const float> logits, std::size_t label) {
  ++images;
  const std::size_t best = predicted_class(logits);
  if (best == logits.size() || std::isinf(logits[best])) {
    ++non_finite;
    loss_sum = NAN;
    return;
  }
  double sum = 0;
  std::size_t ahead = 0;  // Of equal logits, the first comes first.
  for (std::size_t c = 0; c < logits.size(); ++c) {
    sum += std::exp(double{logits[c]} - logits[best]);
    ahead += logits[c] > logits[label] || (logits[c] == logits[label] && c < label) ? 1 : 0;
  }
  correct += ahead == 0 ? 1 : 0;
  in_top += ahead < kTop ? 1 : 0;
  loss_sum += std::log(sum) + logits[best] - logits[label];
}

Score& Score::operator+=(const Score& other) {
  images += other.images;
  correct += other.correct;
  in_top += other.in_top;
  non_finite += other.non_finite;
  loss_sum += other.loss_sum;
  return *this;
}

double Score::mean(double sum) const {
  if (images == 0) refuse("None of the test images can be read.");
  return sum / static_cast<double>(images);
}

std::string Score::describe(std::size_t classes) const {
  return text(fixed(100 * accuracy(), 2), "% (",
              classes > kTop ? text("top-5 ", fixed(100 * top_accuracy(), 2), "%, ") : "", "loss ",
              fixed(loss(), 4), ")");
}

}  // namespace train
