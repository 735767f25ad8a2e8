#pragma once

#include "twinfuse/error.hpp"

namespace twinfuse::compat {

// Returns whether `work` ran to its end. Any other error passes through.
template <class Work>
bool unless_out_of_memory(const Work& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kOutOfMemory) throw;
    return false;
  }
}

}  // namespace twinfuse::compat
