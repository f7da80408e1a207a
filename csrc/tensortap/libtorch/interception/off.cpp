#include "tensortap/libtorch/interception/anchor.h"

extern "C" tensortap::detail::Interception tensortap_interception() {
  return tensortap::detail::Interception::off;
}
