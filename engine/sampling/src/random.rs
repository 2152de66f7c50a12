//! A counter-based RNG, in integer arithmetic that gives the same results on any host or GPU.

const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;

/// Returns output `index` of the SplitMix64 stream seeded with `rng_key`. It is also a valid key.
#[inline]
pub fn fold_in(rng_key: u64, index: u64) -> u64 {
    let mut bits = rng_key.wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN_RATIO));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

/// Returns output `index` of the stream of `rng_key`, scaled to be uniform in `0..bound`.
#[inline]
pub fn uniform_index(rng_key: u64, index: u64, bound: u64) -> u64 {
    ((u128::from(fold_in(rng_key, index)) * u128::from(bound)) >> 64) as u64
}

/// Applies MurmurHash3's 32-bit finalizer, which vectorizes where a 64-bit hash would not.
#[inline(always)]
pub fn fmix32(mut bits: u32) -> u32 {
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x85EB_CA6B);
    bits = (bits ^ (bits >> 13)).wrapping_mul(0xC2B2_AE35);
    bits ^ (bits >> 16)
}

/// Applies the Fisher-Yates shuffle that `rng_key` determines to `items`.
pub fn shuffle<T>(items: &mut [T], rng_key: u64) {
    for last in (1..items.len()).rev() {
        items.swap(last, uniform_index(rng_key, last as u64, last as u64 + 1) as usize);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn fold_in_matches_splitmix64_reference_values() {
        assert_eq!(super::fold_in(0, 0), 0xE220_A839_7B1D_CDAF);
        assert_eq!(super::fold_in(0, 1), 0x6E78_9E6A_A1B9_65F4);
    }
}
