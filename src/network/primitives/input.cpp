#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"

namespace twinfuse::core {

Shape Input::shape(const ShapeQuery& query) const { return query.inputs[0]; }

std::vector<ParameterInfo> Input::parameters() const { return {}; }

// The caller brings the tensor, and takes its gradient from where the readers' rules left it.
void Input::forward(ForwardWriter& /*out*/, NodeId /*node*/) const {}

void Input::backward(BackwardWriter& /*out*/, NodeId /*node*/, const Gradient& /*gradient*/) const {}

}  // namespace twinfuse::core
