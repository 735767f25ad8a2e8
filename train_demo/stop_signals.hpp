#pragma once

#include <array>
#include <csignal>

namespace train {

// mpirun passes SIGUSR1 on, and unlike the others does not follow it with SIGKILL.
inline constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP, SIGUSR1};

// From now on these only set a flag, and a closed pipe is no reason to die. Another of them, a second or more
// later, ends the process at once.
void catch_stop_signals();
bool stop_was_asked();

}  // namespace train
