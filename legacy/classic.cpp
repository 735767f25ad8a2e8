#include "legacy/classic.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "legacy/descriptors.hpp"

namespace twinfuse::legacy {
namespace {

constexpr int kMostResults = 16;

// The three convolutions take their arguments in one pattern: two operands, the convolution, the result.
template <class Performance, class Rank, class Size, class Run>
struct Call {
  using Algorithm = decltype(Performance::algo);
  const char* name;
  Rank rank;
  Size size;
  Run run;
  std::array<Port, 3> ports;
  // FFT and Winograd round more than admission allows, so only these are tried.
  std::vector<Algorithm> direct;
};

template <class Performance, class Rank, class Size, class Run>
auto call(const char* name, const Rank& rank, const Size& size, const Run& run, std::array<Port, 3> ports,
          std::vector<decltype(Performance::algo)> direct) {
  return Call<Performance, Rank, Size, Run>{name, rank, size, run, ports, std::move(direct)};
}

template <class Performance, class... Functions, class First, class Second, class Result>
void add_algorithms(const CudnnPtr& cudnn, const Call<Performance, Functions...>& call, const Convolution& d,
                    First first, Second second, Result result, const Op& op, bool deterministic,
                    core::Offer& offer) {
  std::array<Performance, kMostResults> ranked{};
  int count = 0;
  call.rank(gpu::Cudnn::Lease(*cudnn), first, second, d.conv.get(), result, kMostResults, &count,
            ranked.data());
  std::vector<decltype(Performance::algo)> untried = call.direct;
  for (int i = 0; i < count; ++i) {
    const auto algorithm = ranked[i].algo;
    if (ranked[i].status != CUDNN_STATUS_SUCCESS || std::erase(untried, algorithm) == 0) continue;
    if (deterministic && ranked[i].determinism != CUDNN_DETERMINISTIC) continue;
    const auto build = [=] {
      std::size_t bytes = 0;
      call.size(gpu::Cudnn::Lease(*cudnn), first, second, d.conv.get(), result, algorithm, &bytes);
      return core::make_plan(bytes, [=](const core::Args& args, void* workspace, Stream stream) {
        const float alpha = 1, beta = op.epilogue.accumulate ? 1 : 0;
        call.run(gpu::Cudnn::Lease(*cudnn, stream), &alpha, first, args[call.ports[0]], second,
                 args[call.ports[1]], d.conv.get(), algorithm, workspace, bytes, &beta, result,
                 args[call.ports[2]]);
      });
    };
    // cuDNN's first choice is nearly always its best, and the rest can be many times slower.
    const bool best = untried.size() + 1 == call.direct.size();
    offer.candidates.push_back({core::text(call.name, "(algorithm ", algorithm, ")"),
                                [op, build] { return gpu::or_refusal(op, build); },
                                best ? core::Tier::kUnfused : core::Tier::kLastResort});
  }
}

}  // namespace

void add_classic(const CudnnPtr& cudnn, const Op& op, bool deterministic, core::Offer& offer) {
  // Each plan keeps a copy of `d`, and with it the descriptors behind these pointers.
  const Convolution d(*cudnn, op);
  if (op.kind == core::OpKind::kConvForward) {
    const auto forward = call<cudnnConvolutionFwdAlgoPerf_t>(
        "cudnnConvolutionForward", cudnn->GetConvolutionForwardAlgorithm_v7,
        cudnn->GetConvolutionForwardWorkspaceSize, cudnn->ConvolutionForward, {Port::kX, Port::kW, Port::kY},
        {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM});
    add_algorithms(cudnn, forward, d, d.x.get(), d.w.get(), d.y.get(), op, deterministic, offer);
  } else if (op.kind == core::OpKind::kDataGrad) {
    const auto data = call<cudnnConvolutionBwdDataAlgoPerf_t>(
        "cudnnConvolutionBackwardData", cudnn->GetConvolutionBackwardDataAlgorithm_v7,
        cudnn->GetConvolutionBackwardDataWorkspaceSize, cudnn->ConvolutionBackwardData,
        {Port::kW, Port::kDy, Port::kDx},
        {CUDNN_CONVOLUTION_BWD_DATA_ALGO_0, CUDNN_CONVOLUTION_BWD_DATA_ALGO_1});
    add_algorithms(cudnn, data, d, d.w.get(), d.y.get(), d.x.get(), op, deterministic, offer);
  } else {
    const auto filter = call<cudnnConvolutionBwdFilterAlgoPerf_t>(
        "cudnnConvolutionBackwardFilter", cudnn->GetConvolutionBackwardFilterAlgorithm_v7,
        cudnn->GetConvolutionBackwardFilterWorkspaceSize, cudnn->ConvolutionBackwardFilter,
        {Port::kX, Port::kDy, Port::kDw},
        {CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1,
         CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3});
    add_algorithms(cudnn, filter, d, d.x.get(), d.y.get(), d.w.get(), op, deterministic, offer);
  }
}

}  // namespace twinfuse::legacy
