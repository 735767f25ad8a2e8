#pragma once

#include <memory>

#include "compat/definition/inspector.hpp"

namespace twinfuse::reference {

// Works on host memory.
std::shared_ptr<core::Inspector> make_inspector();

}  // namespace twinfuse::reference
