// From a format's number to its class.
#pragma once

#include "codebooks.h"
#include "large_blocks.h"
#include "small_blocks.h"

namespace engine::ISA {

// Calls `body.operator()<Class>()` with the class of an integer format.
template <class Body>
INLINE void with_integers(Format format, Body&& body) {
#define CASE(name, ...) \
  case Format::name: return body.template operator()<name>();
  switch (format) {
    INTEGER_FORMATS(CASE)
    default: __builtin_unreachable();
  }
#undef CASE
}

}  // namespace engine::ISA
