#include "train_demo/stop_signals.hpp"

#include <atomic>
#include <cstdint>
#include <ctime>

namespace train {
namespace {

// `timeout` and launchers may deliver one request twice, to the process and to its group.
constexpr std::int64_t kEchoMilliseconds = 1000;

std::atomic<std::int64_t> asked_at = -1;

extern "C" void note_signal(int signal) {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const std::int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  std::int64_t first = -1;
  if (asked_at.compare_exchange_strong(first, now) || now - first < kEchoMilliseconds) return;
  static_cast<void>(std::signal(signal, SIG_DFL));
  static_cast<void>(std::raise(signal));
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action = {};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  const bool under_nohup = hangup.sa_handler == SIG_IGN;
  sigset_t caught;
  sigemptyset(&caught);
  for (const int signal : kStopSignals) {
    if (signal == SIGHUP && under_nohup) continue;
    sigaction(signal, &action, nullptr);
    sigaddset(&caught, signal);
  }
  pthread_sigmask(SIG_UNBLOCK, &caught, nullptr);    // A launcher may pass on its own mask.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));  // Ctrl-C also ends a `tee` that takes the output.
}

bool stop_was_asked() { return asked_at >= 0; }

}  // namespace train
