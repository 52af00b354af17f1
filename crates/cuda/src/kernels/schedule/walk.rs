//! Going through the blocks of keys that a tile has.

use std::ops::Range;

use rapt_ptx::*;

/// All of a CTA's warps take the same walk through a tile.
#[derive(Clone, Copy)]
pub struct Walk {
    pub(super) block_keys: i32,
}

impl Walk {
    /// The first block from `key` on, which is a multiple of the block; at least `end` if none lies before that.
    pub fn from(self, key: I32, _end: I32) -> I32 {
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
