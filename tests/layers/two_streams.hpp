// A Lab's device with a side stream that is as slow as it may be: its work runs only when it is joined.
// Meanwhile, any work on the main stream that could race with it is reported.
#pragma once

#include "compat/lab.hpp"

namespace twinfuse::test {

struct StreamLog {
  int forks = 0;
  int open = 0;  // Forks that are not joined.
  int most_open = 0;
  std::vector<std::string> races;
  bool busy = false;     // Set it, and no side stream is free.
  int failing_fork = 0;  // Set it, and the op of that fork, counted from 1, throws once it is queued.
};

// The lab and the log must outlive it.
Context two_stream_context(Lab& lab, StreamLog& log, ContextOptions options = {});

}  // namespace twinfuse::test
