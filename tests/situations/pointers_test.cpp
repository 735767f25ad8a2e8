// Scale and bias pointers that are misaligned, or on the host.
#include <array>
#include <utility>

#include "situations/situation.hpp"

namespace twinfuse::test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::Ne;

constexpr std::array kSpecs{
    "convbn n=4 c=32 h=8 w=8 k=32 r=3 pad=1 act=relu dtype=f16",
    "convbn n=4 c=32 h=8 w=8 k=32 r=3 pad=1 act=relu mode=frozen dtype=f16",
    "convbias n=4 c=32 h=8 w=8 k=32 r=3 pad=1 act=relu dtype=f32",
    "layernorm n=64 c=128 dtype=f16",
};

std::size_t bytes_of(const TensorView& view) { return element_count(view.shape) * size_of(view.dtype); }

// Runs the rig with each parameter and gradient one element past an aligned address, as in a flat buffer.
void run_misaligned(const Context& context, Rig& rig) {
  struct Move {
    TensorView* view;
    void* home;
    Buffer buffer;
  };
  std::vector<Move> moves;
  for (std::vector<TensorView>* views : {&rig.parameters, &rig.gradients}) {
    for (TensorView& view : *views) {
      if (view.data == nullptr) continue;
      moves.push_back({&view, view.data, context.allocate(bytes_of(view) + size_of(view.dtype))});
      view.data = static_cast<char*>(moves.back().buffer.data()) + size_of(view.dtype);
      context.copy(view.data, moves.back().home, bytes_of(view));
    }
  }
  rig.forward();
  rig.backward();
  for (const Move& move : moves) {
    context.copy(move.home, move.view->data, bytes_of(*move.view));
    move.view->data = move.home;
  }
}

class MisalignedParameters : public OnBackend {};

TEST_P(MisalignedParameters, GiveTheSameBitsAsAlignedOnes) {
  const Context repeatable({.backend = GetParam(), .tune = false, .deterministic = true});
  for (const char* spec : kSpecs) {
    Rig aligned(repeatable, spec), misaligned(repeatable, spec);
    aligned.forward();
    aligned.backward();
    run_misaligned(repeatable, misaligned);
    for (const auto& [name, values] : aligned.results()) {
      EXPECT_THAT(values, Contains(Ne(0))) << name << " of " << spec;
      EXPECT_EQ(misaligned.get(name), values) << name << " of " << spec;
    }
  }
}

TWINFUSE_ON_EVERY_BACKEND(MisalignedParameters);

class HostParameters : public OnBackend {};

TEST_P(HostParameters, AreAnErrorThatNamesTheTensorBeforeAnythingRuns) {
  const Context shared = context();
  for (const char* spec : kSpecs) {
    Rig rig(shared, spec);
    rig.fill("y", 7);
    for (std::size_t i = 0; i < rig.parameters.size(); ++i) {
      std::vector<float> host(element_count(rig.parameters[i].shape), 1);
      void* const device = std::exchange(rig.parameters[i].data, host.data());
      EXPECT_THAT(error_of(ErrorCode::kInvalidArgument, [&] { rig.forward(); }),
                  AllOf(HasSubstr(rig.plan().parameters()[i].name), HasSubstr("host memory")))
          << spec;
      rig.parameters[i].data = device;
    }
    EXPECT_THAT(rig.get("y"), Each(7)) << spec;
    rig.forward();
    EXPECT_THAT(rig.get("y"), Contains(Ne(7))) << spec;
  }
}

INSTANTIATE_TEST_SUITE_P(Gpu, HostParameters, kGpuBackends, backend_name);

}  // namespace
}  // namespace twinfuse::test
