#include "arguments.hpp"

#include <algorithm>
#include <boost/program_options.hpp>
#include <charconv>
#include <sstream>

#include "twinfuse/error.hpp"

namespace twinfuse::cli {
namespace {

namespace po = boost::program_options;

constexpr unsigned kHelpWidth = 100;
constexpr std::string_view kUsage = R"(Usage:
  twinfuse check SPEC|FILE                 compare backends with each other and with f64
  twinfuse explain SPEC                    show what runs for each op, and what was refused
  twinfuse run SPEC --in FILE --out FILE   run forward, and backward if the file has dy
  twinfuse doctor [--json]                 show the GPU, the libraries, and which fusions work here
  twinfuse --help | --version

SPEC is a layer and its input. Quote it if it has a ';', which joins a sequence.
  convbn n=8 c=64 h=56 w=56 k=64 r=3 pad=1 act=relu dtype=f16
  basic n=8 c=64 h=28 w=28 k=128 stride=2
  bottleneck n=8 c=256 h=56 w=56 width=64
  convbias n=1 c=8 h=8 w=8 k=8 r=3 pad=1 act=relu residual=1
  layernorm n=4096 c=1024
  'batchnorm n=8 c=64 h=8 w=8; maxpool r=2 stride=2; avgpool; linear k=10'
FILE is a safetensors file. The exit status is 1 for a mismatch or a failed run, and 2 for bad input.
)";

po::typed_value<std::string>* takes(const char* name) { return po::value<std::string>()->value_name(name); }

po::options_description common_options() {
  po::options_description options("Options of check, explain and run", kHelpWidth);
  auto add = options.add_options();
  add("json", "print the result as one JSON object");
  add("no-tune", "take the first admitted plan instead of timing them");
  add("deterministic", "use only plans whose results repeat bit for bit");
  return options;
}

po::options_description check_options() {
  po::options_description options("Options of check", kHelpWidth);
  auto add = options.add_options();
  add("backends", takes("A,B"), "default: legacy,graph, or reference without a GPU");
  add("seed", takes("N"), "of the generated inputs (default: 0)");
  add("data", takes("KIND"), "of the generated inputs: noise (default), flat, constant or harsh");
  add("save", takes("FILE"), "write the inputs and the first backend's results, for check to replay");
  add("plant-fault", takes("KIND[:LAYER]"),
      "go wrong on purpose: border-row, biased-variance, unrounded-statistics or wrong-wiring");
  return options;
}

po::options_description backend_options() {
  po::options_description options("Options of explain and run", kHelpWidth);
  options.add_options()("backend", takes("B"), "auto (default), legacy, graph or reference");
  return options;
}

po::options_description explain_options() {
  po::options_description options("Options of explain", kHelpWidth);
  options.add_options()("profile", "also run the layer, and show each op's time against its roofline");
  return options;
}

po::options_description run_options() {
  po::options_description options("Options of run", kHelpWidth);
  auto add = options.add_options();
  add("in", takes("FILE")->required(), "x, the parameters, and z and dy if there are any");
  add("out", takes("FILE")->required(), "where the results go");
  return options;
}

Command parse_command(const std::string& word) {
  if (word == "check") return Command::kCheck;
  if (word == "explain") return Command::kExplain;
  if (word == "run") return Command::kRun;
  if (word == "doctor") return Command::kDoctor;
  reject("'" + word + "' is not a command; start with check, explain, run or doctor. See twinfuse --help.");
}

std::vector<BackendChoice> parse_backends(const std::string& list) {
  std::vector<BackendChoice> backends;
  std::istringstream in(list);
  for (std::string name; std::getline(in >> std::ws, name, ',');) backends.push_back(parse_backend(name));
  if (backends.empty()) reject("--backends is empty; give a list such as legacy,graph.");
  return backends;
}

// Boost would take -1 for 2^64 - 1.
std::uint64_t parse_seed(const std::string& word) {
  std::uint64_t seed = 0;
  const char* end = word.data() + word.size();
  const std::from_chars_result result = std::from_chars(word.data(), end, seed);
  if (result.ec != std::errc{} || result.ptr != end) {
    reject("--seed is '" + word + "'; it must be a whole number from 0 to 2^64 - 1.");
  }
  return seed;
}

PlantedFault parse_fault(const std::string& word) {
  const std::size_t colon = word.find(':');
  const std::string kind = word.substr(0, colon),
                    layer = colon == std::string::npos ? "" : word.substr(colon + 1);
  if (kind == "border-row") return {PlantedFault::Kind::kBorderRow, layer};
  if (kind == "biased-variance") return {PlantedFault::Kind::kBiasedVariance, layer};
  if (kind == "unrounded-statistics") return {PlantedFault::Kind::kUnroundedStatistics, layer};
  if (kind == "wrong-wiring") return {PlantedFault::Kind::kWrongWiring, layer};
  reject("--plant-fault is '" + word +
         "'; use border-row, biased-variance, unrounded-statistics or wrong-wiring, with :LAYER after it if "
         "you like.");
}

Arguments parse_doctor(const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    if (word != "--json") reject("doctor takes only --json, not '" + word + "'. For one layer, use explain.");
  }
  return {.command = Command::kDoctor, .json = !words.empty()};
}

// Only a spec comes in several words.
std::string join_subject(const std::vector<std::string>& words) {
  std::string subject;
  for (const std::string& word : words) {
    if (words.size() > 1 && word.ends_with(".safetensors"))
      reject("'" + word + "' is one of several arguments; give one file at a time, or one spec.");
    subject.append(subject.empty() ? "" : " ").append(word);
  }
  return subject;
}

Arguments parse_flags(Command command, const std::vector<std::string>& words) {
  if (command == Command::kDoctor) return parse_doctor(words);
  po::options_description options = common_options();
  options.add(command == Command::kCheck ? check_options() : backend_options());
  if (command == Command::kExplain) options.add(explain_options());
  if (command == Command::kRun) options.add(run_options());
  // Guessing would read --backend as --backends, and tie scripts to today's set of flags.
  const int style = po::command_line_style::default_style & ~po::command_line_style::allow_guessing;
  const po::parsed_options parsed = po::command_line_parser(words).options(options).style(style).run();
  po::variables_map flags;
  po::store(parsed, flags);
  po::notify(flags);

  Arguments arguments{.command = command, .json = flags.contains("json")};
  arguments.subject = join_subject(po::collect_unrecognized(parsed.options, po::include_positional));
  const auto value = [&](const char* flag) { return flags[flag].as<std::string>(); };
  const auto file = [&](const char* flag) {
    if (value(flag).empty()) reject(std::string("--") + flag + " is empty; give a file's name.");
    return value(flag);
  };
  arguments.profile = flags.contains("profile");
  arguments.context.tune = !flags.contains("no-tune");
  arguments.context.deterministic = flags.contains("deterministic");
  if (flags.contains("backend")) arguments.context.backend = parse_backend(value("backend"));
  if (flags.contains("plant-fault")) arguments.context.fault = parse_fault(value("plant-fault"));
  if (flags.contains("backends")) arguments.backends = parse_backends(value("backends"));
  if (flags.contains("seed")) arguments.seed = parse_seed(value("seed"));
  if (flags.contains("data")) arguments.data = parse_input_kind(value("data"));
  if (flags.contains("save")) arguments.save = file("save");
  if (flags.contains("in")) arguments.in = file("in");
  if (flags.contains("out")) arguments.out = file("out");
  return arguments;
}

}  // namespace

Arguments parse_arguments(const std::vector<std::string>& words) {
  const auto has = [&](std::string_view flag) { return std::ranges::count(words, flag) > 0; };
  if (words.empty()) reject("A command is missing; use check, explain, run or doctor. See twinfuse --help.");
  if (has("--help") || has("-h") || words.front() == "help") return {.command = Command::kHelp};
  if (has("--version")) return {.command = Command::kVersion, .json = has("--json")};
  try {
    return parse_flags(parse_command(words.front()), {words.begin() + 1, words.end()});
  } catch (const po::error& error) {
    reject("For " + words.front() + ", " + error.what() + ". See twinfuse --help.");
  }
}

std::string help_text() {
  std::ostringstream out;
  out << kUsage;
  for (const auto& options :
       {common_options(), check_options(), backend_options(), explain_options(), run_options()}) {
    out << "\n" << options;
  }
  return out.str();
}

void reject(const std::string& sentence) { throw Error(ErrorCode::kInvalidArgument, sentence); }

}  // namespace twinfuse::cli
