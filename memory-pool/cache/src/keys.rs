//! From tokens to a chain of keys.

use std::fmt;

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// Hashes tokens into keys, each of which stands for its block and all the blocks before it.
///
/// A key is the first 16 bytes of an HMAC-SHA-256 under the salt. The message is a zero byte for
/// the first block, or a one and the parent's key for any other, and then the tokens. All numbers
/// are little-endian. Every release gives the same keys.
#[derive(Clone)]
pub struct KeyHasher(Hmac<Sha256>);

impl KeyHasher {
    /// Chains with different salts share no block, so give each model, adapter and tenant its own.
    /// Nobody who lacks the salt can search for colliding keys.
    pub fn new(salt: impl AsRef<[u8]>) -> Self {
        Self(Hmac::new_from_slice(salt.as_ref()).expect("HMAC takes a key of any length"))
    }

    /// The key of the block of `tokens` that follows `parent`.
    pub fn key(&self, parent: Option<u128>, tokens: &[u32]) -> u128 {
        let mut mac = self.0.clone();
        mac.update(&[parent.is_some().into()]);
        if let Some(parent) = parent {
            mac.update(&parent.to_le_bytes());
        }
        for token in tokens {
            mac.update(&token.to_le_bytes());
        }
        let digest = mac.finalize().into_bytes();
        u128::from_le_bytes(std::array::from_fn(|at| digest[at]))
    }

    /// The key of each full block of `tokens`. There are none if `tokens_per_block` is zero.
    pub fn keys(&self, tokens: &[u32], tokens_per_block: usize) -> Vec<u128> {
        let mut keys = Vec::new();
        if tokens_per_block > 0 {
            for block in tokens.chunks_exact(tokens_per_block) {
                keys.push(self.key(keys.last().copied(), block));
            }
        }
        keys
    }
}

impl fmt::Debug for KeyHasher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyHasher").finish_non_exhaustive()
    }
}
