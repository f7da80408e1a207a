#include "tensortap/libtorch/interception/original.h"

#include <dlfcn.h>

#include <string_view>

#include "tensortap/base/text.h"

namespace tensortap::detail {

std::string mangle(const std::type_info& type, const char* method,
                   const std::type_info& signature) {
  // `type` is N<scopes>E, and `signature` is M<type>Fv<parameters>E. A void result adds nothing to
  // the table of abbreviations, so the parameters are spelled as they are in the symbol.
  const std::string_view scopes = type.name();
  const std::string_view name = method;
  std::string_view parameters = signature.name();
  parameters.remove_prefix(scopes.size() + 3);
  parameters.remove_suffix(1);
  return concat("_Z", scopes.substr(0, scopes.size() - 1), name.size(), name, 'E', parameters);
}

void* find_original(const std::string& symbol) {
  if (void* next = dlsym(RTLD_NEXT, symbol.c_str())) return next;
  // We are in a library that was loaded after LibTorch.
  static void* const libtorch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* original = libtorch != nullptr ? dlsym(libtorch, symbol.c_str()) : nullptr;
  if (original == nullptr) {
    fail(Error::Kind::internal, "this LibTorch does not export ", symbol,
         ". Build tensortap against the LibTorch that the program runs with.");
  }
  return original;
}

bool is_interposed(const std::string& symbol) {
  return dlsym(RTLD_DEFAULT, symbol.c_str()) != find_original(symbol);
}

}  // namespace tensortap::detail
