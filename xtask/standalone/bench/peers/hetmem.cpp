// Our own pool through libhetmem.so, as a C or C++ program would call it.
#include <hetmem.h>

#include "peer.h"

void* peer_create(std::size_t) noexcept {
  hetmem_pool* pool = nullptr;
  hetmem_pool_create("host", nullptr, nullptr, &pool);
  return pool;
}

void* peer_allocate(void* pool, std::size_t bytes) noexcept {
  void* block = nullptr;
  hetmem_alloc(static_cast<hetmem_pool*>(pool), bytes, nullptr, &block);
  return block;
}

void peer_free(void* pool, void* block, std::size_t) noexcept {
  if (hetmem_free(static_cast<hetmem_pool*>(pool), block, nullptr) != HETMEM_OK) __builtin_trap();
}
