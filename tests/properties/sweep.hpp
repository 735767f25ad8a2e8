// Many seeds on several backends, shared out among worker processes and resumable from a log.
#pragma once

#include <iosfwd>
#include <limits>
#include <vector>

#include "properties/worker.hpp"

namespace twinfuse::test {

struct SweepOptions {
  std::uint64_t first = 0;
  std::uint64_t count = 0;
  std::vector<BackendChoice> backends = {};
  int jobs = 1;
  std::string log = {};
  double seconds = std::numeric_limits<double>::infinity();  // No task starts after this long.
  double timeout = 120;                                      // A task that takes more seconds has crashed.
  bool retry_failed = false;
};

// Runs the tasks that the log lacks, and prints each failure and a summary. True if no task of the range has
// failed, in this run or in an earlier one.
bool run_sweep(const SweepOptions& options, const Check& check, std::ostream& out);

}  // namespace twinfuse::test
