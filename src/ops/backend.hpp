// What a backend implements: it answers an op with candidate plans, or with a refusal.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ops/ports.hpp"

namespace twinfuse::core {

class Plan {
 public:
  virtual ~Plan() = default;
  virtual std::size_t workspace_bytes() const { return 0; }
  // Queues the op on the stream. Any thread may call it. Throws ErrorCode::kDevice.
  virtual void run(const Args& args, void* workspace, Stream stream) const = 0;
};

// A plan, or the reason why there is none.
struct Built {
  std::shared_ptr<const Plan> plan = nullptr;
  std::string refusal = {};
};

// Within a backend, an admitted candidate of an earlier tier wins unless timing says otherwise.
enum class Tier {
  kFused,
  kUnfused,     // The API's older, separate calls.
  kLastResort,  // Right but slow. Tried only when nothing else is admitted.
};

struct Candidate {
  std::string name;              // Stable between runs, and distinct among the op's candidates.
  std::function<Built()> build;  // May compile, and may run on any thread.
  Tier tier = Tier::kFused;
  bool compiles = false;  // Building it compiles a kernel for this very shape, which takes about a second.
  // False if it may sum values before it rounds them, or take a mean off only after it has summed. Flat data
  // makes that error large, so only a backend that is asked for by name runs such a plan.
  bool exact = true;
};

struct Offer {
  std::vector<Candidate> candidates = {};  // The most promising first.
  std::string refusal = {};                // Why there are none, or no fused ones.
  std::string warning = {};  // What is amiss on this machine and costs candidates. The user is told once.
};

inline Offer refuse(std::string reason) { return {.refusal = std::move(reason)}; }

class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string_view name() const = 0;
  // Of the libraries behind it; empty if it has none.
  virtual std::string versions() const { return {}; }
  // Any thread may call it. With `deterministic`, it leaves out plans known to vary between runs.
  virtual Offer offer(const Op& op, bool deterministic) const = 0;
  // Whether `offer` itself compiles kernels for this op.
  virtual bool compiles_to_offer(const Op& /*op*/) const { return false; }
};

// A candidate that is a function, with nothing to build.
Candidate ready_candidate(std::string name, std::size_t workspace_bytes,
                          std::function<void(const Args&, void* workspace, Stream)> run,
                          Tier tier = Tier::kFused);

// The plan behind such a candidate.
Built make_plan(std::size_t workspace_bytes, std::function<void(const Args&, void* workspace, Stream)> run);

}  // namespace twinfuse::core
