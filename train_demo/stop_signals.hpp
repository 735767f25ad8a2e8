#pragma once

#include <array>
#include <csignal>

namespace train {

// mpirun passes the last two on without a SIGKILL after them, but on some machines it loses SIGUSR1.
inline constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2};

// From now on these only set a flag, and a closed pipe is no reason to die. Another of them, a second or more
// later, ends the process at once.
void catch_stop_signals();
bool stop_was_asked();

}  // namespace train
