#include "sync_bn/ranks.hpp"

#include <algorithm>
#include <thread>

#include "base/text.hpp"
#include "network/network.hpp"

namespace twinfuse::test {

const Context& shared_context(BackendChoice backend) {
  // Never destroyed, as the CUDA runtime may be gone by then.
  static auto& contexts = *new std::map<BackendChoice, Context>();
  return contexts.try_emplace(backend, ContextOptions{.backend = backend, .tune = false}).first->second;
}

Ranks::Ranks(const std::vector<Member>& members, const std::string& spec, PlanOptions options, double x_shift)
    : shares_(members.size()), calls_(members.size()) {
  const Spec whole = parse_spec(spec);
  const Context& cpu = shared_context(BackendChoice::kReference);
  Rig rounded(cpu, whole, options);
  std::vector<std::string> activations{"x", "dy"};
  if (whole.layer.network().has_residual()) activations.emplace_back("z");
  for (const std::string& name : activations) {
    const Values noise = rounded.get(name);
    const std::size_t image_size = noise.size() / whole.input.n;
    rounded.set(name, [&](std::size_t i) {
      const std::size_t image = i / image_size;
      return noise[i] + 0.25 * static_cast<double>(image) + (name == "x" ? x_shift : 0);
    });
  }
  Spec wide = whole;
  wide.input.dtype = DType::kF64;
  Rig exact(cpu, wide, options);
  exact.copy_inputs(rounded);
  exact.forward();
  exact.backward();
  joined_ = exact.results();

  std::int64_t first = 0;
  for (const Member& member : members) {
    options.all_reduce = [this, rank = rigs_.size(), context = member.context](
                             double* values, std::size_t count, Stream stream) {
      all_reduce(rank, context, values, count, stream);
    };
    Spec own = whole;
    own.input.n = member.batch;
    Rig& rig = rigs_.emplace_back(member.context, own, options);
    for (const std::string& name : activations) {
      const Values all = rounded.get(name);
      rig.set(name, [&](std::size_t i) { return all.at(first * (all.size() / whole.input.n) + i); });
    }
    for (const ParameterInfo& info : rig.plan().parameters()) {
      if (info.trainable()) rig.fill("grad." + info.name, 7);  // An empty batch has to overwrite it too.
    }
    first += member.batch;
  }
}

void Ranks::wait_for_all() {
  std::unique_lock lock(mutex_);
  const std::size_t complete = (arrivals_++ / rigs_.size() + 1) * rigs_.size();
  changed_.notify_all();
  changed_.wait(lock, [&] { return arrivals_ >= complete || rank_left_; });
  if (arrivals_ < complete) throw std::runtime_error("Another rank never made this call.");
}

void Ranks::all_reduce(std::size_t rank, const Context& context, double* values, std::size_t count,
                       Stream stream) {
  EXPECT_EQ(stream, nullptr) << "The hook got another stream than the call.";
  calls_[rank].push_back(core::text("sum ", count));
  shares_[rank].resize(count);
  context.copy(shares_[rank].data(), values, count * sizeof(double), stream);
  wait_for_all();
  Values total(count);
  for (const Values& share : shares_) {
    for (std::size_t i = 0; i < count; ++i) total[i] += share.at(i);
  }
  wait_for_all();
  context.copy(values, total.data(), count * sizeof(double), stream);
}

void Ranks::step(bool check, const Change& change) {
  arrivals_ = 0;
  rank_left_ = false;
  const auto run = [&](std::size_t rank) {
    calls_[rank].clear();
    BackwardArgs args = rigs_[rank].backward_args();
    args.check = check;
    args.on_gradient = [&](std::size_t i) { calls_[rank].push_back(core::text("gradient ", i)); };
    if (change) change(args);
    try {
      rigs_[rank].forward(check);
      rigs_[rank].plan().backward(args);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "Rank " << rank << ": " << error.what();
    }
    const std::lock_guard lock(mutex_);
    rank_left_ = true;
    changed_.notify_all();
  };
  std::vector<std::jthread> threads;
  threads.reserve(rigs_.size());
  for (std::size_t rank = 0; rank < rigs_.size(); ++rank) threads.emplace_back(run, rank);
  threads.clear();
  for (const auto& each : calls_) EXPECT_EQ(each, calls_.front());
}

Values Ranks::gather(const std::string& name) const {
  Values all;
  for (const Rig& rig : rigs_) {
    const Values own = rig.get(name);
    if (name.starts_with("grad.") && !all.empty()) {
      std::ranges::transform(all, own, all.begin(), std::plus());
    } else {
      all.insert(all.end(), own.begin(), own.end());
    }
  }
  return all;
}

void Ranks::expect_as_joined(double forward_tolerance, double backward_tolerance) const {
  for (const auto& [name, right] : joined_) {
    if (name.find("running_") == std::string::npos) {
      EXPECT_LE(relative_error(gather(name), right), name == "y" ? forward_tolerance : backward_tolerance)
          << name;
      continue;
    }
    const Values first = rigs_.front().get(name);
    EXPECT_LE(relative_error(first, right), forward_tolerance) << name;
    for (const Rig& rig : rigs_) EXPECT_EQ(rig.get(name), first) << name;
  }
}

}  // namespace twinfuse::test
