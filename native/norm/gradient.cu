// The gradients of activations and batch norm: one pass that sums, and one that writes.
#include "native/common/channel_sums.cuh"
#include "native/common/coefficients.cuh"
#include "native/norm/gradient_readers.cuh"

namespace twinfuse::native {
namespace {

using core::Gate;

template <class Reader>
__global__ void __launch_bounds__(gpu::kThreads, 2) sums_kernel(Sweep sweep, Launch launch) {
  GradientSums<Reader::Packed::kSize> sums;
  if (sweep.active()) {
    const Reader reader(sweep, launch);
    sweep.run<Reader::kInFlight>([&](unsigned row) { return reader.load(row); },
                                 [&](const auto& loaded, unsigned row) { sums.add(reader, loaded, row); });
  }
  store_block_sums(sweep, sums.first, sums.second, launch.workspace);
}

template <class Reader>
struct EpilogueInputs {
  typename Reader::Loaded loaded;
  typename Reader::Packed old;
};

// dx = the gated dy [+ dx], and its sums.
template <class Reader>
__global__ void __launch_bounds__(gpu::kThreads, 2) epilogue_kernel(Sweep sweep, Launch launch) {
  using P = typename Reader::Packed;
  GradientSums<Reader::Packed::kSize> sums;
  if (sweep.active()) {
    const Reader reader(sweep, launch);
    void* const dx = launch.args[Port::kDx];
    const auto place = [&](unsigned row) { return sweep.at<P>(row, launch.op.slices.dx); };
    sweep.run<Reader::kInFlight>(
        [&](unsigned row) {
          return EpilogueInputs<Reader>{reader.load(row),
                                        launch.op.epilogue.accumulate ? P::load(dx, place(row)) : P{}};
        },
        [&](EpilogueInputs<Reader> in, unsigned row) {
          in.loaded.dy = P::of([&](int i) { return in.loaded.dy[i] + in.old[i]; });
          sums.add(reader, in.loaded, row).store(dx, place(row));
        });
  }
  if (launch.op.epilogue.bn_sums) store_block_sums(sweep, sums.first, sums.second, launch.workspace);
}

template <class Reader, bool kAdds = false>
__global__ void __launch_bounds__(gpu::kThreads, 2) apply_kernel(Sweep sweep, Launch launch) {
  using P = typename Reader::Packed;
  if (!sweep.active()) return;
  const core::Op& op = launch.op;
  const Reader reader(sweep, launch);
  const bool uses_x = op.kind != core::OpKind::kActivationGrad && op.mode == Mode::kTrain;
  Coefficients each[P::kSize];
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    const auto value = [&](Port port) { return reader.channel_value(port, i); };
    if (op.kind == core::OpKind::kBnApply) {
      each[i] = {value(Port::kCoefDy), value(Port::kCoefX), value(Port::kCoefBias)};
    } else if (op.kind == core::OpKind::kTailGrad) {
      each[i] = coefficients(value(Port::kGamma), value(Port::kMean), value(Port::kInvStd),
                             value(Port::kDGamma), value(Port::kDBeta), static_cast<float>(sweep.rows));
    } else {
      each[i] = {1, 0, 0};
    }
  }
  void* const dx = launch.args[Port::kDx];
  const auto place = [&](unsigned row) { return sweep.at<P>(row, op.slices.dx); };
  sweep.run<Reader::kInFlight>(
      [&](unsigned row) {
        return EpilogueInputs<Reader>{reader.load(row), kAdds ? P::load(dx, place(row)) : P{}};
      },
      [&](const EpilogueInputs<Reader>& in, unsigned row) {
        float g[P::kSize];
        const P dz = reader.gradient(in.loaded, row, g);
        P::of([&](int i) {
          const float own =
              fmaf(g[i], each[i].dy, uses_x ? fmaf(in.loaded.x[i], each[i].x, each[i].constant) : 0);
          return kAdds ? own + in.old[i] : own;
        }).store(dx, place(row));
        if (op.prologue.fork) dz.store(launch.args[Port::kDz], sweep.at<P>(row));
      });
}

// Only the common case earns the time that it takes to compile.
template <class P>
using Recomputing = std::conditional_t<P::kPaired, RecomputingReader<P>, GeneralReader<P>>;

bool only_recomputes(const core::Op& op) {
  return op.has_general_stages() && op.gate() == Gate::kRecompute && op.factor() == core::Factor::kNone;
}

// Calls `body` with a null pointer to the reader that suits the op.
template <class Body>
void with_reader(const core::Op& op, const Body& body) {
  with_pack(op, [&](auto pack) {
    using P = decltype(pack);
    if constexpr (P::kPaired) {
      if (op.prologue.excited) return body(static_cast<ExcitedReader<P>*>(nullptr));
    }
    if (only_recomputes(op)) return body(static_cast<Recomputing<P>*>(nullptr));
    switch (op.has_general_stages() ? Gate::kInput : op.gate()) {
      case Gate::kNone:
        return body(static_cast<GatedReader<P, Gate::kNone>*>(nullptr));
      case Gate::kRecompute:
        return body(static_cast<GatedReader<P, Gate::kRecompute>*>(nullptr));
      case Gate::kBits:
        return body(static_cast<GatedReader<P, Gate::kBits>*>(nullptr));
      case Gate::kLegacyWords:
        return body(static_cast<GatedReader<P, Gate::kLegacyWords>*>(nullptr));
      case Gate::kInput:
        return body(static_cast<GeneralReader<P>*>(nullptr));
    }
  });
}

}  // namespace

void finish_gradient_sums(const Launch& launch, unsigned blocks) {
  finish_sums<GradientFinisher>(launch, launch.op.shape.c, blocks, GradientFinisher::Given(launch));
}

void launch_gradient_epilogue(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    const auto quick = launch.op.has_mask() ? epilogue_kernel<GatedReader<P, Gate::kBits>>
                                            : epilogue_kernel<GatedReader<P, Gate::kRecompute>>;
    const auto general =
        only_recomputes(launch.op) ? epilogue_kernel<Recomputing<P>> : epilogue_kernel<GeneralReader<P>>;
    const auto kernel = launch.op.has_general_stages() || launch.op.gate() == Gate::kNone ? general : quick;
    const unsigned blocks = launch_sweep(kernel, P::kSize, Direction::kReverse, launch);
    if (launch.op.epilogue.bn_sums) finish_gradient_sums(launch, blocks);
  });
}

void launch_gradient_sums(const Launch& launch) {
  with_reader(launch.op, [&]<class Reader>(Reader* /*none*/) {
    finish_gradient_sums(
        launch, launch_sweep(sums_kernel<Reader>, Reader::Packed::kSize, Direction::kReverse, launch));
  });
}

void launch_gradient_apply(const Launch& launch) {
  if (launch.op.epilogue.accumulate) {  // kBnApply's.
    return with_pack(launch.op, [&](auto pack) {
      using P = decltype(pack);
      launch_sweep(apply_kernel<GatedReader<P, Gate::kNone>, true>, P::kSize, Direction::kReverse, launch);
    });
  }
  const bool after_sums = launch.op.kind == core::OpKind::kTailGrad && launch.op.mode == Mode::kTrain;
  with_reader(launch.op, [&]<class Reader>(Reader* /*none*/) {
    launch_sweep(apply_kernel<Reader>, Reader::Packed::kSize,
                 after_sums ? Direction::kForward : Direction::kReverse, launch);
  });
}

}  // namespace twinfuse::native
