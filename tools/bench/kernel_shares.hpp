// Times our own kernels, each alone, as a share of the speed of a plain copy.
#pragma once

#include <ostream>

#include "compat/platform.hpp"
#include "kernel_cases.hpp"

namespace bench {

// Of the worst op. Each value is the program's exit status.
enum class Outcome { kMet = 0, kSlow = 1, kFaulty = 3 };

// Prints a line for each kernel of each case. One that is wrong or fails to run gets its fault in place of a
// time.
Outcome print_shares(const twinfuse::compat::Platform& platform, const std::vector<KernelCase>& cases,
                     double copy_bytes_per_second, bool json, std::ostream& out);

}  // namespace bench
