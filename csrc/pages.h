// Fresh memory costs a page fault every 4 KiB, which can exceed a kernel's arithmetic.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace advfast {

// Asks for 2 MiB pages under an output that is about to be filled. Only a hint.
inline void use_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (address + kPage - 1) & ~(kPage - 1);
  const uintptr_t end = (address + bytes) & ~(kPage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace advfast
