#include "symbols.h"

#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <span>

namespace outrigger {

void* find_hidden_pointer(void* exported, std::string_view name) {
    Dl_info library;
    int file = dladdr(exported, &library) ? open(library.dli_fname, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0) return nullptr;
    size_t size = lseek(file, 0, SEEK_END);
    void* mapping = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (mapping == MAP_FAILED) return nullptr;
    auto unmap = c10::make_scope_exit([&] { munmap(mapping, size); });

    auto* bytes = static_cast<const char*>(mapping);
    const auto& header = *static_cast<const ElfW(Ehdr)*>(mapping);
    // The file may have been replaced since it was loaded. Its header would then give another
    // layout.
    if (std::memcmp(&header, library.dli_fbase, sizeof header) != 0) return nullptr;
    std::span sections(reinterpret_cast<const ElfW(Shdr)*>(bytes + header.e_shoff), header.e_shnum);
    for (const auto& section : sections) {
        if (section.sh_type != SHT_SYMTAB) continue;
        const char* names = bytes + sections[section.sh_link].sh_offset;
        auto* first = reinterpret_cast<const ElfW(Sym)*>(bytes + section.sh_offset);
        for (const auto& symbol : std::span(first, section.sh_size / sizeof *first)) {
            // The size first, which spares reading most of the names from the disk.
            if (symbol.st_size == sizeof(void*) && name == names + symbol.st_name)
                return static_cast<char*>(library.dli_fbase) + symbol.st_value;
        }
    }
    return nullptr;
}

}  // namespace outrigger
