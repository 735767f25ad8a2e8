// A recipe with an admitted plan for each op, and a place in the workspace for all else that it needs.
#pragma once

#include <atomic>

#include "compat/engine.hpp"
#include "shim/recipe.hpp"

namespace twinfuse::shim {

// Any thread may use it. The engine must outlive it.
class Runner {
 public:
  // Times and admits plans, so it allocates and synchronizes. Throws Refusal and Error.
  Runner(Recipe recipe, compat::Engine& engine);

  std::size_t workspace_bytes() const { return workspace_bytes_; }
  const std::vector<compat::ChoicePtr>& choices() const { return choices_; }
  // The caller's tensors that are always copied, for their layout or type.
  std::vector<core::Port> converted() const;

  // The pack has passed check_arguments. Without `check`, this only queues work.
  void run(const VariantPack& variants, Stream stream, bool check) const;
  // A check needs the inputs after the run. Throws Refusal if tensors share memory that not every plan can.
  bool works_in_place(const VariantPack& variants) const;
  // A check's second run needs aligned pointers.
  bool runs_misaligned(const VariantPack& variants) const;

  // A captured graph may use its kernels for as long as the process lives.
  void pin() const { pinned_ = true; }
  bool pinned() const { return pinned_; }

 private:
  using Instructions = std::vector<compat::Instruction>;
  using Scalars = std::tuple<std::int64_t, double, double>;  // The count, the momentum and eps.

  bool only_finalizes() const { return recipe_.main_op().kind == core::OpKind::kFinalize; }
  bool uses_in_place(const Operand& operand, std::uintptr_t address) const;
  bool may_overwrite(const core::PortInfo& output, const core::PortInfo& input) const;
  void choose();
  void lay_out();
  compat::KernelPtr with_scalars(const compat::Kernel& finalize, const VariantPack& variants) const;
  void launch(const Instructions& instructions, const std::vector<void*>& addresses, Stream stream,
              bool check) const;

  Recipe recipe_;
  compat::Engine& engine_;
  std::vector<compat::ChoicePtr> choices_;
  Instructions instructions_;
  std::vector<std::size_t> tensor_bytes_;
  std::vector<std::size_t> offsets_;  // In the workspace, for each tensor.
  std::size_t workspace_bytes_ = 0;

  mutable std::atomic<bool> pinned_ = false;
  mutable std::mutex mutex_;
  mutable std::map<Scalars, compat::KernelPtr> finalizers_;  // A check keeps its twin as long as these live.
};

}  // namespace twinfuse::shim
