#include "train_demo/cuda_handles.hpp"
#include "train_demo/queue.hpp"

namespace train {
namespace {

class CudaQueue final : public Queue {
 public:
  twinfuse::Stream stream() const override { return stream_.get(); }

  Work capture(const Work& work) override {
    const Owned<cudaGraph_t> graph = record(work);
    cudaGraphExec_t created = nullptr;
    check_cuda(cudaGraphInstantiate(&created, graph.get(), 0), "instantiate the step's graph");
    return [executable = Owned<cudaGraphExec_t>(created, cudaGraphExecDestroy), queue = stream_] {
      check_cuda(cudaGraphLaunch(executable.get(), queue.get()), "replay the step");
    };
  }

  double milliseconds(const Work& work) override {
    const Owned<cudaEvent_t> start = mark();
    work();
    const Owned<cudaEvent_t> end = mark();
    check_cuda(cudaEventSynchronize(end.get()), "finish the timed steps");
    float elapsed = 0;
    check_cuda(cudaEventElapsedTime(&elapsed, start.get(), end.get()), "read the time");
    return elapsed;
  }

 private:
  Owned<cudaGraph_t> record(const Work& work) {
    check_cuda(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal), "begin a capture");
    cudaGraph_t graph = nullptr;
    try {
      work();
    } catch (...) {
      // The stream is of no use until its capture has ended.
      if (cudaStreamEndCapture(stream_.get(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check_cuda(cudaStreamEndCapture(stream_.get(), &graph), "capture the step as a graph");
    return {graph, cudaGraphDestroy};
  }

  Owned<cudaEvent_t> mark() {
    Owned<cudaEvent_t> event = make_event();
    check_cuda(cudaEventRecord(event.get(), stream_.get()), "record an event");
    return event;
  }

  Owned<cudaStream_t> stream_ = make_stream();
};

}  // namespace

std::unique_ptr<Queue> make_cuda_queue() { return std::make_unique<CudaQueue>(); }

void select_gpu(int local_rank) {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0)
    check_cuda(cudaSetDevice(local_rank % gpus), "select this rank's GPU");
}

}  // namespace train
