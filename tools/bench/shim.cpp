// twinfuse-bench-shim: fused op 0 with statistics through the shim, against the same op on the graph backend,
// on each distinct convolution of ResNet-50. Both are called eagerly, so the shim's work on the host counts.
#include <boost/program_options.hpp>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "../examples/cudnn/fused_op.hpp"
#include "base/text.hpp"
#include "compat/engine.hpp"

namespace bench {
namespace {

using namespace twinfuse;
using core::Op;
using core::Port;

constexpr double kTarget = 1.10;  // The most that the shim's time may be of the graph backend's.
constexpr int kRounds = 7, kCalls = 20, kLargestBatch = 1024;

// In f16 at 224 pixels. A block's second and third convolutions apply the batch norm before them.
std::vector<Op> resnet50_convolutions(std::int64_t batch) {
  std::vector<Op> ops;
  std::set<std::string> seen;
  const auto add = [&](int side, int c, int k, int r, int stride, bool prologue) {
    const int pad = r / 2;
    const Op op{.shape = {batch, side, side, c, k, r, r, stride, stride, pad, pad, pad, pad},
                .dtype = DType::kF16,
                .half_scale = prologue,
                .prologue = {.affine = prologue, .activation = core::relu_if(prologue)},
                .epilogue = {.moments = core::Moments::kRaw}};
    if (seen.insert(core::describe(op)).second) ops.push_back(op);
  };
  add(224, 3, 64, 7, 2, false);
  for (int side = 56, c = 64, width = 64; width <= 512; width *= 2) {
    const int stride = width == 64 ? 1 : 2;
    add(side, c, 4 * width, 1, stride, false);
    add(side, c, width, 1, 1, false);
    add(side, width, width, 3, stride, true);
    side /= stride;
    c = 4 * width;
    add(side, width, c, 1, 1, true);
    add(side, c, width, 1, 1, false);
    add(side, width, width, 3, 1, true);
  }
  return ops;
}

// The graph backend's plan for an op, with generated inputs that the shim gets too.
class GraphSide {
 public:
  GraphSide(compat::Engine& engine, const Op& op) : op_(op) {
    const compat::ChoicePtr choice = compat::Selector::Session(engine.selector).resolve(op, engine.policy());
    if (!choice->found()) core::fail(ErrorCode::kUnsupported, "The graph backend has no plan for it.");
    std::vector<std::size_t> bytes(core::kPortCount);
    core::Step step{op, {}, ""};
    for (const core::PortInfo& info : core::ports(op))
      bytes[step.tensors[info.port] = static_cast<int>(info.port)] = info.bytes();
    compat::expand(*choice, step, bytes, instructions_);
    for (const std::size_t each : bytes)
      addresses_.push_back(buffers_.emplace_back(engine.platform.device->allocate(each)).data());
    for (const core::PortInfo& info : core::ports(op)) {
      if (info.reads())
        engine.platform.inspector->apply(
            core::TrialData{op, info.port, array(info.port).data, element_count(info.shape)}, nullptr);
    }
    engine.platform.device->synchronize(nullptr);
  }

  void run(Stream stream) const {
    for (const compat::Instruction& each : instructions_)
      each.kernel->plan->run(each.args(addresses_), each.workspace_in(addresses_), stream);
  }

  example::Array array(Port port) const {
    const std::vector<core::PortInfo> ports = core::ports(op_);
    const core::PortInfo& info = *std::ranges::find(ports, port, &core::PortInfo::port);
    const Shape& s = info.shape;
    const example::Dims dims =
        s.size() == 1 ? example::Dims{1, s[0], 1, 1} : example::Dims{s[0], s[3], s[1], s[2]};
    return {dims, example::nhwc_strides(dims), info.dtype == DType::kF16 ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT,
            nullptr, addresses_[static_cast<int>(port)]};
  }

 private:
  Op op_;
  std::vector<compat::Instruction> instructions_;
  std::vector<Buffer> buffers_;
  std::vector<void*> addresses_;
};

example::FusedOp shim_side(const Op& op, const GraphSide& tensors) {
  example::FusedOp fused(CUDNN_FUSED_SCALE_BIAS_ACTIVATION_CONV_BNSTATS);
  fused.constant(CUDNN_PARAM_CONV_DESC,
                 example::convolution_descriptor(op.shape.pad_top, op.shape.stride_h).get());
  fused.tensor(LABELS(XDESC, XDATA), tensors.array(Port::kX));
  fused.filter(LABELS(WDESC, WDATA), tensors.array(Port::kW));
  fused.tensor(LABELS(YDESC, YDATA), tensors.array(Port::kY));
  fused.tensor(LABELS(YSTATS_DESC, YSUM), tensors.array(Port::kMoment1));
  fused.tensor(LABELS(YSTATS_DESC, YSQSUM), tensors.array(Port::kMoment2));
  if (op.prologue.affine) fused.scale_bias_relu(tensors.array(Port::kScale), tensors.array(Port::kBias));
  return fused;
}

// Medians in microseconds. The two take turns, so that both meet the same clocks.
std::vector<double> time_in_turns(const std::vector<std::function<void()>>& calls, cudaStream_t stream) {
  std::array<std::shared_ptr<CUevent_st>, 2> marks;
  for (auto& mark : marks) {
    cudaEvent_t event = nullptr;
    CHECKED(cudaEventCreate, &event);
    mark.reset(event, cudaEventDestroy);
  }
  std::vector<std::vector<double>> rounds(kRounds);
  for (std::vector<double>& round : rounds) {
    for (const auto& call : calls) {
      call();  // Keeps the GPU busy while the host queues the timed ones.
      CHECKED(cudaEventRecord, marks[0].get(), stream);
      for (int i = 0; i < kCalls; ++i) call();
      CHECKED(cudaEventRecord, marks[1].get(), stream);
      CHECKED(cudaEventSynchronize, marks[1].get());
      float milliseconds = 0;
      CHECKED(cudaEventElapsedTime, &milliseconds, marks[0].get(), marks[1].get());
      round.push_back(1000.0 * milliseconds / kCalls);
    }
  }
  return core::medians(rounds);
}

std::vector<double> measure(compat::Engine& engine, const Op& op, cudnnHandle_t handle, cudaStream_t stream) {
  const GraphSide graph(engine, op);
  example::Workspace workspace;
  example::FusedOp fused = shim_side(op, graph);
  fused.make(handle, workspace);

  // A time counts only if both sides compute the same.
  const example::Array squares = graph.array(Port::kMoment2);
  graph.run(stream);
  const example::Values expected = squares.values();
  CHECKED(cudaMemset, squares.data, 0, squares.count() * sizeof(float));
  fused.execute(handle);
  const example::Values found = squares.values();
  for (std::size_t k = 0; k < found.size(); ++k) {
    if (!(std::abs(found[k] - expected[k]) < example::kHalfTolerance * expected[k]))
      core::fail(ErrorCode::kMismatch, "Sum of squares ", k, " is ", found[k], " through the shim, but ",
                 expected[k], ".");
  }
  return time_in_turns({[&] { graph.run(stream); }, [&] { fused.execute(handle); }}, stream);
}

void print(const Op& op, double graph, double shim, bool json) {
  const core::Geometry& g = op.shape;
  if (json) {
    std::cout << nlohmann::ordered_json{{"op", core::describe(op)}, {"graph_us", graph}, {"shim_us", shim}}
              << std::endl;
    return;
  }
  const std::string shape = core::text(g.h, "px ", g.c, ">", g.k, " ", g.r, "x", g.s, "/", g.stride_h,
                                       op.prologue.affine ? " prologue" : "");
  std::cout << std::left << std::setw(30) << shape << std::right << std::fixed << std::setprecision(1)
            << " graph " << std::setw(6) << graph << " us  shim " << std::setw(6) << shim << " us  "
            << std::setprecision(2) << shim / graph << (shim > kTarget * graph ? "  over the target" : "")
            << std::endl;
}

// One session builds the plans of all shapes side by side.
void tune_together(compat::Engine& engine, const std::vector<Op>& ops) {
  compat::Selector::Session session(engine.selector);
  session.prepare(ops, engine.policy());
  for (const Op& op : ops) session.resolve(op, engine.policy());
}

// Returns how many shapes failed or missed the target.
int run(std::int64_t batch, bool json) {
  compat::Engine engine(compat::open_platform(BackendChoice::kGraph, -1), {.backend = BackendChoice::kGraph});
  const std::vector<Op> ops = resnet50_convolutions(batch);
  if (!json) std::cout << engine.platform.description() << ", batch " << batch << std::endl;
  tune_together(engine, ops);
  // The shim tunes one plan at a time. This only saves time: it finds the same choices in the plan cache.
  compat::Engine mixed(compat::open_platform(BackendChoice::kAuto, -1), {});
  tune_together(mixed, ops);

  cudaStream_t stream = nullptr;
  CHECKED(cudaStreamCreate, &stream);
  const std::shared_ptr<CUstream_st> stream_owner(stream, cudaStreamDestroy);
  cudnnHandle_t handle = nullptr;
  CHECKED(cudnnCreate, &handle);
  const std::shared_ptr<cudnnContext> handle_owner(handle, cudnnDestroy);
  CHECKED(cudnnSetStream, handle, stream);

  int missed = 0;
  for (const Op& op : ops) {
    try {
      const std::vector<double> times = measure(engine, op, handle, stream);
      print(op, times[0], times[1], json);
      missed += times[1] > kTarget * times[0] ? 1 : 0;
    } catch (const std::exception& error) {
      std::cerr << "twinfuse-bench-shim: " << core::describe(op) << ": " << error.what() << "\n";
      ++missed;
    }
  }
  if (!json)
    std::cout << std::ssize(ops) - missed << " of " << ops.size() << " shapes take at most " << kTarget
              << " of the graph backend's time.\n";
  return missed;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  namespace po = boost::program_options;
  int batch = 0;
  bool json = false, help = false;
  po::options_description flags(
      "Usage: twinfuse-bench-shim [options]\n\nTimes fused op 0 through the shim. Options", 100);
  flags.add_options()("batch", po::value(&batch)->value_name("N")->default_value(256), "images in a batch")(
      "json", po::bool_switch(&json), "print each shape's result as one JSON object")(
      "help", po::bool_switch(&help), "print this");
  try {
    const po::positional_options_description none;
    po::variables_map values;
    po::store(po::command_line_parser(argc, argv).options(flags).positional(none).run(), values);
    po::notify(values);
    if (batch < 1 || batch > bench::kLargestBatch)
      throw po::error(
          twinfuse::core::text("--batch is ", batch, "; it must be from 1 to ", bench::kLargestBatch, "."));
  } catch (const po::error& error) {
    std::cerr << "twinfuse-bench-shim: " << error.what() << "\n";
    return 2;
  }
  if (help) std::cout << flags;
  return help ? 0 : example::exit_status([&] { return bench::run(batch, json) == 0 ? 0 : 1; });
}
