#include "reference/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <unsupported/Eigen/CXX11/ThreadPool>

namespace twinfuse::reference {
namespace {

int usable_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(std::thread::hardware_concurrency());
}

// Null on one CPU. It is never destroyed: a forked child has none of its threads to join.
Eigen::ThreadPool* shared_pool() {
  static Eigen::ThreadPool* const pool = [] {
    const int helpers = usable_cpus() - 1;
    return helpers > 0 ? new Eigen::ThreadPool(helpers) : nullptr;
  }();
  return pool;
}

// The caller works too, and waits only for tasks that have begun, so a busy pool cannot block it.
// A helper that arrives after the caller has left finds no index, and so never touches the task.
class Job {
 public:
  Job(std::int64_t count, const std::function<void(std::int64_t)>& task) : count_(count), task_(&task) {}

  void work() {
    std::int64_t taken = 0;
    for (std::int64_t index = next_++; index < count_; index = next_++, ++taken) {
      if (!failed_) attempt(index);
    }
    const std::lock_guard lock(mutex_);
    finished_ += taken;
    if (finished_ == count_) all_finished_.notify_one();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [&] { return finished_ == count_; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void attempt(std::int64_t index) {
    try {
      (*task_)(index);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  std::int64_t count_;
  const std::function<void(std::int64_t)>* task_;
  std::atomic<std::int64_t> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable all_finished_;
  std::int64_t finished_ = 0;
};

}  // namespace

void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  Eigen::ThreadPool* const pool = count > 1 ? shared_pool() : nullptr;
  if (pool == nullptr) {
    for (std::int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  const auto job = std::make_shared<Job>(count, task);
  const std::int64_t helpers = std::min<std::int64_t>(pool->NumThreads(), count - 1);
  for (std::int64_t i = 0; i < helpers; ++i) pool->Schedule([job] { job->work(); });
  job->work();
  job->wait();
}

}  // namespace twinfuse::reference
