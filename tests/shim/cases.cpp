#include "shim/cases.hpp"

#include "base/numeric.hpp"

namespace twinfuse::test {
namespace {

using enum core::Port;
using core::Port;

constexpr core::Geometry kConv{.n = 2,
                               .h = 8,
                               .w = 6,
                               .c = 32,
                               .k = 64,
                               .r = 3,
                               .s = 3,
                               .pad_top = 1,
                               .pad_bottom = 1,
                               .pad_left = 1,
                               .pad_right = 1};
constexpr core::Geometry kOddConv{.n = 3,
                                  .h = 9,
                                  .w = 7,
                                  .c = 3,
                                  .k = 5,
                                  .r = 3,
                                  .s = 2,
                                  .stride_h = 2,
                                  .pad_top = 1,
                                  .pad_bottom = 1,
                                  .dilation_w = 2};
constexpr core::Geometry kRows{.n = 3, .h = 5, .w = 7, .c = 96};

Case usual_case(int op, DType dtype) {
  const std::map<int, std::set<Port>> ports{
      {0, {kX, kW, kY, kScale, kBias, kMoment1, kMoment2}},
      {1, {kX, kDy, kDw, kScale, kBias}},
      {2, {kMoment1, kMoment2, kGamma, kBeta, kMean, kInvStd, kRunningMean, kRunningVar, kScale, kBias}},
      {3, {kGamma, kBeta, kRunningMean, kRunningVar, kScale, kBias}},
      {5, {kX, kY, kZ, kScale, kBias, kZScale, kZBias, kMask}},
      {6, {kX, kDy, kDx, kDz, kGamma, kBeta, kMean, kInvStd, kDGamma, kDBeta, kMask}}};
  return {"usual", op, ports.at(op), op != 2 && op != 3, op < 2 ? kConv : kRows, dtype};
}

class CaseList {
 public:
  explicit CaseList(const Case& usual) : usual_(usual), cases_{usual} {
    cases_[0].cudnn_runs = usual.op != 0;
  }

  // The result lasts until the next call.
  Case& add(const std::string& name) {
    cases_.push_back(usual_);
    cases_.back().name = name;
    return cases_.back();
  }
  Case& without(std::initializer_list<Port> ports, bool relu = true) {
    Case& added = add(relu ? "without" : "without relu");
    for (const Port port : ports) {
      added.ports.erase(port);
      added.name.append(" ").append(core::name(port));
    }
    added.relu = added.relu && relu;
    return added;
  }
  std::vector<Case> take() { return std::move(cases_); }

 private:
  Case usual_;
  std::vector<Case> cases_;
};

void add_convolutions(int op, CaseList& list) {
  if (op == 0) {
    list.without({kMoment1, kMoment2}).cudnn_runs = true;
    list.without({kScale, kBias, kMoment1, kMoment2}, false).cudnn_runs = true;
    for (const Port port : {kMoment1, kMoment2}) list.without({port});
  }
  list.without({kScale, kBias}, false).cudnn_runs = op == 1;
  list.without({kScale, kBias});
  list.without({}, false);
  list.without({kBias}, false).shape = {.n = 2, .h = 8, .w = 6, .c = 64, .k = 64};
  list.add("flipped").flipped = true;
  list.add("odd").shape = kOddConv;
  list.add("grouped").shape.groups = 2;
}

void add_tails(CaseList& list) {
  list.without({kZScale, kZBias}).cudnn_runs = true;
  list.without({kZ, kZScale, kZBias}).cudnn_runs = true;
  for (const Port port : {kZScale, kZBias, kMask}) list.without({port});
  list.without({}, false);
}

void add_gradients(CaseList& list) {
  list.without({kDz, kMask}).cudnn_runs = true;
  list.without({kDz, kMask}, false).cudnn_runs = true;
  for (const Port port : {kDz, kDx, kGamma, kBeta, kDGamma, kDBeta}) list.without({port});
  list.without({kDz, kBeta});
  list.without({kMask}, false);
  list.without({kMean, kInvStd});
}

// A mask is shaped like what it covers.
std::vector<double> input(const Case& of, Port port) {
  std::vector<double> values(element_count(shape_of(of, port)));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint64_t bits = core::mix(i * core::kPortCount + static_cast<int>(port));
    const double half = static_cast<double>(bits % 9) / 2 - 2, positive = (1 << bits % 3) / 2.0;
    values[i] = port == kMask ? static_cast<double>(bits % 2) : half;
    if (port == kInvStd || port == kRunningVar) values[i] = positive;
    if (port == kMoment1) values[i] = kValueCount * half;
    if (port == kMoment2) values[i] = kValueCount * (4 + positive);
  }
  return values;
}

}  // namespace

std::vector<Case> cases_of(int op, DType dtype) {
  CaseList list(usual_case(op, dtype));
  if (op < 2) add_convolutions(op, list);
  if (op == 5) add_tails(list);
  if (op == 6) add_gradients(list);
  if (op == 2) {
    list.without({kMean, kInvStd});
    list.without({kRunningMean, kRunningVar});
    list.without({kScale, kBias, kGamma, kBeta});
  }
  if (op != 6) {
    for (const Port port : {kScale, kBias}) list.without({port});
    list.add("f32 scale").scale_dtype = DType::kF32;
  }
  if (op > 1) {
    list.add("3 channels").shape.c = 3;
    list.add("131 channels").shape.c = 131;
  }
  list.add("nchw").form = Form::kNchw;
  list.add("padded rows").form = Form::kPaddedRows;
  list.add("element-aligned").aligned = false;
  return list.take();
}

Shape shape_of(const Case& of, Port port) {
  const core::Geometry& g = of.shape;
  const bool convolves = of.op < 2;
  if (port == kW || port == kDw) return {g.k, g.r, g.s, g.c / g.groups};
  if (core::is_per_channel(port)) return {1, 1, 1, convolves && port > kBias ? g.k : g.c};
  return convolves && port != kX ? g.output().input_shape() : g.input_shape();
}

Tensors inputs_of(const Case& of) {
  const std::map<int, std::set<Port>> outputs{
      {0, {kY, kMoment1, kMoment2}}, {1, {kDw}},       {2, {kScale, kBias, kMean, kInvStd}},
      {3, {kScale, kBias}},          {5, {kY, kMask}}, {6, {kDx, kDz, kDGamma, kDBeta}}};
  Tensors inputs;
  for (const Port port : of.ports) {
    if (!outputs.at(of.op).contains(port)) inputs[port] = input(of, port);
  }
  return inputs;
}

}  // namespace twinfuse::test
