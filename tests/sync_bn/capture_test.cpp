// A synchronized step in a CUDA graph.
#include <cuda_runtime_api.h>

#include "conformance/backends.hpp"
#include "sync_bn/ranks.hpp"

namespace twinfuse::test {
namespace {

class SynchronizedCapture : public OnBackend {};

TEST_P(SynchronizedCapture, ReplaysWhatTheHookQueued) {
  constexpr const char* kSpec = "basic n=3 c=32 h=6 w=6 k=64 tf32=0";
  const Context& gpu = shared_context(GetParam());
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  const Buffer last_rows = gpu.allocate(sizeof(double));
  const auto copy_rows = [&](double* values, std::size_t count, Stream on) {
    EXPECT_EQ(on, stream);
    EXPECT_EQ(cudaMemcpyAsync(last_rows.data(), values + count - 1, sizeof(double), cudaMemcpyDeviceToDevice,
                              stream),
              cudaSuccess);
  };
  const Rig rig(gpu, kSpec, {.all_reduce = copy_rows});
  ForwardArgs forward = rig.forward_args();
  BackwardArgs backward = rig.backward_args();
  forward.stream = backward.stream = stream;

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t ready = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  rig.plan().forward(forward);
  rig.plan().backward(backward);
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&ready, graph, 0), cudaSuccess);
  const Rig alone(shared_context(BackendChoice::kReference), kSpec);
  for (int replay = 0; replay < 2; ++replay) {
    EXPECT_EQ(cudaGraphLaunch(ready, stream), cudaSuccess);
    alone.forward();
    alone.backward();
  }
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  for (const auto& [name, right] : alone.results())
    EXPECT_LE(relative_error(rig.get(name), right), 1e-4) << name;
  double rows = 0;
  gpu.copy(&rows, last_rows.data(), sizeof(rows));
  EXPECT_EQ(rows, 3 * 6 * 6);
  cudaGraphExecDestroy(ready);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
}

INSTANTIATE_TEST_SUITE_P(On, SynchronizedCapture,
                         ::testing::Values(BackendChoice::kLegacy, BackendChoice::kGraph,
                                           BackendChoice::kAuto),
                         backend_name);

}  // namespace
}  // namespace twinfuse::test
