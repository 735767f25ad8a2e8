#include "compat/check/fault.hpp"

#include "base/text.hpp"

namespace twinfuse::compat {

using core::OpKind;

bool targets(const PlantedFault& fault, const Instruction& instruction) {
  if (fault.kind == PlantedFault::Kind::kNone || !core::at_or_below(instruction.layer, fault.layer))
    return false;
  const core::Op& op = instruction.kernel->op;
  if (fault.kind == PlantedFault::Kind::kBorderRow)
    return op.kind == OpKind::kConvForward && op.slices.y.pitch == 0;
  if (fault.kind == PlantedFault::Kind::kUnroundedStatistics) {
    const bool takes_exactly = instruction.kernel->exact && core::takes_statistics(op) && op.shape.n > 0;
    return core::is_16_bit(op.dtype) &&
           (takes_exactly || (op.kind == OpKind::kFinalize && op.mode != Mode::kTrain));
  }
  return op.kind == OpKind::kFinalize || op.kind == OpKind::kNorm;
}

std::string_view target_of(PlantedFault::Kind kind) {
  if (kind == PlantedFault::Kind::kBorderRow) return "a convolution";
  if (kind != PlantedFault::Kind::kUnroundedStatistics) return "a batch norm that is not synchronized";
  return "a batch norm in f16 or bf16, with statistics that do not come from cuDNN's f16 "
         "convolution";
}

void miswire(const PlantedFault& fault, Instruction& instruction) {
  if (fault.kind == PlantedFault::Kind::kWrongWiring && targets(fault, instruction))
    std::swap(instruction.tensors[core::Port::kGamma], instruction.tensors[core::Port::kBeta]);
}

void plant(const PlantedFault& fault, const Instruction& instruction, const core::Args& args,
           const Platform& platform, Stream stream) {
  if (!targets(fault, instruction)) return;
  const core::Op& op = instruction.kernel->op;
  if (fault.kind == PlantedFault::Kind::kBorderRow) {
    const std::size_t row_bytes = op.shape.q() * op.shape.k * size_of(op.dtype);
    platform.device->fill(core::advance(args[core::Port::kY], (op.shape.p() - 1) * row_bytes), 0, row_bytes,
                          stream);
  } else if (fault.kind == PlantedFault::Kind::kUnroundedStatistics && op.mode == Mode::kTrain) {
    platform.inspector->apply(core::UnroundMean{op, args}, stream);
  } else if (fault.kind == PlantedFault::Kind::kBiasedVariance && op.mode == Mode::kTrain) {
    platform.inspector->apply(core::BiasVariance{op, args}, stream);
  }
}

}  // namespace twinfuse::compat
