#pragma once

#include <sys/types.h>

#include <functional>

#include "properties/seed_check.hpp"

namespace twinfuse::test {

using Check = std::function<Result(const Task&)>;

// A forked process that runs `check` on one task at a time, and ends with this object or with the parent.
// CUDA does not survive a fork, so the parent must not have used it.
class Worker {
 public:
  // It keeps to share `slot` of `slots` of the CPUs, so that the workers' thread pools do not fight.
  Worker(const Check& check, int slot, int slots);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  void send(const Task& task) const;
  // Readable once receive() would not wait.
  int descriptor() const { return socket_; }
  // The task's result, which is kCrashed if the process died. Throws if `check` threw.
  Result receive();

 private:
  int stop();

  pid_t process_ = 0;
  int socket_ = -1;
};

}  // namespace twinfuse::test
