// How a `Failure` reaches Python as `outrigger.torch.Error`.
#pragma once

#include <pybind11/pybind11.h>

#include <exception>

namespace outrigger {

// With the GIL held.
void register_exceptions();
pybind11::object python_exception(const std::exception_ptr& error);

// For where PyTorch translates exceptions itself, and would drop the ranks.
[[noreturn]] void throw_as_python(const std::exception_ptr& error);

}  // namespace outrigger
