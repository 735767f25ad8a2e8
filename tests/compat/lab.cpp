#include "compat/lab.hpp"

#include <algorithm>
#include <cstring>
#include <list>
#include <stdexcept>

#include "api/impl.hpp"
#include "ops/decompose.hpp"
#include "ops/group.hpp"
#include "reference/backend.hpp"
#include "reference/host_device.hpp"
#include "reference/inspector.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse::test {
namespace {

using core::Args;
using core::Op;
using core::Port;

class ScriptedDevice final : public core::Device {
 public:
  explicit ScriptedDevice(Lab& lab) : lab_(lab) {}

  bool is_gpu() const override { return false; }
  std::string description() const override { return lab_.device_name; }
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    host_->copy(to, from, bytes, stream);
    synchronize(stream);
  }
  void fill(void* data, std::uint8_t byte, std::size_t bytes, Stream stream) override {
    host_->fill(data, byte, bytes, stream);
  }
  void convert(const core::Conversion& conversion, Stream stream) override {
    for (const core::Conversion::Side& side : {conversion.from, conversion.to}) {
      std::int64_t last = 0;
      for (int axis = 0; axis < 4; ++axis) last += (conversion.extents[axis] - 1) * side.strides[axis];
      if (overruns(side.data, (last + 1) * size_of(side.dtype)))
        throw std::logic_error("A conversion goes past the end of an allocation.");
    }
    host_->convert(conversion, stream);
  }
  void synchronize(Stream /*stream*/) override {
    if (dead) throw Error(ErrorCode::kDevice, "An illegal address was used.");
  }
  double time(const std::function<void()>& work, Stream /*stream*/) override {
    ++lab_.timings;
    clock = 0;
    work();
    return clock;
  }
  std::string foreign_memory(const void* /*pointer*/) override { return {}; }

  std::atomic<double> clock = 0;  // Each plan that runs adds its microseconds.
  std::atomic<bool> dead = false;

 private:
  void* acquire(std::size_t bytes) override {
    if (memory_use().bytes + bytes > lab_.memory_limit) return nullptr;
    void* const data = std::aligned_alloc(kAlignment, bytes);
    const std::lock_guard lock(mutex_);
    ends_[data] = core::advance(data, bytes);
    return data;
  }
  void release(void* data) noexcept override {
    const std::lock_guard lock(mutex_);
    ends_.erase(data);
    std::free(data);
  }

  // Whether these bytes start in one of the device's allocations, and end beyond it.
  bool overruns(void* data, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto next = ends_.upper_bound(data);
    if (next == ends_.begin()) return false;
    const void* const end = std::prev(next)->second;
    return data < end && core::advance(data, bytes) > end;
  }

  Lab& lab_;
  std::mutex mutex_;
  std::map<void*, void*> ends_;  // Of the allocations, by their starts.
  std::shared_ptr<core::Device> host_ = reference::make_host_device();
};

class ScriptedPlan final : public core::Plan {
 public:
  ScriptedPlan(Lab& lab, std::shared_ptr<ScriptedDevice> device, const Op& op, Way way, std::string title)
      : lab_(lab),
        device_(std::move(device)),
        op_(op),
        way_(std::move(way)),
        title_(std::move(title)),
        right_(reference::make_backend()->offer(op, false).candidates.at(0).build().plan) {}

  std::size_t workspace_bytes() const override { return way_.workspace_bytes; }

  void run(const Args& given, void* /*workspace*/, Stream stream) const override {
    lab_.record(Lab::Event::kRun, title_);
    device_->clock += way_.microseconds;
    // A kernel on a null pointer would end the whole test program.
    for (const core::PortInfo& info : core::ports(op_)) {
      if (given[info.port] == nullptr && !info.transient) {
        throw std::logic_error(title_ + " got a null pointer for " + std::string(core::name(info.port)));
      }
    }
    const Flaw flaw = lab_.flaws_show ? way_.flaw : Flaw::kNone;
    if (flaw == Flaw::kRefusesToRun) throw Error(ErrorCode::kDevice, "refused at run");
    if (flaw == Flaw::kKillsTheDevice) device_->dead = true;

    Args args = given;
    std::vector<float> raised;
    if (flaw == Flaw::kPassesAtZero) {
      raised.assign(args.as<float>(Port::kBeta), args.as<float>(Port::kBeta) + op_.shape.c);
      for (float& beta : raised) beta += 1e-20F;
      args[Port::kBeta] = raised.data();
    }
    if (flaw == Flaw::kLeavesResidue) {
      raised = bias_with_residue(args, stream);
      args[Port::kBeta] = raised.data();
    }
    const double old = flaw == Flaw::kUnwrittenElement ? y(args, y_count() / 2) : 0;
    if (flaw == Flaw::kRoundsPartialSums || flaw == Flaw::kRoundsEachImage)
      return add_image_by_image(args, stream, flaw == Flaw::kRoundsPartialSums);
    right_->run(args, nullptr, stream);
    if (flaw == Flaw::kTwoRoundingsOff) scale_weight_gradient(args, 1 + 2 * core::unit_roundoff(op_.dtype));
    if (flaw == Flaw::kSumsBeforeRounding) take_moments_in_f32(args, stream);
    spoil(flaw, args, old);
    if (flaw != Flaw::kSpoilsDx || op_.companion.kind != core::OpKind::kProducts) return;
    const core::Member products =
        core::member(op_, core::Role::kSecond).value();  // They are those of the wrong dx.
    reference::make_backend()
        ->offer(products.op, false)
        .candidates.at(0)
        .build()
        .plan->run(products.pick(args), nullptr, stream);
  }

 private:
  std::int64_t y_count() const { return element_count(op_.shape.output().input_shape()); }
  double y(const Args& args, std::int64_t i) const { return core::load(args[Port::kY], op_.dtype, i); }

  std::vector<float> bias_with_residue(Args args, Stream stream) const {
    std::vector<float> beta(args.as<float>(Port::kBeta), args.as<float>(Port::kBeta) + op_.shape.c);
    std::vector<float> running_mean(beta.size()), running_var(beta.size());
    args[Port::kRunningMean] = running_mean.data();
    args[Port::kRunningVar] = running_var.data();
    right_->run(args, nullptr, stream);
    for (std::size_t c = 0; c < beta.size(); ++c) {
      const auto at = [&](Port port) { return args.as<float>(port)[c]; };
      beta[c] += 0x1p-24F * std::abs(at(Port::kMean) * at(Port::kInvStd) * at(Port::kGamma));
    }
    return beta;
  }

  void take_moments_in_f32(Args args, Stream stream) const {
    Op wide = op_;
    wide.dtype = DType::kF32;
    std::list<std::vector<float>> copies;
    for (const core::PortInfo& info : core::ports(op_)) {
      if (core::is_per_channel(info.port)) continue;
      std::vector<float>& copy = copies.emplace_back(element_count(info.shape));
      for (std::int64_t i = 0; i < std::ssize(copy); ++i)
        copy[i] = static_cast<float>(core::load(args[info.port], info.dtype, i));
      args[info.port] = copy.data();
    }
    reference::make_backend()->offer(wide, false).candidates.at(0).build().plan->run(args, nullptr, stream);
  }

  void scale_weight_gradient(const Args& args, double factor) const {
    const core::Geometry& g = op_.shape;
    for (std::int64_t i = 0; i < g.k * g.r * g.s * g.c / g.groups; ++i)
      core::store(args[Port::kDw], op_.dtype, i, factor * core::load(args[Port::kDw], op_.dtype, i));
  }

  void add_image_by_image(const Args& args, Stream stream, bool rounds_total) const {
    Op one = op_;
    one.shape.n = 1;
    const auto plan = reference::make_backend()->offer(one, false).candidates.at(0).build().plan;
    const core::Geometry& g = one.shape;
    const std::int64_t weights = g.k * g.r * g.s * g.c / g.groups;
    std::vector<double> part(weights);  // Room for any type.
    std::vector<double> total(weights);
    Args image = args;
    image[Port::kDw] = part.data();
    for (std::int64_t n = 0; n < op_.shape.n; ++n) {
      image[Port::kX] = core::advance(args[Port::kX], n * g.rows() * g.c * size_of(one.dtype));
      image[Port::kDy] = core::advance(args[Port::kDy], n * g.output_rows() * g.k * size_of(one.dtype));
      plan->run(image, nullptr, stream);
      for (std::int64_t i = 0; i < weights; ++i) {
        total[i] += core::load(part.data(), one.dtype, i);
        core::store(args[Port::kDw], one.dtype, i, total[i]);
        if (rounds_total) total[i] = core::load(args[Port::kDw], one.dtype, i);
      }
    }
  }

  void spoil(Flaw flaw, const Args& args, double old) const {
    const auto set = [&](std::int64_t i, double value) { core::store(args[Port::kY], op_.dtype, i, value); };
    const std::int64_t row = op_.shape.q() * op_.shape.k;
    switch (flaw) {
      case Flaw::kBorderRow:
        for (std::int64_t i = 0; i < row; ++i) set((op_.shape.p() - 1) * row + i, 0);
        break;
      case Flaw::kSpoilsDx:
        core::store(args[Port::kDx], op_.dtype, 0, 1000);
        break;
      case Flaw::kSpoilsTransient:
        if (args[Port::kDy] != nullptr) core::store(args[Port::kDy], op_.dtype, 0, 1000);
        break;
      case Flaw::kNeedsTransient:
        if (args[Port::kDy] == nullptr) core::store(args[Port::kDw], op_.dtype, 0, 1000);
        break;
      case Flaw::kOnePercentOff:
        for (std::int64_t i = 0; i < y_count(); ++i) set(i, 1.01 * y(args, i));
        break;
      case Flaw::kUnwrittenElement:
        set(y_count() / 2, old);
        break;
      case Flaw::kSwallowsNan:
        for (std::int64_t i = 0; i < y_count(); ++i) set(i, std::isnan(y(args, i)) ? 0 : y(args, i));
        break;
      case Flaw::kNotRepeatable:  // In the last bit.
        *args.as<std::uint8_t>(Port::kY) ^= runs_++ % 2;
        break;
      case Flaw::kBiasedVariance:
        for (std::int64_t c = 0; c < op_.shape.c; ++c) core::BiasVariance{op_, args}.apply(c);
        break;
      default:
        break;
    }
  }

  Lab& lab_;
  std::shared_ptr<int> token_ = lab_.plan_token;
  std::shared_ptr<ScriptedDevice> device_;
  Op op_;
  Way way_;
  std::string title_;
  std::shared_ptr<const core::Plan> right_;
  mutable std::atomic<int> runs_ = 0;
};

class ScriptedBackend final : public core::Backend {
 public:
  ScriptedBackend(Lab& lab, std::shared_ptr<ScriptedDevice> device, std::string name)
      : lab_(lab), device_(std::move(device)), name_(std::move(name)) {}

  std::string_view name() const override { return name_; }

  core::Offer offer(const Op& op, bool /*deterministic*/) const override {
    lab_.record(Lab::Event::kOffer, name_ + " " + core::describe(op));
    core::Offer offer;
    for (const Way& way : lab_.script(name_, op)) {
      const auto build = [this, op, way]() -> core::Built {
        const std::string title = name_ + "/" + way.name + " " + core::describe(op);
        lab_.record(Lab::Event::kBuild, title);
        if (way.flaw == Flaw::kRefusesToBuild) return {.refusal = "refused at build"};
        return {std::make_shared<ScriptedPlan>(lab_, device_, op, way, title)};
      };
      offer.candidates.push_back({way.name, build, way.tier, way.compiles, way.exact});
    }
    return offer.candidates.empty() ? core::refuse("refused at offer") : offer;
  }

 private:
  Lab& lab_;
  std::shared_ptr<ScriptedDevice> device_;
  std::string name_;
};

}  // namespace

Ways everything(const std::string& /*backend*/, const Op& /*op*/) { return {Way{}}; }

Ways basic_ops(const std::string& backend, const Op& op) {
  return backend == "native" && !core::decompose(op) ? Ways{Way{}} : Ways{};
}

Script with_ways(core::OpKind kind, std::map<std::string, Ways> ways) {
  return [kind, ways = std::move(ways)](const std::string& backend, const Op& op) {
    if (op.kind != kind || core::decompose(op)) return basic_ops(backend, op);
    return ways.contains(backend) ? ways.at(backend) : Ways{};
  };
}

compat::Platform Lab::platform(BackendChoice choice) {
  const auto device = std::make_shared<ScriptedDevice>(*this);
  compat::Platform made{choice, device, reference::make_inspector()};
  for (const char* name : {"native", "graph", "legacy"}) {
    made.backends.push_back(std::make_shared<ScriptedBackend>(*this, device, name));
  }
  return made;
}

Context Lab::context(ContextOptions options) {
  if (!options.cache_directory) options.cache_directory = "";
  return Context(std::make_shared<Context::Impl>(platform(options.backend), options));
}

void Lab::record(Event event, const std::string& what) {
  const std::lock_guard lock(mutex_);
  events_.emplace_back(event, what);
}

int Lab::count(Event event, const std::string& part) const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(std::ranges::count_if(events_, [&](const auto& each) {
    return each.first == event && each.second.find(part) != std::string::npos;
  }));
}

void Lab::forget() {
  const std::lock_guard lock(mutex_);
  events_.clear();
  timings = 0;
}

std::string runner(const Plan& plan, core::OpKind kind) {
  for (const OpReport& op : plan.report().ops) {
    for (const CandidateReport& run : op.runs) {
      const std::string name =
          kind == core::OpKind::kActivationGrad ? "relu_grad" : std::string(core::name(kind));
      if (run.op.substr(0, run.op.find_first_of(" +")) == name) return run.backend + "/" + run.plan;
    }
  }
  return "nothing";
}

CandidateReport rejection(const Plan& plan, const std::string& candidate) {
  for (const OpReport& op : plan.report().ops) {
    for (const CandidateReport& each : op.rejected) {
      if (each.backend + "/" + each.plan == candidate) return each;
    }
  }
  throw std::logic_error(candidate + " was not rejected.");
}

}  // namespace twinfuse::test
