// Scans of whole activations, where a check spends most of its time.
#include "native/inspector/forms.cuh"

namespace twinfuse::native {
namespace {

using core::Against;
using core::Columns;
using core::OpKind;
using core::Port;
using core::Scan;
using core::Tally;
using gpu::kThreads;

// How many blocks a multiprocessor holds. Without a second run to read, a thread needs fewer registers.
constexpr int resident_blocks(Against against) { return against == Against::kDefinition ? 4 : 3; }
constexpr int resident_blocks(decltype(kAny) /*any*/) { return 3; }

template <auto kType, auto kKind, auto kPort, auto kAgainst, int kBatch, bool kUsualPool = false>
__global__ void __launch_bounds__(kThreads, kBatch > 1 ? resident_blocks(kAgainst) : 1)
    column_scan_kernel(const __grid_constant__ Scan given, const Columns columns, Tally* tallies) {
  Scan scan = given;
  fix<kType>(scan.problem.op.dtype);
  fix<kKind>(scan.problem.op.kind);
  fix<kPort>(scan.port);
  fix<kAgainst>(scan.against);
  fix_pool<kUsualPool>(scan.problem.op);
  constexpr auto kFixedKind = static_cast<OpKind>(kKind);
  if constexpr (is_fixed<kKind> && kFixedKind == OpKind::kBnApply && !kUsualPool) {
    scan.problem.op.prologue.unpool = false;
    scan.problem.op.prologue.activation.gate = scan.problem.op.epilogue.activation.gate = core::Gate::kNone;
  }
  using Judge =
      core::JudgeOfChannel<!is_fixed<kKind> || core::family_of(kFixedKind) == core::Family::kConvolution,
                           !is_fixed<kKind> || kFixedKind == OpKind::kTailGrad, !is_fixed<kKind>>;
  Tally own;
#pragma unroll 1
  for (unsigned worker = blockIdx.x * kThreads + threadIdx.x; worker < columns.workers();
       worker += gridDim.x * kThreads)
    columns.walk<Judge, kBatch>(is_fixed<kType> ? scan : given, worker, own);
  write_block_tally(own, tallies + blockIdx.x);
}

struct Kernel {
  void (*function)(Scan, Columns, Tally*);
  int resident = resident_blocks(kAny);
};

template <OpKind kKind, Port kPort, auto kAgainst = kAny, bool kUsualPool = false>
struct Form {
  static void offer(const Scan& scan, Kernel& kernel) {
    constexpr int kBatch = core::ChannelJudge::kBatch;
    const core::Op& op = scan.problem.op;
    if (op.has_general_stages() && scan.against != Against::kItself) return;
    if (op.kind != kKind || scan.port != kPort || (kUsualPool && !has_usual_pool(op))) return;
    if (kKind == OpKind::kBnApply && !kUsualPool && op.gate() != core::Gate::kNone) return;
    if constexpr (is_fixed<kAgainst>) {
      if (scan.against != kAgainst) return;
    }
    if (op.dtype == DType::kF16)
      kernel = {column_scan_kernel<DType::kF16, kKind, kPort, kAgainst, kBatch, kUsualPool>,
                resident_blocks(kAgainst)};
    if (op.dtype == DType::kBF16)
      kernel = {column_scan_kernel<DType::kBF16, kKind, kPort, kAgainst, kBatch, kUsualPool>,
                resident_blocks(kAgainst)};
  }
};

// That of the last form that fits, or else the kernel that takes any.
template <class... Forms>
Kernel kernel_among(const Scan& scan) {
  Kernel kernel{column_scan_kernel<kAny, kAny, kAny, kAny, 1>};
  (Forms::offer(scan, kernel), ...);
  return kernel;
}

Kernel kernel_for(const Scan& scan) {
  using enum OpKind;
  constexpr Port kY = Port::kY, kDx = Port::kDx, kDz = Port::kDz, kMask = Port::kMask,
                 kArgmax = Port::kArgmax;
  constexpr Against kItself = Against::kItself, kDefinition = Against::kDefinition;
  return kernel_among<Form<kConvForward, kY, kItself>, Form<kConvForward, kMask>,
                      Form<kDataGrad, kDx, kItself>, Form<kTail, kY>, Form<kTail, kMask>, Form<kNorm, kY>,
                      Form<kNorm, kMask>, Form<kActivationMask, kMask>, Form<kActivationGrad, kDx>,
                      Form<kTailGrad, kDx>, Form<kTailGrad, kDz>, Form<kBnApply, kDx>, Form<kAdd, kY>,
                      Form<kCopy, kY>, Form<kMaxPool, kY, kAny, true>, Form<kMaxPool, kArgmax, kAny, true>,
                      Form<kMaxPoolGrad, kDx>, Form<kTailGrad, kDx, kAny, true>, Form<kTail, kY, kDefinition>,
                      Form<kBnApply, kDx, kDefinition>, Form<kBnApply, kDx, kAny, true>>(scan);
}

}  // namespace

int launch_column_scan(const Scan& scan, Tally* tallies, Stream stream) {
  const std::int64_t channels = core::summed_channels(scan.problem.op);
  const Kernel kernel = kernel_for(scan);
  // Two waves.
  const Columns columns =
      Columns::shared_out(scan.count / channels, channels, kMostWorkers * kernel.resident / 4, kFewestRows);
  const unsigned blocks = gpu::blocks_for(columns.workers(), kMostTallies);
  gpu::launch_kernel(kernel.function, blocks, "The comparing kernel", stream, scan, columns, tallies);
  return static_cast<int>(blocks);
}

}  // namespace twinfuse::native
