#include "ops/backend.hpp"

namespace twinfuse::core {
namespace {

using Run = std::function<void(const Args&, void*, Stream)>;

class FunctionPlan final : public Plan {
 public:
  FunctionPlan(std::size_t workspace_bytes, Run run)
      : workspace_bytes_(workspace_bytes), run_(std::move(run)) {}
  std::size_t workspace_bytes() const override { return workspace_bytes_; }
  void run(const Args& args, void* workspace, Stream stream) const override { run_(args, workspace, stream); }

 private:
  std::size_t workspace_bytes_;
  Run run_;
};

}  // namespace

Built make_plan(std::size_t workspace_bytes, Run run) {
  return {.plan = std::make_shared<FunctionPlan>(workspace_bytes, std::move(run))};
}

Candidate ready_candidate(std::string name, std::size_t workspace_bytes, Run run, Tier tier) {
  return {std::move(name), [built = make_plan(workspace_bytes, std::move(run))] { return built; }, tier};
}

}  // namespace twinfuse::core
