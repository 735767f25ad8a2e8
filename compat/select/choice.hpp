// What runs an op: one plan, or the op's decomposition with a choice for each part.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/backend.hpp"
#include "ops/program.hpp"
#include "ops/range_guard.hpp"
#include "twinfuse/report.hpp"

namespace twinfuse::compat {

// Who may run an op, and how the best is told.
struct Policy {
  std::string own = {};  // That backend's fused form, then its other calls, then the helper. Empty mixes all.
  bool tune = false;
  bool compile = true;  // False passes over the candidates that compile.
  bool forecast =
      false;  // True builds nothing, and takes a candidate to be right unless it is known not to be.

  // Whether time decides between a fused op and its parts. `legacy` is there to run cudnnFusedOps.
  bool times_parts() const { return tune && (own.empty() || own == "graph"); }
};

// Appends those of `more` that the list does not yet name with that verdict and reason. Ops share parts, so
// one verdict can arrive several times.
void add_once(std::vector<CandidateReport>& list, const std::vector<CandidateReport>& more);

// An admitted plan.
struct Kernel {
  core::Op op;
  std::shared_ptr<const core::Plan> plan;
  std::string backend;
  std::string name;
  core::Tier tier = core::Tier::kFused;
  double microseconds = 0;
  bool compiles = false;
  bool exact = true;

  CandidateReport report(Verdict verdict, std::string reason = {}) const;
};

using KernelPtr = std::shared_ptr<const Kernel>;

struct Choice {
  core::Op op;
  KernelPtr kernel = nullptr;
  core::Program decomposition = {};
  std::vector<std::shared_ptr<const Choice>> parts = {};  // One for each of the decomposition's steps.
  std::vector<CandidateReport> rejected = {};

  bool found() const { return kernel != nullptr || !parts.empty(); }
  // In the order in which they run.
  std::vector<KernelPtr> kernels() const;
  // The first of them that `backend` runs, or null.
  KernelPtr kernel_of(std::string_view backend) const;
  double microseconds() const;
  // Of the op and of all its parts.
  std::vector<CandidateReport> all_rejected() const;
  // The wrong and banned plans. A choice that loses hands these on, since they may be why it lost.
  std::vector<CandidateReport> failures() const;
};

using ChoicePtr = std::shared_ptr<const Choice>;

// Lists `earlier` ahead of the choice's own rejected candidates.
Choice with_rejected(Choice choice, const std::vector<CandidateReport>& earlier);

// A kernel in its place.
struct Instruction {
  KernelPtr kernel;
  core::Binding tensors;
  core::TensorId workspace = core::kNoTensor;
  std::string layer;  // These two are as in a Step.
  std::vector<std::string> member_layers = {};
  core::RangeGuard guard = {};  // For an op that finalizes raw sums.

  const std::string& layer_of(std::size_t member) const {
    return member_layers.empty() ? layer : member_layers[member];
  }

  // `addresses` has one entry for each tensor.
  core::Args args(const std::vector<void*>& addresses) const;
  void* workspace_in(const std::vector<void*>& addresses) const {
    return workspace == core::kNoTensor ? nullptr : addresses[workspace];
  }
};

// Appends the kernels that `choice` runs for `step`. Their temporaries and workspaces become new tensors.
void expand(const Choice& choice, const core::Step& step, std::vector<std::size_t>& tensor_bytes,
            std::vector<Instruction>& out);

}  // namespace twinfuse::compat
