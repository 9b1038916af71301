#include "process.h"

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <signal.h>
#include <unistd.h>

namespace outrigger {
namespace {

namespace py = pybind11;

unsigned forks = 0;
pthread_t main_thread;
// The module behind `signal`, whose own functions are bytecode and so would run the handlers.
py::handle signal_module;

bool is_main_thread() {
    return pthread_equal(pthread_self(), main_thread);
}

}  // namespace

void start_process() {
    signal_module = py::module_::import("_signal").release();
    main_thread =
        py::module_::import("threading").attr("main_thread")().attr("ident").cast<pthread_t>();
    pthread_atfork(nullptr, nullptr, [] {
        forks++;
        main_thread = pthread_self();
    });
}

unsigned generation() {
    return forks;
}

void check_interrupt() {
    if (!is_main_thread() || is_finalizing()) return;
    py::gil_scoped_acquire gil;
    py::object handler = signal_module.attr("getsignal")(SIGINT);
    if (handler.is(signal_module.attr("default_int_handler")) && PyOS_InterruptOccurred()) {
        PyErr_SetNone(PyExc_KeyboardInterrupt);
        throw py::error_already_set();
    }
}

bool is_script_failing() {
    if (is_finalizing()) return false;
    py::gil_scoped_acquire gil;
    py::object type, error, trace;
    PyErr_GetExcInfo(&type.ptr(), &error.ptr(), &trace.ptr());
    if (!error || error.is_none()) return false;
    return !py::isinstance(error, PyExc_SystemExit) || py::bool_(error.attr("code"));
}

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030D0000
    return Py_IsFinalizing();
#else
    return _Py_IsFinalizing();
#endif
}

void park_if_finalizing() {
    while (is_finalizing() && !is_main_thread()) pause();
}

}  // namespace outrigger
