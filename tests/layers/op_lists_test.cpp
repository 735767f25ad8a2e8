// Pins the ops and the memory of typical layers, so that no change to the planner alters them unnoticed.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/text.hpp"
#include "compat/lab.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::test {
namespace {

constexpr const char* kStem = "convbn n=2 c=3 h=32 w=32 k=8 r=7 stride=2 pad=3 act=relu dtype=f16; ";
constexpr const char* kInput = " n=2 c=8 h=6 w=6 dtype=f16";

std::string op_list(const Context& context, const std::string& text, const PlanOptions& options = {}) {
  const Spec spec = parse_spec(text);
  const Plan plan = context.plan(spec.layer, spec.input, options);
  const PlanReport report = plan.report();
  std::string out = core::text("# ", report.backend, options.all_reduce ? ", synchronized: " : ": ", text,
                               "\nsaved ", plan.saved_bytes(), ", workspace ", plan.workspace_bytes(), "\n");
  for (const OpReport& op : report.ops) out += core::text(op.layer, ": ", op.op, "\n");
  return out + "\n";
}

std::string op_lists() {
  Lab lab(everything);
  const Context mixed = lab.context({.tune = false});
  const Context graph = lab.context({.backend = BackendChoice::kGraph, .tune = false});
  const std::string pool = "maxpool r=3 stride=2 pad=1; ", head = "; avgpool; linear k=10";
  std::string out;
  for (const char* blocks : {"basic; basic k=16 stride=2",
                             "bottleneck width=8; bottleneck width=8; bottleneck width=16 stride=2"}) {
    for (const Context& context : {mixed, graph}) {
      out += op_list(context, core::text(kStem, pool, blocks, head),
                     {.input_gradient = false, .single_backward = true});
    }
  }
  for (const char* layer :
       {"convbn k=8 r=3 pad=1 bias=1 act=relu residual=1", "batchnorm act=relu", "basic mode=frozen",
        "bottleneck width=8 mode=eval", "convbias k=8 r=1 act=relu residual=1", "bias act=relu", "layernorm"})
    out += op_list(mixed, core::text(layer, kInput));
  return out + op_list(mixed, core::text("basic k=16", kInput),
                       {.all_reduce = [](double* /*values*/, std::size_t /*count*/, Stream /*stream*/) {}});
}

TEST(OpLists, AreAsRecorded) {
  const std::string folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const std::string actual = op_lists(), path = folder + "/op_lists.actual.txt";
  std::ofstream(path) << actual;
  std::ostringstream recorded;
  recorded << std::ifstream(folder + "/op_lists.txt").rdbuf();
  EXPECT_EQ(actual, recorded.str()) << "If the change is meant, copy " << path
                                    << " over tests/layers/op_lists.txt.";
}

}  // namespace
}  // namespace twinfuse::test
