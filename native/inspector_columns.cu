// Scans of whole activations, where a check spends most of its time.
#include "native/inspector_forms.cuh"

namespace twinfuse::native {
namespace {

using core::Against;
using core::Columns;
using core::OpKind;
using core::Port;
using core::Scan;
using core::Tally;
using gpu::kThreads;

template <auto kType, auto kKind, auto kPort, auto kAgainst, int kBatch>
__global__ void __launch_bounds__(kThreads, kBatch > 1 ? 3 : 1)
    column_scan_kernel(const __grid_constant__ Scan given, const Columns columns, Tally* tallies) {
  Scan scan = given;
  fix<kType>(scan.problem.op.dtype);
  fix<kKind>(scan.problem.op.kind);
  fix<kPort>(scan.port);
  fix<kAgainst>(scan.against);
  Tally own;
#pragma unroll 1
  for (unsigned worker = blockIdx.x * kThreads + threadIdx.x; worker < columns.workers();
       worker += gridDim.x * kThreads)
    columns.walk<core::ChannelJudge, kBatch>(is_fixed<kType> ? scan : given, worker, own);
  write_block_tally(own, tallies + blockIdx.x);
}

using Kernel = void (*)(Scan, Columns, Tally*);

template <OpKind kKind, Port kPort, auto kAgainst = kAny>
struct Form {
  static void offer(const Scan& scan, Kernel& kernel) {
    constexpr int kBatch = core::ChannelJudge::kBatch;
    const core::Op& op = scan.problem.op;
    if (op.kind != kKind || scan.port != kPort) return;
    if constexpr (is_fixed<kAgainst>) {
      if (scan.against != kAgainst) return;
    }
    if (op.dtype == DType::kF16) kernel = column_scan_kernel<DType::kF16, kKind, kPort, kAgainst, kBatch>;
    if (op.dtype == DType::kBF16) kernel = column_scan_kernel<DType::kBF16, kKind, kPort, kAgainst, kBatch>;
  }
};

// One of the forms that has a kernel of its own, or else the kernel that takes any.
template <class... Forms>
Kernel kernel_among(const Scan& scan) {
  Kernel kernel = column_scan_kernel<kAny, kAny, kAny, kAny, 1>;
  (Forms::offer(scan, kernel), ...);
  return kernel;
}

Kernel kernel_for(const Scan& scan) {
  using enum OpKind;
  constexpr Port kY = Port::kY, kDx = Port::kDx, kDz = Port::kDz, kMask = Port::kMask,
                 kArgmax = Port::kArgmax;
  constexpr Against kItself = Against::kItself;
  return kernel_among<Form<kConvForward, kY, kItself>, Form<kConvForward, kMask>,
                      Form<kDataGrad, kDx, kItself>, Form<kTail, kY>, Form<kTail, kMask>, Form<kNorm, kY>,
                      Form<kNorm, kMask>, Form<kReluMask, kMask>, Form<kReluGrad, kDx>, Form<kTailGrad, kDx>,
                      Form<kTailGrad, kDz>, Form<kBnApply, kDx>, Form<kAdd, kY>, Form<kMaxPool, kY>,
                      Form<kMaxPool, kArgmax>, Form<kMaxPoolGrad, kDx>>(scan);
}

}  // namespace

int launch_column_scan(const Scan& scan, Tally* tallies, Stream stream) {
  const std::int64_t channels = core::summed_channels(scan.problem.op);
  // Two waves of the three blocks that a multiprocessor holds.
  const Columns columns =
      Columns::shared_out(scan.count / channels, channels, kMostWorkers * 3 / 4, kFewestRows);
  const unsigned blocks = gpu::blocks_for(columns.workers(), kMostTallies);
  kernel_for(scan)<<<blocks, kThreads, 0, gpu::cuda_stream(stream)>>>(scan, columns, tallies);
  gpu::check(cudaGetLastError(), "The comparing kernel");
  return static_cast<int>(blocks);
}

}  // namespace twinfuse::native
