// A layer's results in f64, and how far from them a right computation in the spec's type may be.
#pragma once

#include <map>
#include <vector>

#include "verify/plain_runs.hpp"

namespace twinfuse::api {

class LayerJudge {
 public:
  // `inputs` are already rounded to the spec's type, and outlive this.
  LayerJudge(const Spec& spec, const TensorFile& inputs);

  const TensorFile& results() const { return right_; }
  // Runs the layer there, and gives a verdict on each of its results.
  BackendCheck judge(const Context& context, bool compare_ops, bool tf32_allowed);
  // The same for results that were computed elsewhere: some of the oracle's, with as many elements. Their
  // ReLUs' decisions are not known, so gradients get a wider limit.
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

  // What one set of results is held against.
  struct Standard {
    DType precision;
    bool cudnn_forms = false;       // Statistics, scales and biases may be as coarse as the activations.
    double residue = 0;             // See Executable::residue.
    LayerDecisions decisions = {};  // That every run follows, unless there are none.
    TensorFile right = {};
    std::vector<Errors> plain_runs = {};
  };

  static Sizes measure(const Spec& spec);
  DType precision(bool tf32_allowed) const;
  double rounding(DType precision) const;
  std::vector<TensorError> judge(const TensorFile& results, Standard& standard,
                                 const std::function<double(const std::string&)>& allowance);
  std::size_t run_budget(const HostTensor& result) const;
  const Errors& plain_errors(Standard& standard, std::size_t run);
  Errors perturbed_errors(const Standard& standard, std::size_t run);
  Errors errors_of_plain_run(const Standard& standard, const TensorFile& inputs, const TensorFile& right,
                             const layers::Executable::Tracer& tracer);

  PlainRuns runs_;
  Spec spec_;
  const TensorFile& inputs_;
  Sizes sizes_;
  TensorFile right_;
};

}  // namespace twinfuse::api
