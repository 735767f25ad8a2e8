// twinfuse-sweep.
#include <algorithm>
#include <boost/program_options.hpp>
#include <iostream>
#include <sstream>
#include <thread>

#include "base/text.hpp"
#include "properties/random_spec.hpp"
#include "properties/sweep.hpp"

namespace twinfuse::test {
namespace {

namespace po = boost::program_options;
using core::require;

constexpr int kSuccess = 0, kFailure = 1, kBadInput = 2;
constexpr std::int64_t kMaxCount = 10'000'000, kMaxJobs = 256;
// Each worker opens a CUDA context of its own.
constexpr unsigned kMaxDefaultJobs = 16;

constexpr std::string_view kUsage = R"(Usage: twinfuse-sweep --log FILE [options]

Compares random specs on noisy, flat, constant and harsh data, op by op and with the f64 oracle. Tuning is
off. What the log already has is not run again.
The exit status is 1 for a wrong value, a refusal or a crash, and 2 for bad input.
To look into a failure: twinfuse check 'SPEC' --seed SEED --data DATA --backends BACKEND --no-tune
)";

std::int64_t in_range(const po::variables_map& flags, const char* name, std::int64_t low, std::int64_t high) {
  const auto value = flags[name].as<std::int64_t>();
  require(value >= low && value <= high, "--", name, " is ", value, "; it must be from ", low, " to ", high,
          ".");
  return value;
}

std::vector<BackendChoice> parse_backends(const std::string& list) {
  std::vector<BackendChoice> backends;
  std::istringstream names(list);
  for (std::string name; std::getline(names, name, ',');) {
    const BackendChoice backend = parse_backend(name);
    if (std::ranges::count(backends, backend) == 0) backends.push_back(backend);
  }
  require(!backends.empty(), "--backends is empty; give a list such as legacy,graph.");
  return backends;
}

int execute(int argc, char** argv) {
  SweepOptions sweep;
  const auto number = [](std::int64_t fallback) {
    return po::value<std::int64_t>()->value_name("N")->default_value(fallback);
  };
  po::options_description options("Options", 100);
  auto add = options.add_options();
  add("help", "print this");
  add("log", po::value(&sweep.log)->value_name("FILE")->required(), "gets a line for each seed and backend");
  add("first", number(0), "the first seed");
  add("networks", po::bool_switch(), "random graphs of primitives, in place of the layer classes");
  add("count", number(2000), "how many seeds");
  add("backends", po::value<std::string>()->value_name("A,B")->default_value("legacy,graph,auto"), "");
  add("jobs", number(std::clamp(std::thread::hardware_concurrency(), 1U, kMaxDefaultJobs)),
      "worker processes");
  add("seconds", po::value(&sweep.seconds)->value_name("S"), "hand out no more seeds after this long");
  add("timeout", po::value(&sweep.timeout)->value_name("S")->default_value(sweep.timeout),
      "a check that takes longer has crashed");
  add("retry-failed", po::bool_switch(&sweep.retry_failed), "run the log's failures again");
  add("compare-ops", po::bool_switch(), "accepted, but always on");

  const po::positional_options_description none;
  po::variables_map flags;
  po::store(po::command_line_parser(argc, argv).options(options).positional(none).run(), flags);
  if (flags.count("help") > 0) {
    std::cout << kUsage << "\n" << options;
    return kSuccess;
  }
  po::notify(flags);
  sweep.first = in_range(flags, "first", 0, std::numeric_limits<std::int64_t>::max());
  if (flags["networks"].as<bool>()) sweep.first += kFirstNetworkSeed;
  sweep.count = in_range(flags, "count", 1, kMaxCount);
  sweep.jobs = static_cast<int>(in_range(flags, "jobs", 1, kMaxJobs));
  sweep.backends = parse_backends(flags["backends"].as<std::string>());
  require(sweep.seconds >= 0, "--seconds is ", sweep.seconds, "; it must be 0 or more.");
  require(sweep.timeout > 0, "--timeout is ", sweep.timeout, "; it must be above 0.");
  return run_sweep(sweep, SeedChecker(), std::cout) ? kSuccess : kFailure;
}

int failed(const std::exception& error, int status) {
  std::cerr << "twinfuse-sweep: " << error.what() << "\n";
  return status;
}

}  // namespace
}  // namespace twinfuse::test

int main(int argc, char** argv) {
  namespace test = twinfuse::test;
  try {
    return test::execute(argc, argv);
  } catch (const boost::program_options::error& error) {
    return test::failed(error, test::kBadInput);
  } catch (const twinfuse::Error& error) {
    const bool bad_input = error.code() == twinfuse::ErrorCode::kInvalidArgument;
    return test::failed(error, bad_input ? test::kBadInput : test::kFailure);
  } catch (const std::exception& error) {
    return test::failed(error, test::kFailure);
  }
}
