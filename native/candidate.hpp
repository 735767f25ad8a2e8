// From a launch to a candidate.
#pragma once

#include "native/kernels.hpp"
#include "ops/backend.hpp"

namespace twinfuse::native {

using Launcher = std::function<void(const Launch&)>;

inline core::Candidate kernel_candidate(std::string name, const core::Op& op, const gpu::Hardware& hardware,
                                        std::size_t workspace_bytes, const Launcher& launcher) {
  return core::ready_candidate(std::move(name), workspace_bytes,
                               [=](const core::Args& args, void* workspace, Stream stream) {
                                 launcher({op, args, workspace, stream, hardware});
                               });
}

}  // namespace twinfuse::native
