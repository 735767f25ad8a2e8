#pragma once

#include <map>

#include "compat/check/comparator.hpp"
#include "compat/select/choice.hpp"

namespace twinfuse::test {

// One op's tensors on the host, with admission's inputs. A test runs it somewhere, and compares with the
// oracle.
class OpRun {
 public:
  explicit OpRun(const core::Op& op);

  // Copies the inputs to the platform's device, runs the choice there, and fetches the outputs.
  void run(const compat::Platform& platform, const compat::Choice& choice);
  void run_on_oracle();
  // The Eigen oracle is a second statement of each op, apart from the definition that admission uses.
  compat::Finding compare_with_oracle();
  compat::Finding compare_with_definition();
  // With the oracle, unless the op goes on from a result as its own run rounded it, which no second run
  // shares.
  compat::Finding judge();

  const core::Problem& problem() const { return problem_; }

 private:
  void* allocate(std::size_t bytes);
  void run_oracle_into(const core::Args& outputs);

  compat::Platform host_;
  std::vector<Buffer> buffers_;
  core::Problem problem_;
};

}  // namespace twinfuse::test
