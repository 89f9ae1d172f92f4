//! The bytes of a block, which depend on its id and on the offset.
//!
//! Each word is the one before plus a constant, which the compiler turns into vector code.

const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// Spreads neighbouring numbers over all 64 bits, and gives no two the same result.
pub(crate) fn mix(number: u64) -> u64 {
    let mix = |x: u64| (x ^ x >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    mix(mix(number.wrapping_add(STRIDE)))
}

pub(crate) fn fill(id: u32, bytes: &mut [u8]) {
    let (words, tail) = bytes.as_chunks_mut::<8>();
    let mut value = mix(id.into());
    for word in words {
        *word = value.to_le_bytes();
        value = value.wrapping_add(STRIDE);
    }
    tail.copy_from_slice(&value.to_be_bytes()[..tail.len()]);
}

pub(crate) fn matches(id: u32, bytes: &[u8]) -> bool {
    let (words, tail) = bytes.as_chunks::<8>();
    let (mut value, mut difference) = (mix(id.into()), 0);
    for word in words {
        difference |= u64::from_le_bytes(*word) ^ value;
        value = value.wrapping_add(STRIDE);
    }
    difference == 0 && value.to_be_bytes().starts_with(tail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_another_id_and_a_shift_are_noticed() {
        let mut bytes = [0; 101];
        fill(7, &mut bytes);
        assert!(matches(7, &bytes) && !matches(8, &bytes) && !matches(7, &bytes[8..]));
        for offset in 0..bytes.len() {
            let mut changed = bytes;
            changed[offset] ^= 1;
            assert!(!matches(7, &changed), "offset {offset}");
        }
    }
}
