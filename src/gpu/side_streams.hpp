// A device's side streams. All are made at the start, so that a call never has to, captured or not.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "device/device.hpp"
#include "gpu/cuda_handles.hpp"

namespace twinfuse::gpu {

class SideStreams {
 public:
  // On the current device.
  SideStreams();
  ~SideStreams();

  // Null if each is in use, or is part of a capture that `main` is not. It must not outlive this pool.
  std::unique_ptr<core::SideStream> lend(cudaStream_t main);

 private:
  struct Lane;
  class Loan;

  std::mutex mutex_;
  std::list<Lane> idle_;  // The least recently used first.
};

}  // namespace twinfuse::gpu
