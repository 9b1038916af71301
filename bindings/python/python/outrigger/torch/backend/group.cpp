#include "group.h"

#include <pthread.h>

#include "process.h"

namespace outrigger {
namespace {

struct Registry {
    std::mutex mutex;
    // By the order in which they were made.
    std::map<uint64_t, std::weak_ptr<Group>> groups;
    uint64_t made = 0;
    // How many have not been told to close.
    size_t open = 0;
};

Registry* registry = [] {
    pthread_atfork(nullptr, nullptr, [] { registry = new Registry; });
    return new Registry;
}();

int stride_of(const std::vector<int64_t>& ranks) {
    for (size_t index = 2; index < ranks.size(); index++)
        if (ranks[index] - ranks[index - 1] != ranks[1] - ranks[0]) return -1;
    return ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
}

}  // namespace

std::string title_of(const std::string& name, const std::string& description) {
    bool is_described = !description.empty() && description != "undefined";
    return c10::str(name.empty() ? "the process group" : "process group ", name,
                    is_described ? " (" + description + ")" : "");
}

Group::Group(outrigger_comm_t* comm, std::vector<int64_t> ranks)
    : rank(outrigger_comm_rank(comm)),
      size(outrigger_comm_size(comm)),
      ranks(std::move(ranks)),
      stride(stride_of(this->ranks)),
      generation_(generation()),
      comm_(comm) {}

std::shared_ptr<Group> Group::make(outrigger_comm_t* comm, std::vector<int64_t> ranks) {
    std::shared_ptr<Group> group(new Group(comm, std::move(ranks)));
    std::lock_guard lock(registry->mutex);
    group->number_ = registry->made++;
    registry->groups.emplace(group->number_, group);
    registry->open++;
    return group;
}

Group::~Group() {
    if (is_inherited()) return;
    std::lock_guard lock(registry->mutex);
    registry->groups.erase(number_);
    if (!is_closing_) registry->open--;
}

std::optional<size_t> Group::begin_closing() {
    std::lock_guard lock(registry->mutex);
    if (is_closing_.exchange(true)) return std::nullopt;
    return --registry->open;
}

std::vector<std::shared_ptr<Group>> Group::all() {
    std::lock_guard lock(registry->mutex);
    std::vector<std::shared_ptr<Group>> result;
    for (auto& [number, group] : registry->groups)
        if (auto strong = group.lock()) result.push_back(std::move(strong));
    return result;
}

void Group::set_name(const std::string& name, const std::string& description) {
    std::call_once(is_named_, [&] {
        name_ = name;
        description_ = description;
        recorder.start(name, description, ranks);
    });
}

bool Group::is_inherited() const {
    return generation_ != generation();
}

void Group::check_process() const {
    if (is_inherited()) throw Failure("a forked child cannot use its parent's process group");
}

void Group::check_open() const {
    check_process();
    if (is_draining_) throw Failure(title_of(name_, description_) + " was destroyed");
}

std::exception_ptr Group::explain(const Cause& cause) const {
    auto host = [&](int member) {
        std::shared_lock lock(comm_mutex_);
        return std::string(is_closed_ ? "" : outrigger_comm_host(comm_, member));
    };
    return outrigger::explain(cause, {title_of(name_, description_), ranks, host});
}

void Group::set_timeout(Milliseconds timeout) {
    check_open();
    timeout_ = timeout;
    apply_timeout(timeout);
}

void Group::apply_timeout(Milliseconds timeout) const {
    std::shared_lock lock(comm_mutex_);
    if (!is_closed_) outrigger_comm_set_timeout(comm_, timeout.count());
}

uint64_t Group::next_number(bool is_transfer) {
    return is_transfer ? FIRST_TRANSFER + transfers_++ : ++collectives_;
}

void Group::enter(uint64_t number, std::shared_ptr<Call> call) {
    std::lock_guard lock(running_mutex_);
    running_.emplace(number, std::move(call));
}

void Group::leave(uint64_t number) {
    // Declared first, so that the call goes after the lock.
    decltype(running_)::node_type entry;
    std::lock_guard lock(running_mutex_);
    entry = running_.extract(number);
}

std::shared_ptr<Call> Group::running_before(uint64_t number) const {
    std::lock_guard lock(running_mutex_);
    return !running_.empty() && running_.begin()->first < number ? running_.begin()->second
                                                                 : nullptr;
}

void Group::fail(const char* reason) const {
    std::shared_lock lock(comm_mutex_);
    if (!is_closed_) outrigger_comm_abort(comm_, reason);
}

}  // namespace outrigger
