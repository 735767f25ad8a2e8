#include "api/impl.hpp"

namespace twinfuse {

Plan::Plan(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

const Shape& Plan::input_shape() const { return impl_->input_shape(); }
const Shape& Plan::output_shape() const { return impl_->output_shape(); }
const std::vector<TensorInfo>& Plan::more_inputs() const { return impl_->more_inputs(); }
const std::vector<TensorInfo>& Plan::more_outputs() const { return impl_->more_outputs(); }
DType Plan::dtype() const { return impl_->dtype(); }
const std::vector<ParameterInfo>& Plan::parameters() const { return impl_->parameters(); }
std::size_t Plan::saved_bytes() const { return impl_->saved_bytes(); }
std::size_t Plan::workspace_bytes(Layouts layouts) const { return impl_->workspace_bytes(layouts); }
std::size_t Plan::single_backward_saving() const { return impl_->single_backward_saving(); }
void Plan::forward(const ForwardArgs& args) const { impl_->forward(args); }
void Plan::backward(const BackwardArgs& args) const { impl_->backward(args); }
bool Plan::outdated() const { return impl_->outdated(); }
PlanReport Plan::report() const { return impl_->report(); }

}  // namespace twinfuse
