// A rank's sends to itself and their receives, which the library does not take.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>

namespace outrigger {

class Call;

class Loopback {
public:
    // Ends `call` and its other side if that is here, and otherwise keeps it.
    void post(std::shared_ptr<Call> call);
    // Ends those that are kept with an error.
    void cancel();

private:
    std::mutex mutex_;
    // By tag, either sends or receives.
    std::map<int64_t, std::deque<std::shared_ptr<Call>>> waiting_;
};

}  // namespace outrigger
