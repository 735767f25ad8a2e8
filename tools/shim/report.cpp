#include "shim/report.hpp"

#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "io/atomic_file.hpp"

namespace twinfuse::shim {
namespace {

using core::OpKind;
using core::text;
using Json = nlohmann::ordered_json;

constexpr int kFormat = 1;

std::string input_text(const core::Geometry& g, DType dtype) {
  return text(" n=", g.n, " c=", g.c, " h=", g.h, " w=", g.w, " dtype=", to_string(dtype));
}

// A prologue is the end of the batch norm before the convolution.
std::string convolution_spec(const Recipe& recipe) {
  const core::Op& op = recipe.main_op();
  const core::Geometry& g = op.shape;
  const auto pair = [](int h, int w) { return h == w ? text(h) : text(h, ",", w); };
  const std::string input = input_text(g, op.dtype) + (op.dtype == DType::kF32 && !op.tf32 ? " tf32=0" : "");
  const char* const activation = op.prologue.activation.present() ? " act=relu" : "";
  return text(op.prologue.affine ? text("batchnorm", input, activation, "; convbn") : "convbn" + input,
              " k=", g.k, " r=", g.r, g.s == g.r ? "" : text(" s=", g.s),
              " stride=", pair(g.stride_h, g.stride_w), " pad=", pair(g.pad_top, g.pad_left),
              g.dilation_h == 1 && g.dilation_w == 1 ? "" : " dilation=" + pair(g.dilation_h, g.dilation_w),
              g.groups == 1 ? "" : text(" groups=", g.groups));
}

std::string layer_spec(const Recipe& recipe, std::int64_t count) {
  core::Op op = recipe.main_op();
  if (op.is_convolution()) return convolution_spec(recipe);
  if (op.kind == OpKind::kFinalize) {
    if (count > 0) op.shape.n = count;
    if (const Layout* scale = recipe.given(core::Port::kScale)) op.dtype = scale->dtype;
  }
  const bool relu = op.has_relu() || (op.kind == OpKind::kTailGrad && op.gate() != core::Gate::kNone);
  return text("batchnorm", input_text(op.shape, op.dtype), relu ? " act=relu" : "",
              op.prologue.fork || op.epilogue.residual != core::Residual::kNone ? " residual=1" : "",
              op.mode == Mode::kEval ? " mode=eval" : "");
}

// The scalars that a kFinalize was admitted with are not the program's.
std::string op_text(const core::Op& op) {
  return op.kind == OpKind::kFinalize ? text("finalize c=", op.shape.c) : core::describe(op);
}

void add_runner(const Runner& runner, Json& plan) {
  std::vector<CandidateReport> rejected;
  for (const compat::ChoicePtr& choice : runner.choices()) {
    for (const compat::KernelPtr& kernel : choice->kernels()) {
      plan["runs"].push_back(
          {{"op", op_text(kernel->op)},
           {"backend", kernel->backend},
           {"plan", kernel->name},
           {"microseconds", kernel->microseconds > 0 ? Json(kernel->microseconds) : Json()}});
    }
    compat::add_once(rejected, choice->all_rejected());
  }
  for (const CandidateReport& each : rejected) {
    if (each.verdict == Verdict::kSlower) continue;
    plan["rejected"].push_back({{"op", each.op},
                                {"backend", each.backend},
                                {"plan", each.plan},
                                {"verdict", to_string(each.verdict)},
                                {"reason", each.reason}});
  }
  for (const core::Port port : runner.converted()) plan["converted"].push_back(name(labels_of(port).pointer));
}

Json plan_json(cudnnFusedOps_t op, const Outcome& outcome, const PlanUse& use) {
  Json plan{{"op", static_cast<int>(op)},
            {"name", name(op)},
            {"spec", outcome.recipe ? Json(layer_spec(*outcome.recipe, use.count)) : Json()},
            {"made", use.made.load()},
            {"executed", use.executed.load()},
            {"refusal", outcome.refusal.empty() ? Json() : Json(outcome.refusal)},
            {"workspace_bytes", outcome.workspace_bytes},
            {"runs", Json::array()},
            {"converted", Json::array()},
            {"rejected", Json::array()}};
  if (outcome.runner) {
    add_runner(*outcome.runner, plan);
  } else if (outcome.refusal.empty()) {
    plan["runs"].push_back({{"op", outcome.recipe ? op_text(outcome.recipe->main_op()) : name(op)},
                            {"backend", "cudnn"},
                            {"plan", "cudnnFusedOpsExecute"},
                            {"microseconds", nullptr}});
  }
  return plan;
}

}  // namespace

std::shared_ptr<PlanUse> Report::note(const PlanKey& key, const Outcome& outcome, bool& fresh) {
  fresh = false;
  if (settings_.report_path.empty()) return nullptr;
  const std::lock_guard lock(mutex_);
  const auto [place, added] = entries_.try_emplace(key);
  Entry& entry = place->second;
  if (added) entry.number = entries_.size() - 1;
  fresh = added || entry.outcome.refusal != outcome.refusal;
  entry.outcome = outcome;
  ++entry.use->made;
  return entry.use;
}

void Report::write() const {
  if (settings_.report_path.empty()) return;
  const std::lock_guard lock(mutex_);
  std::vector<Json> plans(entries_.size());
  for (const auto& [key, entry] : entries_)
    plans[entry.number] = plan_json(key.second.op, entry.outcome, *entry.use);
  const Json report{{"format", kFormat}, {"mode", to_string(settings_.mode)}, {"plans", plans}};
  const std::string content = report.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  io::write_atomically(settings_.report_path, std::array{std::as_bytes(std::span(content))});
}

}  // namespace twinfuse::shim
