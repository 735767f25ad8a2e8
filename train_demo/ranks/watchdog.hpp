#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace train {

// Calls `bark` from a thread of its own if `seconds` pass without a reset().
class Watchdog {
 public:
  Watchdog(int seconds, std::function<void()> bark)
      : thread_([this, seconds, bark = std::move(bark)](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any stopped;
          // It counts ticks, so that the time for which a whole job is suspended is left out.
          while (
              !stopped.wait_for(lock, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); })) {
            if (++quiet_seconds_ > seconds) bark();
          }
        }) {}

  void reset() { quiet_seconds_ = 0; }

 private:
  std::atomic<int> quiet_seconds_ = 0;
  std::jthread thread_;
};

}  // namespace train
