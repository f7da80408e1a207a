#include "tensortap/stats/cuda/driver.h"

namespace tensortap::detail::cuda {

const Driver& Driver::get() {
  static const Driver driver = [] {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) {
      fail(Error::Kind::not_found,
           "they need an NVIDIA GPU, and this process has not loaded NVIDIA's driver");
    }
    return Driver{library};
  }();
  return driver;
}

std::string Driver::describe(int status) const {
  const char* text = nullptr;
  return error_string(status, &text) == 0 ? text : concat("error ", status);
}

}  // namespace tensortap::detail::cuda
