#include "compat/fault.hpp"

#include "core/text.hpp"

namespace twinfuse::compat {

using core::OpKind;

bool targets(const PlantedFault& fault, const Instruction& instruction) {
  if (fault.kind == PlantedFault::Kind::kNone || !core::at_or_below(instruction.layer, fault.layer))
    return false;
  const OpKind kind = instruction.kernel->op.kind;
  if (fault.kind == PlantedFault::Kind::kBorderRow) return kind == OpKind::kConvForward;
  return kind == OpKind::kFinalize || kind == OpKind::kNorm;
}

void plant(const PlantedFault& fault, const Instruction& instruction, const core::Args& args,
           const Platform& platform, Stream stream) {
  if (!targets(fault, instruction)) return;
  const core::Op& op = instruction.kernel->op;
  if (fault.kind == PlantedFault::Kind::kBorderRow) {
    const std::size_t row_bytes = op.shape.q() * op.shape.k * size_of(op.dtype);
    platform.device->fill(core::advance(args[core::Port::kY], (op.shape.p() - 1) * row_bytes), 0, row_bytes,
                          stream);
  } else if (op.mode == Mode::kTrain) {
    platform.inspector->apply(core::BiasVariance{op, args}, stream);
  }
}

}  // namespace twinfuse::compat
