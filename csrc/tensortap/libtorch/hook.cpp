#include "tensortap/libtorch/hook.h"

#include <ATen/ops/scalar_tensor.h>

#include "tensortap/base/text.h"
#include "tensortap/libtorch/calls.h"
#include "tensortap/libtorch/optimizer.h"
#include "tensortap/libtorch/session.h"
#include "tensortap/libtorch/warn.h"

namespace tensortap {
namespace {

using detail::Phase;
using detail::Recorder;

at::Tensor to_tensor(const at::Scalar& number) {
  return at::scalar_tensor(number, at::dtype(number.type()));
}

}  // namespace

Hook::Hook(const std::filesystem::path& out_dir, Options options)
    : session_(detail::Session::open(out_dir, std::move(options))) {}

Hook& Hook::operator=(Hook&& other) noexcept {
  Hook closing(std::move(other));
  std::swap(session_, closing.session_);
  return *this;
}

Hook::~Hook() {
  try {
    if (session_) session_->close();
  } catch (const NonFiniteError& alarm) {
    detail::warn(alarm.what());
  } catch (...) {  // NOLINT(bugprone-empty-catch): the user has had a warning of any fault.
  }
}

void Hook::add(const torch::nn::Module& module, const std::string& name, bool is_loss) {
  session().add(detail::prepare(module), name, is_loss);
}

void Hook::add(const torch::jit::Module& module, const std::string& name, bool is_loss) {
  session().add(detail::prepare(module), name, is_loss);
}

at::Tensor Hook::step_optimizer(torch::optim::Optimizer& optimizer,
                                const std::function<at::Tensor()>& closure) {
  const std::size_t number = session().add(optimizer);
  session().run([&](Recorder& recorder) { recorder.on_optimizer(number, Phase::before); });
  at::Tensor loss = detail::run_step(optimizer, closure);
  session().run([&](Recorder& recorder) { recorder.on_optimizer(number, Phase::after); });
  return loss;
}

void Hook::set_mode(Mode mode) {
  session().run([&](Recorder& recorder) { recorder.set_mode(mode); });
}

void Hook::step() {
  detail::abandon_unscoped_calls();
  session().run([](Recorder& recorder) { recorder.step(); });
}

void Hook::save_tensor(const std::string& name, const at::Tensor& value,
                       const detail::Names& collections) {
  session().run([&](Recorder& recorder) { recorder.save_tensor(name, value, collections.list); });
}

void Hook::save_tensor(const std::string& name, const at::Scalar& value,
                       const detail::Names& collections) {
  save_tensor(name, to_tensor(value), collections);
}

void Hook::save_scalar(const std::string& name, const at::Tensor& value) {
  session().run([&](Recorder& recorder) { recorder.save_scalar(name, value); });
}

void Hook::save_scalar(const std::string& name, const at::Scalar& value) {
  save_scalar(name, to_tensor(value));
}

Collection Hook::get_collection(const std::string& name) {
  Collection collection;
  session().run([&](Recorder& recorder) { collection = recorder.get_collection(name); });
  return collection;
}

void Hook::add_collection(const Collection& collection) {
  session().run([&](Recorder& recorder) { recorder.set_collection(collection, /*enable=*/true); });
}

bool Hook::flush() {
  bool written = false;
  session().run([&](Recorder& recorder) { written = recorder.flush(); });
  return written;
}

void Hook::close() {
  detail::abandon_unscoped_calls();
  session().close();
}

detail::Session& Hook::session() const {
  if (!session_) {
    detail::fail(Error::Kind::argument, "this Hook was moved from. Use the one it was moved to.");
  }
  return *session_;
}

}  // namespace tensortap
