#include "stand_in/library.hpp"

#include <atomic>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "reference/backend.hpp"
#include "stand_in/stand_in.hpp"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace twinfuse::stand_in {
namespace {

thread_local std::string last_error;
std::atomic<bool> statistics_accepted = false;
std::atomic<int> reported_version = CUDNN_VERSION;
std::mutex calls_mutex;
std::string calls;

}  // namespace

cudnnStatus_t status_of(const std::function<void()>& body) {
  try {
    body();
    return CUDNN_STATUS_SUCCESS;
  } catch (const Failure& failure) {
    last_error = failure.what();
    return failure.status;
  } catch (const std::exception& error) {
    last_error = error.what();
    return CUDNN_STATUS_INTERNAL_ERROR;
  }
}

bool accepts_statistics() { return statistics_accepted; }

void record(const std::string& call) {
  const std::lock_guard lock(calls_mutex);
  calls += calls.empty() ? call : "\n" + call;
}

void use_workspace(void* workspace, std::size_t bytes) {
  bad_param_unless(workspace != nullptr && bytes >= kWorkspaceBytes,
                   "The workspace is missing or too small.");
  std::memset(workspace, 0xff, kWorkspaceBytes);
}

void compute(const core::Op& op, core::Args args) {
  std::vector<std::vector<std::byte>> spares;
  for (const core::PortInfo& info : core::ports(op)) {
    if (args[info.port] == nullptr) args[info.port] = spares.emplace_back(info.bytes()).data();
  }
  reference::make_oracle()->offer(op, true).candidates.front().build().plan->run(args, nullptr, nullptr);
}

}  // namespace twinfuse::stand_in

using namespace twinfuse::stand_in;

void twinfuse_stand_in_accept_statistics(int yes) { statistics_accepted = yes != 0; }

void twinfuse_stand_in_set_version(int version) { reported_version = version; }

const char* twinfuse_stand_in_take_calls() {
  thread_local std::string taken;
  const std::lock_guard lock(calls_mutex);
  taken = std::exchange(calls, {});
  return taken.c_str();
}

size_t cudnnGetVersion() { return reported_version; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  switch (status) {
    case CUDNN_STATUS_SUCCESS:
      return "CUDNN_STATUS_SUCCESS";
    case CUDNN_STATUS_BAD_PARAM:
      return "CUDNN_STATUS_BAD_PARAM";
    case CUDNN_STATUS_NOT_SUPPORTED:
      return "CUDNN_STATUS_NOT_SUPPORTED";
    case CUDNN_STATUS_INTERNAL_ERROR:
      return "CUDNN_STATUS_INTERNAL_ERROR";
    default:
      return "CUDNN_UNKNOWN_STATUS";
  }
}

void cudnnGetLastErrorString(char* message, size_t max_size) {
  if (message != nullptr) std::snprintf(message, max_size, "%s", last_error.c_str());
  last_error.clear();
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return create(handle); }

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return destroy(handle); }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  return status_of([&] { present(handle).stream = streamId; });
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* streamId) {
  return status_of([&] { present(streamId) = present(handle).stream; });
}
