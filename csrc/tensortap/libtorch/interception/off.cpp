// Linked in place of forwards.cpp by programs that do without interception.

#include "tensortap/libtorch/interception/status.h"

extern "C" tensortap::detail::Interception tensortap_interception() {
  return tensortap::detail::Interception::off;
}
