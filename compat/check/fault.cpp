#include "compat/check/fault.hpp"

#include "base/text.hpp"
#include "ops/group.hpp"

namespace twinfuse::compat {

using core::OpKind;

namespace {

bool suits(const PlantedFault& fault, const core::Op& op, bool exact) {
  if (fault.kind == PlantedFault::Kind::kBorderRow)
    return op.kind == OpKind::kConvForward && op.slices.y.pitch == 0;
  if (fault.kind == PlantedFault::Kind::kUnroundedStatistics) {
    const bool takes_exactly = exact && core::takes_statistics(op) && op.shape.n > 0;
    return core::is_16_bit(op.dtype) &&
           (takes_exactly || (op.kind == OpKind::kFinalize && op.mode != Mode::kTrain));
  }
  return op.kind == OpKind::kFinalize || op.kind == OpKind::kNorm;
}

// The last one that the fault is for, since spoiling a member's result would also put those that read it in
// the wrong.
std::optional<core::Member> target_in(const PlantedFault& fault, const Instruction& instruction) {
  if (fault.kind == PlantedFault::Kind::kNone) return std::nullopt;
  const std::vector<core::Member> members = core::members(instruction.kernel->op);
  for (std::size_t i = members.size(); i-- > 0;) {
    if (core::at_or_below(instruction.layer_of(i), fault.layer) &&
        suits(fault, members[i].op, instruction.kernel->exact))
      return members[i];
  }
  return std::nullopt;
}

}  // namespace

bool targets(const PlantedFault& fault, const Instruction& instruction) {
  return target_in(fault, instruction).has_value();
}

std::string_view target_of(PlantedFault::Kind kind) {
  if (kind == PlantedFault::Kind::kBorderRow) return "a convolution";
  if (kind != PlantedFault::Kind::kUnroundedStatistics) return "a batch norm that is not synchronized";
  return "a batch norm in f16 or bf16, with statistics that do not come from cuDNN's f16 "
         "convolution";
}

void miswire(const PlantedFault& fault, Instruction& instruction) {
  const std::optional<core::Member> target = target_in(fault, instruction);
  if (fault.kind != PlantedFault::Kind::kWrongWiring || !target) return;
  std::swap(instruction.tensors[target->place(core::Port::kGamma)],
            instruction.tensors[target->place(core::Port::kBeta)]);
}

void plant(const PlantedFault& fault, const Instruction& instruction, const core::Args& args,
           const Platform& platform, Stream stream) {
  const std::optional<core::Member> target = target_in(fault, instruction);
  if (!target) return;
  const core::Op& op = target->op;
  const core::Args own = target->pick(args);
  if (fault.kind == PlantedFault::Kind::kBorderRow) {
    const std::size_t row_bytes = op.shape.q() * op.shape.k * size_of(op.dtype);
    platform.device->fill(core::advance(own[core::Port::kY], (op.shape.p() - 1) * row_bytes), 0, row_bytes,
                          stream);
  } else if (fault.kind == PlantedFault::Kind::kUnroundedStatistics && op.mode == Mode::kTrain) {
    platform.inspector->apply(core::UnroundMean{op, own}, stream);
  } else if (fault.kind == PlantedFault::Kind::kBiasedVariance && op.mode == Mode::kTrain) {
    platform.inspector->apply(core::BiasVariance{op, own}, stream);
  }
}

}  // namespace twinfuse::compat
