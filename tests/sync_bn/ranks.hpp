// The ranks of a synchronized layer as threads, and the same layer on their joined batch in f64.
#pragma once

#include <condition_variable>
#include <mutex>

#include "support/rig.hpp"

namespace twinfuse::test {

// One for each backend, so that the tests share what it has planned.
const Context& shared_context(BackendChoice backend);

class Ranks {
 public:
  struct Member {
    Context context;
    std::int64_t batch;
  };
  using Change = std::function<void(BackwardArgs&)>;

  // The spec's n is the sum of the batches. Each image has a mean of its own, and x also `x_shift`.
  Ranks(const std::vector<Member>& members, const std::string& spec, PlanOptions options = {},
        double x_shift = 0);

  // A forward and a backward call on every rank.
  void step(bool check = false, const Change& change = {});
  // The tolerances are for relative_error. Running statistics also have to be the same bits on all ranks.
  void expect_as_joined(double forward_tolerance, double backward_tolerance) const;

  const Rig& rig(std::size_t rank) const { return rigs_.at(rank); }
  // The rank's calls of both hooks in the last step, in order: "sum 17", "gradient 2".
  const std::vector<std::string>& calls(std::size_t rank) const { return calls_.at(rank); }

 private:
  void all_reduce(std::size_t rank, const Context& context, double* values, std::size_t count, Stream stream);
  // Throws, where a real job would hang, if some rank does not come.
  void wait_for_all();
  // Activations one after the other, parameter gradients summed.
  Values gather(const std::string& name) const;

  std::vector<Rig> rigs_;
  std::map<std::string, Values> joined_;
  std::vector<Values> shares_;
  std::vector<std::vector<std::string>> calls_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t arrivals_ = 0;
  bool rank_left_ = false;
};

}  // namespace twinfuse::test
