// Admitting and timing plans for one op, at its real shape, on generated data.
#pragma once

#include "compat/check/comparator.hpp"

namespace twinfuse::compat {

// Memory that the trials of one planning call share.
struct TrialMemory {
  explicit TrialMemory(const Platform& platform)
      : tensors(platform.device),
        workspace(platform.device),
        comparator(platform, platform.device->own_stream()) {}
  Scratch tensors;
  Scratch workspace;
  Comparator comparator;
};

enum class Scrutiny {
  kFull,
  kBrief,     // Fewer samples.
  kFamiliar,  // Likewise, and on noise alone: this engine has passed the rest at another size.
};

// Whether the op sums over rows, or divides by their spread, so that admission also tries it on flat data.
bool minds_flat_data(const core::Op& op);

// Only one may use a TrialMemory at a time. Its calls throw what the plan throws, and
// ErrorCode::kOutOfMemory.
class Trial {
 public:
  // With `repeatable`, a plan must also give the same bits twice. So must one that has transient results,
  // which it leaves out the second time.
  Trial(const Platform& platform, TrialMemory& memory, const core::Op& op, bool repeatable);

  // Empty if the plan is right; otherwise what is wrong. `exact` is what its candidate claims.
  std::string admit(const core::Plan& plan, bool exact, Scrutiny scrutiny);
  double microseconds(const core::Plan& plan);

 private:
  core::Args without_transients(core::Args args) const;
  void generate(const core::PortInfo& info, void* data, bool ends_only);
  void prepare_inputs(core::TrialKind kind);
  void run(const core::Plan& plan, const core::Args& outputs);

  const Platform& platform_;
  TrialMemory& memory_;
  Stream stream_;
  std::vector<core::PortInfo> ports_;
  core::Problem problem_;
  bool twice_;
  std::optional<core::TrialKind> inputs_;  // Unset until there are inputs.
};

}  // namespace twinfuse::compat
