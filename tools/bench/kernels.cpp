// twinfuse-bench-kernels: the command line of kernel_shares.hpp.
#include <boost/program_options.hpp>
#include <iostream>

#include "base/text.hpp"
#include "kernel_shares.hpp"
#include "network/spec_fields.hpp"
#include "runtime/roofline.hpp"

namespace {

using namespace twinfuse;
namespace po = boost::program_options;

constexpr int kLargestBatch = 1024;

std::vector<bench::KernelCase> wanted_cases(const po::variables_map& values) {
  const int batch = values["batch"].as<int>();
  const DType dtype = parse_dtype(values["dtype"].as<std::string>());
  const Activation activation =
      core::Fields::activation_named("--activation", values["activation"].as<std::string>());
  const auto& part = values["only"].as<std::string>();
  if (batch < 1 || batch > kLargestBatch)
    throw po::error(core::text("--batch is ", batch, "; it must be from 1 to ", kLargestBatch, "."));
  if (!core::is_16_bit(dtype)) throw po::error("--dtype must be f16 or bf16.");
  if (activation == Activation::kNone) throw po::error("--activation must name a function, such as relu.");
  std::vector<bench::KernelCase> cases = bench::kernel_cases(batch, dtype, activation);
  std::erase_if(cases, [&](const auto& each) { return each.name.find(part) == std::string::npos; });
  if (cases.empty()) throw po::error("No op's name contains the text of --only. --list prints the names.");
  return cases;
}

int run(const std::vector<bench::KernelCase>& cases, bool json) {
  const compat::Platform platform = compat::open_platform(BackendChoice::kAuto, -1);
  if (!platform.device->is_gpu())
    core::fail(ErrorCode::kUnavailable, "This needs a GPU, but ", platform.remark, ".");
  const core::Device::Scope scope(*platform.device);
  const double copy_speed = layers::measure_bandwidth(*platform.device);
  if (!json) std::cout << platform.description() << "; a copy moves " << copy_speed / 1e9 << " GB/s\n";
  return static_cast<int>(bench::print_shares(platform, cases, copy_speed, json, std::cout));
}

}  // namespace

int main(int argc, char** argv) try {
  po::options_description flags(
      "Usage: twinfuse-bench-kernels [options]\n\nTimes twinfuse's own kernels against a copy. Options", 100);
  auto add = flags.add_options();
  add("batch", po::value<int>()->value_name("N")->default_value(256), "images in a batch");
  add("dtype", po::value<std::string>()->value_name("T")->default_value("bf16"), "f16 or bf16");
  add("activation", po::value<std::string>()->value_name("F")->default_value("relu"), "as in spec text");
  add("only", po::value<std::string>()->value_name("TEXT")->default_value(""), "ops whose name contains it");
  add("list", "print the ops' names, and time nothing");
  add("json", "print each kernel's result as one JSON object");
  add("help", "print this");
  po::variables_map values;
  const po::positional_options_description none;  // Without it, stray words are ignored.
  po::store(po::command_line_parser(argc, argv).options(flags).positional(none).run(), values);
  if (values.contains("help")) {
    std::cout << flags;
    return 0;
  }
  const std::vector<bench::KernelCase> cases = wanted_cases(values);
  if (!values.contains("list")) return run(cases, values.contains("json"));
  for (const bench::KernelCase& each : cases) std::cout << each.name << "\n";
} catch (const std::exception& error) {
  std::cerr << "twinfuse-bench-kernels: " << error.what() << "\n";
  return 2;
}
