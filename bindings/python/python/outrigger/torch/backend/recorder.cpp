// PyTorch declares its recorder in a header but exports no way to reach it. The hook of 2.14 writes
// names that its own analyser refuses. So the recorder is found in libtorch's symbol table, and
// entries are written as the header lays them out. Only versions that are known to match do that.
#include "recorder.h"

#include <torch/version.h>

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR <= 14

#include <c10/core/Event.h>
#include <c10/util/thread_name.h>
#include <pthread.h>

#include <atomic>
#include <thread>
#include <torch/csrc/distributed/c10d/FlightRecorder.hpp>

#include "symbols.h"

namespace outrigger {
namespace {

using FlightRecorder = c10d::FlightRecorder<c10::Event>;

// The analyser accepts only the names of a few libraries, of which this one's forerunner is one.
constexpr const char* LIBRARY = "xccl:";

// Null if it is turned off, or if libtorch is stripped.
FlightRecorder* flight_recorder() {
    static FlightRecorder* const found = []() -> FlightRecorder* {
        void* variable =
            find_hidden_pointer(reinterpret_cast<void*>(&c10d::dump_fr_trace_json),
                                "_ZZN4c10d14FlightRecorderIN3c105EventEE3getEvE8instance");
        if (!variable) return nullptr;
        // It is made at its first use.
        c10d::dump_fr_trace_json(false, false);
        static auto* const recorder = *static_cast<FlightRecorder**>(variable);
        if (!recorder || !recorder->enabled_) return nullptr;
        // Our threads retire entries, so one of them could hold the lock as the process forks.
        auto unlock = [] { recorder->mutex_.unlock(); };
        pthread_atfork([] { recorder->mutex_.lock(); }, unlock, unlock);
        return recorder;
    }();
    return found;
}

// Only later versions can be reset. A template, so that the others skip the field.
template <typename Entry, typename Ring>
void set_epoch(Entry& entry, const Ring& ring) {
    if constexpr (requires { ring.reset_epoch_; }) entry.reset_epoch_ = ring.reset_epoch_;
}

template <typename Change>
void change(Recorder::Entry entry, Change apply) {
    if (entry.index == SIZE_MAX) return;
    std::lock_guard lock(flight_recorder()->mutex_);
    FlightRecorder::Entry& found = flight_recorder()->entries_[entry.index];
    if (found.time_created_ == entry.created_ns) apply(found);
}

}  // namespace

void Recorder::start(const std::string& name, const std::string& description,
                     const std::vector<int64_t>& ranks) {
    FlightRecorder* ring = flight_recorder();
    if (!ring) return;
    // Gloo counts its groups from 0.
    static std::atomic<size_t> next_id = 1'000'000;
    id_ = next_id++;
    name_ = {name, description};
    status_ = std::make_shared<c10d::ProcessGroupStatus>();
    std::lock_guard lock(ring->mutex_);
    ring->all_pg_status_[id_] = status_;
    ring->pg_name_to_ranks_[name_].assign(ranks.begin(), ranks.end());
}

Recorder::Entry Recorder::record(const Signature& signature, uint64_t number,
                                 std::chrono::milliseconds timeout) {
    if (!status_) return {};
    static const auto* no_stack = new auto(std::make_shared<torch::CapturedTraceback>());
    thread_local const std::string thread_name = c10::getThreadName();
    FlightRecorder& ring = *flight_recorder();
    std::lock_guard lock(ring.mutex_);
    size_t index = std::exchange(ring.next_, (ring.next_ + 1) % ring.max_entries_);
    // An old entry is overwritten field by field, which allocates nothing.
    auto& entry =
        index < ring.entries_.size() ? ring.entries_[index] : ring.entries_.emplace_back();
    entry.id_ = ring.id_++;
    set_epoch(entry, ring);
    entry.pg_id_ = id_;
    entry.pg_name_ = name_;
    entry.collective_seq_id_ = entry.op_id_ = number;
    entry.p2p_seq_id_ = 0;
    entry.isP2P_ = entry.retired_ = false;
    entry.profiling_name_.assign(LIBRARY).append(signature.name);
    entry.traceback_ = *no_stack;
    entry.start_ = entry.end_ = nullptr;
    entry.time_discovered_started_ = entry.time_created_ = c10::getTime();
    entry.time_discovered_completed_.reset();
    entry.duration_.reset();
    entry.timeout_ms_ = timeout.count();
    entry.input_dims_.assign(1, signature.input.size());
    entry.output_dims_.assign(1, signature.output.size());
    entry.input_dtypes_.assign(1, signature.type);
    entry.output_dtypes_.assign(1, signature.type);
    entry.sizes_.assign(signature.input);
    entry.sizes_.append(signature.output);
    entry.thread_id_ = std::this_thread::get_id();
    entry.thread_name_ = thread_name;
    status_->lastEnqueuedSeq = status_->lastStartedSeq = number;
    return {index, entry.time_created_};
}

void Recorder::add_stack(Entry entry) {
    if (entry.index == SIZE_MAX) return;
    auto stack =
        torch::CapturedTraceback::gather(true, true, flight_recorder()->capture_cpp_stack_);
    change(entry, [&](auto& found) { found.traceback_.swap(stack); });
}

void Recorder::retire(Entry entry, bool has_succeeded) {
    change(entry, [&](auto& found) {
        found.retired_ = true;
        if (!has_succeeded) return;
        found.time_discovered_completed_ = c10::getTime();
        found.duration_ = (*found.time_discovered_completed_ - entry.created_ns) / 1e6;
        status_->lastCompletedSeq =
            std::max<int64_t>(status_->lastCompletedSeq, found.collective_seq_id_);
    });
}

}  // namespace outrigger

#else

namespace outrigger {

void Recorder::start(const std::string&, const std::string&, const std::vector<int64_t>&) {}
Recorder::Entry Recorder::record(const Signature&, uint64_t, std::chrono::milliseconds) {
    return {};
}
void Recorder::add_stack(Entry) {}
void Recorder::retire(Entry, bool) {}

}  // namespace outrigger

#endif
