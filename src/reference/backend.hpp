// The CPU backends. Both accept every op, need no workspace, and give the same bits on any number of threads.
#pragma once

#include <memory>

#include "ops/backend.hpp"

namespace twinfuse::reference {

// "reference": computes in f32, or in f64 for an f64 op.
std::shared_ptr<core::Backend> make_backend();
// "oracle": always computes in f64.
std::shared_ptr<core::Backend> make_oracle();

}  // namespace twinfuse::reference
