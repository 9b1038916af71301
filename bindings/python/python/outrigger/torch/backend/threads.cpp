#include "threads.h"

#include <c10/util/Logging.h>
#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "timeouts.h"

namespace outrigger::threads {
namespace {

using Clock = std::chrono::steady_clock;

struct Pool {
    std::mutex mutex;
    std::condition_variable changed, task_ended;
    std::deque<std::function<void()>> tasks;
    std::thread::id turn_holder;
    Clock::time_point turn_ends;
    int size = 0, busy = 0;
    std::atomic<bool> is_stopped = false;

    void grow() {
        std::thread([this] { serve(); }).detach();
        size++;
    }

    void end_turn() {
        if (turn_holder == std::this_thread::get_id()) turn_ends = {};
    }

    void serve() {
        pthread_setname_np(pthread_self(), "outrigger-torch");
        std::unique_lock lock(mutex);
        while (!is_stopped) {
            if (tasks.empty())
                changed.wait(lock);
            else if (Clock::now() < turn_ends)
                changed.wait_until(lock, Clock::time_point(turn_ends));
            else
                run_next(lock);
        }
    }

    void run_next(std::unique_lock<std::mutex>& lock) {
        turn_holder = std::this_thread::get_id();
        turn_ends = Clock::now() + TURN;
        std::function<void()> task = std::move(tasks.front());
        tasks.pop_front();
        // Another thread stands by, to time this turn.
        if (++busy == size) grow();
        if (!tasks.empty()) changed.notify_one();
        lock.unlock();
        try {
            task();
        } catch (const std::exception& error) {
            LOG(ERROR) << "outrigger: " << error.what();
        }
        task = nullptr;
        lock.lock();
        busy--;
        end_turn();
        task_ended.notify_all();
    }
};

// Never freed, since its threads outlive `main`.
Pool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
    return new Pool;
}();

}  // namespace

void post(std::function<void()> task) {
    std::lock_guard lock(pool->mutex);
    pool->tasks.push_back(std::move(task));
    if (pool->size == 0) pool->grow();
    pool->changed.notify_one();
}

void yield_turn() {
    std::lock_guard lock(pool->mutex);
    pool->end_turn();
    if (!pool->tasks.empty()) pool->changed.notify_one();
}

void stop() {
    std::unique_lock lock(pool->mutex);
    pool->task_ended.wait_for(lock, EXIT_GRACE,
                              [] { return pool->busy == 0 && pool->tasks.empty(); });
    pool->is_stopped = true;
}

bool are_stopped() {
    return pool->is_stopped;
}

}  // namespace outrigger::threads
