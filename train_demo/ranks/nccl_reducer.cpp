#include <dlfcn.h>
#include <nccl.h>

#include <cstring>

#include "train_demo/cuda_handles.hpp"
#include "train_demo/ranks/ranks.hpp"

namespace train {
namespace {

constexpr int kHighestPriority = -100;  // Or the sums would wait behind the backward pass's kernels.

// Loaded at run time, so that one GPU needs no NCCL.
class Nccl {
  void* library_ = load();

 public:
  decltype(&ncclGetUniqueId) get_unique_id = find<decltype(get_unique_id)>("ncclGetUniqueId");
  decltype(&ncclCommInitRank) init_rank = find<decltype(init_rank)>("ncclCommInitRank");
  decltype(&ncclCommAbort) abort = find<decltype(abort)>("ncclCommAbort");
  decltype(&ncclAllReduce) all_reduce = find<decltype(all_reduce)>("ncclAllReduce");
  decltype(&ncclGetErrorString) error_string = find<decltype(error_string)>("ncclGetErrorString");
  decltype(&ncclGetLastError) last_error = find<decltype(last_error)>("ncclGetLastError");

  // `action` completes "NCCL could not ...".
  void check(ncclResult_t result, const char* action) const {
    if (result == ncclSuccess) return;
    fail("NCCL could not ", action, ": ", error_string(result), ". ", last_error(nullptr));
  }

 private:
  static void* load() {
    void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) fail("Several GPUs need NCCL, which could not be loaded: ", dlerror(), ".");
    return library;
  }

  template <class Function>
  Function find(const char* name) const {
    void* function = dlsym(library_, name);
    if (function == nullptr) fail("This NCCL lacks ", name, "; version 2.13 or later is needed.");
    return reinterpret_cast<Function>(function);
  }
};

ncclDataType_t nccl_type(twinfuse::DType dtype) {
  if (dtype == twinfuse::DType::kF16) return ncclFloat16;
  return dtype == twinfuse::DType::kBF16 ? ncclBfloat16 : ncclFloat32;
}

// One communicator serves both streams: two that run at once can deadlock.
class NcclReducer final : public Reducer {
 public:
  NcclReducer(Ranks& ranks, cudaStream_t stream) : main_(stream) {
    ncclUniqueId id{};
    if (ranks.is_first()) nccl_.check(nccl_.get_unique_id(&id), "open a connection");
    std::memcpy(id.internal, ranks.gather({id.internal, sizeof id.internal}).front().data(),
                sizeof id.internal);
    ncclComm_t communicator = nullptr;
    nccl_.check(nccl_.init_rank(&communicator, ranks.place().ranks, id, ranks.place().rank),
                "join the ranks");
    communicator_ = {communicator, nccl_.abort};  // Unlike ncclCommDestroy, it waits for no other rank.
  }

  void sum(double* values, std::size_t count) override { sum_on(main_, values, count, ncclFloat64); }

  void start_sum(void* values, std::size_t count, twinfuse::DType dtype) override {
    order(main_, side_.get());
    sum_on(side_.get(), values, count, nccl_type(dtype));
  }

  void finish_sums() override { order(side_.get(), main_); }

 private:
  void sum_on(cudaStream_t stream, void* values, std::size_t count, ncclDataType_t type) const {
    nccl_.check(nccl_.all_reduce(values, values, count, type, ncclSum, communicator_.get(), stream),
                "sum over the ranks");
  }

  void order(cudaStream_t first, cudaStream_t then) const {
    check_cuda(cudaEventRecord(event_.get(), first), "record an event");
    check_cuda(cudaStreamWaitEvent(then, event_.get()), "wait for an event");
  }

  Nccl nccl_;
  cudaStream_t main_;
  Owned<cudaStream_t> side_ = make_stream(kHighestPriority);
  Owned<cudaEvent_t> event_ = make_event(cudaEventDisableTiming);
  Owned<ncclComm_t> communicator_;
};

}  // namespace

std::unique_ptr<Reducer> make_nccl_reducer(Ranks& ranks, twinfuse::Stream stream) {
  return std::make_unique<NcclReducer>(ranks, static_cast<cudaStream_t>(stream));
}

}  // namespace train
