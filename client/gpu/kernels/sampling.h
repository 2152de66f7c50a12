// What the kernels that sample a batch share: the tiers' index, and a hash table of node ids.

// `Tiers` of cache/tiers.rs. Items are numbered through the device tier and then the pinned one.
// Any higher location is in the store.
struct Tiers {
  // Null if a node's id is its location.
  const u32* locations;
  u64 device_end, pinned_end;
};

DEVICE u32 get_location(const Tiers& tiers, u32 node) {
  return tiers.locations ? load_mapped(tiers.locations + node) : node;
}

// Linear probing. An entry is a key above a value.
struct Table {
  u64* entries;
  u64 length;
};

constexpr u64 EMPTY_ENTRY = ~0ull;

DEVICE void clear_table(const Table& table) {
  FOR_EACH(index, table.length) table.entries[index] = EMPTY_ENTRY;
}

// Keeps the lowest value of each key, whatever the order of the threads. Returns the entry's index.
DEVICE u32 insert_minimum(const Table& table, u32 key, u32 value) {
  u64 entry = (u64)key << 32 | value, index = scramble(key) * table.length >> 32;
  for (;; index = index + 1 == table.length ? 0 : index + 1) {
    u64 old = atomicCAS(table.entries + index, EMPTY_ENTRY, entry);
    if (old == EMPTY_ENTRY) return index;
    if (old >> 32 != key) continue;
    if (entry < old) atomicMin(table.entries + index, entry);
    return index;
  }
}

// One thread calls this. The batch's later kernels see no new items, and the host runs it again.
DEVICE void report_overflow(Counts& counts, Overflow overflow, u64 hop, u64 required_length) {
  if (counts.overflow) return;
  counts.overflow = overflow;
  counts.overflow_hop = hop;
  counts.required_length = required_length;
}
