#include "shim/runner.hpp"

#include <algorithm>

#include "shim/refusal.hpp"

namespace twinfuse::shim {
namespace {

using core::OpKind;
using core::Port;

constexpr std::size_t kOpAlignment = 16;

bool fits_as_it_is(const Operand& operand) {
  return operand.given && operand.given->is_dense() && operand.given->dtype == operand.inner.dtype;
}

enum class Direction { kIn, kOut };

core::Conversion conversion(const Layout& layout, void* pointer, DType dtype, void* dense,
                            Direction direction) {
  core::Conversion::Side outer{core::advance(pointer, layout.origin * size_of(layout.dtype)), layout.dtype},
      inner{dense, dtype};
  core::Conversion result;
  std::int64_t stride = 1;
  for (int axis = 3; axis >= 0; stride *= layout.extents[axis--]) {
    result.extents[axis] = layout.extents[axis];
    outer.strides[axis] = layout.strides[axis];
    inner.strides[axis] = stride;
  }
  result.from = direction == Direction::kIn ? outer : inner;
  result.to = direction == Direction::kIn ? inner : outer;
  return result;
}

void fill_neutral(core::Device& device, const core::PortInfo& info, void* data, Stream stream) {
  device.fill(data, 0, info.bytes(), stream);
  if (info.port != Port::kScale && info.port != Port::kZScale && info.port != Port::kGamma) return;
  const core::Conversion::Side side{data, info.dtype};
  device.convert({.extents = {1, 1, 1, info.shape[0]}, .from = side, .to = side, .offset = 1}, stream);
}

std::string reasons(const compat::Choice& choice) {
  std::string all;
  for (const CandidateReport& each : choice.all_rejected())
    all += core::text(" ", each.backend, ": ", each.reason, ".");
  return all;
}

}  // namespace

Runner::Runner(Recipe recipe, compat::Engine& engine)
    : recipe_(std::move(recipe)), engine_(engine), tensor_bytes_(recipe_.program.tensor_bytes) {
  choose();
  lay_out();
}

void Runner::choose() {
  compat::Selector::Session session(engine_.selector);
  for (const core::Step& step : recipe_.program.steps) {
    // cuDNN's plans fix the scalars of a kFinalize when they are built. Our own kernel takes them at its
    // launch.
    const compat::Policy own{std::string(engine_.platform.backends.front()->name())};
    const compat::Policy policy = step.op.kind == OpKind::kFinalize ? own : engine_.policy();
    session.prepare({step.op}, policy);
    const compat::ChoicePtr choice = choices_.emplace_back(session.resolve(step.op, policy));
    if (!choice->found())
      not_supported("No plan is right for ", core::describe(step.op), ".", reasons(*choice));
    compat::expand(*choice, step, tensor_bytes_, instructions_);
  }
}

// Frameworks declare the vectors of ops 2 and 3 as aligned to an element, and assert that there is no
// workspace. Our kernel for those loads single elements.
bool Runner::uses_in_place(const Operand& operand, std::uintptr_t address) const {
  return fits_as_it_is(operand) && (only_finalizes() || address % kOpAlignment == 0);
}

void Runner::lay_out() {
  for (const Operand& operand : recipe_.operands) {
    if (operand.given && uses_in_place(operand, operand.given->alignment))
      tensor_bytes_[static_cast<int>(operand.inner.port)] = 0;
  }
  for (const std::size_t bytes : tensor_bytes_) {
    offsets_.push_back(workspace_bytes_);
    workspace_bytes_ += core::aligned(bytes);
  }
  // The API promises nothing of the workspace's own alignment.
  if (workspace_bytes_ > 0) workspace_bytes_ += core::Device::kAlignment;
}

std::vector<Port> Runner::converted() const {
  std::vector<Port> ports;
  for (const Operand& operand : recipe_.operands) {
    if (operand.given && !fits_as_it_is(operand)) ports.push_back(operand.inner.port);
  }
  return ports;
}

bool Runner::may_overwrite(const core::PortInfo& output, const core::PortInfo& input) const {
  if (input.writes() || output.reads()) return false;
  if (only_finalizes()) return input.dtype == output.dtype;
  if (recipe_.main_op().is_convolution()) return false;
  if (output.port == Port::kY) return input.port == Port::kX || input.port == Port::kZ;
  return (output.port == Port::kDx || output.port == Port::kDz) && input.port == Port::kDy;
}

bool Runner::works_in_place(const VariantPack& variants) const {
  bool in_place = false;
  for (const Operand& output : recipe_.operands) {
    if (!output.given || !output.inner.writes()) continue;
    for (const Operand& other : recipe_.operands) {
      if (&other == &output || !other.given ||
          variants.pointers[other.inner.port] != variants.pointers[output.inner.port])
        continue;
      if (!may_overwrite(output.inner, other.inner)) {
        not_supported(name(labels_of(output.inner.port).pointer), " is the same as ",
                      name(labels_of(other.inner.port).pointer), ". Give it memory of its own.");
      }
      in_place = true;
    }
  }
  return in_place;
}

bool Runner::runs_misaligned(const VariantPack& variants) const {
  return std::ranges::any_of(recipe_.operands, [&](const Operand& operand) {
    const auto address = reinterpret_cast<std::uintptr_t>(variants.pointers[operand.inner.port]);
    return uses_in_place(operand, address) && address % kOpAlignment != 0;
  });
}

compat::KernelPtr Runner::with_scalars(const compat::Kernel& finalize, const VariantPack& variants) const {
  constexpr std::size_t kKept = 64;
  compat::Kernel kernel = finalize;
  kernel.op.eps = variants.eps;
  if (variants.op == CUDNN_FUSED_BN_FINALIZE_STATISTICS_TRAINING) {
    kernel.op.shape.n = variants.count;
    kernel.op.momentum = variants.momentum;
  }
  const Scalars key{kernel.op.shape.n, kernel.op.momentum, kernel.op.eps};
  const std::lock_guard lock(mutex_);
  if (finalizers_.contains(key)) return finalizers_.at(key);
  if (finalizers_.size() == kKept) finalizers_.clear();
  const core::Offer offer = engine_.platform.backends.front()->offer(kernel.op, false);
  kernel.plan = std::ranges::find(offer.candidates, kernel.name, &core::Candidate::name)->build().plan;
  return finalizers_[key] = std::make_shared<const compat::Kernel>(std::move(kernel));
}

void Runner::launch(const Instructions& instructions, const std::vector<void*>& addresses, Stream stream,
                    bool check) const {
  if (!check) {
    for (const compat::Instruction& each : instructions)
      each.kernel->plan->run(each.args(addresses), each.workspace_in(addresses), stream);
    return;
  }
  std::vector<const compat::Instruction*> checked;
  for (const compat::Instruction& each : instructions) checked.push_back(&each);
  compat::Checker::Pass pass(engine_.checker, checked, stream);
  for (const compat::Instruction& each : instructions)
    pass.run(each, each.args(addresses), each.workspace_in(addresses), {});
}

void Runner::run(const VariantPack& variants, Stream stream, bool check) const {
  core::Device& device = *engine_.platform.device;
  const core::Device::Scope scope(device);
  const std::uintptr_t base = core::aligned(reinterpret_cast<std::uintptr_t>(variants.workspace));
  std::vector<void*> addresses;
  addresses.reserve(offsets_.size());
  for (const std::size_t offset : offsets_) addresses.push_back(reinterpret_cast<void*>(base + offset));

  std::vector<core::Conversion> results;
  for (const Operand& operand : recipe_.operands) {
    const core::PortInfo& info = operand.inner;
    void* const pointer = variants.pointers[info.port];
    void*& address = addresses[static_cast<int>(info.port)];
    if (!operand.given) {
      if (info.reads()) fill_neutral(device, info, address, stream);
    } else if (uses_in_place(operand, reinterpret_cast<std::uintptr_t>(pointer))) {
      address = pointer;
    } else {
      if (info.reads())
        device.convert(conversion(*operand.given, pointer, info.dtype, address, Direction::kIn), stream);
      if (info.writes())
        results.push_back(conversion(*operand.given, pointer, info.dtype, address, Direction::kOut));
    }
  }

  Instructions instructions = instructions_;
  for (compat::Instruction& each : instructions) {
    if (each.kernel->op.kind == OpKind::kFinalize) each.kernel = with_scalars(*each.kernel, variants);
    if (!check || !compat::finalizes_raw_sums(each.kernel->op)) continue;
    each.guard = engine_.checker.ranges().guard_for(each, true);
    each.guard.repairs = false;  // The sums are the caller's.
  }
  launch(instructions, addresses, stream, check);
  for (const core::Conversion& result : results) device.convert(result, stream);
}

}  // namespace twinfuse::shim
