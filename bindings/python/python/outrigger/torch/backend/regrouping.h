// Backends that replace another, after a failure or to take in new processes.
#pragma once

#include <pybind11/pybind11.h>

#include "backend.h"

namespace outrigger {

// Adds what `_regrouping.py` needs to `module`. The new backends split by `join`.
void bind_regrouping(pybind11::module_& module, Backend::Join join);

}  // namespace outrigger
