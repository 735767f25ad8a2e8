// The ways to write a layer with batch norms as ops. All compute the same; they differ in what is fused.
#pragma once

#include <string>
#include <vector>

#include "network/layer_spec.hpp"

namespace twinfuse::layers {

// How one batch norm runs forward.
enum class Form {
  kCentred,    // Centred statistics, an f32 scale, and a tail op.
  kRawSums,    // The same from cuDNN's raw sums, which its convolutions can give.
  kHalfScale,  // Raw sums and an f16 scale, as fused op 5 needs in f16.
  kFolded,     // Applied, with its ReLU, on the next convolution's input, and never written out.
  kNorm,       // One norm op.
  kEpilogue,   // From running statistics, inside its own convolution, whose plain output is never written.
  kGram,       // Likewise in training, after a 1x1 convolution, from the products of that one's input.
};

// One setting for each knob. The first option of every knob makes the plain, unfused schedule.
class Schedule {
 public:
  // With `mixed` it leaves out cuDNN's raw sums and f16 scale, which have a range, and without it the forms
  // that only our own kernels can run. If `synchronized`, also those that have no place for an exchange.
  Schedule(const core::LayerSpec& layer, DType dtype, bool backward, bool mixed, bool synchronized = false);

  Form form(std::size_t unit) const;
  // Whether the next convolution's data gradient also takes this unit's ReLU gradient and BN sums.
  bool sums_in_data_grad(std::size_t unit) const { return values_[units_ + unit] != 0; }
  // How the last ReLU passes its decisions to backward.
  core::Gate last_gate() const;

  std::size_t knob_count() const { return values_.size(); }
  // This schedule with each other option of one knob.
  std::vector<Schedule> variants(std::size_t knob) const;

  const std::vector<int>& values() const { return values_; }
  // Changes nothing, and returns false, unless each value is an option of its knob.
  bool set_values(const std::vector<int>& values);
  std::string describe(const core::LayerSpec& layer) const;

 private:
  std::size_t units_;
  std::vector<std::vector<int>> options_;
  std::vector<int> values_;
};

}  // namespace twinfuse::layers
