#include "properties/worker.hpp"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <system_error>
#include <utility>

#include "base/text.hpp"

namespace twinfuse::test {
namespace {

// A reply is one packet: a byte that is an Outcome or kThrew, and then the detail.
constexpr char kThrew = 127;
constexpr std::size_t kLongestReply = 1 << 16;

void keep_to_share(int slot, int slots) {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0 || CPU_COUNT(&cpus) < slots) return;
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) && seen++ % slots != slot) CPU_CLR(cpu, &cpus);
  }
  sched_setaffinity(0, sizeof(cpus), &cpus);
}

std::string reply_to(const Task& task, const Check& check) {
  try {
    const Result result = check(task);
    return static_cast<char>(result.outcome) + result.detail;
  } catch (const std::exception& error) {
    return kThrew + std::string(error.what());
  }
}

// Never unwinds into the copy of the parent's stack.
[[noreturn]] void serve(int socket, const Check& check) noexcept {
  Task task;
  while (TEMP_FAILURE_RETRY(recv(socket, &task, sizeof(task), 0)) == sizeof(task)) {
    const std::string reply = reply_to(task, check).substr(0, kLongestReply);
    if (TEMP_FAILURE_RETRY(send(socket, reply.data(), reply.size(), MSG_NOSIGNAL)) < 0) break;
  }
  _exit(0);
}

}  // namespace

Worker::Worker(const Check& check, int slot, int slots) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "A worker's socket could not be made");
  }
  process_ = fork();
  const int cause = errno;
  if (process_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(ends[0]);
    keep_to_share(slot, slots);
    serve(ends[1], check);
  }
  close(ends[1]);
  socket_ = ends[0];
  if (process_ < 0) {
    close(socket_);
    throw std::system_error(cause, std::generic_category(), "A worker could not be started");
  }
}

Worker::~Worker() {
  stop();
  close(socket_);
}

// Returns the wait status. A process that is already on its way out keeps its own.
int Worker::stop() {
  int status = 0;
  if (const pid_t process = std::exchange(process_, 0); process > 0) {
    kill(process, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(process, &status, 0));
  }
  return status;
}

// If the process is gone, receive() says so.
void Worker::send(const Task& task) const { ::send(socket_, &task, sizeof(task), MSG_NOSIGNAL); }

Result Worker::receive() {
  std::string reply(kLongestReply, '\0');
  const ssize_t bytes = TEMP_FAILURE_RETRY(recv(socket_, reply.data(), reply.size(), 0));
  if (bytes <= 0) {
    const int status = stop();
    return {Outcome::kCrashed, WIFSIGNALED(status)
                                   ? core::text("The worker died of signal ", WTERMSIG(status), " (",
                                                strsignal(WTERMSIG(status)), ").")
                                   : core::text("The worker exited with status ", WEXITSTATUS(status), ".")};
  }
  const std::string detail = reply.substr(1, bytes - 1);
  if (reply.front() == kThrew) throw Error(ErrorCode::kUnavailable, detail);
  return {static_cast<Outcome>(reply.front()), detail};
}

}  // namespace twinfuse::test
