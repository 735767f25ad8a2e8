#include "train_demo/console.hpp"

#include <gtest/gtest.h>

#include <sstream>

namespace train {
namespace {

TEST(Console, DrawsABarThatFitsATerminalAndGivesWayToMessages) {
  std::ostringstream out;
  Console console(out, 40);
  console.progress("Epoch 1/2", 1, 4, "loss 0.5");
  console.say("Hello.");
  console.say("Again.\n");
  EXPECT_EQ(out.str(), "\r\033[KEpoch 1/2 [#####...............] 1/4 lo\r\033[KHello.\nAgain.\n");
}

}  // namespace
}  // namespace train
