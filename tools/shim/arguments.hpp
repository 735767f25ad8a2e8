// Whether a variant pack keeps the promises of the const pack that its plan was made from.
#pragma once

#include <functional>

#include "shim/recipe.hpp"

namespace twinfuse::shim {

// Throws Refusal, which names the pointer or scalar.
void check_arguments(const ConstPack& constants, const Recipe& recipe, std::size_t workspace_bytes,
                     const VariantPack& variants, const std::function<bool(const void*)>& is_host_memory);

}  // namespace twinfuse::shim
