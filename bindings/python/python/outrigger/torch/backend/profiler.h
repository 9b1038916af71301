// A call as `torch.profiler` shows it.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "group.h"
#include "plan.h"

namespace outrigger {

// It lasts from when the call is made until it has ended, on whichever thread that is.
class ProfilerEvent : private c10d::Work {
public:
    // Null unless a profiler is running.
    static std::unique_ptr<ProfilerEvent> begin(const Group& group, const char* name,
                                                Tensors inputs, Tensors outputs);
    void end() { finish(); }

private:
    using Work::Work;
};

}  // namespace outrigger
