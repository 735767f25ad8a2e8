// twinfuse-train: runs what the command line asks for, and picks the exit status.
#include <csignal>

#include "train_demo/command.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

ExitStatus run(const Command& command) {
  const Options options = parse_options(command.arguments);
  command.ranks.set_timeout(options.timeout_seconds);
  const bool alone = command.ranks.place().ranks == 1;
  switch (options.action) {
    case Options::Action::kTrain:
      return train_command(command);
    case Options::Action::kEvaluate:
      return evaluate_command(command);
    case Options::Action::kPredict:
      if (!alone) refuse("--predict runs on one rank; start it without mpirun.");
      return predict_command(command);
    case Options::Action::kBenchmark:
      if (!alone) refuse("--benchmark runs on one rank; start it without mpirun.");
      return benchmark_command(command);
    case Options::Action::kHelp:
      command.print(usage());
      break;
    case Options::Action::kVersion:
      command.print(text("twinfuse-train ", twinfuse::version(), "\n"));
      break;
  }
  return kSuccess;
}

}  // namespace
}  // namespace train

int main(int argc, char** argv) {
  static_cast<void>(
      std::signal(SIGXFSZ, SIG_IGN));  // A limit on file size is then an error like a full disk.
  train::Console console = train::Console::standard();
  std::unique_ptr<train::Ranks> ranks;
  train::ExitStatus status = train::kFailure;
  try {
    ranks = train::join_ranks();
    if (ranks->place().ranks > 1) console.set_rank(ranks->place().rank);
    return train::run({{argv + 1, argv + argc}, *ranks, console});
  } catch (const twinfuse::Error& error) {
    train::complain(console, error.what());
    if (error.code() == twinfuse::ErrorCode::kInvalidArgument) status = train::kBadInput;
  } catch (const std::bad_alloc&) {
    train::complain(console, "The host ran out of memory.");
  } catch (const std::exception& error) {
    train::complain(console, error.what());
  }
  if (ranks) ranks->abort_others(status);
  return status;
}
