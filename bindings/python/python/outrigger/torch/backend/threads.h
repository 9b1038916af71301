// The threads that act on calls which end while nobody waits, and run their futures' callbacks.
//
// The library's progress thread must never wait for the GIL, so it only posts a task here. Tasks
// run one at a time and in order. But a callback may wait for a later task, so one that takes long
// no longer holds the others back.
#pragma once

#include <functional>

namespace outrigger::threads {

void post(std::function<void()> task);

// Says that this thread is about to wait for another task. Elsewhere it does nothing.
void yield_turn();

// Runs no more tasks. A thread that takes the GIL while Python ends would abort the process.
void stop();
bool are_stopped();

}  // namespace outrigger::threads
