// A layer's results in f64, and how far from them a right computation in the spec's type may be.
#pragma once

#include <map>
#include <vector>

#include "twinfuse/verify.hpp"

namespace twinfuse::api {

class Oracle {
 public:
  // `inputs` are already rounded to the spec's type, and outlive this.
  Oracle(const Spec& spec, const TensorFile& inputs);

  const TensorFile& results() const { return right_; }
  // One verdict for each of `results`, which are some of the oracle's, with as many elements.
  std::vector<TensorError> judge(const TensorFile& results, bool tf32_allowed);
  // The norm of the difference between two versions of a result, on the scale of that result's errors.
  double distance(const std::string& name, const HostTensor& one, const HostTensor& other) const;

 private:
  using Errors = std::map<std::string, double>;

  struct Sizes {
    std::int64_t longest_sum = 1;
    // Elements of the smallest activation that a ReLU or a max pool decides on after rounding. Zero if none.
    std::int64_t smallest_gated = 0;
    bool convolves = false;
  };

  static Sizes measure(const Spec& spec);
  double limit(const std::string& name, double plain_error, DType precision) const;
  std::size_t run_budget(const HostTensor& result) const;
  const Errors& plain_errors(DType precision, std::size_t run);
  Errors perturbed_errors(DType precision, std::size_t run) const;
  Errors errors_of_plain_run(DType precision, const TensorFile& inputs, const TensorFile& right) const;
  TensorFile run_in(DType dtype, const TensorFile& inputs) const;

  Context cpu_;
  Spec spec_;
  const TensorFile& inputs_;
  Sizes sizes_;
  TensorFile right_;
  std::map<DType, std::vector<Errors>> plain_runs_;
};

}  // namespace twinfuse::api
