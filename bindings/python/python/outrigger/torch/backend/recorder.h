// A group's entries in PyTorch's flight recorder.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/DimVector.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

namespace c10d {
struct ProcessGroupStatus;
}

namespace outrigger {

// What the trace analyser compares between ranks.
struct Signature {
    // The analyser's name for the collective.
    const char* name = nullptr;
    c10::ScalarType type = c10::kByte;
    c10::DimVector input, output;
};

class Recorder {
public:
    // Where an entry is, until a later one overwrites it.
    struct Entry {
        size_t index = SIZE_MAX;
        int64_t created_ns = 0;
    };

    void start(const std::string& name, const std::string& description,
               const std::vector<int64_t>& ranks);

    // `number` counts the group's collectives from 1.
    Entry record(const Signature& signature, uint64_t number, std::chrono::milliseconds timeout);
    // Adds this thread's stack. That takes the GIL and longer than a small call, so it is only for
    // one that is slow.
    static void add_stack(Entry entry);
    void retire(Entry entry, bool has_succeeded);

private:
    size_t id_ = 0;
    std::tuple<std::string, std::string> name_;
    std::shared_ptr<c10d::ProcessGroupStatus> status_;
};

}  // namespace outrigger
