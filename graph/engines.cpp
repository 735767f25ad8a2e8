#include "graph/engines.hpp"

#include <algorithm>
#include <set>

#include "base/text.hpp"

namespace twinfuse::graph {
namespace {

// The best convolution is often not the heuristics' first. Engines that compile take a second or more each,
// and outside convolutions their configurations differ little, unless there is a mask.
constexpr std::size_t kConvolutionCandidates = 8, kMaskCandidates = 3, kFallbackCandidates = 2;
constexpr std::ptrdiff_t kCompiledCandidates = 3;
constexpr std::int64_t kResultsToRead = 32;

class GraphPlan final : public core::Plan {
 public:
  GraphPlan(std::shared_ptr<const Pattern> pattern, Descriptor graph, const Descriptor& config)
      : pattern_(std::move(pattern)),
        graph_(std::move(graph)),
        plan_(pattern_->cudnn(), CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    const gpu::Cudnn::Lease handle(pattern_->cudnn());
    plan_.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, static_cast<cudnnHandle_t>(handle))
        .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)
        .finalize();
    cudnn_bytes_ = core::aligned(plan_.value<std::int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE));
  }

  std::size_t workspace_bytes() const override { return cudnn_bytes_ + pattern_->scratch_bytes(); }

  void run(const core::Args& args, void* workspace, Stream stream) const override {
    const gpu::Cudnn& cudnn = pattern_->cudnn();
    const Descriptor pack =
        pattern_->variant_pack(args, core::advance(workspace, cudnn_bytes_), workspace, stream);
    const std::lock_guard lock(mutex_);  // A plan belongs to one thread at a time.
    cudnn.BackendExecute(gpu::Cudnn::Lease(cudnn, stream), plan_.get(), pack.get());
  }

 private:
  std::shared_ptr<const Pattern> pattern_;
  Descriptor graph_;
  Descriptor plan_;
  std::size_t cudnn_bytes_ = 0;
  mutable std::mutex mutex_;
};

bool fits(const Descriptor& engine, const Op& op, bool deterministic) {
  const auto notes = engine.values<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                                                CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
    switch (note) {
      case CUDNN_NUMERICAL_NOTE_FFT:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD:
      case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
        return true;
      case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
        return deterministic;
      // The pointwise engine has this note too, though it multiplies no matrices.
      case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
        return op.is_convolution() && op.dtype == DType::kF32 && !op.tf32;
      default:
        return false;
    }
  });
}

// Admission drops a plan that is wrong, but cannot outlive one that ends the CUDA context. The data gradient
// with batch norm sums has an engine that meets an illegal instruction where an axis has both a stride and a
// dilation.
bool crashes(const Descriptor& engine, const Op& op) {
  const core::Geometry& g = op.shape;
  const bool both = std::max(g.stride_h, g.stride_w) > 2 && std::max(g.dilation_h, g.dilation_w) > 1;
  return op.epilogue.bn_sums && both && engine.value<std::int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == 1;
}

// One pooling engine takes bf16 and returns garbage.
bool misreads(const Descriptor& engine, const Op& op) {
  const bool pools = op.kind == core::OpKind::kMaxPool || op.kind == core::OpKind::kResample ||
                     op.kind == core::OpKind::kAvgPool;
  return pools && op.dtype == DType::kBF16 && engine.value<std::int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == 3;
}

std::size_t fused_candidates(const Op& op) {
  if (op.is_convolution()) return kConvolutionCandidates;
  return op.has_mask() && op.family() == core::Family::kPointwise ? kMaskCandidates : 1;
}

bool compiles(const Descriptor& engine) {
  const auto notes = engine.values<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                                               CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  return std::ranges::count(notes, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0;
}

// Such as "engine 2, knobs 0=5 14=3".
std::string config_name(const Descriptor& config, const Descriptor& engine) {
  std::set<std::pair<int, std::int64_t>> knobs;
  for (const Descriptor& knob : config.descriptors(
           CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, CUDNN_KNOB_TYPE_COUNTS)) {
    knobs.emplace(knob.value<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE),
                  knob.value<std::int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE));
  }
  std::string name = core::text("engine ", engine.value<std::int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX),
                                knobs.empty() ? "" : ", knobs");
  for (const auto& [type, value] : knobs) name += core::text(" ", type, "=", value);
  return name;
}

}  // namespace

core::Offer offer_engines(const std::shared_ptr<const Pattern>& pattern, bool deterministic) {
  const gpu::Cudnn& cudnn = pattern->cudnn();
  const gpu::Cudnn::Lease handle(cudnn);
  Descriptor graph(cudnn, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, static_cast<cudnnHandle_t>(handle))
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, pattern->operations())
      .finalize();

  const Op& op = pattern->op();
  core::Offer offer;
  // The precompiled f16 engines sum their accumulators. The others read back what they have stored.
  const bool exact = !op.convolves_and_sums() || op.dtype != DType::kF16;
  std::string failure;
  const auto gather = [&](cudnnBackendHeurMode_t mode, std::size_t most, core::Tier tier) {
    most += offer.candidates.size();
    Descriptor heuristics(cudnn, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, mode)
        .finalize();
    for (const Descriptor& config : heuristics.descriptors(
             CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kResultsToRead)) {
      if (offer.candidates.size() == most) break;
      const Descriptor engine =
          config.descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
      const bool compiled = compiles(engine);
      if (!fits(engine, op, deterministic) || crashes(engine, op) || misreads(engine, op)) continue;
      if (compiled && !cudnn.nvrtc_problem().empty()) {
        continue;
      }
      const auto others = std::ranges::count(offer.candidates, true, &core::Candidate::compiles);
      if (compiled && tier == core::Tier::kFused && others == kCompiledCandidates) continue;
      const std::string name =
          core::text("cudnnBackendExecute(", pattern->name(), "; ", config_name(config, engine), ")");
      if (std::ranges::count(offer.candidates, name, &core::Candidate::name) > 0) continue;
      const auto build = [=] { return core::Built{std::make_shared<GraphPlan>(pattern, graph, config)}; };
      offer.candidates.push_back(
          {name, [op, build] { return gpu::or_refusal(op, build); }, tier, compiled, exact});
    }
  };
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    try {
      if (mode == CUDNN_HEUR_MODE_FALLBACK) {
        gather(mode, kFallbackCandidates, core::Tier::kLastResort);
      } else {
        gather(mode, fused_candidates(op), core::Tier::kFused);
      }
    } catch (const Error& error) {
      if (failure.empty()) failure = core::text(": ", error.what());
    }
  }
  if (std::ranges::count(offer.candidates, core::Tier::kFused, &core::Candidate::tier) == 0) {
    offer.refusal = core::text("cuDNN has ", offer.candidates.empty() ? "no engine" : "only fallback engines",
                               " for ", pattern->name(), failure, gpu::broken_rule(op));
    if (const std::string& problem = cudnn.nvrtc_problem(); !problem.empty()) {
      offer.warning =
          core::text("cuDNN's engines that compile at run time are left out, because ", problem, ".");
      offer.refusal += "; engines that compile at run time are left out, because " + problem;
    }
  }
  return offer;
}

}  // namespace twinfuse::graph
