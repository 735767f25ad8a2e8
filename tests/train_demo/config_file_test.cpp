#include "fixtures.hpp"
#include "train_demo/options.hpp"

namespace train {
namespace {

Options configured(const std::string& contents, std::vector<std::string> arguments = {}) {
  const TemporaryFolder folder;
  folder.write("run.ini", contents);
  arguments.push_back("--config=" + (folder.path() / "run.ini").string());
  return parse_options(arguments, {{"augment", kOn}, {"seed", "3"}});
}

std::string utf16(std::u16string_view units, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : units) {
    const auto high = static_cast<char>(unit >> 8), low = static_cast<char>(unit);
    bytes += big_endian ? std::string{high, low} : std::string{low, high};
  }
  return bytes;
}

TEST(ConfigFile, IsReadAsEditorsSaveIt) {
  const std::u16string wide = u"\uFEFFdata=my café\r\nepochs=7\r\nsync-bn=true\r\n";
  for (const std::string& contents :
       {std::string("data = my café\nepochs = 7\nsync-bn = true\n"),
        std::string("\xEF\xBB\xBF"
                    "data=my café\r\nepochs=7\r\nsync-bn=1"),
        std::string("data=my café\repochs=7\rsync-bn=on\r"),
        std::string("; Mine\r\n[Run]\r\n  Data\t= \"my café\" ; here\r\n\r\n# More\r\n[b]\r\n--epochs=7 # "
                    "few\r\nSYNC_BN=Yes\r\n[c]\r\n"),
        utf16(wide, false), utf16(wide, true)}) {
    const Options options = configured(contents);
    EXPECT_EQ(options.data, "my café");
    EXPECT_EQ(options.recipe.epochs, 7);
    EXPECT_TRUE(options.sync_bn);
  }
  EXPECT_EQ(configured("out = 'run #2; new'").out, "run #2; new");
}

TEST(ConfigFile, IgnoresSectionNames) {
  const Options options = configured("lr=3\n[lr]\nepochs=7\n [lr] ; again\nout=runs[1]\n");
  EXPECT_EQ(options.recipe.epochs, 7);
  EXPECT_EQ(options.out, "runs[1]");
  EXPECT_THAT([] { configured("[a]\n\n[b\nlr=3"); }, is_refused("Line 3"));
}

TEST(ConfigFile, TakesALeadingTildeForTheHome) {
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') {
    EXPECT_THAT([] { configured("out=~/run"); }, is_refused("--out", "HOME is not set"));
    return;
  }
  const Options options = configured("out=~/run\ninit=~weights", {"--data=~"});
  EXPECT_EQ(options.out, std::filesystem::path(home) / "run");
  EXPECT_EQ(options.data, home);
  EXPECT_EQ(options.init, "~weights");
}

TEST(ConfigFile, YieldsToTheCommandLineAndOverridesDefaults) {
  const Options options =
      configured("epochs=7\nbatch=9\naugment=no\nout=run\nresume=true", {"--epochs=2", "--overwrite"});
  EXPECT_EQ(options.recipe.epochs, 2);
  EXPECT_EQ(options.recipe.batch, 9);
  EXPECT_EQ(options.seed, 3);
  EXPECT_FALSE(options.augment);
  EXPECT_TRUE(options.overwrite);
  EXPECT_FALSE(options.resume);
}

TEST(ConfigFile, OfARunAlsoServesToEvaluateIt) {
  const Options options = configured("epochs=7\ninit=start.safetensors\nout=run", {"--evaluate"});
  EXPECT_EQ(options.action, Options::Action::kEvaluate);
  EXPECT_EQ(options.init, "run");
}

TEST(ConfigFile, NamesWhatIsWrong) {
  const auto reading = [](const std::string& contents) { return [=] { configured(contents); }; };
  EXPECT_THAT(reading("epoch=3"), is_refused("run.ini", "'epoch' is not a flag"));
  EXPECT_THAT(reading("epochs=3\nlr 4"), is_refused("Line 2", "run.ini"));
  EXPECT_THAT(reading("[a]\nlr=3\n[b]\nLR=4"), is_refused("'LR' is set twice"));
  EXPECT_THAT(reading("lr=0,1"), is_refused("--lr", "'0,1'"));
  EXPECT_THAT(reading("augment=maybe"), is_refused("true or false"));
  EXPECT_THAT(reading("out=run #2"), is_refused("put the path in quotes"));
  EXPECT_THAT(reading("out=\"run"), is_refused("quotes"));
  EXPECT_THAT(reading("config=other.ini"), is_refused("command line"));
  EXPECT_THAT(reading(utf16(u"lr=1", false)), is_refused("is not text"));
  EXPECT_THAT(reading(std::string(65537, '\n')), is_refused("limit of 65536 bytes"));
  EXPECT_THAT([] { parse_options({"--config=/no/such.ini"}); }, is_refused("such.ini", "cannot be read"));
}

}  // namespace
}  // namespace train
