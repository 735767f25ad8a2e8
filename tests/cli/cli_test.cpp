// The twinfuse program, run as a user runs it. Every GPU is hidden from it.
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "io/scratch_folder.hpp"
#include "twinfuse/twinfuse.hpp"

namespace twinfuse {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;

std::string for_shell(const std::string& word) {
  std::string out = "'";
  for (const char letter : word) out += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return out + "'";
}

fs::path beside_us(const std::string& name) {
  return fs::read_symlink("/proc/self/exe").replace_filename(name);
}

struct Outcome {
  int status;
  std::string out, err;

  // Throws unless stdout is one JSON value.
  nlohmann::json json() const { return nlohmann::json::parse(out); }
};

class Cli : public testing::Test {
 protected:
  // The shell splits `arguments`, in the scratch folder.
  Outcome twinfuse(const std::string& arguments, const std::string& variables = "") const {
    const std::string command = "cd " + for_shell(folder / "") + " && CUDA_VISIBLE_DEVICES= " + variables +
                                " " + for_shell(beside_us("twinfuse")) + " >stdout 2>stderr " + arguments;
    const int status = std::system(command.c_str());
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, folder.read("stdout"), folder.read("stderr")};
  }

  void expect_error(const std::string& arguments, int status, const std::string& cause) const {
    const Outcome outcome = twinfuse(arguments);
    EXPECT_EQ(outcome.status, status) << arguments;
    EXPECT_THAT(outcome.err, HasSubstr(cause)) << arguments;
    EXPECT_EQ(outcome.out, "") << arguments;
  }

  test::ScratchFolder folder;
  std::string spec = "basic n=2 c=4 h=6 w=6 k=8 stride=2";
};

TEST_F(Cli, PrintsHelpAndVersion) {
  const Outcome help = twinfuse("run --help");
  EXPECT_EQ(help.status, 0);
  EXPECT_THAT(help.out, HasSubstr("--plant-fault KIND[:LAYER]"));
  EXPECT_EQ(twinfuse("--version").out, "twinfuse " + std::string(version()) + "\n");
}

TEST_F(Cli, ChecksOnTheCpuWithoutAGpuAndSaysSo) {
  const Outcome outcome = twinfuse("check " + spec);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("grad.downsample.0.weight"));
  EXPECT_THAT(outcome.out, HasSubstr("reference passed."));
  EXPECT_THAT(outcome.out, testing::ContainsRegex("reference on CPU.*(no GPU was found|without CUDA)"));
}

TEST_F(Cli, ASpecIsOneArgumentOrSeveral) {
  const Outcome quoted = twinfuse("check --json --deterministic '" + spec + "; avgpool'");
  EXPECT_EQ(quoted.json().at("spec"), spec + " dtype=f32; avgpool");
  EXPECT_EQ(twinfuse("check basic n=2 c=4 --deterministic h=6 w=6 k=8 stride=2 ';' avgpool --json").out,
            quoted.out);
}

TEST_F(Cli, APlantedFaultFailsAndIsNamed) {
  const Outcome outcome = twinfuse("check " + spec + " --plant-fault border-row:conv2 --json");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(outcome.json().at("passed"), false);
  EXPECT_THAT(outcome.err, HasSubstr("conv2"));
  EXPECT_THAT(outcome.err, Not(HasSubstr("conv1")));
  EXPECT_EQ(twinfuse("check " + spec + " --plant-fault biased-variance").status, 1);
  expect_error("check avgpool n=2 c=2 h=2 w=2 --plant-fault border-row", 2, "needs a convolution");
}

TEST_F(Cli, ASavedFileReplaysTheSameCheck) {
  const Outcome first = twinfuse("check " + spec + " --seed 7 --save 'k=8 case' --deterministic --json");
  ASSERT_EQ(first.status, 0) << first.err;
  const nlohmann::json again = twinfuse("check 'k=8 case' --deterministic --json").json();
  EXPECT_EQ(again.at("stored").at("tensors"), first.json().at("backends").at(0).at("tensors"));
  EXPECT_EQ(again.at("stored").at("device"), first.json().at("backends").at(0).at("device"));
  for (const nlohmann::json& row : again.at("backends").at(0).at("tensors"))
    EXPECT_EQ(row.at("from_stored"), 0);
  EXPECT_NE(twinfuse("check " + spec + " --deterministic --json").out, first.out);
  expect_error("check 'k=8 case' --seed 1", 2, "--seed");
  expect_error("check 'k=8 case' --save './k=8 case'", 2, "would be lost");
}

TEST_F(Cli, WrongStoredResultsFailAndAreBlamed) {
  ASSERT_EQ(twinfuse("check " + spec + " --plant-fault border-row --save case").status, 1);
  const Outcome outcome = twinfuse("check case");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("The stored results are off; reference is right here."));
}

TEST_F(Cli, SavesTheInputsEvenIfTheCheckCannotRun) {
  expect_error("check " + spec + " --backends legacy --save case", 1, "legacy");
  EXPECT_FALSE(twinfuse("check case --json").json().contains("stored"));
  EXPECT_EQ(twinfuse("check case").status, 0);
}

TEST_F(Cli, StillReadsFormatOne) {
  const Outcome outcome = twinfuse("check " + for_shell(beside_us("replay_format_1.safetensors")));
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  for (const char* part : {"An example of a recorded mismatch.", "Stored results of formula on paper",
                           "reference agrees with the stored results"}) {
    EXPECT_THAT(outcome.out, HasSubstr(part));
  }
  EXPECT_THAT(outcome.err, HasSubstr("names the legacy backend"));
}

// Null if this build does not report it.
nlohmann::json component(const Outcome& doctor, const std::string& name) {
  const nlohmann::json all = doctor.json().at("components");
  for (const nlohmann::json& each : all) {
    if (each.at("name") == name) return each;
  }
  return nullptr;
}

TEST_F(Cli, DoctorIsUsefulWithoutAGpu) {
  const Outcome outcome = twinfuse("doctor", "TWINFUSE_CACHE_DIR=new/cache");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  for (const char* part :
       {"CUDA runtime", "problem: ", "not made yet (new/cache)", "need a GPU", "reference bf16"}) {
    EXPECT_THAT(outcome.out, HasSubstr(part));
  }
  EXPECT_THAT(outcome.out, testing::ContainsRegex("layer norm gradient +works +works +works"));
  EXPECT_THAT(outcome.out, Not(HasSubstr("[1]")));
  EXPECT_FALSE(fs::exists(folder / "new"));
}

TEST_F(Cli, DoctorNamesWhatIsBrokenAndTheRemedy) {
  for (const char* name : {"file", "libnvrtc.so", "libnvrtc.so.12", "libnvrtc.so.13"})
    folder.write(name, "junk");
  const Outcome outcome =
      twinfuse("doctor --json", "TWINFUSE_CACHE_DIR=file/cache TWINFUSE_CUDNN=./absent.so LD_LIBRARY_PATH=.");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const auto problem = [&](const char* name) {
    return component(outcome, name).at("problem").get<std::string>();
  };
  EXPECT_EQ(outcome.json().at("on_gpu"), false);
  EXPECT_THAT(problem("plan cache"), HasSubstr("cannot be written"));
  if (component(outcome, "GPU").is_null()) {
    EXPECT_THAT(problem("CUDA runtime"), HasSubstr("built without CUDA"));
    return;
  }
  EXPECT_THAT(problem("cuDNN loaded"), testing::AllOf(HasSubstr("absent.so"), HasSubstr("install cuDNN 9")));
  EXPECT_THAT(problem("NVRTC"),
              testing::AllOf(HasSubstr("NVRTC could not be loaded"), HasSubstr("LD_LIBRARY_PATH")));
}

TEST_F(Cli, RefusesFilesThatItCannotReplay) {
  TensorFile file = generate_inputs(parse_spec(spec));
  const auto expect_refusal = [&](const std::string& cause) {
    write_tensor_file(folder / "case", file);
    expect_error("check case", 2, cause);
  };
  expect_refusal("has no twinfuse.format");
  file.metadata = {{"twinfuse.format", "2"}, {"twinfuse.spec", spec}};
  expect_refusal("needs a newer twinfuse");
  file.metadata = {{"twinfuse.format", "1"}, {"twinfuse.spec", "basic"}};
  expect_refusal("The spec in 'case' is wrong");
  fs::resize_file(folder / "case", fs::file_size(folder / "case") - 1);
  expect_error("check case", 2, "cut short");
  expect_error("check absent.safetensors", 2, "No such file");
  expect_error("check a.safetensors b.safetensors", 2, "one file at a time");
}

TEST_F(Cli, ExplainsEachOp) {
  const Outcome outcome = twinfuse("explain " + spec + " --backend reference --no-tune");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("weight_grad"));
  EXPECT_EQ(twinfuse("explain " + spec + " --json").json().at("backend"), "reference");
}

TEST_F(Cli, ProfilesEachOp) {
  const Outcome outcome = twinfuse("explain " + spec + " --profile");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("GB/s (measured by a copy)"));
  const nlohmann::json profile = twinfuse("explain " + spec + " --profile --json").json().at("profile");
  for (const char* table : {"ops", "kinds"}) {
    double shares = 0;
    for (const nlohmann::json& row : profile.at(table)) shares += row.at("share").get<double>();
    EXPECT_NEAR(shares, 1, 1e-9) << table;
  }
  expect_error("check " + spec + " --profile", 2, "--profile");
}

TEST_F(Cli, RunsAFile) {
  const auto tensor = [](const std::vector<double>& values, const Shape& shape) {
    return HostTensor::from_values(values, shape, DType::kF32);
  };
  write_tensor_file(folder / "in", {{{"x", tensor({1, 2}, {1, 2})},
                                     {"dy", tensor({5}, {1, 1})},
                                     {"weight", tensor({3, 4}, {1, 2})},
                                     {"bias", tensor({0.5}, {1})}}});
  const Outcome outcome = twinfuse("run linear n=1 c=2 k=1 --in in --out '\"out\xff' --json");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.json().at("tensors"), nlohmann::json({"dx", "grad.bias", "grad.weight", "y"}));
  const TensorFile results = read_tensor_file(folder / "\"out\xff");
  EXPECT_THAT(results.tensors.at("y").values(), testing::ElementsAre(11.5));
  EXPECT_THAT(results.tensors.at("grad.weight").values(), testing::ElementsAre(5, 10));
}

TEST_F(Cli, AFailedRunLosesNoFile) {
  write_tensor_file(folder / "in", generate_inputs(parse_spec(spec)));
  const std::string before = folder.read("in");
  fs::create_symlink("in", folder / "link");
  folder.write("out", "old");
  expect_error("run " + spec + " --in in --out ./link", 2, "same file");
  expect_error("run basic n=3 c=4 h=6 w=6 --in in --out out", 2, "'x' has the shape [2, 6, 6, 4]");
  expect_error("run " + spec + " --in in --out absent/out", 1, "Cannot write 'absent/out'");
  EXPECT_EQ(folder.read("in"), before);
  EXPECT_EQ(folder.read("out"), "old");
}

TEST_F(Cli, BadInputExitsWithTwo) {
  expect_error("", 2, "command is missing");
  expect_error("verify " + spec, 2, "'verify' is not a command");
  expect_error("doctor " + spec, 2, "takes only --json");
  expect_error("check", 2, "spec is empty");
  expect_error("check basic", 2, "n is missing");
  expect_error("check " + spec + " eps=0.", 2, "eps is 0");
  expect_error("check " + spec + " dtype=f64", 2, "compares with f64");
  expect_error("check " + spec + " --backend graph", 2, "--backend");
  expect_error("check " + spec + " --backends reference,cudnn", 2, "cudnn");
  expect_error("check " + spec + " --seed=-1", 2, "--seed is '-1'");
  expect_error("check " + spec + " --plant-fault row", 2, "border-row, biased-variance");
  expect_error("check " + spec + " --plant-fault border-row:conv3", 2, "conv3");
  expect_error("explain " + spec + " --save file", 2, "--save");
  expect_error("run " + spec + " --in file", 2, "--out");
}

TEST_F(Cli, AMissingGpuExitsWithOne) {
  expect_error("check " + spec + " --backends legacy,graph", 1, "legacy");
  expect_error("explain " + spec + " --backend graph", 1, "graph");
}

TEST_F(Cli, AnErrorIsJsonTooIfAsked) {
  const Outcome outcome = twinfuse("check '\xff\".safetensors' --json");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.json().at("error").get<std::string>(), HasSubstr("No such file"));
}

}  // namespace
}  // namespace twinfuse
