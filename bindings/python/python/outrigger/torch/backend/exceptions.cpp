#include "exceptions.h"

#include <pybind11/stl.h>

#include "failure.h"

namespace outrigger {
namespace {

namespace py = pybind11;

py::handle error_class;

void set_python_error(const std::exception_ptr& error) {
    py::object exception = python_exception(error);
    PyErr_SetObject(py::type::handle_of(exception).ptr(), exception.ptr());
}

}  // namespace

void register_exceptions() {
    error_class = py::object(py::module_::import("outrigger.torch._error").attr("Error")).release();
    py::register_exception_translator([](std::exception_ptr error) {
        try {
            if (error) std::rethrow_exception(error);
        } catch (const Failure&) {
            set_python_error(error);
        }
    });
}

py::object python_exception(const std::exception_ptr& error) {
    try {
        std::rethrow_exception(error);
    } catch (const Failure& failure) {
        return error_class(failure.msg(), failure.ranks);
    } catch (const c10::ValueError& refusal) {
        return py::handle(PyExc_ValueError)(refusal.msg());
    } catch (const std::exception& other) {
        return py::handle(PyExc_RuntimeError)(other.what());
    }
}

void throw_as_python(const std::exception_ptr& error) {
    py::gil_scoped_acquire gil;
    set_python_error(error);
    throw py::error_already_set();
}

}  // namespace outrigger
