//! Going through the blocks of keys that a tile has.

use std::ops::Range;

use rapt_ptx::*;

use super::Marks;

/// All of a CTA's warps take the same walk through a tile.
#[derive(Clone, Copy)]
pub struct Walk {
    pub(super) block_keys: i32,
    /// The blocks to visit; all, if absent.
    pub(super) needed: Option<Marks>,
    pub(super) is_alone: bool,
}

impl Walk {
    /// The same walk, in a warp where only one thread runs.
    pub fn alone(self) -> Self {
        Self { is_alone: true, ..self }
    }

    /// The first block from `key` on, which is a multiple of the block; at least `end` if none lies before that.
    pub fn from(self, key: I32, end: I32) -> I32 {
        let Some(needed) = self.needed else { return key };
        let key = var(key);
        repeat(|exit| {
            exit.when(key.ge(end));
            let bits = if self.is_alone { needed.from(key) } else { needed.from(key).uniform() };
            exit.when((bits & 1).eq(1));
            key.set(Marks::first_key(key, bits) & -self.block_keys);
            exit.when(bits.gt(0));
        });
        key
    }

    /// Likewise, after the block at `key`.
    pub fn after(self, key: I32, end: I32) -> I32 {
        self.from(key + self.block_keys, end)
    }

    /// Runs `body` on the first key of each block, and that of the next. The keys start at one of the tile's blocks.
    pub fn each(self, keys: Range<I32>, body: impl FnOnce(I32, I32)) {
        let key = var(keys.start);
        when(key.lt(keys.end), || {
            repeat(|exit| {
                let next = self.after(key, keys.end);
                body(key, next);
                key.set(next);
                exit.when(key.ge(keys.end));
            });
        });
    }
}
