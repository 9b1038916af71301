// What Python sees. `_backend.pyi` describes it.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "exceptions.h"
#include "pool.h"
#include "process.h"
#include "process_group.h"
#include "promise.h"
#include "regrouping.h"
#include "threads.h"
#include "work.h"

namespace outrigger {
namespace {

namespace py = pybind11;

using StorePtr = c10::intrusive_ptr<c10d::Store>;

py::handle future_class;

// The library's allgather callback, over a Python function from this rank's bytes to all ranks'.
struct Allgather {
    py::function function;
    size_t ranks;
    std::exception_ptr raised = nullptr;

    static int call(const void* own, void* all, size_t bytes, void* context) {
        auto& self = *static_cast<Allgather*>(context);
        py::gil_scoped_acquire gil;
        try {
            auto gathered = self.function(py::bytes(static_cast<const char*>(own), bytes));
            auto text = gathered.cast<std::string_view>();
            if (text.size() != self.ranks * bytes) return 2;
            text.copy(static_cast<char*>(all), text.size());
            return 0;
        } catch (const std::exception&) {
            self.raised = std::current_exception();
            return 1;
        }
    }
};

c10::intrusive_ptr<c10d::Backend> join_through_python(StorePtr store, int rank,
                                                      std::vector<int64_t> ranks,
                                                      Milliseconds timeout) {
    py::gil_scoped_acquire gil;
    py::object join = py::module_::import("outrigger.torch._joining").attr("join");
    return join(store, rank, ranks, timeout).cast<c10::intrusive_ptr<Backend>>();
}

c10::intrusive_ptr<Backend> connect(StorePtr store, int rank, std::vector<int64_t> ranks,
                                    std::string name, uint32_t local_rank,
                                    const std::vector<std::string>& settings,
                                    py::function function) {
    std::vector<const char*> listed;
    for (const std::string& setting : settings) listed.push_back(setting.c_str());
    listed.push_back(nullptr);
    outrigger_options_t options{sizeof options, OUTRIGGER_HAS_LOCAL_RANK, local_rank,
                                listed.data()};
    Allgather allgather{std::move(function), ranks.size()};

    py::gil_scoped_release released;
    outrigger_comm_t* comm;
    outrigger_status_t status =
        outrigger_comm_init(rank, ranks.size(), Allgather::call, &allgather, &options, &comm);
    if (allgather.raised) std::rethrow_exception(allgather.raised);
    if (status != OUTRIGGER_OK)
        std::rethrow_exception(explain(Cause::last(status), {title_of(name, ""), ranks}));
    return c10::make_intrusive<Backend>(Group::make(comm, std::move(ranks)), std::move(name),
                                        std::move(store), join_through_python);
}

void before_finalizing(bool is_failing) {
    Group::settle_all(is_failing);
    threads::stop();
}

}  // namespace
}  // namespace outrigger

PYBIND11_MODULE(_backend, module) {
    using namespace outrigger;
    using Released = py::call_guard<py::gil_scoped_release>;

    start_process();
    register_exceptions();
    future_class =
        py::object(py::module_::import("outrigger.torch._future").attr("Future")).release();
    // Last of all, since the script's own exit handlers and destructors may still make calls.
    Py_AtExit([] {
        Group::close_idle();
        // Only the C library tells of the exit status.
        on_exit([](int status, void*) { Group::close_all(status != 0); }, nullptr);
    });

    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
        .def("dump", &Backend::dump, Released())
        .def("set_timeout", &Backend::setTimeout, Released())
        .def_property_readonly("is_offloaded", &Backend::is_offloaded);

    py::class_<Work, c10d::Work, c10::intrusive_ptr<Work>>(module, "Work")
        .def("get_future",
             [](const Work& work) {
                 py::object future = future_class();
                 Promise::of_call(future, work.call);
                 return future;
             })
        .def("exception", [](const Work& work) -> py::object {
            std::exception_ptr error = (py::gil_scoped_release(), work.exception());
            return error ? python_exception(error) : py::none();
        });

    py::class_<Promise, std::shared_ptr<Promise>>(module, "Promise")
        .def("attach", &Promise::attach)
        .def("wait", &Promise::wait);

    bind_regrouping(module, join_through_python);
    module.def("connect", &outrigger::connect);
    module.def("group_of", [](StorePtr store, c10::intrusive_ptr<Backend> backend) {
        return c10::intrusive_ptr<c10d::ProcessGroup>(
            c10::make_intrusive<outrigger::ProcessGroup>(std::move(store), std::move(backend)));
    });
    module.def("before_finalizing", &before_finalizing, Released());
    module.def("close_before_worker_exit", &Group::close_before_worker_exit, Released());
    module.def("is_pooled", &is_pooled);
    module.def("pooled_bytes", [](int64_t count) {
        try {
            py::gil_scoped_release released;
            PlainOperators plain;
            return pooled_tensor(count, at::kByte);
        } catch (const c10::OutOfMemoryError& error) {
            PyErr_SetString(PyExc_MemoryError, error.msg().c_str());
            throw py::error_already_set();
        }
    });
}
