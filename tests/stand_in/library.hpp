// What every part of the stand-in shares: failures, the record of calls, and computing.
#pragma once

#include <cudnn.h>

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>

#include "base/text.hpp"
#include "ops/ports.hpp"

namespace twinfuse::stand_in {

struct Failure : std::runtime_error {
  Failure(cudnnStatus_t code, const std::string& reason) : std::runtime_error(reason), status(code) {}
  cudnnStatus_t status;
};

template <class... Parts>
void bad_param_unless(bool holds, const Parts&... reason) {
  if (!holds) throw Failure(CUDNN_STATUS_BAD_PARAM, core::text(reason...));
}

template <class... Parts>
void not_supported_unless(bool holds, const Parts&... reason) {
  if (!holds) throw Failure(CUDNN_STATUS_NOT_SUPPORTED, core::text(reason...));
}

// Runs the body of an exported function. A Failure becomes its status and this thread's last error.
cudnnStatus_t status_of(const std::function<void()>& body);

template <class T>
T& present(T* pointer) {
  bad_param_unless(pointer != nullptr, "An argument is null.");
  return *pointer;
}

template <class T, class... Fields>
cudnnStatus_t create(T** object, Fields... fields) {
  return status_of([&] {
    T*& result = present(object);
    result = new T{fields...};
  });
}

template <class T>
cudnnStatus_t destroy(T* object) {
  delete object;
  return CUDNN_STATUS_SUCCESS;
}

bool accepts_statistics();
void record(const std::string& call);

// Of op 0 and of the classic convolutions.
inline constexpr std::size_t kWorkspaceBytes = 512;
// Requires kWorkspaceBytes and overwrites them, so that anything which shares them is spoilt.
void use_workspace(void* workspace, std::size_t bytes);

// Runs the oracle. Ports with no pointer get zeroed memory of their own.
void compute(const core::Op& op, core::Args args);

}  // namespace twinfuse::stand_in
