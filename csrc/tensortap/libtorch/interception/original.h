#pragma once

// Note [Interception]
// LibTorch exports the `forward` of its built-in modules, and calls them through the dynamic
// linker, which prefers a definition in the program. Ours runs the hooks around LibTorch's.

#include <string>
#include <typeinfo>

namespace tensortap::detail {

/// The Itanium ABI's name for a method of `type`. `signature` is `void (type::*)(parameters)`.
std::string mangle(const std::type_info& type, const char* method, const std::type_info& signature);

/// LibTorch's definition of a symbol that we define too.
void* find_original(const std::string& symbol);

/// Whether the dynamic linker prefers another definition to LibTorch's.
bool is_interposed(const std::string& symbol);

template <typename Class, typename... Parameters>
std::string symbol_of(const char* method) {
  return mangle(typeid(Class), method, typeid(void (Class::*)(Parameters...)));
}

/// LibTorch's method as a plain function. In this ABI, `this` is passed as a first parameter is.
template <typename Result, typename Class, typename... Parameters>
auto original_of(Result (Class::* /*ours*/)(Parameters...), const char* method) {
  return reinterpret_cast<Result (*)(Class*, Parameters...)>(
      find_original(symbol_of<Class, Parameters...>(method)));
}

/// The same for the static `call` of an ATen operator.
template <typename Op, typename Result, typename... Parameters>
auto original_of(Result (* /*ours*/)(Parameters...)) {
  return reinterpret_cast<Result (*)(Parameters...)>(
      find_original(symbol_of<Op, Parameters...>("call")));
}

}  // namespace tensortap::detail
