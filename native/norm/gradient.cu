// The gradients of activations and batch norm: one pass that sums, and one that writes.
#include "native/common/channel_sums.cuh"
#include "native/common/coefficients.cuh"
#include "native/norm/gradient_readers.cuh"

namespace twinfuse::native {
namespace {

using core::Gate;

template <class Reader, int kWidth = Reader::Packed::kSize>
struct GradientSums {
  float first[kWidth] = {}, second[kWidth] = {};

  // Returns the gradient as Reader::gradient does.
  __device__ auto add(const Reader& reader, const typename Reader::Loaded& loaded) {
    float g[kWidth];
    const auto gated = reader.gradient(loaded, g);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      first[i] += g[i];
      second[i] = fmaf(g[i], reader.centred(loaded, i), second[i]);
    }
    return gated;
  }
};

template <class Reader>
__global__ void __launch_bounds__(gpu::kThreads, 2) sums_kernel(Sweep sweep, Launch launch) {
  GradientSums<Reader> sums;
  if (sweep.active()) {
    const Reader reader(sweep, launch);
    sweep.run<Reader::kInFlight>([&](unsigned index) { return reader.load(index); },
                                 [&](const auto& loaded, unsigned /*index*/) { sums.add(reader, loaded); });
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
  GradientSums<Reader> sums;
  if (sweep.active()) {
    const Reader reader(sweep, launch);
    void* const dx = launch.args[Port::kDx];
    const auto place = [&](unsigned index) { return reader.place(launch.op.slices.dx, index); };
    sweep.run<Reader::kInFlight>(
        [&](unsigned index) {
          return EpilogueInputs<Reader>{reader.load(index),
                                        launch.op.epilogue.accumulate ? P::load(dx, place(index)) : P{}};
        },
        [&](EpilogueInputs<Reader> in, unsigned index) {
#pragma unroll
          for (int i = 0; i < P::kSize; ++i) in.loaded.dy.set(i, in.loaded.dy[i] + in.old[i]);
          sums.add(reader, in.loaded).store(dx, place(index));
        });
  }
  if (launch.op.epilogue.bn_sums) store_block_sums(sweep, sums.first, sums.second, launch.workspace);
}

struct WriteGradients {
  __device__ static void write(const Launch& launch, unsigned c, double2 total) {
    const auto at = [&](Port port) -> float& { return launch.args.as<float>(port)[c]; };
    const auto dbeta = static_cast<float>(total.x);
    at(Port::kDBeta) = dbeta;
    if (launch.op.kind == core::OpKind::kBiasGrad) return;
    const auto dgamma = static_cast<float>(total.y * at(Port::kInvStd));
    at(Port::kDGamma) = dgamma;
    if (launch.args[Port::kCoefDy] == nullptr) return;
    const Coefficients result = coefficients(at(Port::kGamma), at(Port::kMean), at(Port::kInvStd), dgamma,
                                             dbeta, static_cast<float>(launch.op.shape.rows()));
    at(Port::kCoefDy) = result.dy;
    at(Port::kCoefX) = result.x;
    at(Port::kCoefBias) = result.constant;
  }
};

template <class Reader>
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
  sweep.run<Reader::kInFlight>(
      [&](unsigned index) { return reader.load(index); },
      [&](const auto& loaded, unsigned index) {
        float g[P::kSize];
        const P dz = reader.gradient(loaded, g);
        P dx;
#pragma unroll
        for (int i = 0; i < P::kSize; ++i)
          dx.set(i, fmaf(g[i], each[i].dy, uses_x ? fmaf(loaded.x[i], each[i].x, each[i].constant) : 0));
        dx.store(launch.args[Port::kDx], reader.place(op.slices.dx, index));
        if (op.prologue.fork) dz.store(launch.args[Port::kDz], index);
      });
}

// Calls `body` with a null pointer to the reader that suits the op.
template <class Body>
void with_reader(const core::Op& op, const Body& body) {
  with_pack(op, [&](auto pack) {
    using P = decltype(pack);
    switch (is_general(op) ? Gate::kInput : op.gate()) {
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
  finish_sums<WriteGradients>(launch, blocks);
}

void launch_gradient_epilogue(const Launch& launch) {
  with_pack(launch.op, [&](auto pack) {
    using P = decltype(pack);
    const auto quick = launch.op.has_mask() ? epilogue_kernel<GatedReader<P, Gate::kBits>>
                                            : epilogue_kernel<GatedReader<P, Gate::kRecompute>>;
    const auto kernel = is_general(launch.op) ? epilogue_kernel<GeneralReader<P>> : quick;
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
  const bool after_sums = launch.op.kind == core::OpKind::kTailGrad && launch.op.mode == Mode::kTrain;
  with_reader(launch.op, [&]<class Reader>(Reader* /*none*/) {
    launch_sweep(apply_kernel<Reader>, Reader::Packed::kSize,
                 after_sums ? Direction::kForward : Direction::kReverse, launch);
  });
}

}  // namespace twinfuse::native
