// A plain run in which every rounding falls anew. How far it ends from the undisturbed one shows what
// rounding can do to a layer on these very inputs.
#pragma once

#include "runtime/executable.hpp"

namespace twinfuse::layers {

// Moves each op's floating outputs by up to `share`, or only those that have one value a channel. Even runs
// keep flat areas flat, as real roundings do.
inline Executable::Tracer jittering(core::Inspector& inspector, double share, std::uint64_t run,
                                    bool per_channel_only, Stream stream) {
  return [=, &inspector, seed = core::mix(run)](const Executable::Part& part) mutable {
    if (part.op == nullptr) return;
    for (const core::PortInfo& info : core::ports(*part.op)) {
      // A plain run writes a slice only to copy or add, and a constant is never rounded.
      if (!info.writes() || !core::is_floating(info.dtype) || info.slice.pitch != 0 ||
          part.op->kind == core::OpKind::kFill || (per_channel_only && !core::is_per_channel(info.port)))
        continue;
      inspector.apply(core::Jitter{(*part.args)[info.port], info.dtype, element_count(info.shape), share,
                                   ++seed, run % 2 == 0},
                      stream);
    }
  };
}

}  // namespace twinfuse::layers
