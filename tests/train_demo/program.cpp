#include "program.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <thread>

namespace train {

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::string beside_tests(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

Process::Process(Arguments command) {
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, 1, (folder_.path() / "out").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&files, 2, (folder_.path() / "err").c_str(), O_WRONLY | O_CREAT, 0600);
  // mpirun would never see a signal that whoever runs the tests has blocked.
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  const int error = posix_spawnp(&id_, command[0].c_str(), &files, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw std::runtime_error(command[0] + " did not run.");
}

Process::~Process() {
  if (id_ == 0) return;
  send(SIGTERM);
  waitpid(id_, nullptr, 0);
}

void Process::send(int signal) const { kill(id_, signal); }

bool Process::wait_until(const std::function<bool()>& condition) const {
  while (!condition()) {
    siginfo_t ended{};
    if (waitid(P_PID, id_, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid != 0) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

Outcome Process::wait() {
  int status = 0;
  waitpid(std::exchange(id_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, folder_.read("out"), folder_.read("err")};
}

Outcome run(const Arguments& arguments, const char* name) {
  return Process(Arguments{beside_tests(name)} + arguments).wait();
}

Arguments Program::command(const Arguments& more) const {
  return Arguments{beside_tests("twinfuse-train"), "--data",     folder.path(),
                   "--backend=reference",          "--batch=16", "--json"} +
         more;
}

twinfuse::TensorFile Program::checkpoint(const std::string& name) const {
  return twinfuse::read_tensor_file(runs.path() / name / "checkpoint.safetensors");
}

std::vector<Json> Program::metrics(const std::string& name) const {
  std::istringstream lines(runs.read(name + "/metrics.jsonl"));
  std::vector<Json> all;
  for (std::string line; std::getline(lines, line) && !lines.eof();) all.push_back(Json::parse(line));
  return all;
}

std::int64_t Program::logged_step(const std::string& name) const {
  try {
    const std::vector<Json> all = metrics(name);
    return all.empty() ? 0 : all.back()["step"].get<std::int64_t>();
  } catch (const Json::parse_error&) {
    return 0;  // The run was cutting the file back just then.
  }
}

double distance(const twinfuse::TensorFile& a, const twinfuse::TensorFile& b, const std::string& part) {
  double worst = -1;
  for (const auto& [name, tensor] : a.tensors) {
    if (name.find(part) == std::string::npos) continue;
    const std::vector<double> ours = tensor.values(), theirs = b.tensors.at(name).values();
    double largest = DBL_MIN, difference = 0;
    for (std::size_t i = 0; i < ours.size(); ++i) {
      if (!std::isfinite(ours[i] - theirs.at(i))) return INFINITY;
      largest = std::max(largest, std::abs(ours[i]));
      difference = std::max(difference, std::abs(ours[i] - theirs[i]));
    }
    worst = std::max(worst, difference / largest);
  }
  return worst < 0 ? INFINITY : worst;
}

}  // namespace train
