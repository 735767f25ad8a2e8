// Runs twinfuse-train as a user does.
#pragma once

#include <sys/types.h>

#include <functional>
#include <nlohmann/json.hpp>

#include "fixtures.hpp"
#include "twinfuse/tensor_file.hpp"

namespace train {

using Arguments = std::vector<std::string>;
using Json = nlohmann::json;

Arguments operator+(Arguments first, const Arguments& second);

struct Outcome {
  int status = -1;  // Stays so if the program did not exit by itself.
  std::string out;
  std::string err;

  Json json() const { return Json::parse(out); }
};

// Beside the test program, wherever the two have been copied to.
std::string beside_tests(const std::string& name);

class Process {
 public:
  explicit Process(Arguments command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  void send(int signal) const;
  // Returns false if the process ends first.
  bool wait_until(const std::function<bool()>& condition) const;
  Outcome wait();

 private:
  TemporaryFolder folder_;
  pid_t id_ = 0;
};

Outcome run(const Arguments& arguments, const char* name = "twinfuse-train");

class Program : public testing::Test {
 protected:
  // Twelve steps to an epoch, with images left over in both sets.
  Program() { folder.write_dataset(patterns(200, 1), patterns(50, 2)); }

  Arguments command(const Arguments& more) const;
  Outcome train(const Arguments& more) const { return Process(command(more)).wait(); }

  // These take the name of a run among `runs`.
  std::string out(const std::string& name) const { return "--out=" + (runs.path() / name).string(); }
  twinfuse::TensorFile checkpoint(const std::string& name) const;
  std::vector<Json> metrics(const std::string& name) const;  // Whole lines alone.
  std::int64_t logged_step(const std::string& name) const;

  TemporaryFolder folder;
  TemporaryFolder runs;
};

// The largest difference of any tensor whose name has `part`, as a share of that tensor's largest value.
double distance(const twinfuse::TensorFile& a, const twinfuse::TensorFile& b, const std::string& part = "");

}  // namespace train
