// The facts behind `twinfuse doctor`.
#pragma once

#include "compat/platform.hpp"
#include "twinfuse/doctor.hpp"

namespace twinfuse::compat {

// The GPU, the driver, the libraries and the plan cache.
std::vector<Component> survey_components(int device);

// Admits each fusion in each type, on a small shape, on each of the named backends of the platform.
std::vector<FusionRow> survey_fusions(const Platform& platform, const std::vector<std::string>& backends);

}  // namespace twinfuse::compat
