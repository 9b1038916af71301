// The library's errors, in the words and the rank numbers that a PyTorch user knows.
#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "outrigger.h"

namespace outrigger {

// Python sees it as `outrigger.torch.Error`.
class Failure : public c10::DistBackendError {
public:
    explicit Failure(const std::string& message, std::vector<int64_t> ranks = {})
        : c10::DistBackendError(message, nullptr), ranks(std::move(ranks)) {}

    // The global ranks at fault.
    std::vector<int64_t> ranks;
};

// How messages name a group and its members.
struct Names {
    // Such as "process group 2 (mesh_tp)".
    std::string group;
    // Each member's global rank.
    std::vector<int64_t> ranks;
    // The host of a member, or nothing if it is not known.
    std::function<std::string(int)> host = [](int) { return std::string(); };
};

// An error as the library gives it. Its ranks are numbered within the group.
struct Cause {
    outrigger_status_t status;
    std::string text;
    std::vector<int> ranks;

    // That of the library function which has just returned `status` on this thread.
    static Cause last(outrigger_status_t status);
};

// A ValueError for a refused call, or else a Failure that leads with the ranks at fault.
std::exception_ptr explain(const Cause& cause, const Names& names);

}  // namespace outrigger
