// A planned layer with all its tensors, which a test reads and writes as doubles by name.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "network/terminals.hpp"
#include "twinfuse/twinfuse.hpp"

namespace twinfuse::test {

inline Context reference_context() {
  return Context({.backend = BackendChoice::kReference, .cache_directory = ""});
}

using Values = std::vector<double>;

// The norm of the difference over the norm of `right`. NaN if either has one.
double relative_error(const Values& values, const Values& right);

// The message of the Error that `action` throws; the test fails unless it throws one with that code.
std::string error_of(ErrorCode code, const std::function<void()>& action);

class Rig {
 public:
  // The tensors have the names that tensor files give them. Inputs start as
  // generate_inputs has them.
  Rig(Context context, const std::string& spec, const PlanOptions& options = {});
  Rig(Context context, const Spec& spec, const PlanOptions& options);

  Values get(const std::string& name) const;
  void set(const std::string& name, const Values& values);
  void set(const std::string& name, const std::function<double(std::size_t)>& value_at);
  void fill(const std::string& name, double value);
  // Takes the values of another rig's inputs and parameters, so that the two differ only in how they compute.
  void copy_inputs(const Rig& other);
  // Every output and gradient, and the running statistics.
  std::map<std::string, Values> results() const;

  // Ready to be changed and passed to plan().
  ForwardArgs forward_args() const;
  BackwardArgs backward_args() const;
  void forward(bool check = false) const;
  void backward(bool check = false) const;

  const Plan& plan() const { return plan_; }
  std::vector<TensorView> parameters, gradients;

 private:
  TensorView add(const std::string& name, const Shape& shape, DType dtype);
  TensorView view(const std::string& name) const;

  Context context_;
  Plan plan_;
  Buffer saved_, workspace_;
  std::vector<Buffer> buffers_;
  std::map<std::string, TensorView> views_;
  std::vector<std::string> inputs_, results_;
  std::shared_ptr<const core::TerminalViews> activations_;
};

}  // namespace twinfuse::test
