// Finding a batch's rows in the tiers, staging those that the device lacks, and gathering columns.

struct Lookup {
  Subgraph subgraph;
  Tiers tiers;
  Rows rows;
  const u8* pinned_rows;
  u64 hop_count, staged_capacity;
  u64* segment_sums;
  // For each staged row: its location. For each node, and each edge's source: its index in `rows`.
  u32 *staged_locations, *node_rows, *edge_rows;
};

// Rows from the store count in the low half, and pinned rows in the high half.
DEVICE u64 classify_location(const Tiers& tiers, u32 location) {
  return location < tiers.device_end ? 0 : location < tiers.pinned_end ? 1ull << 32 : 1;
}

KERNEL(bpb_count_cache_misses, Lookup) {
  sum_segments(arguments.subgraph.counts->node_ends[arguments.hop_count + 1], arguments.segment_sums, [&](u64 index) {
    u32 location = get_location(arguments.tiers, arguments.subgraph.nodes[index]);
    arguments.node_rows[index] = location;
    return classify_location(arguments.tiers, location);
  });
}

// The store's rows are staged first, in the order of their nodes, which is how the host sends them.
KERNEL(bpb_assign_staged_rows, Lookup) {
  Counts& counts = *arguments.subgraph.counts;
  u64 totals = add_segment_sums(arguments.segment_sums, get_block_count());
  u64 store_count = (u32)totals, staged_count = store_count + (totals >> 32);
  if (staged_count > arguments.staged_capacity) {
    if (get_thread_index() == 0) report_overflow(counts, STAGED_ROW_OVERFLOW, 0, staged_count);
    return;
  }
  scan_segments(
      counts.node_ends[arguments.hop_count + 1], arguments.segment_sums,
      [&](u64 index) { return classify_location(arguments.tiers, arguments.node_rows[index]); },
      [&](u64 index, u64 tier, u64 earlier) {
        if (tier == 0) return;
        u64 staged_index = tier == 1 ? (u32)earlier : store_count + (earlier >> 32);
        arguments.staged_locations[staged_index] = arguments.node_rows[index];
        arguments.node_rows[index] = arguments.rows.cached_count + staged_index;
      });
  if (get_thread_index() == 0) counts.staged_row_count = staged_count;
}

KERNEL(bpb_find_edge_rows, Lookup) {
  const Counts& counts = *arguments.subgraph.counts;
  FOR_EACH(edge, counts.overflow ? 0 : counts.edge_ends[arguments.hop_count]) {
    arguments.edge_rows[edge] = arguments.node_rows[arguments.subgraph.sources[edge]];
  }
}

// A warp copies one row, so the bus sees one request for each cache line of it.
template <class Unit>
DEVICE void stage_pinned_rows(const Lookup& lookup) {
  u64 unit_count = lookup.rows.stride / sizeof(Unit);
  FOR_EACH_WARP(index, lookup.subgraph.counts->staged_row_count) {
    u64 location = lookup.staged_locations[index];
    if (location >= lookup.tiers.pinned_end) continue;
    const Unit* source = (const Unit*)lookup.pinned_rows + (location - lookup.tiers.device_end) * unit_count;
    Unit* destination = (Unit*)lookup.rows.staged + index * unit_count;
    for (u64 unit = get_lane(); unit < unit_count; unit += WARP_SIZE) destination[unit] = load_mapped(source + unit);
  }
}

KERNEL(bpb_stage_pinned_rows, Lookup) {
  if (arguments.rows.stride % 16 == 0) return stage_pinned_rows<Vector<u32, 4>>(arguments);
  stage_pinned_rows<u32>(arguments);
}

// `Conversion` of gather.rs.
enum Conversion {
  COPY_16_BYTES,
  COPY_4_BYTES,
  COPY_BYTE,
  F16_TO_F32,
  BF16_TO_F32,
  I8_TO_F32,
  I32_TO_I64,
  U32_TO_I64,
  FLAG_TO_F32,
  EQUALS_OPERAND,
};

struct Gather {
  Rows rows;
  // Null if output row r is row r.
  const u32* indices;
  // `width` counts the conversion's elements, and `offset` and `output_stride` count bytes.
  u64 row_count, offset, width, conversion, operand;
  const float *scales, *offsets;
  u8* output;
  u64 output_stride;
};

template <class Input, class Convert>
DEVICE void gather_elements(const Gather& gather, Convert convert) {
  FOR_EACH(item, gather.row_count * gather.width) {
    u64 row = divide(item, gather.width), column = item - row * gather.width;
    const u8* input = get_row(gather.rows, gather.indices ? gather.indices[row] : row) + gather.offset;
    auto value = convert(((const Input*)input)[column], column);
    ((decltype(value)*)(gather.output + row * gather.output_stride))[column] = value;
  }
}

template <class Input>
DEVICE void gather_floats(const Gather& gather) {
  gather_elements<Input>(gather, [&](Input value, u64 column) {
    return gather.scales ? dequantize(widen(value), gather.scales[column], gather.offsets[column]) : widen(value);
  });
}

KERNEL(bpb_gather_column, Gather) {
  auto copy = [](auto value, u64) { return value; };
  auto extend = [](auto value, u64) { return (i64)value; };
  switch (arguments.conversion) {
    case COPY_16_BYTES: return gather_elements<Vector<u32, 4>>(arguments, copy);
    case COPY_4_BYTES: return gather_elements<u32>(arguments, copy);
    case COPY_BYTE: return gather_elements<u8>(arguments, copy);
    case F16_TO_F32: return gather_floats<Half>(arguments);
    case BF16_TO_F32: return gather_floats<Bfloat>(arguments);
    case I8_TO_F32: return gather_floats<signed char>(arguments);
    case I32_TO_I64: return gather_elements<int>(arguments, extend);
    case U32_TO_I64: return gather_elements<u32>(arguments, extend);
    case FLAG_TO_F32:
      return gather_elements<signed char>(
          arguments, [](signed char flag, u64) { return flag < 0 ? __uint_as_float(0x7FC00000) : (float)flag; });
    case EQUALS_OPERAND:
      return gather_elements<u8>(arguments, [&](u8 value, u64) { return (u8)(value == arguments.operand); });
  }
}
