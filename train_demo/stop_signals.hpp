#pragma once

namespace train {

// From now on SIGINT and SIGTERM only set a flag. Another, a second or more later, ends the process at once.
void catch_stop_signals();
bool stop_was_asked();

}  // namespace train
