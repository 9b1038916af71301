// Every duration that the backend goes by, with its reason.
#pragma once

#include <chrono>

namespace outrigger {

// How long a wait goes without a look for Ctrl-C. A call that ends sooner is never interrupted.
// _regrouping.py has the same for its own waits.
constexpr std::chrono::milliseconds INTERRUPT_POLL{250};
// How often a group that is closing looks for callbacks that have yet to return.
constexpr std::chrono::milliseconds CALLBACK_POLL{1};
// What calls get before they are left to the background, or aborted by a process that has failed.
constexpr std::chrono::seconds GRACE{2};
// How long a task may hold up the next.
constexpr std::chrono::milliseconds TURN{100};
// How long the interpreter's exit waits for a callback that is running.
constexpr std::chrono::seconds EXIT_GRACE{2};

}  // namespace outrigger
