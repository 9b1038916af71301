#include "regrouping.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <numeric>

namespace outrigger {
namespace {

using PortPtr = std::unique_ptr<outrigger_port_t, decltype(&outrigger_port_close)>;

struct Port {
    PortPtr handle{nullptr, outrigger_port_close};
};

// The new backend, if there is one, and each survivor's old rank and completed collectives.
using Regrouped =
    std::tuple<c10::intrusive_ptr<Backend>, std::vector<uint32_t>, std::vector<uint64_t>>;

void check_without_group(outrigger_status_t status) {
    if (status != OUTRIGGER_OK)
        std::rethrow_exception(explain(Cause::last(status), {title_of("", ""), {}}));
}

// It has no store, since the old one may have died with a rank.
c10::intrusive_ptr<Backend> default_backend(outrigger_comm_t* comm, Milliseconds timeout,
                                            Backend::Join join) {
    std::vector<int64_t> ranks(outrigger_comm_size(comm));
    std::iota(ranks.begin(), ranks.end(), 0);
    auto backend =
        c10::make_intrusive<Backend>(Group::make(comm, std::move(ranks)), "", nullptr, join);
    backend->setTimeout(timeout);
    return backend;
}

template <typename Replace>
Regrouped regroup(Backend& old, Backend::Join join, Replace replace) {
    Group& group = old.open_group();
    std::vector<uint32_t> old_ranks(group.size);
    std::vector<uint64_t> completed(group.size);
    outrigger_survivors_t survivors{sizeof survivors, old_ranks.data(), completed.data(), 0, 0};
    outrigger_comm_t* made = nullptr;
    outrigger_status_t status =
        group.use([&](outrigger_comm_t* comm) { return replace(comm, &made, &survivors); });
    if (status != OUTRIGGER_OK) std::rethrow_exception(group.explain(Cause::last(status)));
    if (!made) return {};
    old_ranks.resize(survivors.count);
    completed.resize(survivors.count);
    return {default_backend(made, group.timeout(), join), old_ranks, completed};
}

}  // namespace

void bind_regrouping(pybind11::module_& module, Backend::Join join) {
    using Released = pybind11::call_guard<pybind11::gil_scoped_release>;

    auto open = [](const std::string& address) {
        outrigger_port_t* handle;
        check_without_group(outrigger_port_open(address.c_str(), nullptr, &handle));
        return Port{{handle, outrigger_port_close}};
    };
    auto wait = [](const Port& port, size_t count, uint32_t milliseconds) {
        size_t waiting;
        check_without_group(outrigger_port_wait(port.handle.get(), count, milliseconds, &waiting));
        return waiting;
    };
    pybind11::class_<Port>(module, "Port").def(pybind11::init(open)).def("wait", wait, Released());

    auto sequence = [](Backend& backend) {
        uint64_t number = 0;
        backend.open_group().use([&](auto* comm) { outrigger_comm_sequence(comm, &number); });
        return number;
    };
    auto shrink = [join](Backend& old) {
        return regroup(old, join, [](auto* comm, auto** made, auto* survivors) {
            // The error that the script caught may have been another group's.
            outrigger_comm_abort(comm, "the process group is being shrunk");
            return outrigger_comm_shrink_with_survivors(comm, made, survivors);
        });
    };
    auto grow = [join](Backend& old, const Port* port) {
        return regroup(old, join, [&](auto* comm, auto** made, auto* survivors) {
            return outrigger_comm_grow(comm, port ? port->handle.get() : nullptr, made, survivors);
        });
    };
    auto join_job = [join](const std::string& address, uint32_t local_rank) {
        outrigger_options_t options{sizeof options, OUTRIGGER_HAS_LOCAL_RANK, local_rank, nullptr};
        outrigger_comm_t* comm;
        check_without_group(outrigger_comm_join(address.c_str(), &options, &comm));
        return default_backend(comm, Milliseconds(0), join);
    };
    module.def("sequence", sequence, Released());
    module.def("shrink", shrink, Released());
    module.def("grow", grow, Released());
    module.def("join_job", join_job, Released());
}

}  // namespace outrigger
