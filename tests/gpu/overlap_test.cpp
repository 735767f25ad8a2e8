// Weight gradients on a real side stream.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <barrier>
#include <thread>

#include "support/gpu.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

// Large enough that a missing join would show.
constexpr const char* kNetwork = "basic n=16 c=64 h=28 w=28 dtype=f16; basic; bottleneck width=32 stride=2";

void queue_step(const Rig& rig, cudaStream_t stream, const std::function<void(std::size_t)>& hook = {}) {
  ForwardArgs forward = rig.forward_args();
  BackwardArgs backward = rig.backward_args();
  forward.stream = backward.stream = stream;
  forward.update_running_statistics = false;
  backward.on_gradient = hook;
  rig.plan().forward(forward);
  rig.plan().backward(backward);
}

// Ends the stream's capture, and runs it.
void replay(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t ready = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&ready, graph, 0), cudaSuccess);
  EXPECT_EQ(cudaGraphLaunch(ready, stream), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  cudaGraphExecDestroy(ready);
  cudaGraphDestroy(graph);
}

class GpuOverlap : public ::testing::TestWithParam<BackendChoice> {
 protected:
  void SetUp() override {
    TWINFUSE_NEED_GPU();
    context_.emplace(ContextOptions{.backend = GetParam(), .deterministic = true});
  }

  Rig rig() const { return {*context_, kNetwork, {.single_backward = true}}; }

  std::map<std::string, Values> on_one_stream() const {
    const Rig plain(*context_, kNetwork, {.overlap_weight_gradients = false});
    queue_step(plain, nullptr);
    return plain.results();
  }

  std::optional<Context> context_;
};

TEST_P(GpuOverlap, GivesTheSameBitsOnTheDefaultStreams) {
  const auto wanted = on_one_stream();
  for (cudaStream_t stream : {cudaStream_t{}, cudaStreamPerThread}) {
    const Rig overlapped = rig();
    for (int i = 0; i < 5; ++i) queue_step(overlapped, stream);
    context_->synchronize(stream);
    EXPECT_TRUE(overlapped.results() == wanted);
  }
}

TEST_P(GpuOverlap, AnAnnouncedGradientIsReady) {
  const auto wanted = on_one_stream();
  const Rig overlapped = rig();
  queue_step(overlapped, nullptr, [&](std::size_t i) {
    const std::string name = "grad." + overlapped.plan().parameters()[i].name;
    EXPECT_TRUE(overlapped.get(name) == wanted.at(name)) << name;
  });
}

TEST_P(GpuOverlap, AFirstCallIsCapturedAndSurvivesAnException) {
  const Rig overlapped = rig();
  ASSERT_EQ(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal), cudaSuccess);
  int announced = 0;
  const auto give_up = [&](std::size_t /*position*/) {
    if (++announced == 8) throw std::runtime_error("From the hook.");
  };
  EXPECT_THROW(queue_step(overlapped, cudaStreamPerThread, give_up), std::runtime_error);
  queue_step(overlapped, cudaStreamPerThread);
  replay(cudaStreamPerThread);
  EXPECT_TRUE(overlapped.results() == on_one_stream());
}

// The other thread's calls fall between a captured call's return and the end of its capture.
TEST_P(GpuOverlap, OneThreadRunsWhileAnotherCaptures) {
  const auto wanted = on_one_stream();
  const Rig captured = rig(), direct = rig();
  std::barrier meet(2);
  std::thread other([&] {
    meet.arrive_and_wait();
    for (int i = 0; i < 3; ++i) EXPECT_NO_THROW(queue_step(direct, cudaStreamPerThread));
    EXPECT_EQ(cudaStreamSynchronize(cudaStreamPerThread), cudaSuccess);
    meet.arrive_and_wait();
  });
  EXPECT_EQ(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeThreadLocal), cudaSuccess);
  EXPECT_NO_THROW(queue_step(captured, cudaStreamPerThread));
  meet.arrive_and_wait();
  meet.arrive_and_wait();
  other.join();
  replay(cudaStreamPerThread);
  EXPECT_TRUE(captured.results() == wanted);
  EXPECT_TRUE(direct.results() == wanted);
}

INSTANTIATE_TEST_SUITE_P(On, GpuOverlap,
                         ::testing::Values(BackendChoice::kLegacy, BackendChoice::kGraph,
                                           BackendChoice::kAuto),
                         [](const auto& each) { return std::string(to_string(each.param)); });

}  // namespace
}  // namespace twinfuse::test
