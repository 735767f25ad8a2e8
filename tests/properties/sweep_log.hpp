#pragma once

#include <fstream>
#include <map>
#include <string>

#include "properties/seed_check.hpp"

namespace twinfuse::test {

// A file with one JSON object on a line for each finished task. A task's last line counts.
class SweepLog {
 public:
  // Reads what the file has, and drops a last line that a killed run left unfinished.
  explicit SweepLog(std::string path);

  // Null if the task has no line, or only lines from when its seed gave another spec.
  const Result* find(const Task& task) const;
  // The line is in the file on return.
  void append(const Task& task, const Result& result);

 private:
  void read();
  bool remember(const std::string& line);

  std::string path_;
  std::map<Task, Result> results_;
  std::ofstream file_;
};

}  // namespace twinfuse::test
