// The backend's life: its making, its settings, the groups made from it and its end.
#include "backend.h"

#include <ATen/ops/empty.h>
#include <pybind11/pybind11.h>
#include <torch/version.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "pool.h"
#include "process.h"

namespace outrigger {
namespace {

// A smaller call gains nothing from the pool.
constexpr size_t LEAST_POOLED_BYTES = 64 << 10;
// The library's longest timeout.
constexpr Milliseconds LONGEST_TIMEOUT{1'000'000'000'000};
// torch.distributed.SHRINK_ABORT.
constexpr int SHRINK_ABORT = 1;

}  // namespace

Backend::Backend(std::shared_ptr<Group> group, std::string name, StorePtr store, Join join)
    : c10d::Backend(group->rank, group->size),
      group_(std::move(group)),
      first_name_(std::move(name)),
      store_(std::move(store)),
      join_(join) {}

Backend::~Backend() {
    // The callbacks that it waits for need the GIL.
    std::optional<pybind11::gil_scoped_release> released;
    if (!is_finalizing() && PyGILState_Check()) released.emplace();
    try {
        group_->close(false);
    } catch (const pybind11::error_already_set&) {
        PyErr_SetInterrupt();
    }
}

Group& Backend::open_group() {
    park_if_finalizing();
    group_->check_process();
    group_->set_name(pg_uid_.empty() ? first_name_ : pg_uid_, pg_desc_);
    group_->check_open();
    return *group_;
}

Backend::OptionsPtr Backend::getBackendOptions() {
    auto options = c10::make_intrusive<Options>(getBackendName(), group_->timeout());
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
    options->group_name = pg_uid_;
    options->global_ranks_in_group.assign(group_->ranks.begin(), group_->ranks.end());
#endif
    return options;
}

void Backend::setTimeout(Milliseconds timeout) {
    TORCH_CHECK_VALUE(timeout.count() >= 0, "a timeout cannot be negative");
    group_->set_timeout(timeout.count() ? std::min(timeout, LONGEST_TIMEOUT) : LONGEST_TIMEOUT);
}

c10d::ErrorType Backend::getError() {
    switch (open_group().use(outrigger_comm_status)) {
    case OUTRIGGER_OK: return c10d::ErrorType::SUCCESS;
    case OUTRIGGER_ERR_TIMEOUT: return c10d::ErrorType::TIMEOUT;
    default: return c10d::ErrorType::COMM_ERROR;
    }
}

std::string Backend::dump() {
    return open_group().use(outrigger_comm_dump);
}

bool Backend::is_offloaded() {
    return open_group().use(outrigger_comm_is_offloaded);
}

void Backend::abort() {
    group_->abort("the process group was aborted");
}

void Backend::shutdown() {
    group_->close(is_script_failing());
}

// The members meet through the store, as they do for `new_group`, so the others need not call.
Backend::BackendPtr Backend::split(const StorePtr& store, const std::vector<int>& ranks,
                                   const OptionsPtr& opts) {
    std::vector<int64_t> members;
    for (int member : ranks) {
        TORCH_CHECK_VALUE(member >= 0 && member < size_, "there is no rank ", member,
                          " in a group of ", size_);
        members.push_back(group_->ranks[member]);
    }
    auto own = std::find(ranks.begin(), ranks.end(), rank_);
    if (own == ranks.end()) return nullptr;
    // Splits of one name differ in their members, who must not take each other's keys.
    auto own_store = c10::make_intrusive<c10d::PrefixStore>(c10::str("split ", members[0]), store);
    return join_(own_store, own - ranks.begin(), members, opts ? opts->timeout : group_->timeout());
}

Backend::BackendPtr Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                    const OptionsPtr& opts) {
    TORCH_CHECK_VALUE(store_, "a group that has shrunk or grown needs outrigger.torch.shrink()");
    std::vector<bool> is_excluded(size_);
    for (int64_t member : excluded) {
        TORCH_CHECK_VALUE(member >= 0 && member < size_ && member != rank_, "rank ", rank_,
                          " of a group of ", size_, " cannot exclude rank ", member);
        is_excluded[member] = true;
    }
    if (flags & SHRINK_ABORT) group_->abort("the process group is being shrunk");
    std::vector<int64_t> members;
    // Shrinking the default group gives the survivors new global ranks.
    bool is_default = pg_desc_ == "default_pg" || pg_desc_ == "default:shrunken";
    for (int member = 0; member < size_; member++)
        if (!is_excluded[member])
            members.push_back(is_default ? members.size() : group_->ranks[member]);
    // Only ranks that exclude the same ones find each other.
    std::string prefix = c10::str("shrink ", c10::IntArrayRef(excluded));
    return join_(c10::make_intrusive<c10d::PrefixStore>(prefix, store_),
                 std::count(is_excluded.begin(), is_excluded.begin() + rank_, false), members,
                 opts ? opts->timeout : group_->timeout());
}

Tensor Backend::allocateTensor(long count, at::TensorOptions options) {
    at::ScalarType type = options.dtype().toScalarType();
    try {
        if (options.device().is_cpu() && count > 0 &&
            count * elementSize(type) >= LEAST_POOLED_BYTES)
            return pooled_tensor(count, type);
    } catch (const c10::OutOfMemoryError&) {
        // Ordinary memory gives the same results.
    }
    return at::empty({count}, options);
}

}  // namespace outrigger
