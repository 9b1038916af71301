#include "failure.h"

#include <charconv>
#include <string_view>

namespace outrigger {
namespace {

constexpr size_t MOST_NAMED = 4;

bool take_prefix(std::string_view& text, std::string_view prefix, std::string& taken) {
    if (!text.starts_with(prefix)) return false;
    taken += prefix;
    text.remove_prefix(prefix.size());
    return true;
}

// Gives global numbers to the library's "rank 1", "ranks 1, 2", "ranks 1 and 2" and "root 1".
std::string renumber(std::string_view text, const std::vector<int64_t>& global) {
    std::string result;
    auto take = [&](std::string_view prefix) { return take_prefix(text, prefix, result); };
    auto take_rank = [&] {
        size_t rank = 0;
        auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), rank);
        std::string_view rest = text.substr(end - text.data());
        if (error != std::errc() || rank >= global.size() || rest.starts_with(" more"))
            return false;
        result += std::to_string(global[rank]);
        text = rest;
        return true;
    };
    while (!text.empty()) {
        if (take("ranks "))
            while (take_rank() && (take(", ") || take(" and "))) {
            }
        else if (take("rank ") || take("root "))
            take_rank();
        else
            take(text.substr(0, 1));
    }
    return result;
}

}  // namespace

Cause Cause::last(outrigger_status_t status) {
    Cause cause{status, outrigger_last_error(), {}};
    for (int rank; (rank = outrigger_last_error_rank(cause.ranks.size())) >= 0;)
        cause.ranks.push_back(rank);
    return cause;
}

std::exception_ptr explain(const Cause& cause, const Names& names) {
    if (cause.status == OUTRIGGER_ERR_INVALID_ARGUMENT)
        return std::make_exception_ptr(c10::ValueError(cause.text, nullptr));
    std::string message;
    std::vector<int64_t> culprits;
    for (size_t rank : cause.ranks) {
        if (rank >= names.ranks.size()) continue;
        culprits.push_back(names.ranks[rank]);
        if (culprits.size() > MOST_NAMED) continue;
        std::string host = names.host(rank);
        message += c10::str(message.empty() ? "" : ", ", "rank ", culprits.back());
        message += host.empty() ? "" : " on " + host;
    }
    if (culprits.size() > MOST_NAMED)
        message += c10::str(" and ", culprits.size() - MOST_NAMED, " more");
    message += c10::str(
        culprits.empty() ? "" : ": ", names.group,
        cause.status == OUTRIGGER_ERR_TIMEOUT ? " timed out (its timeout passed): " : " failed: ",
        renumber(cause.text, names.ranks));
    if (cause.text.ends_with("can only be freed")) message += "; discard the output tensor";
    return std::make_exception_ptr(Failure(message, std::move(culprits)));
}

}  // namespace outrigger
