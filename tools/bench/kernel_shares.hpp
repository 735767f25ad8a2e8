// Times our own kernels, each alone, as a share of the speed of a plain copy.
#pragma once

#include <ostream>

#include "compat/platform.hpp"
#include "kernel_cases.hpp"

namespace bench {

// Prints a line for each kernel of each case; a wrong kernel gets its fault in place of a time. Returns how
// many cases have a wrong kernel, or none that reaches the target.
int print_shares(const twinfuse::compat::Platform& platform, const std::vector<KernelCase>& cases,
                 double copy_bytes_per_second, bool json, std::ostream& out);

}  // namespace bench
