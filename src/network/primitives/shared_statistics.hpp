// Statistics are taken once for channels that several batch norms read, as in a DenseNet.
#pragma once

#include "network/forward_writer.hpp"

namespace twinfuse::core {

// The centred moments of the norm's input. An earlier norm's serve for the same value, and for the first
// parts of a concatenation.
Binding write_shared_moments(ForwardWriter& out, NodeId norm);

}  // namespace twinfuse::core
