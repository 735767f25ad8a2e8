// libtwinfuse_fusedops.so itself, preloaded into a program that is linked to the stand-in for cuDNN.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "io/scratch_folder.hpp"
#include "shim/site.hpp"

namespace twinfuse::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr const char* kWorks = "status 0, scale 3\n";

class ShimProcess : public testing::Test {
 protected:
  // Its stdout and stderr together. The command finds the files below under these variables.
  std::string shell(const std::string& command) const {
    setenv("SHIM", built_file("../lib", "libtwinfuse_fusedops.so").c_str(), 1);
    setenv("STAND_IN", stand_in_path().c_str(), 1);
    setenv("OLD_CUDNN", built_file("../lib", "libtwinfuse_old_cudnn.so").c_str(), 1);
    setenv("CLIENT", built_file(".", "shim_client").c_str(), 1);
    setenv("OPENING_CLIENT", built_file(".", "shim_opening_client").c_str(), 1);
    setenv("FRONT", built_file(".", "twinfuse-shim-front").c_str(), 1);
    setenv("FOLDER", (folder / "").c_str(), 1);
    // LD_PRELOAD cannot hold a path with a space.
    const std::string line =
        R"(cd "$FOLDER" && ln -sf "$SHIM" shim.so && ln -sf "$OLD_CUDNN" old.so && )"
        "unset TWINFUSE_CUDNN TWINFUSE_FUSEDOPS TWINFUSE_LOG && export CUDA_VISIBLE_DEVICES= && (" +
        command + ") >output 2>&1";
    EXPECT_EQ(std::system(line.c_str()), 0) << command;
    return folder.read("output");
  }
  std::string preloaded(const std::string& variables) const {
    return shell("LD_PRELOAD=./shim.so " + variables + R"( "$CLIENT")");
  }

  ScratchFolder folder;
};

TEST_F(ShimProcess, ExportsTheTwelveFunctionsWithoutAVersionAndNothingElse) {
  EXPECT_EQ(
      shell("nm -D --defined-only shim.so | cut -d' ' -f3 | LC_ALL=C sort | tr '\\n' ' '"),
      "cudnnCreateFusedOpsConstParamPack cudnnCreateFusedOpsPlan cudnnCreateFusedOpsVariantParamPack "
      "cudnnDestroyFusedOpsConstParamPack cudnnDestroyFusedOpsPlan cudnnDestroyFusedOpsVariantParamPack "
      "cudnnFusedOpsExecute cudnnGetFusedOpsConstParamPackAttribute "
      "cudnnGetFusedOpsVariantParamPackAttribute "
      "cudnnMakeFusedOpsPlan cudnnSetFusedOpsConstParamPackAttribute "
      "cudnnSetFusedOpsVariantParamPackAttribute ");
}

TEST_F(ShimProcess, RunsWhatCudnnRefusesAndSaysNothing) {
  EXPECT_EQ(shell(R"("$CLIENT")"), "status 2000, scale 0\n");
  EXPECT_EQ(preloaded(""), kWorks);
}

TEST_F(ShimProcess, LegacyModeReachesCudnn) {
  EXPECT_THAT(preloaded("TWINFUSE_FUSEDOPS=legacy"),
              AllOf(HasSubstr("status 2000"), HasSubstr("cuDNN has no plan for finalize")));
}

TEST_F(ShimProcess, WritesTheLogAndTheReportWhereItIsTold) {
  EXPECT_EQ(preloaded("TWINFUSE_FUSEDOPS=check TWINFUSE_LOG=log TWINFUSE_FUSEDOPS_REPORT=plans-%p.json"),
            kWorks);
  EXPECT_THAT(folder.read("log"), HasSubstr("twinfuse: The check made 1 op comparisons, 0 mismatches"));
  const auto report = nlohmann::json::parse(shell("cat plans-[0-9]*.json"));
  EXPECT_EQ(report["mode"], "check");
  EXPECT_EQ(report["plans"][0]["executed"], 1);
  EXPECT_THAT(preloaded("TWINFUSE_LOG=missing/log"), AllOf(HasSubstr("cannot be opened"), HasSubstr(kWorks)));
}

TEST_F(ShimProcess, AnUnknownModeFailsEveryCall) {
  EXPECT_THAT(preloaded("TWINFUSE_FUSEDOPS=fast"),
              AllOf(HasSubstr("'fast'; use auto, graph, legacy or check"), HasSubstr("status 2000")));
}

TEST_F(ShimProcess, PassesThroughToCudnn8AndSaysSo) {
  EXPECT_THAT(shell(R"(LD_PRELOAD=./shim.so:./old.so "$CLIENT")"),
              AllOf(HasSubstr("has cuDNN 8 (version 8902)"), HasSubstr("status 9,")));
}

TEST_F(ShimProcess, DoesNotMixTwoCopiesOfCudnn) {
  EXPECT_THAT(preloaded("TWINFUSE_CUDNN=./old.so"),
              AllOf(HasSubstr("does not mix"), HasSubstr("status 2000")));
  EXPECT_EQ(preloaded(R"(TWINFUSE_CUDNN="$STAND_IN")"), kWorks);
}

// The stand-in goes by cuDNN's own name here, in a folder like that of pip's package.
class ShimFront : public ShimProcess {
 protected:
  void SetUp() override {
    shell(
        R"(mkdir 'my lib' && cc -shared -o 'my lib/libcudnn.so.9' -Wl,-soname,libcudnn.so.9,--no-as-needed )"
        R"("$STAND_IN" -Xlinker -rpath -Xlinker "${STAND_IN%/*}")");
  }
};

TEST_F(ShimFront, ReachesAProgramThatOpensCudnnByItsPath) {
  EXPECT_EQ(shell(R"(LD_PRELOAD=./shim.so "$OPENING_CLIENT" "$PWD/my lib/libcudnn.so.9")"),
            "status 2000, scale 0\n");
  for (int round = 0; round < 2; ++round)
    EXPECT_THAT(shell(R"("$FRONT" 'a, front' 'my lib/libcudnn.so.9')"), HasSubstr("FLAGS_cudnn_dir"));
  EXPECT_EQ(shell(R"(cd / && "$OPENING_CLIENT" "$FOLDER/a, front/libcudnn.so.9")"), kWorks);
  EXPECT_EQ(shell(R"("$OPENING_CLIENT" "$PWD/a, front/libcudnn.so")"), kWorks);
}

TEST_F(ShimFront, NeverReplacesACudnn) {
  const std::string before = folder.read("my lib/libcudnn.so.9");
  EXPECT_THAT(shell(R"(! "$FRONT" 'my lib' 'my lib/libcudnn.so.9')"), HasSubstr("holds cuDNN itself"));
  EXPECT_THAT(shell(R"(! "$FRONT" 'my lib' old.so)"), HasSubstr("already has another"));
  EXPECT_THAT(shell(R"(! "$FRONT" front 'my lib')"), HasSubstr("is not a file"));
  EXPECT_TRUE(folder.read("my lib/libcudnn.so.9") == before);
}

}  // namespace
}  // namespace twinfuse::test
