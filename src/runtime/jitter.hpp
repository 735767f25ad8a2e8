// A plain run in which every rounding falls anew. How far it ends from the undisturbed one shows what
// rounding can do to a layer on these very inputs.
#pragma once

#include "runtime/executable.hpp"

namespace twinfuse::layers {

struct Disturbance {
  double share = 0;  // By which each op's floating outputs move, at most.
  bool per_channel_only = false;
  double residue = 0;  // See Executable::residue.
};

// Even runs keep flat areas flat, as real roundings do.
inline Executable::Tracer jittering(core::Inspector& inspector, const Disturbance& how, std::uint64_t run,
                                    Stream stream) {
  return [=, &inspector, seed = core::mix(run)](const Executable::Part& part) mutable {
    if (part.op == nullptr) return;
    if (how.residue > 0 && part.op->kind == core::OpKind::kFinalize && part.op->mode == Mode::kTrain)
      inspector.apply(core::LeaveResidue{*part.op, *part.args, how.residue, ~seed}, stream);
    // A constant is never rounded.
    if (how.share == 0 || part.op->kind == core::OpKind::kFill) return;
    for (const core::PortInfo& info : core::ports(*part.op)) {
      // A plain run writes a slice only to copy or add.
      if (!info.writes() || !core::is_floating(info.dtype) || info.slice.pitch != 0 ||
          (how.per_channel_only && !core::is_per_channel(info.port)))
        continue;
      inspector.apply(core::Jitter{(*part.args)[info.port], info.dtype, element_count(info.shape), how.share,
                                   ++seed, run % 2 == 0},
                      stream);
    }
  };
}

}  // namespace twinfuse::layers
